"""The longest sequence and the largest batch that fit."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from overspill import _core
from overspill._commands.jobs.job import sequence_limit
from overspill._commands.planning.workload import Workload
from overspill._library.api.settings import changed

#: It only bounds the search, since no device holds so many rows.
_MOST_ROWS = 1 << 40


def limits(workload: Workload, machine: _core.Machine) -> dict[str, int]:
    """Each limit holds with the job's other flags unchanged. It is 0 if nothing fits."""
    job = workload.job
    batch_size, seq_len = job.options.batch_size, job.options.seq_len
    # Given either of these sizes, the planner would assume that any batch fits.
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
    """The search starts at the job's own value, so that it agrees with whether the job fits."""
    good, trial = 0, start
    while fits(trial):
        if trial >= most:
            return trial
        good, trial = trial, min(most, 4 * trial)
    return good + bisect.bisect_left(range(good + 1, trial), True, key=lambda n: not fits(n))
