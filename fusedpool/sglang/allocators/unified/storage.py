"""Unified memory as the prefix cache and the scheduler use it, one level above the allocator."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.requests import RequestTable
from sglang.srt.mem_cache.kv.storage import KVStorage

from fusedpool.pools.bands import Placed
from fusedpool.sglang.allocators import NO_SLOT
from fusedpool.sglang.allocators.unified.chain import Chosen
from fusedpool.sglang.allocators.unified.frees import ChainQueue


class WatchedTable(RequestTable):  # type: ignore[misc]
    """A queued free reads its row at the launch."""

    frees: ChainQueue

    def write(self, indices: Any, values: Any) -> None:
        self.frees.before_write(indices)
        super().write(indices, values)

    def alloc_rows(self, need_size: int, **options: Any) -> Any:
        self.frees.flush()  # A row's next owner may write it behind the table's back.
        return super().alloc_rows(need_size, **options)


@dataclass
class _Promises:
    """The state slots that a batch of checkpoints has been given, which share one launch."""

    slots: dict[int, Chosen] = field(default_factory=dict)  # by the address of the slot's id
    donors: dict[int, tuple[Any, int]] = field(default_factory=dict)  # by row: who gets each, and in which position
    sources: list[torch.Tensor] = field(default_factory=list)  # or, with no ping-pong buffer, what is copied to each


class ChainStorage(KVStorage):  # type: ignore[misc]
    _promises: _Promises | None = None  # while a batch of checkpoints is made

    def acquire(self, reqs: list[Any]) -> Any:
        for row in (rows := super().acquire(reqs)) or ():
            self._allocator.frees.due_lens[row] = 0
        return rows

    def take_tracking_slots(self, candidates: Sequence[tuple[Any, int]], cache: Any) -> int:
        """Fill this position of each request's ping-pong buffer, for as many of the first as there is room for."""
        chain, count = self._allocator, len(candidates)
        if not chain.state_slots_fit(count) and cache.supports_mamba():
            cache.evict_for_alloc(KVDemand(state_slots=count))
        if not chain.state_slots_fit(count):
            count = bisect_left(range(1, count), True, key=lambda wanted: not chain.state_slots_fit(wanted))
        served = candidates[:count]
        entries = [entry for req, position in served for entry in self._entries_of(req.kv, position)]
        chain.alloc_state_slots(count, entries)
        for req, position in served:
            req.kv.mamba_ping_pong_empty[position] = False
        return count

    def release_tracking_slot(self, req: Any, position: int) -> None:
        self._before_freeing(req)
        self._allocator.frees.release_entry(self._allocator.mamba_allocator, *self._entries_of(req.kv, position))
        req.kv.mamba_ping_pong_empty[position] = True

    def release_state(self, sub_pool: str, req: Any, *, keep: int | None = None) -> None:
        self._before_freeing(req)
        super().release_state(sub_pool, req, keep=keep)

    def free_state_slots(self, sub_pool: str, slots: torch.Tensor) -> None:
        if self._promises and slots.data_ptr() in self._promises.slots:
            self.keep_promises()
        self._allocator.state_slots.free(slots, owned=True)  # A node drops its slot as it frees it.

    @contextmanager
    def lease_state_slots(self, sub_pool: str, count: int) -> Iterator[None]:
        """Each checkpoint asks for its own slot, so the prefix cache evicts just what it would in stock.

        The state band cannot move meanwhile: one slot needs room made for it only when the band has no holes.
        """
        self._promises = _Promises()
        try:
            yield
            self.keep_promises()
        finally:
            self._promises = None

    def take_state_slots(self, sub_pool: str, count: int) -> Any:
        if self._promises is None:
            return self._allocator.alloc_state_slots(count)
        if (chosen := self._allocator.choose((self._allocator.mamba_allocator,), count)) is None:
            return None
        self._promises.slots[chosen.ids.data_ptr()] = chosen
        return chosen.ids

    def donate_tracking_slot(self, sub_pool: str, req: Any, new_slot: Any) -> Any:
        """The prefix cache gets a view of the request's buffer, and the request a new buffer."""
        kv, position = req.kv, self.requests.get_mamba_ping_pong_keep_idx(req)
        if new_slot is NO_SLOT:
            buffer, kv.mamba_ping_pong_empty[position] = kv.mamba_ping_pong_track_buffer, True
            kv.mamba_ping_pong_track_buffer = buffer.new_empty(2) if all(kv.mamba_ping_pong_empty) else buffer.clone()
            return buffer[position : position + 1]
        if self._promises is None:
            return super().donate_tracking_slot(sub_pool, req, new_slot)
        self._promises.donors[kv.req_pool_idx] = kv, position
        kv.mamba_ping_pong_empty[position] = False
        return kv.mamba_ping_pong_track_buffer[position : position + 1]

    def copy_state(self, sub_pool: str, src: torch.Tensor, dst: torch.Tensor) -> None:
        if self._promises is None:
            super().copy_state(sub_pool, src, dst)
        else:
            self._promises.sources.append(src)

    def keep_promises(self) -> None:
        if not (self._promises and self._promises.slots):
            return
        promised, self._promises, chain = self._promises, _Promises(), self._allocator
        assert len(promised.slots) == len(promised.donors) + len(promised.sources), "a checkpoint's slot has no use"
        chain.frees.flush()
        ids = _joined([chosen.ids for chosen in promised.slots.values()])
        entries: list[tuple[torch.Tensor, int]] = []
        if promised.donors:
            rows = chain.frees.device.to_tensor(array("q", promised.donors).tobytes(), torch.int64)
            buffers = self.requests.req_index_to_mamba_ping_pong_track_buffer_mapping[rows]
            for (kv, position), buffer in zip(promised.donors.values(), buffers, strict=True):
                kv.mamba_ping_pong_track_buffer = buffer
                entries += self._entries_of(kv, position)
        chain.bind(Chosen(ids, [_together([chosen.places[0] for chosen in promised.slots.values()])]), entries=entries)
        if promised.sources:
            super().copy_state(chain.roles.state, torch.cat(promised.sources), ids)

    def bind_window(self, *args: Any, **kwargs: Any) -> None:
        self._allocator.frees.flush()  # A queued free means the window page that its id had then.
        super().bind_window(*args, **kwargs)

    def rehome_window(self, *args: Any, **kwargs: Any) -> Any:
        self._allocator.frees.flush()
        return super().rehome_window(*args, **kwargs)

    def _before_freeing(self, req: Any) -> None:
        if self._promises and req.kv.req_pool_idx in self._promises.donors:
            self.keep_promises()

    def _entries_of(self, kv: Any, position: int) -> tuple[tuple[torch.Tensor, int], ...]:
        """A request keeps its ping-pong buffer, and the table keeps a copy."""
        table = self.requests
        copies = table.req_index_to_mamba_ping_pong_track_buffer_mapping
        place = kv.req_pool_idx * table.mamba_ping_pong_track_buffer_size + position
        return (kv.mamba_ping_pong_track_buffer, position), (copies, place)


def _joined(taken: Sequence[torch.Tensor]) -> torch.Tensor:
    """Successive takes from one free list. They are neighbours, unless the list has moved meanwhile."""
    if taken[0].untyped_storage().data_ptr() != taken[-1].untyped_storage().data_ptr():
        return torch.cat(list(taken))
    return taken[0].as_strided((sum(part.numel() for part in taken),), (1,))


def _together(places: Sequence[Placed]) -> Placed:
    """Successive takes from a band that has not moved."""
    holes = [place.holes for place in places if place.holes is not None]
    first = min((place.fresh.start for place in places if place.fresh), default=0)
    fresh = range(first, first + sum(len(place.fresh) for place in places))
    return Placed(places[0].band, _joined(holes) if holes else None, fresh)
