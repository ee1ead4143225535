"""The private names of PyTorch and transformers that the package needs."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers

import overspill
from overspill import _private
from overspill.transformers import Trainer, TrainerMixin

PACKAGE = Path(overspill.__file__).parent
PRIVATE = re.compile(r"(?<!\w)_[A-Za-z]\w*")

#: Private in name only, or the standard library's.
HARMLESS = {"_extra_state", "_fields", "_asdict", "_replace", "_option_string_actions"}


def foreign_names():
    """Private attributes and imports that the package does not define, and those in strings."""
    used, borrowed, own = set(), set(), {file.stem for file in PACKAGE.rglob("*")}
    for file in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi")]:
        if file.name == "_private.py":
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(ast.Name("self" | "cls" | "ctx"), name, ast.Store()):
                    own.add(name)
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    own.add(name)
                case ast.Name(name, ast.Store()):
                    own.add(name)
                case ast.ImportFrom(str(module)) if re.match(
                    r"(torch|transformers)\b.*\._", module
                ):
                    used.update(PRIVATE.findall(module), (alias.name for alias in node.names))
                case ast.Attribute(ast.Name("os" | "sys")):
                    pass
                case ast.Attribute(ast.Attribute(attr="_C" | "_pytree"), name):
                    used.add(name)
                case ast.Attribute(ast.Name("self" | "cls" | "ctx"), name):
                    used.update(PRIVATE.findall(name))
                case ast.Attribute(attr=name) | ast.alias(name):
                    borrowed.update(PRIVATE.findall(name))
                case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+", text):
                    used.update(PRIVATE.findall(text))
    # One of the package's classes may have an attribute of the same name.
    own -= borrowed & {*dir(torch.nn.Module()), *dir(torch.Tensor), "_opt_called"}
    own -= {"_configure_launcher"}  # The Strategy overrides it.
    own -= {"_autograd", "_models"}  # The package's folders, and names in its libraries too.
    overrides = set(filter(PRIVATE.match, vars(TrainerMixin))) & set(dir(transformers.Trainer))
    return ((used | borrowed) - own - HARMLESS) | overrides


def test_the_list_has_every_private_name_in_the_source_and_no_other():
    lists = (*_private.NAMES.values(), _private.OPTIONAL)
    entries = " ".join(name for names in lists for name in names)
    used = foreign_names()
    assert used - set(re.findall(r"\w+", entries)) == set(), "Add these to overspill/_private.py"
    assert set(PRIVATE.findall(entries)) - used == set(), "Take these out of overspill/_private.py"


def test_the_ranges_begin_where_the_requirements_do():
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
    for library, (oldest, _) in _private.TRIED.items():
        assert (
            f"{library}>={oldest}"
            in project["dependencies"] + project["optional-dependencies"]["dev"]
        )


@pytest.fixture
def remove(monkeypatch):
    def removing(owner, name):
        _private.require.cache_clear()
        monkeypatch.delattr(owner, name)

    return removing


def refusal(name, library):
    return pytest.raises(
        overspill.ConfigError, match=f"{name}.*{' to '.join(_private.TRIED[library])}"
    )


def test_a_name_that_pytorch_has_dropped_is_named_with_the_range(remove):
    remove(torch._C, "_swap_tensor_impl")
    with refusal("torch._C._swap_tensor_impl", "torch"):
        overspill.offload(torch.nn.Linear(2, 2))


def test_a_name_that_loading_needs_is_named(remove, tiny):
    remove(transformers.PreTrainedModel, "_load_pretrained_model")
    with refusal("_load_pretrained_model", "transformers"):
        overspill.from_pretrained(tiny)


def test_an_override_that_the_trainer_would_not_call_is_refused(remove, tiny, scratch):
    model = overspill.from_pretrained(tiny)
    remove(transformers.Trainer, "_save_optimizer_and_scheduler")
    with refusal("Trainer._save_optimizer_and_scheduler", "transformers"):
        Trainer(model, transformers.TrainingArguments(scratch))


def test_a_name_needed_for_importing_is_named_and_transformers_is_left_alone():
    code = """
import sys, torch, overspill
from overspill._commands.cli import main
kept = torch._C._current_graph_task_id
del torch._C._current_graph_task_id
assert main(["export", "nothing", "nowhere"]) == 2
torch._C._current_graph_task_id = kept
overspill.offload(torch.nn.Linear(2, 2)).close()
assert "transformers" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "has no torch._C._current_graph_task_id" in done.stderr, done


def test_importing_the_trainer_names_what_pytorch_has_dropped():
    code = "import torch; del torch._C._current_graph_task_id; import overspill.transformers"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert "has no torch._C._current_graph_task_id" in done.stderr, done
