"""The peak resident memory of a model by its depth, with activations kept or on the drive."""

from __future__ import annotations

from pathlib import Path

import transformers

from harness import contend, header, row

DEPTHS = (8, 32, 64)
TOKENS = 2048
SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "vocab_size": 8192}
STATE = {"weights": "nvme", "gradients": "nvme", "optimizer": "nvme", "tokens": TOKENS}


def run(scratch: Path) -> None:
    header("Peak resident memory, MB", "activations", *(f"{depth} blocks" for depth in DEPTHS))
    for depth in DEPTHS:
        config = transformers.LlamaConfig(num_hidden_layers=depth, **SIZES)
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(scratch / str(depth))
    for name, recompute in (("checkpointed", True), ("not checkpointed", False)):
        losses = []
        for home in ("device", "nvme"):
            settings = STATE | {"activations": home, "nvme_dirs": [str(scratch)]}
            job = {"trainer": "overspill", "settings": settings, "tokens": TOKENS, "random": True}
            job |= {"recompute": recompute, "warm_up": 1, "steps": 1}
            results = [contend(model=str(scratch / str(depth)), **job) for depth in DEPTHS]
            row(name, home, *(f"{result['resident'] / 1e6:.0f}" for result in results))
            losses.append([result["losses"] for result in results])
        if losses[0] != losses[1]:
            raise RuntimeError(f"Moving the activations changed the losses: {losses}")
