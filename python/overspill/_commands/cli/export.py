"""`overspill export`."""

from __future__ import annotations

import argparse

import torch

from overspill._core import format_size
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill._library.checkpoints.latest import find_checkpoint
from overspill._support.progress import byte_progress

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    directory, dtype = find_checkpoint(arguments.checkpoint), _DTYPES.get(arguments.dtype)
    options = {"merge": arguments.merge, "trust_remote_code": arguments.trust_remote_code}
    with byte_progress("exporting") as progress:
        total = export_checkpoint(directory, arguments.out, dtype, progress, **options)
    print(f"Exported {format_size(total)} of weights from '{directory}' to '{arguments.out}'.")
    return 0
