"""A plain PyTorch loop.  Usage: [torchrun --nproc-per-node N] loop.py MODEL SCRATCH_DIR OUT_DIR"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import overspill

name, scratch, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(topics["specialnames"], return_tensors="pt").input_ids[0]
batches = ids[: len(ids) // 128 * 128].view(-1, 2, 64)

model = overspill.from_pretrained(name, dtype=torch.float32)
with overspill.offload(model, weights="nvme", optimizer="host", nvme_dirs=[scratch]) as engine:
    optimizer = engine.adopt(torch.optim.AdamW(model.parameters(), lr=1e-4))
    model.train()
    for step in range(8):
        batch = batches[step * engine.world_size + engine.rank].to(engine.device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if engine.rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    engine.export(out, tokenizer=tokenizer)
