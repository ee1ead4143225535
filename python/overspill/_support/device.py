"""Keeps the engine on the device that PyTorch computes on."""

from __future__ import annotations

import torch

from overspill import _core


def require_no_unusable_gpu(device: str) -> None:
    """Call it when PyTorch has no GPU. A job never falls back to the slow CPU unasked."""
    if device == "auto" and not _core.has_gpu():
        return
    subject = "This machine's GPU" if device == "auto" else f"device={device}"
    raise _core.ConfigError(
        f"{subject} cannot be used: PyTorch {torch.__version__} {_why_no_gpu()}, or set device=cpu."
    )


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return "was built without CUDA. Install a build that has it"
    cause = "It finds no GPU"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # Only this gives CUDA's own reason.
        cause = " ".join(str(error).split()).rstrip(".")
    return (
        f"cannot start CUDA {torch.version.cuda}. {cause}. Check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, update the driver or install a PyTorch that suits it"
    )


def prepare_gpu(device: str) -> str:
    """Empties PyTorch's cache, and returns the `device` setting for its current GPU."""
    torch.cuda.empty_cache()  # The engine's budget is what CUDA says is free.
    if device not in ("auto", "cuda"):
        return device
    # GPU 0 is current by default, so it is not taken as a choice: the local rank decides.
    current = torch.cuda.current_device()
    return f"cuda:{current}" if current else "cuda"
