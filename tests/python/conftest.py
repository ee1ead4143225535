import atexit
import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from delays import delay_the_trainer
from places import ROOT

torch.set_num_threads(1)
delay_the_trainer()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays for good, so collecting garbage among it only takes time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton reports its types as leaked.


def pytest_terminal_summary(terminalreporter):
    """Shows what tests record as "summary", since what xdist's workers print is lost."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, text in getattr(report, "user_properties", ()):
            if name == "summary":
                terminalreporter.write_line(text)


@pytest.fixture
def scratch():
    """A directory on a real drive, which /tmp often is not."""
    root = Path(os.environ.get("OVERSPILL_TEST_DIR", ROOT / "build"))
    root.mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="scratch é ", dir=root))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def nvme(scratch):
    return {"weights": "nvme", "gradients": "nvme", "optimizer": "nvme", "nvme_dirs": [scratch]}


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow), 3], ids="{}ranks".format)
def ranks(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A saved Llama with a tokenizer of bytes and a chat template."""
    import tokenizers
    import transformers

    from twins import llama

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    path = tmp_path_factory.mktemp("tiny")
    tokenizer.save_pretrained(path)
    llama(num_hidden_layers=2, tie_word_embeddings=True, eos_token_id=256).save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def deep(tiny, tmp_path_factory):
    """As `tiny`, with more units than the engine has slots."""
    from twins import llama

    path = shutil.copytree(tiny, tmp_path_factory.mktemp("deep") / "model")
    llama(num_hidden_layers=5, tie_word_embeddings=True, eos_token_id=256).save_pretrained(path)
    return path


@pytest.fixture
def text(scratch):
    from pydoc_data.topics import topics

    (scratch / "text.txt").write_text(topics["assert"] + topics["with"])
    return scratch / "text.txt"


@pytest.fixture
def dropping(tiny, scratch):
    path = shutil.copytree(tiny, scratch / "model with dropout")
    config = json.loads((path / "config.json").read_text()) | {"attention_dropout": 0.2}
    (path / "config.json").write_text(json.dumps(config))
    return path


@pytest.fixture
def train(tiny, text, scratch):
    """Gives the words of a run of `overspill train`."""
    from commands.runs.test_train_command import job

    return lambda *flags, out="out": [*job(tiny, text, scratch / out), *flags]
