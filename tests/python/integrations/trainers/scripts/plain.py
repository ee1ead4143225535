"""A loop in nanoGPT's manner, with Muon beside AdamW. Arguments: model, out, steps."""

import os
import sys

import torch
from transformers import AutoModelForCausalLM

name, out, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name).train()
matrices = [p for p in model.model.layers.parameters() if p.dim() == 2]
rest = [p for p in model.parameters() if all(p is not m for m in matrices)]
model.to(device)
optimizers = [torch.optim.Muon(matrices, lr=1e-3), torch.optim.AdamW(rest, lr=1e-3, fused=True)]
# + import overspill
# + engine = overspill.offload(model, optimizer="nvme", nvme_dirs=[out])
# + for optimizer in optimizers: engine.adopt(optimizer)
scaler, first = torch.amp.GradScaler(device, enabled=False), 0
if os.path.exists(f"{out}/ckpt.pt"):
    checkpoint = torch.load(f"{out}/ckpt.pt", map_location=device)
    model.load_state_dict(checkpoint["model"])
    for optimizer, state in zip(optimizers, checkpoint["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    first = checkpoint["step"]

losses = []
for step in range(first, steps):
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = 1e-2 / (1 + step)
    for micro in range(2):
        generator = torch.Generator().manual_seed(2 * step + micro)
        ids = torch.randint(50, (2, 12), generator=generator).to(device)
        loss = model(ids, labels=ids).loss / 2
        scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad(set_to_none=True)
    losses.append(loss.item())

states = [optimizer.state_dict() for optimizer in optimizers]
torch.save({"model": model.state_dict(), "optimizers": states, "step": steps}, f"{out}/ckpt.pt")
model.save_pretrained(f"{out}/model")
