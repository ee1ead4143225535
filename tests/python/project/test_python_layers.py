"""The check of the Python layers fails when it should."""

import shutil
import subprocess
import sys

import pytest

from places import ROOT


def check(folder, module="_library/engine/engine.py", planted=""):
    """Lints a copy of the package, with some code added to one module."""
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python/overspill", folder / "overspill", ignore=ignored)
    with (folder / "overspill" / module).open("a") as file:
        file.write(f"\n{planted}\n")
    words = [sys.executable, ROOT / "scripts/check_imports.py", folder / "overspill"]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_the_package_passes(tmp_path):
    result = check(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("module", "planted", "broken"),
    [
        ("_library/parameters/units.py", "import overspill._library.passes.lock", "layers"),
        (
            "_integrations/loading/from_pretrained.py",
            "if TYPE_CHECKING:\n    import overspill._commands",
            "layers",
        ),
        (
            "_commands/steps/loss.py",
            "def late():\n    import overspill._commands.cli.table",
            "layers",
        ),
        ("_support/progress.py", "import overspill", "layers"),
        (
            "_library/parameters/guard.py",
            "if TYPE_CHECKING:\n    import overspill._library.parameters.held",
            "circle",
        ),
        ("_new.py", "", "layers"),
    ],
)
def test_a_planted_violation_fails(module, planted, broken, tmp_path):
    result = check(tmp_path, module, planted)
    assert result.returncode == 1
    assert f"{broken} BROKEN" in result.stdout
