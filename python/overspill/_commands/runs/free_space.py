"""Checks before the first step that --out has space for what the run will write."""

from __future__ import annotations

import resource
import shutil
from collections.abc import Callable

from torch import nn

from overspill import _core
from overspill._commands.jobs.building import parameter_count
from overspill._commands.jobs.job import Job
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs.resume import numbered
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._library.api.engine import Engine
from overspill._library.api.trainers import broadcast
from overspill._library.api.weights import FILE_BYTES
from overspill._support.tensors import DTYPES

#: The most that is allowed for the tokenizer, configs and headers of a checkpoint or a model.
_SMALL_FILES = 64 << 20


def sizes_of(job: Job[TrainOptions], model: nn.Module) -> tuple[int, int]:
    """Bytes of the tensors of a checkpoint, and of the exported model."""
    parameters = list(model.parameters())
    trained = [p for p in parameters if p.requires_grad]
    weights = sum(p.nbytes for p in parameters)
    saved = sum(p.nbytes for p in parameters if not p.requires_grad) + sum(
        _core.trained_checkpoint_bytes(p.numel(), DTYPES[p.dtype], job.config) for p in trained
    )
    exported = sum(p.nbytes for p in trained) if job.options.lora_rank else weights
    if job.options.merge:
        exported = (parameter_count(model) - sum(p.numel() for p in trained)) * job.dtype.itemsize
    unused = sum(tensor.nbytes for tensor in origin_of(model).unused.values())
    is_adapter = job.options.lora_rank and not job.options.merge
    return saved + unused, exported + (0 if is_adapter else unused)


def require_free_space(
    engine: Engine, job: Job[TrainOptions], model: nn.Module, saves: int, say: Callable[[str], None]
) -> None:
    """`saves` is how many checkpoints the run will write. The scratch files exist already."""
    checkpoint, exported = sizes_of(job, model)
    out, problem = job.options.out, None
    if engine.rank == 0:
        root = out / "checkpoints"
        apart = root.exists() and root.stat().st_dev != out.stat().st_dev
        free = shutil.disk_usage(place := root if apart else out).free
        needed = _peak(job.options, saves, _padded(checkpoint), 0 if apart else _padded(exported))
        if apart and (left := shutil.disk_usage(out).free) < _padded(exported):
            place, free, needed = out, left, _padded(exported)
        largest = max(min(exported, FILE_BYTES), checkpoint // engine.world_size if saves else 0)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = _core.format_size
        if free < needed:
            what = f" and checkpoints of {size(checkpoint)}" * bool(saves)
            problem = (
                f"'{place}' has {size(free)} free, and needs {size(needed)} for a model of "
                f"{size(exported)}{what}. Free some space, "
                f"{'lower --keep-checkpoints, ' * bool(saves)}or give another --out."
            )
        elif 0 <= limit < largest:
            problem = (
                f"Files in '{out}' will have up to {size(largest)}, and this process may write "
                f"only {size(limit)} to one. Raise that with ulimit -f."
            )
        elif not saves and free < checkpoint:
            say(
                f"'{place}' has no room for the checkpoint of {size(checkpoint)} that SIGTERM or "
                "Ctrl-C would save."
            )
    if problem := broadcast(engine, problem):
        raise _core.CapacityError(problem)


def _padded(size: int) -> int:
    return size + min(size // 8, _SMALL_FILES)


def _peak(options: TrainOptions, saves: int, checkpoint: int, exported: int) -> int:
    """The most extra bytes at any time. An old model or checkpoint goes only after the new one."""
    steps = numbered(options.out / "checkpoints").values()
    # Incomplete checkpoints, which a crash leaves, are removed after the first good step.
    torn = [path for path in steps if not (path / "manifest.json").exists()]
    have, keep = len(steps) - len(torn), options.keep_checkpoints
    freed = sum(file.stat().st_size for path in torn for file in path.glob("state-*"))
    at_a_save = min(saves, keep + 1 - have) * checkpoint
    at_the_end = min(saves, keep - have) * checkpoint + exported
    return int(max(at_a_save, at_the_end) - freed)
