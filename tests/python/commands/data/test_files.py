"""Text and settings as people save them."""

import json
from pathlib import Path

import pytest

import overspill
from commands.runs.test_train_command import metrics
from overspill._library.settings import read_machine, read_settings
from overspill._support.text_files import open_text
from places import ROOT
from processes import succeed
from twins import Stack

DEEPSPEED = ROOT / "tests/fixtures/deepspeed.json"
ON = {"shared_parameters": {"enabled": True}}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32", *ENCODINGS])
@pytest.mark.parametrize(
    "text",
    ["“Καλή μέρα”, είπε σε όλους.", "x" * 4095 + "é", "+ADw- ~{a~} é"],
    ids=["Greek", "late", "escapes"],
)
def test_text_is_read_whatever_it_starts_with(text, encoding, scratch):
    (scratch / "a.txt").write_text(text, encoding)
    with open_text(scratch / "a.txt") as file:
        assert file.read() == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_settings_and_machines_in_any_encoding_and_case(encoding, scratch):
    (scratch / "s.json").write_text('{"Stage": 2,\r\n\r\n"NVME_DIRS": "é"}', encoding)
    config, _ = read_settings(scratch / "s.json")
    assert (config.stage, config.nvme_dirs) == (2, [Path("é")])
    original = ROOT / "machines/8xh100.json"
    (scratch / "m.json").write_text(original.read_text().upper(), encoding)
    assert (
        read_machine(scratch / "m.json").to_json().lower()
        == read_machine(original).to_json().lower()
    )


def test_a_deepspeed_file_is_translated_with_a_verdict_on_every_key(scratch, capsys, monkeypatch):
    config = overspill.Config.from_deepspeed(DEEPSPEED)
    assert config == {"stage": 3, "weights": "host", "optimizer": "nvme", "nvme_dirs": ["scratch"]}
    verdicts = dict(line.split(": ")[:2] for line in capsys.readouterr().err.splitlines())
    assert len(verdicts) == 30
    assert [key for key in verdicts if verdicts[key] == "refused"] == ['"autotuning.enabled"']
    assert verdicts['"zero_optimization.aio.block_size"'] == "not needed here"
    monkeypatch.chdir(scratch)
    assert overspill.offload(Stack(), **config).plan.optimizer_bytes["nvme"] > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fp16": {"enabled": True}}, "'fp16.enabled' is refused: fp16 is not supported"),
        ({"optimizer": {"type": "Lamb"}}, "'optimizer.type' is refused"),
        ({"compression_training": {"weight_quantization": ON}}, "never quantises"),
        ({"compression_training": {"activation_quantization": ON}}, "never quantises"),
        ({"compression_training": {"sparse_pruning": ON}}, "never quantises or prunes"),
        ({"compression_training": {"layer_reduction": {"enabled": True}}}, "no layer is left out"),
        ({"quantize_training": {"enabled": True}}, "never quantises"),
        ({"weight_quantization": {"post_init_quant": {"fc": {"num_bits": 4}}}}, "frozen base"),
        ({"zero_optimization": {"stage": 4}}, "4 for 'zero_optimization.stage'"),
        ({"gradient_clipping": "1,0"}, "for 'gradient_clipping'"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(change, cause, scratch):
    (scratch / "ds.json").write_text(json.dumps(json.loads(DEEPSPEED.read_text()) | change))
    with pytest.raises(overspill.ConfigError, match=rf"ds\.json.*{cause}"):
        overspill.Config.from_deepspeed(scratch / "ds.json")


def test_compression_that_is_off_stops_nothing(scratch):
    off = {"shared_parameters": {"enabled": False, "fp16_mixed_quantize": {"enabled": True}}}
    (scratch / "ds.json").write_text(json.dumps({"compression_training": {"row_pruning": off}}))
    assert read_settings(scratch / "ds.json")[0].stage is None


def test_train_takes_its_recipe_from_a_deepspeed_file(tiny, text, scratch):
    words = ["train", "--model", tiny, "--data", text, "--seq-len", 32, "--steps", 3]
    words += ["--nvme-dirs", scratch]
    succeed(*words, "--out", scratch / "file", "--config", DEEPSPEED)
    flags = "--batch-size 2 --accumulate 2 --lr 3e-3 --eps 1e-6 --max-grad-norm 0.5 --dtype fp32"
    succeed(*words, "--out", scratch / "flags", *flags.split())
    by_file, by_flags = ([row["loss"] for row in metrics(scratch / n)] for n in ("file", "flags"))
    assert by_file == pytest.approx(by_flags, rel=1e-6)
