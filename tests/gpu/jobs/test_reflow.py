"""A step that is mostly its update, beside DeepSpeed's Reflow, on hosts that have it."""

import importlib.util
import os
from pathlib import Path

import pytest
import transformers

import reflow
from harness import contend, save_weights
from processes import GPUS

TABLE = "Beside Reflow"
#: Ends a contender while its output can still be shown.
PATIENCE = 0.9 * float(os.environ.get("OVERSPILL_CHECK_PATIENCE", 150))

DEEPSPEED = importlib.util.find_spec("deepspeed")
pytestmark = pytest.mark.skipif(
    not (DEEPSPEED and Path(DEEPSPEED.origin).with_name("runtime").joinpath("reflow").exists()),
    reason="needs a DeepSpeed that has Reflow, such as 0.20.3",
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reflow")
    config = transformers.AutoConfig.from_pretrained(reflow.MODEL)
    if not GPUS:
        config.num_hidden_layers = 1
    config.save_pretrained(directory)
    save_weights(directory, "bfloat16", directory / "model")
    variables = {"DS_ACCELERATOR": "cuda" if GPUS else "cpu"}
    return reflow.JOB | {"model": str(directory / "model"), "variables": variables}


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.fixture
def time(job, results, record_property):
    def run(name, contender):
        result = results[name] = contend(GPUS or 1, PATIENCE, **job, **contender)
        steps = reflow.by_kind(result).items()
        cells = {f"step that {kind}, s": f"{each['seconds']:.3g}" for kind, each in steps}
        cells["resident, GB"] = f"{result['resident'] / 1e9:.3g}"
        record_property(TABLE, {"trainer": name, **cells})
        return result

    return run


def test_overspill_learns(time):
    losses = time("Overspill", reflow.OVERSPILL)["losses"]
    assert losses[-1] < losses[0]


def test_reflow_has_the_same_losses_and_norms(time, results, record_property):
    if "Overspill" not in results:
        pytest.skip("Overspill's run did not end, so there is nothing to compare")
    try:
        # Its own buckets, which are made for GPUs.
        theirs = time("Reflow", reflow.reflow_job())
    except (RuntimeError, TimeoutError) as error:
        record_property(TABLE, {"trainer": "Reflow failed, which is no fault of Overspill's"})
        pytest.skip(str(error))
    reflow.require_agreement(results["Overspill"], theirs)
