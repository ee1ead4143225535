"""Scripts for stock PyTorch, as they are and with their lines that start with "# +" added."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from integrations.trainers.test_trainer import launched
from twins import relative_error


def run(script, model, out, steps, ranks, *, offloaded):
    code = (Path(__file__).parent / "scripts" / script).read_text()
    out.mkdir(exist_ok=True)
    sys.argv, names = [script, *map(str, (model, out, steps, ranks))], {"__name__": "__main__"}
    exec(code.replace("# + ", "") if offloaded else code, names)
    if offloaded:
        assert "<offloaded" in repr(next(names.get("model", names.get("module")).parameters()))
    return names["losses"]


def compare(script, model, folder, ranks, resumes_across):
    """Each run stops halfway and resumes, also from the other's files."""
    orders = [(False, False), (True, True)] + [(False, True), (True, False)] * resumes_across
    results = []
    for order in orders:
        out = folder / f"{order[0]}-{order[1]}"
        losses = run(script, model, out, 2, ranks, offloaded=order[0])
        losses += run(script, model, out, 4, ranks, offloaded=order[1])
        saved = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
        results.append((losses, list(saved.parameters())))
    (expected, weights), *others = results
    assert len(expected) >= 4
    for losses, saved in others:
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        assert relative_error(saved, weights) < 1e-3


@pytest.mark.parametrize(
    ("script", "count"),
    [("plain.py", 1), ("no_trainer.py", 2), ("module.py", 1), ("module.py", 2)],
    ids=["plain", "no_trainer-2ranks", "lightning", "lightning-2ranks"],
)
def test_a_script_gives_the_same_losses_and_files(script, count, tiny, scratch):
    if script == "module.py" and find_spec("lightning") is None:
        pytest.skip("could not import 'lightning'")
    # accelerate's folders hold the engine's checkpoint, which only the engine loads.
    launched(count, compare, script, tiny, scratch, count, script != "no_trainer.py")
