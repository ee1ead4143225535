"""DPO with a frozen reference model, both on disk.  Usage: dpo.py MODEL SCRATCH_DIR OUT_DIR"""

import sys
from pydoc_data.topics import topics

import torch
from torch.nn import functional
from transformers import AutoTokenizer

import overspill

name, scratch, out = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(name)(topics["specialnames"], return_tensors="pt").input_ids[0]


def log_probability(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=batch).logits[:, :-1].transpose(1, 2)
    return -functional.cross_entropy(logits, batch[:, 1:], reduction="none").sum(1)


policy, reference = (overspill.from_pretrained(name, dtype=torch.float32) for _ in range(2))
with (
    overspill.offload(reference.requires_grad_(False), weights="nvme", nvme_dirs=[scratch]),
    overspill.offload(policy, weights="nvme", optimizer="nvme", nvme_dirs=[scratch]) as engine,
):
    optimizer = overspill.AdamW(policy.parameters(), lr=1e-5)
    for step in range(8):
        # The model learns to prefer text to the same text backwards.
        start = (step * engine.world_size + engine.rank) * 64
        chosen = ids[start : start + 64].view(2, 32).to(engine.device)
        gains = [
            log_probability(policy, x) - log_probability(reference, x)
            for x in (chosen, chosen.flip(1))
        ]
        loss = -functional.logsigmoid(0.1 * (gains[0] - gains[1])).mean()
        optimizer.backward_and_step(loss)
        if engine.rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    engine.export(out)
