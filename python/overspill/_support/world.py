"""Finds the other ranks, and shares small things with them."""

from __future__ import annotations

import functools
import json
import os
import threading
import time
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from overspill import _core
from overspill._support.tensors import bytes_of


def find_world(timeout: float) -> _core.World:
    """Uses PyTorch's store for the rendezvous if there is one, since it reaches other machines."""
    world = _core.World.from_environment()
    if dist.is_initialized():
        if world.size != dist.get_world_size():  # No launcher: the program started its own ranks.
            gpus = torch.cuda.device_count() or dist.get_world_size()
            chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            world.local_rank = dist.get_rank() % gpus if chosen is None else chosen
        world.rank, world.size = dist.get_rank(), dist.get_world_size()
        store: Any = dist.distributed_c10d._get_default_store()
    elif world.size > 1 and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        store = _launcher_store(world.rank, world.size, max(timeout, 60))
    else:
        return world
    prefix = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-"

    def take(key: str, milliseconds: int) -> list[int]:
        deadline = time.monotonic() + milliseconds / 1000
        while not store.check([prefix + key]):  # Ctrl-C would not end the store's own wait.
            if time.monotonic() > deadline:
                raise _core.RankError(f"'{key}' did not appear in PyTorch's store")
            time.sleep(0.005)
        return list(store.get(prefix + key))

    world.meet_through(lambda key, value: store.set(prefix + key, bytes(value)), take)
    return world


@functools.cache
def _launcher_store(rank: int, size: int, timeout: float) -> Any:
    """Connects on another thread, so that this one waits where Ctrl-C reaches it."""
    store: Future[Any] = Future()

    def connect() -> None:
        try:
            limit = timedelta(seconds=timeout)
            store.set_result(next(rendezvous("env://", rank, size, timeout=limit))[0])
        except Exception as error:
            store.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        return store.result()
    except RuntimeError as error:
        raise _core.RankError(
            f"Rank {rank} cannot reach the others at MASTER_ADDR and MASTER_PORT: {error}"
        ) from error


def broadcast_json(core: _core.Engine, value: Any) -> Any:
    """Rank 0's value, on every rank."""
    encoded = json.dumps(value).encode()
    length = torch.tensor([len(encoded)], device="cpu")
    core.broadcast(bytes_of(length))
    buffer = bytearray(encoded if core.rank == 0 else int(length))
    core.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
    return json.loads(buffer)
