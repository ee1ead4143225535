"""LoRA on a frozen base that stays on disk.  Usage: lora.py MODEL SCRATCH_DIR OUT_DIR"""

import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import overspill

name, scratch, out = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(name)(topics["specialnames"], return_tensors="pt").input_ids[0]
batches = ids[: len(ids) // 128 * 128].view(-1, 2, 64)

base = overspill.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
with overspill.offload(model, weights="nvme", nvme_dirs=[scratch]) as engine:
    optimizer = overspill.AdamW(model.parameters(), lr=1e-3)
    model.train()
    for step in range(8):  # Two passes over four batches.
        batch = batches[step % 4 * engine.world_size + engine.rank].to(engine.device)
        loss = model(input_ids=batch, labels=batch).loss
        optimizer.backward_and_step(loss)  # Without clipping, the update runs inside backward.
        if engine.rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    engine.export(out)  # Only the adapter.
