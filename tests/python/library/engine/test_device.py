"""Which device a job gets. PyTorch's GPUs are mocks here."""

from unittest import mock

import pytest
import torch
import transformers

import delays
import overspill
from overspill import _core
from overspill.transformers import Trainer
from processes import GPUS, in_processes
from twins import Stack, llama


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1", torch.device("cuda", 1)], ids=repr)
def test_cuda_without_a_gpu_says_why(device):
    with pytest.raises(
        overspill.ConfigError, match=rf"device={device} cannot be used: PyTorch .*device=cpu"
    ):
        overspill.offload(Stack(), device=device)


@pytest.mark.parametrize(
    ("current", "settings", "expected"),
    [
        (3, {}, "cuda:3"),
        (3, {"device": "cuda"}, "cuda:3"),
        (3, {"device": torch.device("cuda")}, "cuda:3"),
        (3, {"device": "cuda:0"}, "cuda:0"),
        (0, {"device": torch.device("cuda", 1)}, "cuda:1"),
        (0, {}, "cuda"),
    ],
)
def test_the_engine_gets_pytorchs_gpu_with_its_cache_emptied(current, settings, expected):
    seen = []

    def open_engine(model, config, world):
        seen.append(config.device)
        raise InterruptedError

    cuda = {
        "is_available": lambda: True,
        "current_device": lambda: current,
        "empty_cache": lambda: seen.append("emptied"),
        "get_device_properties": lambda gpu: mock.Mock(total_memory=80 << 30),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(_core, "Engine", open_engine),
        pytest.raises(InterruptedError),
    ):
        overspill.offload(Stack(), **settings)
    assert seen == ["emptied", expected]


@pytest.mark.parametrize(
    ("cuda", "message"),
    [(None, "built without CUDA. Install"), ("13.0", r"too old \(found 12020\).*update the")],
)
def test_a_gpu_that_pytorch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(
    cuda, message, monkeypatch
):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found 12020).")
    monkeypatch.setattr(_core, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=too_old))
    with pytest.raises(overspill.ConfigError, match=rf"This machine's GPU.*{message}.*device=cpu"):
        overspill.offload(Stack())
    for cpu in ("cpu", torch.device("cpu"), torch.device("cpu", 0)):
        assert overspill.offload(Stack(), device=cpu).device.type == "cpu"


def build_trainers_beside_an_unusable_gpu(out):
    with mock.patch.dict("os.environ", WORLD_SIZE="1", LOCAL_RANK="-1"):
        _core.has_gpu = lambda: True
        with pytest.raises(overspill.ConfigError, match="This machine's GPU"):
            Trainer(llama(), transformers.TrainingArguments(out))
        arguments = transformers.TrainingArguments(out, use_cpu=True)
    assert Trainer(llama(), arguments).engine.device.type == "cpu"


@pytest.mark.skipif(GPUS > 0, reason="this machine's GPU can be used")
def test_the_trainer_takes_the_cpu_beside_a_gpu_only_when_asked(scratch):
    in_processes(1, build_trainers_beside_an_unusable_gpu, scratch)


def test_the_tests_can_hold_up_the_trainers_stream_in_both_passes():
    sleep = mock.Mock()
    cuda = {"device_count": lambda: 1, "is_initialized": lambda: True, "_sleep": sleep}
    try:
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.dict("os.environ", OVERSPILL_TEST_TRAINER_DELAY_US="2"),
        ):
            delays.delay_the_trainer()
            loss = Stack(blocks=2)()
            assert sleep.call_args_list == [mock.call(3000)] * 6
            loss.backward()
            assert sleep.call_count == 9
    finally:
        delays.delay_the_trainer()


def test_a_long_wait_for_host_memory_shows_progress(capsys, monkeypatch):
    overspill.offload(Stack(), optimizer="host").close()
    assert "pinning" not in capsys.readouterr().err
    monkeypatch.setattr("overspill._support.progress._SECONDS_WORTH_A_BAR", 0)
    overspill.offload(Stack(), optimizer="host").close()
    assert "pinning memory 100/100" in capsys.readouterr().err
