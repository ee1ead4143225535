"""Builds the parser from the classes of options, and turns a command line into one of them."""

from __future__ import annotations

import argparse
import difflib
import os
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, NoReturn

from overspill import __version__
from overspill._commands.jobs.options import (
    COMMANDS,
    SEVERAL,
    Options,
    TrainOptions,
    VerifyOptions,
    flag_of,
)
from overspill._commands.jobs.settings import SETTINGS
from overspill._core import ConfigError


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


def _help(flag: Field[Any]) -> str:
    meaning, default = str(flag.metadata["meaning"]), flag.default
    if default is MISSING or meaning == argparse.SUPPRESS:
        return meaning
    if isinstance(default, tuple):
        default = " ".join(map(str, default)) or None
    plain = "none" if default is None else "off" if default is False else default
    return f"{meaning} (default: {flag.metadata['shown'] or plain})"


def _add_flags(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    flags = {flag.name: flag for flag in fields(kind) if flag.metadata}
    length = parser.add_mutually_exclusive_group() if kind is TrainOptions else parser
    for name, flag in flags.items():
        how, required = flag.metadata["how"] | {"help": _help(flag)}, flag.default is MISSING
        if required and issubclass(kind, VerifyOptions):
            parser.add_argument(name, **how)
        else:
            group = length if name in ("steps", "epochs") else parser
            group.add_argument(flag_of(name), required=required, **how)
    settings = parser.add_argument_group("the engine's settings")
    for name in (name for name in kind.setting_names if name not in flags):
        values, meaning, default = SETTINGS[name]
        text = f"{meaning} (default: {default})".replace("%", "%%")
        several = SEVERAL if name == "nvme_dirs" else {}
        settings.add_argument(flag_of(name), metavar=values, help=text, **several)


def _require_utf_8(path: str) -> None:
    """The libraries that read and write models take only such paths."""
    whole = os.fsencode(os.path.abspath(path))
    try:
        whole.decode()
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"The path '{whole.decode(errors='backslashreplace')}' is not UTF-8. Rename it, or "
            "give a link to it that has a plain name."
        ) from error


def parse(words: list[str]) -> Options:
    parser = _Parser(prog="overspill", description="Train models that are too big for their GPUs.")
    parser.add_argument("--version", action="version", version=f"overspill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, kind in COMMANDS.items():
        subparser = commands.add_parser(name, help=kind.__doc__, description=kind.__doc__)
        subparser.epilog = (Path(__file__).parent / "help" / f"{name}.txt").read_text("utf-8")
        subparser.formatter_class = argparse.RawDescriptionHelpFormatter
        _add_flags(subparser, kind)
    namespace, unknown = parser.parse_known_args(words)
    given = vars(namespace)
    command = given.pop("command")
    if unknown:
        flags = commands.choices[command]._option_string_actions
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], flags, 1, 0)[0]
        raise ConfigError(f"Unknown argument '{unknown[0]}'. Did you mean '{nearest}'?")
    out = given["out"] if command == "train" else None
    for path in filter(None, [given.get("model"), out, *given.get("nvme_dirs", [])]):
        _require_utf_8(path)
    kind = COMMANDS[command]
    return kind(
        words=tuple(words),
        given=frozenset(given),
        settings={name: given[name] for name in SETTINGS if name in given},
        **{flag.name: given[flag.name] for flag in fields(kind) if flag.name in given},
    )
