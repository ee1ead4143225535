"""`overspill export`."""

from __future__ import annotations

from typing import Any

import torch

from overspill._commands.jobs.options import ExportOptions
from overspill._core import format_size
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill._library.api.files import find_checkpoint
from overspill._support.progress import byte_progress

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(options: ExportOptions) -> int:
    directory, dtype = find_checkpoint(options.checkpoint), _DTYPES.get(options.dtype or "")
    how: dict[str, Any] = {"merge": options.merge, "trust_remote_code": options.trust_remote_code}
    with byte_progress("exporting") as progress:
        total = export_checkpoint(directory, options.out, dtype, progress, **how)
    print(f"Exported {format_size(total)} of weights from '{directory}' to '{options.out}'.")
    return 0
