"""Trains a tiny model on NVMe with the installed Overspill. The argument is a new folder."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

import overspill

#: Short enough to be learned by heart in 30 steps.
TEXT = topics["with"][:400] * 30


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(fault)


def command(*words: object) -> str:
    program = Path(sys.prefix, "bin/overspill")
    done = subprocess.run(
        [program, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, flush=True)
    require(done.returncode == 0, f"overspill {words[0]} ended with status {done.returncode}.")
    return done.stdout


def save_model(path: Path) -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator([TEXT], tokenizers.trainers.WordLevelTrainer(special_tokens=["?"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?")
    tokenizer.save_pretrained(path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=4, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)


def stock_loss(path: Path) -> float:
    ids = transformers.AutoTokenizer.from_pretrained(path)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return float(model(ids[:, :64], labels=ids[:, :64]).loss.detach())


def main() -> None:
    require(Path(overspill.__file__).is_relative_to(sys.prefix), "Another Overspill is imported.")
    transformers.logging.disable_progress_bar()
    work = Path(sys.argv[1])
    work.mkdir()
    (work / "text.txt").write_text(TEXT)
    save_model(work / "start")
    flags = ["--model", work / "start", "--data", work / "text.txt", "--out", work]
    flags += ["--steps", 30, "--seq-len", 64, "--lr", 3e-3, "--save-every", 30]
    said = command("train", *flags, "--weights", "nvme", "--optimizer", "nvme", "--nvme-dirs", work)
    require(re.search(r"^nvme( +[\d.]+ [kMG]B){4}$", said, re.M), "Nothing went through the drive.")
    rows = [json.loads(line) for line in (work / "metrics.jsonl").read_text().splitlines()]
    require(len(rows) == 30, f"metrics.jsonl has {len(rows)} steps of 30.")
    command("verify", work / "checkpoints")
    before, after = stock_loss(work / "start"), stock_loss(work / "model")
    require(after < 0.8 * before, f"The loss only went from {before:.2f} to {after:.2f}.")


if __name__ == "__main__":
    main()
