"""An accelerate loop.  Usage: [accelerate launch] accelerate_loop.py MODEL SCRATCH_DIR OUT_DIR"""

import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import overspill
from overspill.accelerate import Accelerator

name, scratch, out = sys.argv[1:]
accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    gradient_accumulation_steps=2,
    offload={"optimizer": "nvme", "nvme_dirs": [scratch]},
)

tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(topics["specialnames"], return_tensors="pt").input_ids[0]
rows = ids[: 32 * 32 * accelerator.num_processes].view(-1, 32)

model = overspill.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, batch_size=2))

model.train()
for index, batch in enumerate(loader):
    with accelerator.accumulate(model):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"step {index // 2} loss {accelerator.engine.mean(loss):.4f}")
        optimizer.step()
        optimizer.zero_grad()

accelerator.engine.export(out, tokenizer=tokenizer)
accelerator.engine.close()
accelerator.end_training()
