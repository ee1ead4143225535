"""Imports a package that only one of Overspill's extras installs."""

import importlib
from typing import Any

from overspill._core import ConfigError


def import_extra(module: str, *, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{needed_by} needs {module}: {error}. Run pip install 'overspill[{extra}]'."
        ) from error
