"""`overspill train` on every GPU, stopped and resumed, beside a run that went straight through."""

import json
from pydoc_data.topics import topics

import safetensors.torch

from processes import GPUS, succeed
from twins import assert_same_bits, llama_config


def test_a_resumed_run_ends_with_the_bits_of_an_uninterrupted_one(tmp_path):
    # On a GPU the head is taken in two chunks.
    vocabulary, length = (65536, 1024) if GPUS else (257, 64)
    config = llama_config(vocab_size=vocabulary, hidden_size=192, intermediate_size=512).to_dict()
    # Fused attention sums its gradients in no fixed order. Dropout needs the generators' states.
    config |= {"attn_implementation": "eager", "attention_dropout": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text(topics["specialnames"])
    words = ["train", "--model", tmp_path, "--random-init", "--data", tmp_path / "text.txt"]
    words += ["--device", "cuda" if GPUS else "cpu", "--nproc", GPUS or 1, "--seq-len", length]
    words += ["--weights", "nvme", "--optimizer", "nvme", "--nvme-dirs", tmp_path, "--lr", 1e-3]

    def run(name, *flags):
        result = succeed(*words, "--out", tmp_path / name, *flags)
        print(result.err, result.out)
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        weights = safetensors.torch.load_file(tmp_path / name / "model/model.safetensors")
        return result.err, [[row["loss"], row["grad_norm"]] for row in rows], weights

    _, history, weights = run("whole", "--steps", 6)
    run("resumed", "--steps", 3, "--save-every", 3)
    said, *resumed = run("resumed", "--steps", 6, "--resume")
    assert "Resuming from" in said
    assert_same_bits(resumed, [history, weights])
    assert history[-1][0] < history[0][0]
