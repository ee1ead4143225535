"""`overspill plan`, `probe` and `compare`, and the report and the trace."""

import itertools
import json
import re

import pytest
from torch import nn

import overspill
from overspill import _core
from overspill._commands.cli.arguments import parse
from overspill._commands.planning.machine import job_and_machine
from overspill._commands.planning.workload import Workload
from places import ROOT
from processes import GPUS, command, succeed
from twins import Stack, llama_config

H100 = ROOT / "machines/8xh100.json"
GB = 1e9


def job(name, machine=H100):
    return ["--model", ROOT / "models" / name, "--machine", machine, "--seq-len", 4096]


def plan(*words):
    return json.loads(succeed("plan", *words, "--json").out)


def machine_with(scratch, **changes):
    (scratch / "machine.json").write_text(json.dumps(json.loads(H100.read_text()) | changes))
    return scratch / "machine.json"


def test_70b_on_eight_gpus(scratch):
    text = succeed("plan", *job("llama-70b"), "--optimizer", "host").out
    assert all(part in text for part in ("above 282 GB", "above 141 GB", "706 GB", "Predicted"))
    assert "Activations kept for backward: 5.37 GB on each device" in text
    result = plan(*job("llama-70b", machine_with(scratch, host_memory="256GB")))
    count = result["parameters"]
    assert (result["fits"], result["stage"]) == (True, 3)
    assert result["state_bytes"]["device"] >= 4 * count / 8
    assert result["total_bytes"]["host"] < 256 * GB < result["state_bytes"]["nvme"]
    assert [row["textbook_bytes"] / count for row in result["stages"]] == [16, 5.5, 3.75, 2]
    assert [row["bytes"] / count for row in result["stages"]] == [14, 5.25, 3.5, 1.75]
    assert (
        result["compute_seconds"] < result["step_seconds_without_clipping"] < result["step_seconds"]
    )


def test_7b_gets_stage_1_and_no_offload():
    result = plan(*job("llama-7b"))
    assert (result["stage"], result["state_bytes"]["host"], result["bottleneck"]) == (
        1,
        0,
        "compute",
    )


@pytest.mark.parametrize(
    ("ram", "flags", "most"),
    [
        ("1TiB", "--batch-size 2", 1.10),
        ("256GiB", "--moments int8", 1.15),
        ("1TiB", "--weights nvme --accumulate 16", 1.06),
        pytest.param("1TiB", "--seq-len 65536", 1.10, marks=pytest.mark.slow),
        pytest.param("512GiB", "--moments bf16", 1.15, marks=pytest.mark.slow),
        pytest.param("256GiB", "--accumulate 16", 1.25, marks=pytest.mark.slow),
    ],
)
def test_70b_hides_most_of_a_clipped_update(ram, flags, most, scratch):
    result = plan(*job("llama-70b", machine_with(scratch, host_memory=ram)), *flags.split())
    assert result["step_seconds"] <= most * result["compute_seconds"]
    assert (result["lockstep"] > 1) == ("--accumulate" in flags)


def test_the_readme_has_what_its_own_command_prints():
    result = plan(*job("llama-70b"))
    slowdown = result["step_seconds"] / result["compute_seconds"]
    said = f"{result['tokens_per_second']:,.0f} tokens a second, or {slowdown:.2f} times"
    assert said in (ROOT / "README.md").read_text() and slowdown <= 1.25


def test_a_larger_gpu_never_fits_less(scratch):
    """Whether the experts are grouped must depend on the room that the activations leave."""
    config = json.loads((ROOT / "models/glm5-20-layers/config.json").read_text())
    (scratch / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    fitting = []
    for gigabytes in range(20, 260, 20):
        machine = machine_with(scratch, device_memory=gigabytes * GB, host_memory="2TiB")
        words = ["plan", "--model", scratch, "--machine", machine, "--seq-len", 16384]
        sized, machine = job_and_machine(parse([str(word) for word in words]))
        workload = Workload(sized)
        fitting.append(_core.fits(workload.spec, workload.given_to(sized.config), machine, 8))
    assert fitting == sorted(fitting) and fitting[3] and not fitting[0]


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (job("llama-70b"), ["--weights", "host", "--gradients", "host"]),
        (job("llama-7b", ROOT / "machines/4x4090.json"), ["--stage", 2]),
    ],
    ids=["70b", "7b"],
)
def test_auto_does_not_lose_to_flags(words, flags):
    assert plan(*words)["step_seconds"] <= 1.03 * plan(*words, *flags)["step_seconds"]


