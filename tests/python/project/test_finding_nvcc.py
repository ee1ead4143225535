"""A build lacks CUDA only if it was told to, or if the machine has no GPU."""

import os
import shutil
import subprocess

import pytest

from overspill import _core
from places import ROOT

SCRIPT = ROOT / "cmake/find_nvcc.cmake"
NEW = "echo 'Cuda compilation tools, release 12.8, V12.8.93'"
REFUSAL = "echo 'host_config.h:143:2: error: unsupported GNU version' >&2; exit 1"

#: By the cause that the message must give. None is a program that does not exist.
BROKEN = {
    "nvcc did not run": None,
    "nvcc is of CUDA 12.0": NEW.replace("12.8", "12.0"),
    "unsupported GNU version). CUDAHOSTCXX": f'[ "$1" = --version ] && {NEW} && exit; {REFUSAL}',
}

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def configure(folder, setting, nvcc, *, gpu, on_path=False):
    """Returns whether the build would go on, and what it said."""
    listing = "echo 'GPU 0: NVIDIA GeForce RTX 4090'" if gpu else "exit 1"
    for name, script in {"nvcc": nvcc, "nvidia-smi": listing}.items():
        if script:
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}"}
    variables["CUDACXX"] = "" if on_path else str(folder / "nvcc")
    words = ["cmake", f"-DOVERSPILL_CUDA={setting}", "-P", SCRIPT]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode == 0, " ".join(done.stderr.split())


@pytest.mark.parametrize("cause", BROKEN)
@pytest.mark.parametrize(("setting", "gpu"), [("AUTO", True), ("ON", False)])
def test_a_build_that_needs_cuda_stops_with_the_cause(cause, setting, gpu, tmp_path):
    goes_on, said = configure(tmp_path, setting, BROKEN[cause], gpu=gpu)
    assert not goes_on
    assert cause in said
    assert "scripts/wheel" in said


@pytest.mark.skipif(_core.has_gpu(), reason="this machine has a GPU")
def test_without_a_gpu_it_goes_on_and_says_why_it_has_no_cuda(tmp_path):
    goes_on, said = configure(tmp_path, "AUTO", None, gpu=False)
    assert goes_on
    assert "CPU only" in said
    assert "nvcc did not run" in said


def test_it_can_be_told_to_go_without(tmp_path):
    assert configure(tmp_path, "OFF", None, gpu=True) == (True, "")


@pytest.mark.parametrize("on_path", [False, True])
def test_nvcc_is_all_that_it_needs(on_path, tmp_path):
    assert configure(tmp_path, "AUTO", NEW, gpu=True, on_path=on_path) == (True, "")
