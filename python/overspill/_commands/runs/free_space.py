"""Checks before the first step that --out has room for what the run will write."""

from __future__ import annotations

import argparse
import resource
import shutil
from collections.abc import Callable

from torch import nn

from overspill import _core
from overspill._commands.jobs.building import parameter_count
from overspill._commands.jobs.job import Job
from overspill._commands.runs.resume import numbered
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._integrations.models.adapters import network_of
from overspill._library.engine.engine import Engine
from overspill._library.exports.exporter import FILE_BYTES
from overspill._support.tensors import DTYPES
from overspill._support.world import broadcast_json

#: For the tokenizer, configs and headers beside each, unless they are small beside the weights.
_SMALL_FILES = 64 << 20


def sizes_of(job: Job, model: nn.Module) -> tuple[int, int]:
    """Bytes of the tensors of a checkpoint, and of the exported model."""
    parameters = list(model.parameters())
    trained = [p for p in parameters if p.requires_grad]
    weights = sum(p.nbytes for p in parameters)
    saved = sum(p.nbytes for p in parameters if not p.requires_grad) + sum(
        _core.trained_checkpoint_bytes(p.numel(), DTYPES[p.dtype], job.config) for p in trained
    )
    exported = sum(p.nbytes for p in trained) if job.arguments.lora_rank else weights
    if job.arguments.merge:
        exported = (parameter_count(model) - sum(p.numel() for p in trained)) * job.dtype.itemsize
    unused = sum(tensor.nbytes for tensor in origin_of(network_of(model)).unused.values())
    is_adapter = job.arguments.lora_rank and not job.arguments.merge
    return saved + unused, exported + (0 if is_adapter else unused)


def require_room(
    engine: Engine, job: Job, model: nn.Module, saves: int, say: Callable[[str], None]
) -> None:
    """`saves` is how many checkpoints the run will write. The scratch files exist already."""
    checkpoint, exported = sizes_of(job, model)
    out, problem = job.arguments.out, None
    if engine.rank == 0:
        root = out / "checkpoints"
        apart = root.exists() and root.stat().st_dev != out.stat().st_dev
        free = shutil.disk_usage(place := root if apart else out).free
        needed = _peak(job.arguments, saves, _padded(checkpoint), 0 if apart else _padded(exported))
        if apart and (left := shutil.disk_usage(out).free) < _padded(exported):
            place, free, needed = out, left, _padded(exported)
        largest = max(min(exported, FILE_BYTES), checkpoint // engine.world_size if saves else 0)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = _core.format_size
        if free < needed:
            what = f" and checkpoints of {size(checkpoint)}" * bool(saves)
            problem = (
                f"'{place}' has {size(free)} free, and needs {size(needed)} for a model of "
                f"{size(exported)}{what}. Free some space, "
                f"{'lower --keep-checkpoints, ' * bool(saves)}or give another --out."
            )
        elif 0 <= limit < largest:
            problem = (
                f"Files in '{out}' will have up to {size(largest)}, and this process may write "
                f"only {size(limit)} to one. Raise that with ulimit -f."
            )
        elif not saves and free < checkpoint:
            say(
                f"'{place}' has no room for the checkpoint of {size(checkpoint)} that SIGTERM or "
                "Ctrl-C would save."
            )
    if problem := broadcast_json(engine._core, problem):
        raise _core.CapacityError(problem)


def _padded(size: int) -> int:
    return size + min(size // 8, _SMALL_FILES)


def _peak(arguments: argparse.Namespace, saves: int, checkpoint: int, exported: int) -> int:
    """The most bytes beyond today's. An earlier model or checkpoint goes only after the new one."""
    steps = numbered(arguments.out / "checkpoints").values()
    have, keep = (
        sum((path / "manifest.json").exists() for path in steps),
        arguments.keep_checkpoints,
    )
    # What a stop or a crash has left beyond that goes after the first good step.
    torn = [path for path in steps if not (path / "manifest.json").exists()]
    freed = sum(file.stat().st_size for path in torn for file in path.glob("state-*"))
    at_a_save = min(saves, keep + 1 - have) * checkpoint
    at_the_end = min(saves, keep - have) * checkpoint + exported
    return int(max(at_a_save, at_the_end) - freed)
