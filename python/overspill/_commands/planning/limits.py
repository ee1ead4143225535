"""The longest sequence and the largest batch that fit."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from overspill import _core
from overspill._commands.jobs.job import sequence_limit
from overspill._commands.planning.workload import Workload
from overspill._library.settings import changed

#: No device has room for so many, so it only bounds the search.
_MOST_ROWS = 1 << 40


def limits(workload: Workload, machine: _core.Machine) -> dict[str, int]:
    """Each with the job's other flags as they are, and 0 if not even 1 fits."""
    job = workload.job
    batch_size, seq_len = job.arguments.batch_size, job.arguments.seq_len
    # If a setting divides the device, the planner trusts it to leave room for any batch.
    settings = changed(job.config, device_memory="auto", activation_memory="auto")

    def fits(rows: int, length: int) -> bool:
        config = workload.with_batch(rows, length).given_to(settings)
        return _core.fits(workload.spec, config, machine, job.ranks)

    longest = sequence_limit(job.model_config)
    return {
        "longest_sequence": _largest(lambda length: fits(batch_size, length), seq_len, longest),
        "largest_batch": _largest(lambda rows: fits(rows, seq_len), batch_size, _MOST_ROWS),
    }


def _largest(fits: Callable[[int], bool], start: int, most: int) -> int:
    """It starts at the job's own value, so the answer agrees with whether the job fits."""
    good, trial = 0, start
    while fits(trial):
        if trial >= most:
            return trial
        good, trial = trial, min(most, 4 * trial)
    return good + bisect.bisect_left(range(good + 1, trial), True, key=lambda n: not fits(n))