def test_plan_gives_tokens_a_second_for_the_flags_or_the_hints(scratch):
    words = [*job("llama-382m")[:-1], 512, "--batch-size", 2]
    result = plan(*words, "--accumulate", 3)
    assert result["tokens_per_second"] == pytest.approx(8 * 3 * 1024 / result["step_seconds"])
    (scratch / "hints.json").write_text(json.dumps({"tokens": 2048, "accumulate": 6}))
    words += ["--config", scratch / "hints.json"]
    # Larger products run a little faster.
    assert 3.75 < plan(*words)["compute_seconds"] / result["compute_seconds"] <= 4
    text = succeed("plan", *words, "--accumulate", 3, "--tokens", 100).out
    assert "predict for 3 x 100." in text and "tokens a second" in text


@pytest.mark.parametrize("clip", [0, 1])
@pytest.mark.parametrize("rates", ["nominal", "from a file"])
def test_train_makes_the_plan_that_plan_prints(rates, clip, text, scratch):
    llama_config(hidden_size=192, intermediate_size=512, num_hidden_layers=8).save_pretrained(
        scratch
    )
    words = ["--model", scratch, "--seq-len", 32, "--accumulate", 2, "--max-grad-norm", clip]
    words += ["--device-memory", "30MB", "--host-memory", "200MB", "--dtype", "fp32"]
    if rates == "from a file":
        slow = {"gpus": min(1, GPUS), "device_tflops": 0.3, "adam_parameters_per_second": 1e8}
        words += ["--machine", machine_with(scratch, nvme_capacity=0, **slow)]
    planned = plan(*words)
    assert planned["state_bytes"]["host"] > 0 and planned["state_bytes"]["device"] > 0
    run = ["--data", text, "--out", scratch / "out", "--steps", 1, "--random-init"]
    said = succeed("train", *words, *run).err
    assert f"stage {planned['stage']}, " in said
    table = succeed("plan", *words).out
    for tier in ("device", "host"):
        rows = [re.search(rf"^(?:each )? *{tier}  .*", t, re.M)[0] for t in (said, table)]
        ours, theirs = (row.split(tier)[1].split() for row in rows)
        assert ours == theirs


