"""Lightning's Trainer and Fabric: each use matches plain PyTorch, or raises."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

import overspill
from integrations.trainers.test_trainer import launched
from processes import GPUS

ROWS = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
DEVICE = {"accelerator": "cuda" if GPUS else "cpu", "devices": 1}


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))


def batches():
    return torch.utils.data.DataLoader(ROWS, batch_size=2)


def assert_same_weights(model, twin):
    for parameter, expected in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(parameter.clone().cpu(), expected.cpu(), rtol=0, atol=1e-5)


def in_the_engine(what):
    return pytest.raises(overspill.UsageError, match=f"{what}.* is in the engine")


def use_the_trainer(lightning, nvme, out):
    class Plain(lightning.LightningModule):
        optimizer_class = torch.optim.AdamW

        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return self.optimizer_class(self.parameters(), lr=1e-2)

    class Offloaded(Plain):
        optimizer_class = overspill.AdamW

        def configure_model(self):
            if not hasattr(self, "engine"):
                self.engine = overspill.offload(self.network, **nvme)

    class Clipped(Offloaded):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, **_):
            self.engine.clip_grad_norm_(gradient_clip_val)

    if GPUS:
        Offloaded.cpu = lambda self: self

    def fit(kind, model=None, **options):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
        options = quiet | {"max_epochs": 2, "accumulate_grad_batches": 4} | DEVICE | options
        model = model or kind()
        lightning.Trainer(default_root_dir=out, **options).fit(model, batches())
        return model

    clip = {"gradient_clip_val": 0.01}
    assert_same_weights(fit(Clipped, **clip), fit(Plain, **clip))
    assert_same_weights(fit(Offloaded, fit(Offloaded)), fit(Plain, fit(Plain)))
    saver = lightning.pytorch.callbacks.ModelCheckpoint(out, save_weights_only=True)
    fit(Offloaded, enable_checkpointing=True, callbacks=[saver])
    reloaded = Plain()
    reloaded.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    assert_same_weights(reloaded, fit(Plain))
    assert_same_weights(fit(Offloaded, **clip), fit(Plain, **clip))
    adopted = fit(Plain, strategy=overspill.lightning.Strategy(**nvme), **clip)
    assert_same_weights(adopted, fit(Plain, **clip))
    with pytest.raises(overspill.ConfigError, match="Leave that to the Strategy"):
        fit(Offloaded, strategy=overspill.lightning.Strategy())
    with pytest.raises(overspill.ConfigError, match="bf16-true"):
        fit(Plain, strategy=overspill.lightning.Strategy(), precision="16-true")
    with in_the_engine("state"):
        fit(Offloaded, refused := Offloaded(), enable_checkpointing=True)
    assert refused.engine.stats()["steps"] == 0
    with pytest.raises(overspill.UsageError, match="DistributedDataParallel cannot"):
        fit(Offloaded, strategy="ddp")


def use_fabric(lightning, nvme, out):
    fabric = lightning.Fabric(**DEVICE)

    def train(model, optimizer_class):
        model, optimizer = fabric.setup(model, optimizer_class(model.parameters(), lr=1e-2))
        for batch in fabric.setup_dataloaders(batches()):
            optimizer.zero_grad()
            fabric.backward(model(batch).square().mean())
            optimizer.step()
        return model, optimizer

    offloaded = network()
    with overspill.offload(offloaded, **nvme):
        model, optimizer = train(offloaded, overspill.AdamW)
        assert_same_weights(model, train(network(), torch.optim.AdamW)[0])
        with in_the_engine("state"):
            fabric.save(out / "fabric.ckpt", {"model": model, "optimizer": optimizer})
        fabric.backward(model(ROWS.to(fabric.device)).sum())
        assert fabric.clip_gradients(model, optimizer, max_norm=0.01) > 0.01


def use_lightning(nvme, out):
    import lightning

    use_fabric(lightning, nvme, out)
    use_the_trainer(lightning, nvme, out)


def test_lightning_matches_or_raises(nvme, scratch):
    if find_spec("lightning") is None:
        pytest.skip("could not import 'lightning'")
    launched(1, use_lightning, nvme, scratch)


def fit_beside_another_rank():
    import lightning

    model = network()
    engine = overspill.offload(model, device="cpu")
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(model, overspill.AdamW(model.parameters()))
    fabric.backward(model(ROWS).sum())
    with pytest.raises(overspill.UsageError, match="DistributedSampler"):
        optimizer.step()
    fabric.backward(model(ROWS[engine.rank :: 2]).sum())
    optimizer.step()


def test_ranks_that_lightning_gives_the_same_batches_are_refused():
    if find_spec("lightning") is None:
        pytest.skip("could not import 'lightning'")
    launched(2, fit_beside_another_rank)
