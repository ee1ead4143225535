"""Runs the code that the manual shows, on a tiny model."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import overspill
from integrations.trainers.test_trainer import SENTENCES, launched
from overspill._commands.jobs.settings import SETTINGS
from places import ROOT
from processes import GPUS, succeed

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture
def shrink(tiny, scratch, monkeypatch):
    """Makes the files that the pages speak of, and returns what makes their code small."""
    monkeypatch.chdir(scratch)
    for name in ("models", "machines"):
        Path(name).symlink_to(ROOT / name)
    shutil.copy(ROOT / "tests/fixtures/deepspeed.json", "ds_config.json")
    Path("data.jsonl").write_text("".join(json.dumps({"text": s}) + "\n" for s in SENTENCES))

    def smaller(code):
        code = re.sub(r"(HuggingFaceTB|meta-llama)/[\w.-]+", str(tiny), code).replace("/mnt/", "")
        return code.replace("--nproc 8 --seq-len 4096", "--seq-len 512")

    return smaller


def run_python(code, directory):
    os.chdir(directory)
    ids = torch.arange(9, device="cuda" if GPUS else "cpu")
    dataset = [{"input_ids": ids.tolist(), "labels": ids.tolist()}] * 16
    exec(code, {"loader": [{"input_ids": ids[None], "labels": ids[None]}] * 2, "dataset": dataset})


@pages_with("python")
def test_the_python_runs(page, shrink, scratch):
    launched(1, run_python, shrink("".join(blocks(page, "python"))), scratch)


@pages_with("sh")
def test_the_commands_run(page, shrink):
    for line in shrink("".join(blocks(page, "sh"))).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "overspill"
        succeed(*words)


def test_links_lead_somewhere_and_every_public_name_is_described():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([\w-]+))?\)", prose):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                assert (
                    f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
                )
    python, settings = ((ROOT / f"docs/{name}.md").read_text() for name in ("python", "settings"))
    public = [*overspill.__all__, *(name for name in vars(overspill.Engine) if name[0] != "_")]
    assert [name for name in public if name not in python] == []
    assert [name for name in SETTINGS if f"`{name}`" not in settings] == []
    overspill._core.Config().set_json(blocks(ROOT / "docs/settings.md", "json")[0])