def test_70b_takes_a_long_sequence_by_moving_its_activations(scratch):
    config = json.loads((ROOT / "models/llama-70b/config.json").read_text())
    (scratch / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    words = ["--model", scratch, "--machine", H100, "--seq-len", 32768]
    result = plan(*words)
    kept = result["kept_activation_bytes"]
    assert result["step_seconds"] <= 1.25 * result["compute_seconds"]
    assert kept["host"] > 0 and kept["device"] + (kept["host"] + kept["nvme"]) / 8 == 80 * 2**29
    assert result["pytorch_bytes"]["activations"] + result["total_bytes"]["device"] < 80 * GB
    refused = command("plan", *words, "--activations", "device", "--slice-tokens", 32768, "--json")
    assert refused.status == 2
    assert json.loads(refused.out)["longest_sequence"] < 32768 < result["longest_sequence"]


def test_plan_names_the_longest_sequence_and_the_largest_batch_that_fit(scratch):
    llama_config(max_position_embeddings=10**7).save_pretrained(scratch)
    small = machine_with(scratch, gpus=1, device_memory="2GB", nvme_capacity=0)

    def run(length, rows, *more):
        words = ["--model", scratch, "--machine", small, "--seq-len", length, "--batch-size", rows]
        return command("plan", *words, *more)

    result = json.loads(run(64, 3, "--json").out)
    length, rows = result["longest_sequence"], result["largest_batch"]
    assert f"{rows:,}.\n" in run(64, 3, "--device-memory", "100MB").out
    assert run(length, 3).status == run(64, rows).status == 0
    too_long, too_many = run(length + 1, 3), run(64, rows + 1)
    assert too_long.status == too_many.status == 2
    assert f"at --batch-size 3: {length:,} tokens.\n" in too_long.out
    assert f"at --seq-len 64: {rows:,}.\n" in too_many.out


def test_what_does_not_fit_exits_with_2_and_says_what_is_short(scratch):
    small = machine_with(scratch, host_memory="100GB", nvme_capacity=0)
    result = command("plan", *job("llama-70b", small), "--json")
    assert (result.status, json.loads(result.out)["fits"]) == (2, False)
    assert "host tier needs" in result.err and "short by" in result.err
    result = command("plan", *job("llama-70b"), "--batch-size", 96)
    assert result.status == 2 and "No stage or offload will help, since activations" in result.err


@pytest.mark.parametrize(
    ("key", "value"), [("hidden_size", "wide"), ("num_hidden_layers", -1), ("host_memory", "much")]
)
def test_a_malformed_file_is_refused_with_the_key(key, value, scratch):
    config = json.loads((ROOT / "models/llama-7b/config.json").read_text())
    (scratch / "config.json").write_text(json.dumps(config | {key: value}))
    machine = machine_with(scratch, **{key: value} if key not in config else {})
    result = command("plan", "--model", scratch, "--machine", machine)
    assert result.status == 2 and key in result.err, result.err


def test_a_simulated_comparison_has_a_predicted_baseline_and_a_chart(scratch):
    text = succeed("compare", *job("llama-3b"), "--device-memory", "5GB", "--out", scratch).out
    result = json.loads((scratch / "compare.json").read_text())
    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows) == ["none", "optimizer-host", "all-host", "weights-nvme", "all-nvme", "auto"]
    assert [row["fits"] for row in rows.values()] == [False, *[True] * 5]
    assert all(row["simulated"] for row in rows.values()) and "Nothing here was measured" in text
    assert (
        rows["none"]["slowdown"] == 1 < rows["all-host"]["slowdown"] < rows["all-nvme"]["slowdown"]
    )
    assert rows["auto"]["slowdown"] <= 1.03 * rows["optimizer-host"]["slowdown"]
    assert list(result["curves"]["slowdown"]) == list(rows)[1:] and "\nauto " in text
    curve = result["curves"]["slowdown"]["all-nvme"]
    assert curve == sorted(curve, reverse=True)
    assert (scratch / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_a_comparison_shows_offloaded_weights_with_lockstep_and_without(scratch):
    words = [*job("llama-3b")[:-1], 1024, "--accumulate", 4]
    result = json.loads(succeed("compare", *words, "--json").out)
    rows = {row["name"]: row for row in result["rows"]}
    together, in_order = rows["weights-nvme"], rows["weights-nvme-in-order"]
    assert (together["lockstep"], in_order["lockstep"]) == (4, 1)
    assert together["slowdown"] < in_order["slowdown"]
    assert all((row["lockstep"] > 1) == (f"{name}-in-order" in rows) for name, row in rows.items())


def test_a_measured_comparison_trains_alike_at_each_placement_that_can_run(tiny):
    words = ["--model", tiny, "--seq-len", 16, "--steps", 1, "--json"]
    rows = json.loads(succeed("compare", *words).out)["rows"]
    assert [row["fits"] for row in rows] == [True, True, True, False, False, True]
    assert "--nvme-dirs" in rows[-2]["problem"]
    assert not any(row["simulated"] for row in rows)
    assert [row["loss"] for row in rows[:3]] == pytest.approx([rows[0]["loss"]] * 3, rel=1e-2)
    assert rows[0]["total_bytes"]["host"] < rows[1]["total_bytes"]["host"]


def test_probe_writes_a_machine_file_that_plan_takes(tiny, scratch):
    result = succeed("probe", "--nvme-dirs", scratch, "--json")
    for name in ("io_uring", "direct I/O", "lock limit", "cgroups", "huge pages", "NUMA", "drive"):
        assert name in result.err
    (scratch / "here.json").write_text(result.out)
    figures = plan("--model", tiny, "--machine", scratch / "here.json", "--optimizer", "nvme")
    assert figures["nvme_written_bytes_per_day"] > 0


def test_the_trace_has_a_row_for_each_lane_and_keeps_names_as_text(nvme, scratch):
    name = '"},\\ <b>'
    model = nn.ModuleDict({name: Stack()})
    engine = overspill.offload(model, **nvme)
    optimizer = overspill.AdamW(model.parameters())
    assert "nothing to report" in engine.report()
    with engine.trace(scratch / "trace.json"):
        for _ in range(3):
            optimizer.backward_and_step(model[name]())
    events = json.loads((scratch / "trace.json").read_text())["traceEvents"]
    rows = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    spans = {row: [e for e in events if e["ph"] == "X" and e["tid"] == rows[row]] for row in rows}
    assert all(spans[row] for row in ("disk", "host update", "copies up", "trainer", "stalls"))
    assert spans["trainer"][0]["name"] == f"{name}.blocks.0: weights"
    for first, second in itertools.pairwise(spans["disk"]):
        assert first["ts"] + first["dur"] <= second["ts"] + 1e-4
    assert "mean of 2" in engine.report() and "disk" in engine.report(H100)
