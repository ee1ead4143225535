"""diffusers' models."""

import pytest
import torch
from torch import nn

import overspill
from exporting import export_both_ways, trained


def test_a_diffusers_model_reloads(scratch):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DModel(
        8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
    )
    model.save_pretrained(scratch / "live", max_shard_size="20KB")
    images = torch.randn(2, 3, 8, 8)
    with trained(model, lambda m: m(images.to(m.device), 3).sample.square().mean()) as engine:
        out = export_both_ways(engine, scratch)
        loaded = diffusers.AutoModel.from_pretrained(str(out))
        expected = model.eval()(images.to(engine.device), 3).sample.cpu()
        torch.testing.assert_close(loaded(images, 3).sample, expected)
        model.conv_out = nn.Conv2d(8, 5, 1)
        with pytest.raises(overspill.ConfigError, match=r"'conv_out.bias' is \[5\]"):
            engine.export(scratch / "live")
