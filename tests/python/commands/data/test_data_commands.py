"""What the data and its flags do to a whole run of `overspill train`."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from overspill._commands.cli import main
from overspill._commands.data.layouts import IGNORED
from overspill._commands.steps import loop
from places import ROOT
from training_data import chat, write_rows
from twins import llama

OLD_RUNS = ROOT / "tests/fixtures/data-runs-0.2.0"
ESCAPES = "\x1b[2J\x9b2J"


@pytest.fixture
def train(tiny, scratch, monkeypatch):
    monkeypatch.chdir(scratch)
    return lambda flags: main(["train", "--model", str(tiny), "--device", "cpu", *flags.split()])


def test_exports_stop_at_the_end_of_turn_of_a_given_template(train, tiny, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    template, tokenizer.chat_template = tokenizer.chat_template.replace("<end>", "<over>"), None
    tokenizer.add_tokens(["<over>"])
    tokenizer.save_pretrained("base")
    llama(num_hidden_layers=1, vocab_size=258, eos_token_id=256).save_pretrained("base")
    write_rows(Path("rows.jsonl"), [{"ask": "hello", "reply": "yes"}] * 4)
    flags = "--model base --data rows.jsonl --out out --lr 0.01"
    first = f"{flags} --columns question=ask answer=reply --steps 20 --save-every 20"
    Path("own.jinja").write_text("No template.")
    assert train(f"{first} --chat-template own.jinja") == 2
    assert "does not print a user's message" in capsys.readouterr().err
    Path("own.jinja").write_text(template)
    assert train(f"{first} --chat-template own.jinja") == 0
    Path("own.jinja").unlink()
    assert train(f"{flags} --resume --steps 21") == 0
    assert train(f"{flags} --resume --steps 22 --chat-template own.jinja") == 0
    assert main(["export", "out", "exported"]) == 0
    for folder in ("out/model", "exported"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        asked = tokenizer.apply_chat_template(
            chat("hello")["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        said = tokenizer.decode(model.generate(**asked, max_new_tokens=9)[0])
        assert said == "user: hello<over>assistant: yes<over>"
        assert model.generation_config.eos_token_id == [256, 257]


@pytest.mark.parametrize(
    ("name", "data", "kept"), [("rows", "rows.jsonl", 21), ("text", "text.json", 8)]
)
def test_a_run_of_release_2_keeps_its_sequences(name, data, kept, train, monkeypatch, capsys):
    """went-on.json has what that release did in the next ten steps."""
    shutil.copytree(OLD_RUNS, ".", dirs_exist_ok=True)
    seen, take_step = [], loop.take_step
    monkeypatch.setattr(
        loop, "take_step", lambda *given: seen.extend(given[3]) or take_step(*given)
    )
    for steps in (4, 12):
        assert train(f"--model base --data {data} --out {name}-run --resume --steps {steps}") == 0
        assert f"{kept} of the rows are read as release 0.2.0" in capsys.readouterr().err
    went_on = json.loads(Path("went-on.json").read_text())[name]
    decode = transformers.AutoTokenizer.from_pretrained("base").decode
    assert [decode(row) for batch in seen for row in batch.inputs] == went_on["inputs"]
    assert [decode(batch.targets[batch.targets != IGNORED]) for batch in seen] == went_on["targets"]
    rows = map(json.loads, Path(f"{name}-run/metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row]
    assert losses == pytest.approx(went_on["losses"], rel=1e-5)


def test_names_from_files_reach_the_terminal_as_text(train, monkeypatch, capsys):
    write_rows(Path("column.jsonl"), [{ESCAPES: "b"}])
    Path("folder").mkdir()
    write_rows(Path(f"folder/{ESCAPES}.jsonl"), [{"text": "Some text."}])
    Path("key.json").write_text(json.dumps({ESCAPES: 1}))
    Path("deepspeed.json").write_text(json.dumps({"fp16": {"enabled": True}, ESCAPES: 1}))
    monkeypatch.setenv("OVERSPILL_TRACEBACK", "1")
    for flags, status in (
        ("--data column.jsonl", 2),
        ("--config key.json", 2),
        ("--config deepspeed.json", 2),
        ("--eval-data folder", 0),  # A warning names the file that is in both.
    ):
        assert train(f"--data folder --out out --steps 1 {flags}") == status
        said = "".join(capsys.readouterr())
        assert "\\x9b2" in said and not {"\x1b", "\x9b"} & set(said), flags


@pytest.mark.parametrize(
    "text",
    [
        "# Mine\ncompute_environment: LOCAL_MACHINE\nnum_processes: 8\n",
        "deepspeed_config:\n  zero_stage: 2\n",
        json.dumps({"distributed_type": "FSDP", "fp16": False}, indent=2),
    ],
)
def test_accelerates_file_is_refused_by_its_name(text, train, capsys):
    Path("job.yaml").write_text(text)
    assert train(f"--data {write_rows(Path('a.jsonl'), [])} --out out --config job.yaml") == 2
    assert "accelerate's launcher" in capsys.readouterr().err


def test_a_scheduler_that_train_lacks_is_not_replaced_unasked(train, text, capsys):
    Path("job.json").write_text(json.dumps({"scheduler": {"type": "OneCycle"}}))
    flags = f"--data {text.name} --out out --steps 1 --seq-len 16 --config job.json"
    assert train(flags) == 2
    assert "has the scheduler OneCycle" in capsys.readouterr().err
    assert train(f"{flags} --schedule cosine") == 0


def test_a_resume_checks_the_tokenizer_that_it_takes_from_a_checkpoint(train, tiny, text, capsys):
    shutil.copytree(tiny, "base")
    flags = f"--model base --data {text.name} --out out --seq-len 16 --save-every 1"
    assert train(f"{flags} --steps 1") == 0
    for file in Path("base").glob("tokenizer*"):
        file.unlink()
    assert train(f"{flags} --steps 2 --resume") == 0
    for file in Path("out").glob("checkpoints/*/tokenizer/chat_template.jinja"):
        file.write_text(file.read_text().replace("assistant", "assistent"))
    capsys.readouterr()
    assert train(f"{flags} --steps 3 --resume") == 2
    assert "chat_template.jinja" in capsys.readouterr().err
