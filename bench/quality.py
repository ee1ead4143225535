"""Fine-tunes a small model with each type of moments, and with bitsandbytes' 8-bit AdamW."""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import overspill
from harness import header, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 150
TOKENS = 128
HELD_OUT = 32
RATE = 5e-5
PEER = "bitsandbytes' 8-bit AdamW"


def sequences() -> tuple[torch.Tensor, torch.Tensor]:
    """Pieces of Python's manual to train on and to hold out. Its pages repeat many paragraphs."""
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0]
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[:STEPS], rows[STEPS : STEPS + HELD_OUT]


@torch.no_grad()
def mean_loss(model: Any, rows: torch.Tensor) -> float:
    batches = rows.to(model.device).split(8)
    return sum(float(model(batch, labels=batch).loss) for batch in batches) / len(batches)


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def loss_after_training(moments: str, train: torch.Tensor, held_out: torch.Tensor) -> float:
    model = load()
    with ExitStack() as stack:
        optimizer: Any
        if moments == PEER:
            import bitsandbytes

            optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), lr=RATE)
        else:
            stack.enter_context(closing(overspill.offload(model, moments=moments)))
            optimizer = overspill.AdamW(model.parameters(), lr=RATE)
        for batch in train.to(model.device).split(1):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return mean_loss(model, held_out)


def run(scratch: Path) -> None:
    train, held_out = sequences()
    exact = loss_after_training("fp32", train, held_out)
    header("Moments", "held-out loss", "against fp32")

    def report(name: str, loss: float) -> None:
        row(name, f"{loss:.4f}", f"{loss / exact - 1:+.2%}")

    report("before training", mean_loss(load(), held_out))
    report("fp32", exact)
    for name in ("bf16", "int8", PEER):
        report(name, loss_after_training(name, train, held_out))
