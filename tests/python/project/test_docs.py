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
from overspill._commands.cli.arguments import parse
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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def quoted(page):
    """What the page sets in backticks."""
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_reaches_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
    listed = re.findall(r"^\| \[.+?\]\((.+?)\)", PAGES[0].read_text(), re.M)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_reference_lists_exactly_the_public_names():
    page = (ROOT / "docs/python.md").read_text()
    names = set(re.findall(r"`([\w.]+)[`(]", page.split("## Reference")[1].split("\n## ")[0]))
    members = {name for name in vars(overspill.Engine) if name[0] != "_"}
    assert {name for name in names if name.startswith("Engine.")} == {
        f"Engine.{name}" for name in members
    }
    assert set(overspill.__all__) - {name.split(".")[0] for name in names} == set()


def test_the_settings_page_lists_exactly_the_settings():
    page = ROOT / "docs/settings.md"
    terms = re.findall(r"^- ((?:`\w+`(?:, )?)+):", prose(page), re.M)
    assert sorted(re.findall(r"\w+", " ".join(terms))) == sorted(SETTINGS)
    overspill._core.Config().set_json(blocks(page, "json")[0])


def test_the_flags_that_the_pages_name_exist(capsys):
    for command in ("train", "plan", "compare", "probe", "verify", "export"):
        with pytest.raises(SystemExit):
            parse([command, "--help"])
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    for page in PAGES:
        if page.name not in ("contributing.md", "troubleshooting.md"):  # Scripts' and Docker's.
            named = re.findall(r"--[a-z-]+", " ".join(quoted(page)))
            assert set(named) - known == set(), page


def test_the_architecture_names_real_paths_and_notes():
    page = ROOT / "docs/architecture.md"
    for path in (name for name in quoted(page) if "/" in name and "*" not in name):
        assert (ROOT / path).exists() or (ROOT / "python/overspill" / path).exists(), path
    folders = ("kernels", "nvme", "offload", "python", "src")
    files = [file for name in folders for file in (ROOT / name).rglob("*")]
    source = "".join(file.read_text() for file in files if file.suffix in (".h", ".cpp", ".py"))
    titles = re.findall(r"^(?:///? )?Note \[(.+)\]$", source, re.M)
    assert set(re.findall(r"Note \[(.+?)\]", prose(page))) - set(titles) == set()
