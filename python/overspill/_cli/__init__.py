"""The `overspill` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from overspill._cli.arguments import parse
from overspill._cli.failures import report_failures


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    def run() -> int:
        arguments = parse(words)
        status: int = arguments.run(arguments, words)
        return status

    return report_failures(run)
