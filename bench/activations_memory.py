"""The peak resident memory of a Llama by its depth, with activations kept or on the drive."""

from __future__ import annotations

import multiprocessing
from pathlib import Path

import torch
import transformers

import overspill
from harness import header, row
from overspill._commands.planning.resident import peak_resident_bytes
from overspill._commands.steps.loop import prepare

DEPTHS = (8, 24, 48)
#: Narrow blocks and many short sequences keep much for little arithmetic: 2 MiB in each input.
BATCH = (128, 32)
SIZES = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 2, "vocab_size": 256}
STATE = {"weights": "nvme", "gradients": "nvme", "optimizer": "nvme", "device": "cpu"}


def train(depth: int, home: str, recompute: bool, scratch: Path) -> tuple[int, float]:
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(num_hidden_layers=depth, **SIZES)
    model = overspill.from_config(config, torch.float32, transformers.LlamaForCausalLM).train()
    if recompute:
        prepare(model)
    ids = torch.randint(config.vocab_size, BATCH, generator=torch.Generator().manual_seed(0))
    settings = STATE | {"activations": home, "tokens": ids.numel(), "nvme_dirs": [scratch]}
    with overspill.offload(model, **settings):
        optimizer = overspill.AdamW(model.parameters())
        for _ in range(2):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            optimizer.backward_and_step(loss)
    return peak_resident_bytes(), loss.item()


def run(scratch: Path) -> None:
    header("Peak resident memory, MB", "activations", *(f"{depth} blocks" for depth in DEPTHS))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, recompute in (("checkpointed", True), ("not checkpointed", False)):
            losses = []
            for home in ("device", "nvme"):
                results = [pool.apply(train, (depth, home, recompute, scratch)) for depth in DEPTHS]
                row(name, home, *(f"{peak / 1e6:.0f}" for peak, _ in results))
                losses.append([loss for _, loss in results])
            if losses[0] != losses[1]:
                raise RuntimeError(f"Moving the activations changed the losses: {losses}")
