"""Runs import-linter on a package's folder, with the contracts in pyproject.toml."""

import shutil
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from importlinter.cli import lint_imports

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(sys.argv[1], Path(folder, "overspill")))
        # It sees no compiled module, so it would count imports of `_core` as imports of the root.
        (copy / "_core.pyi").rename(copy / "_core.py")
        sys.path.insert(0, folder)
        sys.meta_path.insert(0, PathFinder)  # Or an editable install would be found first.
        config = str(Path(__file__).parents[1] / "pyproject.toml")
        sys.exit(lint_imports(config, no_cache=True, no_logo=True))
