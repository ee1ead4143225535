"""A loop in the manner of transformers' `no_trainer` examples. Arguments: model, out, steps."""

import os
import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, get_scheduler

# + from overspill.accelerate import Accelerator
name, out, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
model = AutoModelForCausalLM.from_pretrained(name).train()
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.5, eps=1e-5)
scheduler = get_scheduler("linear", optimizer, num_warmup_steps=1, num_training_steps=20)
rows = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))
loader = torch.utils.data.DataLoader(rows, batch_size=2)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
first = max((int(each[6:]) for each in os.listdir(out) if each.startswith("epoch_")), default=0)
if first:
    accelerator.load_state(f"{out}/epoch_{first}")

losses = []
for _ in range(first, steps):
    for ids in loader:
        with accelerator.accumulate(model):
            loss = model(ids, labels=ids).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())

accelerator.wait_for_everyone()
accelerator.save_state(f"{out}/epoch_{steps}")
accelerator.unwrap_model(model).save_pretrained(
    f"{out}/model", is_main_process=accelerator.is_main_process, save_function=accelerator.save
)
accelerator.wait_for_everyone()
