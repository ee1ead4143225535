"""`overspill verify`."""

from __future__ import annotations

import math

from overspill import _core
from overspill._commands.jobs.options import VerifyOptions
from overspill._library.api.files import find_checkpoint
from overspill._support.progress import byte_progress


def run(options: VerifyOptions) -> int:
    directory = find_checkpoint(options.checkpoint)
    checkpoint = _core.Checkpoint(directory)
    with byte_progress("verifying") as progress:
        checkpoint.verify(progress)
    for manifest in sorted(directory.glob("engines/*/manifest.json")):  # Those of `save_state`.
        with byte_progress(f"verifying engine {manifest.parent.name}") as progress:
            _core.Checkpoint(manifest.parent).verify(progress)
    tensors = checkpoint.tensors()
    parameters = sum(math.prod(shape) for _, shape, *_ in tensors)
    steps = max((checkpoint.step_count(name) for name, *_ in tensors), default=0)
    print(
        f"'{directory}' is whole: {_core.format_size(checkpoint.size)} in {checkpoint.ranks} "
        f"file{'s' * (checkpoint.ranks > 1)}, with {parameters:,} parameters after {steps} steps."
    )
    return 0
