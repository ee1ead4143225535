"""A module for Lightning, with its default checkpoints. Arguments: model, out, steps, ranks."""

import glob
import sys

import lightning
import torch
from transformers import AutoModelForCausalLM

name, out, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
losses = []


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, ids):
        loss = self.network(ids, labels=ids).loss
        losses.append(loss.item())
        return loss

    def validation_step(self, ids):
        self.log("held_out", self.network(ids, labels=ids).loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


lightning.seed_everything(0)
rows = torch.randint(50, (8, 12))
loaders = [torch.utils.data.DataLoader(rows, 2, shuffle=each) for each in (True, False)]
options = {"devices": int(sys.argv[4]), "default_root_dir": out}
options |= {"max_epochs": steps, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
# + from overspill.lightning import Strategy
# + options["strategy"] = Strategy(optimizer="nvme", nvme_dirs=[out])
trainer = lightning.Trainer(logger=False, enable_progress_bar=False, **options)
module = Module()
trainer.fit(module, *loaders, ckpt_path=max(glob.glob(f"{out}/checkpoints/*"), default=None))
losses.append(trainer.validate(module, loaders[1], verbose=False)[0]["held_out"])
module.network.save_pretrained(f"{out}/model", is_main_process=trainer.is_global_zero)
trainer.strategy.barrier()
