"""Moves the memory behind saved tensors into the engine's stashes, and fetches it again.

Note [Only what would be freed]
A storage is put away once autograd alone refers to it, and not when it is saved. So rotary tables,
masks and the caller's inputs take no room, all views of a storage share one copy, and nothing can
write to a storage after it has been copied.
"""

from __future__ import annotations

import weakref
from collections import deque

import torch
from torch import Tensor, UntypedStorage

from overspill import _core
from overspill._library.parameters.leases import current_stream
from overspill._library.passes.passes import Passes
from overspill._support.heap import release_free_pages

#: How many single parcels and how many bundles stay fetched. Several operations may need each.
_FETCHED_AT_ONCE = {False: 2, True: 4}
#: On the CPU, the heap is trimmed after about one block's pages, but not for a tiny model.
_PAGES_BETWEEN_TRIMS = 8
_LEAST_BYTES_BETWEEN_TRIMS = 1 << 20


def _references(storage: UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


class _Parcel:
    """One stash. It holds a storage, or a bundle of small ones that would each waste a page."""

    def __init__(self, stash: _core.Stash, size: int, *, bundled: bool) -> None:
        self.stash = stash
        self.size = size
        self.bundled = bundled
        #: Its bytes on the device, and the stream on which they are ready.
        self.fetched: tuple[Tensor, int] | None = None


class Memory:
    """A storage that backward needs. Saved tensors own it, so it is freed with their graph."""

    def __init__(self, storage: UntypedStorage, stream: int, order: tuple[int, int]) -> None:
        #: The group's depth and the micro-batch that saved it, which tell when it is wanted back.
        self.order = order
        #: The storage itself, or else its parcel and its bytes within that.
        self.place: UntypedStorage | tuple[_Parcel, slice] = storage
        #: The streams that use it. If there are several it stays put, as one may still be reading.
        self.streams = {stream}


class Stashes:
    """Only a forward pass calls `add`, so the engine's lock guards it."""

    def __init__(self, core: _core.Engine, passes: Passes) -> None:
        self._core = core
        self._passes = passes
        self._device = torch.device(core.plan.device)
        self._page = core.plan._activation_page_bytes
        self._unshared = _references(torch.empty(1, device="cpu").untyped_storage())
        #: Not moved yet, by storage, oldest first. See Note [Only what would be freed].
        self._waiting: dict[int, weakref.ref[Memory]] = {}
        self._bundle: list[weakref.ref[Memory]] = []
        self._bundle_bytes = 0
        self._moved_since_trim = 0
        self._fetched: dict[bool, deque[weakref.ref[_Parcel]]] = {False: deque(), True: deque()}

    def add(self, storage: UntypedStorage) -> Memory:
        """Tracks the storage, and puts away earlier ones that only autograd still refers to."""
        stream = current_stream(self._device)
        known = self._waiting.get(storage._cdata)
        memory = known() if known else None
        if memory is None:
            turns = self._passes.turns
            memory = Memory(
                storage, stream, (turns.depth, turns.running.index if turns.running else 0)
            )
            self._waiting.pop(storage._cdata, None)
            self._waiting[storage._cdata] = weakref.ref(memory)
            self._put_away_unshared(stream)
        memory.streams.add(stream)
        return memory

    def storage_of(self, memory: Memory) -> UntypedStorage:
        place = memory.place
        if isinstance(place, UntypedStorage):
            return place
        parcel, part = place
        whole = self._fetch(parcel)
        # Copy it out of the bundle, so that its views keep their offsets and alignment.
        return (whole[part].clone() if parcel.bundled else whole).untyped_storage()

    def _put_away_unshared(self, stream: int) -> None:
        for key, reference in list(self._waiting.items()):
            memory = reference()
            if memory is None or not isinstance(storage := memory.place, UntypedStorage):
                del self._waiting[key]
            elif memory.streams == {stream} and _references(storage) == self._unshared:
                del self._waiting[key]
                if 2 * storage.nbytes() > self._page:
                    self._put_away([memory], bundled=False)
                else:
                    self._add_to_bundle(memory, storage.nbytes())

    def _add_to_bundle(self, memory: Memory, size: int) -> None:
        if self._bundle_bytes + size > self._page:
            members = [reference() for reference in self._bundle]
            self._bundle, self._bundle_bytes = [], 0
            alive = [member for member in members if member and member.streams == memory.streams]
            self._put_away(alive, bundled=True)
        self._bundle.append(weakref.ref(memory))
        self._bundle_bytes += size

    def _put_away(self, members: list[Memory], *, bundled: bool) -> None:
        parts = [self._bytes_of(self.storage_of(member)) for member in members]
        size = sum(map(len, parts))
        if 2 * size <= self._page:  # The remains of an earlier pass's bundle are not worth a page.
            return
        whole = torch.cat(parts) if bundled else parts[0]
        order = max((member.order for member in members), key=lambda each: (each[0], -each[1]))
        stash = self._core.put_away(whole.data_ptr(), size, current_stream(self._device), order)
        if stash is None:
            return
        parcel, start = _Parcel(stash, size, bundled=bundled), 0
        for member, part in zip(members, parts, strict=True):
            member.place = parcel, slice(start, start + len(part))
            start += len(part)
        self._count_moved(size)

    def _fetch(self, parcel: _Parcel) -> Tensor:
        stream = current_stream(self._device)
        if (fetched := parcel.fetched) and fetched[1] == stream:
            return fetched[0]
        # A retained graph keeps its parcels, which must not all stay on the device.
        latest = self._fetched[parcel.bundled]
        latest.append(weakref.ref(parcel))
        if len(latest) > _FETCHED_AT_ONCE[parcel.bundled] and (oldest := latest.popleft()()):
            oldest.fetched = None
        whole = torch.empty(parcel.size, dtype=torch.uint8, device=self._device)
        self._passes.query(
            lambda: self._core.get_back(parcel.stash, whole.data_ptr(), parcel.size, stream)
        )
        parcel.fetched = whole, stream
        self._count_moved(parcel.size)
        return whole

    def _count_moved(self, size: int) -> None:
        """Without trimming, resident memory would still grow with the model's depth."""
        self._moved_since_trim += size
        enough = max(_PAGES_BETWEEN_TRIMS * self._page, _LEAST_BYTES_BETWEEN_TRIMS)
        if self._device.type == "cpu" and self._moved_since_trim >= enough:
            self._moved_since_trim = 0
            release_free_pages()

    def _bytes_of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
