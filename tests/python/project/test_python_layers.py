"""The check of the Python layers fails when it should."""

import re
import shutil
import subprocess
import sys

from places import ROOT

PACKAGE = ROOT / "python/overspill"

#: By a contract's last words: a module, and code that breaks the contract there.
VIOLATIONS = {
    "package's layers": ("_support/progress.py", "import overspill._hooks"),
    "commands' layers": (
        "_commands/steps/loss.py",
        "def late():\n    import overspill._commands.cli",
    ),
    "integrations' layers": (
        "_integrations/lightning.py",
        "import overspill._integrations.trainers",
    ),
    "library's layers": ("_library/parameters/units.py", "import overspill._library.passes.lock"),
    "through its api": ("_integrations/offload.py", "import overspill._library.engine.engine"),
    "integrated packages": ("_library/settings.py", "import transformers"),
    "in a circle": (
        "_library/parameters/guard.py",
        "if TYPE_CHECKING:\n    import overspill._library.parameters.held",
    ),
}


def check(folder, planted=()):
    """Lints a copy of the package, with code added to some modules."""
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(PACKAGE, folder / "overspill", ignore=ignored)
    for module, code in planted:
        with (folder / "overspill" / module).open("a") as file:
            file.write(f"\n{code}\n")
    words = [sys.executable, ROOT / "scripts/check_imports.py", folder / "overspill"]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_the_package_passes(tmp_path):
    result = check(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_contract_fails_on_its_violation(tmp_path):
    result = check(tmp_path, VIOLATIONS.values())
    assert result.returncode == 1
    assert [name for name in VIOLATIONS if f"{name} BROKEN" not in result.stdout] == []
    assert " KEPT" not in result.stdout, "Add a violation for the new contract"


def test_a_module_must_have_a_layer_and_not_import_the_root(tmp_path):
    result = check(tmp_path, [("_new.py", ""), ("_support/progress.py", "import overspill")])
    assert result.returncode == 1
    assert "overspill._new" in result.stdout and "overspill._support.progress" in result.stdout


def test_only_the_library_uses_the_engines_private_attributes():
    clients = [file for file in PACKAGE.rglob("*.py") if "_library" not in file.parts]
    assert clients
    assert [file for file in clients if re.search(r"engine\._[a-z]", file.read_text())] == []
