"""Each placement's step beside the planner's prediction for this machine, and beside FSDP2's."""

import itertools
import json
import os

import pytest

from harness import PLACEMENTS, ROOT, contend
from processes import GPUS, command, succeed

RANKS = GPUS or 1
TOKENS = 2048 if GPUS else 256
TABLE = "Steps"
#: The probe times one large matrix product, and a model reaches about half of that rate.
WORST_FACTOR = 3
#: So that a slow drive does not look like a hang.
LONGEST_STEP = 8
#: Ends a contender while its output can still be shown.
PATIENCE = 0.9 * float(os.environ.get("OVERSPILL_CHECK_PATIENCE", 150))
#: The optimizer's home, and the settings `update` and `write_moments`.
ROUTES = list(itertools.product(["host", "nvme"], ["host", "device"], ["forward", "backward"]))


def flags_of(directory):
    return ["--model", directory, "--machine", f"{directory}/machine.json", "--seq-len", TOKENS]


def predictions(directory):
    """Of the placements that fit."""
    result = command("compare", *flags_of(directory), "--json")
    assert result.status in (0, 2), result.err
    rows = [] if result.status else json.loads(result.out)["rows"]
    return {row["name"]: row["step_seconds"] for row in rows if row["fits"]}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """As many blocks of llama-3b as every placement has room and time for."""
    directory = tmp_path_factory.mktemp("timings")
    probed = succeed("probe", "--nvme-dirs", directory, "--json")
    print(probed.err, probed.out)
    (directory / "machine.json").write_text(probed.out)
    config = json.loads((ROOT / "models/llama-3b/config.json").read_text())
    if not GPUS:
        config |= {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 8192}
    for blocks in (28, 14, 7, 2) if GPUS else (2,):
        (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))
        predicted = predictions(directory)
        if predicted.keys() >= PLACEMENTS.keys() and max(predicted.values()) <= LONGEST_STEP:
            break
    job = {"model": str(directory), "dtype": "bfloat16" if GPUS else "float32", "tokens": TOKENS}
    return job | {"random": True, "recompute": True}, blocks, predicted


@pytest.fixture(scope="module")
def earlier_losses():
    return []


def figures(name, blocks, result):
    sizes = {
        "step, s": f"{result['seconds']:.3g}",
        "resident, GB": f"{result['resident'] / 1e9:.3g}",
    }
    return {"placement": name, "blocks": blocks, "last loss": f"{result['losses'][-1]:.3f}"} | sizes


@pytest.fixture
def time_beside(prepared, earlier_losses, record_property):
    job, blocks, _ = prepared

    def time(name, settings, predicted):
        hints = {"machine": f"{job['model']}/machine.json", "tokens": TOKENS}
        settings = settings | hints | {"nvme_dirs": [job["model"]]}
        result = contend(RANKS, PATIENCE, trainer="overspill", settings=settings, **job)
        print(result["report"])
        factor = result["seconds"] / predicted
        beside = {"predicted, s": f"{predicted:.3g}", "measured / predicted": f"{factor:.2f}"}
        record_property(TABLE, figures(name, blocks, result) | beside)
        earlier_losses.append(result["losses"])
        assert result["losses"] == pytest.approx(earlier_losses[0], rel=0.05, abs=0.05)
        if GPUS:  # A rehearsal's steps are mostly overhead.
            assert 1 / WORST_FACTOR < factor < WORST_FACTOR

    return time


@pytest.mark.parametrize("name", PLACEMENTS if GPUS else ["all-nvme"])
def test_a_step_takes_about_as_long_as_predicted(name, prepared, time_beside):
    *_, predicted = prepared
    assert name in predicted, "Not even two blocks fit. Free some memory, or move --scratch."
    weights, optimizer = PLACEMENTS[name]
    time_beside(name, {"weights": weights, "optimizer": optimizer}, predicted[name])


@pytest.mark.parametrize(("home", "update", "moments"), ROUTES if GPUS else ROUTES[-1:])
def test_a_route_takes_about_as_long_as_predicted(home, update, moments, prepared, time_beside):
    settings = {"optimizer": home, "update": update, "write_moments": moments}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    plan = json.loads(succeed("plan", *flags_of(prepared[0]["model"]), *flags, "--json").out)
    name = f"optimizer-{home}, update={update}, write_moments={moments}"
    time_beside(name, settings, plan["step_seconds"])


def test_lockstep_gives_the_same_losses_with_fewer_reads(prepared, record_property):
    job, blocks, _ = prepared
    hints = {"machine": f"{job['model']}/machine.json", "tokens": TOKENS, "accumulate": 4}
    settings = hints | {"weights": "nvme", "optimizer": "host", "nvme_dirs": [job["model"]]}
    job = job | {"trainer": "overspill", "accumulate": 4, "warm_up": 1, "steps": 2}
    results = {}
    for count in (1, 4):
        result = contend(RANKS, PATIENCE / 2, settings=settings | {"lockstep": count}, **job)
        name = f"weights-nvme, 4 micro-batches, lockstep={count}"
        record_property(TABLE, figures(name, blocks, result))
        results[count] = result
    assert results[4]["losses"] == pytest.approx(results[1]["losses"], rel=0.05, abs=0.05)
    assert results[4]["read"] <= results[1]["read"] / 2


def test_fsdp2_starts_from_the_same_loss(prepared, earlier_losses, record_property):
    job, blocks, _ = prepared
    try:
        result = contend(RANKS, PATIENCE, trainer="fsdp2", **job)
    except RuntimeError as error:
        record_property(TABLE, {"placement": "FSDP2 failed, which is no fault of Overspill's"})
        pytest.skip(str(error))
    record_property(TABLE, figures("FSDP2, CPU offload", blocks, result))
    # Later ones part, since FSDP2 has no fp32 master here. On a CPU the random weights differ.
    for losses in earlier_losses:
        assert result["losses"][0] == pytest.approx(losses[0], rel=1e-3 if GPUS else 0.05)
