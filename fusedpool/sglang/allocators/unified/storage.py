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

from fusedpool.pools.bands import PhysicalPages
from fusedpool.sglang.allocators import NO_SLOT
from fusedpool.sglang.allocators.unified.chain import Chosen
from fusedpool.sglang.allocators.watch import TableWatch


class WatchedTable(RequestTable):  # type: ignore[misc]
    """A staged free reads its row at the launch."""

    watch: TableWatch

    def write(self, indices: Any, values: Any) -> None:
        self.watch.before_write(indices)
        super().write(indices, values)

    def alloc_rows(self, need_size: int, **options: Any) -> Any:
        self.watch.pool.apply_staged()  # A row's next owner may write it behind the table's back.
        return super().alloc_rows(need_size, **options)


@dataclass
class _Checkpoints:
    """A batch of checkpoints. Their state slots have been chosen, and wait to be bound in one launch."""

    slots: dict[int, Chosen] = field(default_factory=dict)  # by the address of the slot's id
    donors: dict[int, tuple[Any, int]] = field(default_factory=dict)  # by row: who gets each, and in which position
    sources: list[torch.Tensor] = field(default_factory=list)  # or, with no ping-pong buffer, what is copied to each


class ChainStorage(KVStorage):  # type: ignore[misc]
    _checkpoints: _Checkpoints | None = None  # while a batch of checkpoints is made

    def acquire(self, reqs: list[Any]) -> Any:
        self._allocator.watch.note_new_owners((rows := super().acquire(reqs)) or ())
        return rows

    def take_tracking_slots(self, candidates: Sequence[tuple[Any, int]], cache: Any) -> int:
        """Fill this position of each request's ping-pong buffer, for as many of the first as there is room for."""
        chain, count = self._allocator, len(candidates)
        if not chain.state_slots_fit(count):
            if cache.supports_mamba():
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
        self._allocator.pool.stage_entry(self._allocator.mamba_allocator, *self._entries_of(req.kv, position))
        req.kv.mamba_ping_pong_empty[position] = True

    def release_state(self, sub_pool: str, req: Any, *, keep: int | None = None) -> None:
        self._before_freeing(req)
        super().release_state(sub_pool, req, keep=keep)

    def free_state_slots(self, sub_pool: str, slots: torch.Tensor) -> None:
        if self._checkpoints and slots.data_ptr() in self._checkpoints.slots:
            self.bind_checkpoints()
        self._allocator.state_slots.free(slots, owned=True)  # A node drops its slot as it frees it.

    @contextmanager
    def lease_state_slots(self, sub_pool: str, count: int) -> Iterator[None]:
        """Each checkpoint asks for its own slot, so the prefix cache evicts just what it would in stock.

        The state band cannot move meanwhile: one slot needs room made for it only when the band has no holes.
        """
        self._checkpoints = _Checkpoints()
        try:
            yield
            self.bind_checkpoints()
        finally:
            self._checkpoints = None

    def take_state_slots(self, sub_pool: str, count: int) -> Any:
        if self._checkpoints is None:
            return self._allocator.alloc_state_slots(count)
        if (chosen := self._allocator.choose((self._allocator.mamba_allocator,), count)) is None:
            return None
        self._checkpoints.slots[chosen.ids.data_ptr()] = chosen
        return chosen.ids

    def donate_tracking_slot(self, sub_pool: str, req: Any, new_slot: Any) -> Any:
        """The prefix cache gets a view of the request's buffer, and the request a new buffer."""
        kv, position = req.kv, self.requests.get_mamba_ping_pong_keep_idx(req)
        if new_slot is NO_SLOT:
            buffer, kv.mamba_ping_pong_empty[position] = kv.mamba_ping_pong_track_buffer, True
            kv.mamba_ping_pong_track_buffer = buffer.new_empty(2) if all(kv.mamba_ping_pong_empty) else buffer.clone()
            return buffer[position : position + 1]
        if self._checkpoints is None:
            return super().donate_tracking_slot(sub_pool, req, new_slot)
        self._checkpoints.donors[kv.req_pool_idx] = kv, position
        kv.mamba_ping_pong_empty[position] = False
        return kv.mamba_ping_pong_track_buffer[position : position + 1]

    def copy_state(self, sub_pool: str, src: torch.Tensor, dst: torch.Tensor) -> None:
        if self._checkpoints is None:
            super().copy_state(sub_pool, src, dst)
        else:
            self._checkpoints.sources.append(src)

    def bind_checkpoints(self) -> None:
        if not (self._checkpoints and self._checkpoints.slots):
            return
        batch, self._checkpoints, chain = self._checkpoints, _Checkpoints(), self._allocator
        assert len(batch.slots) == len(batch.donors) + len(batch.sources), "a checkpoint's slot has no use"
        chain.pool.apply_staged()  # The ids and the ping-pong table are read next.
        ids = _joined([chosen.ids for chosen in batch.slots.values()])
        entries: list[tuple[torch.Tensor, int]] = []
        if batch.donors:
            rows = chain.pool.link.to_tensor(array("q", batch.donors).tobytes(), torch.int64)
            buffers = self.requests.req_index_to_mamba_ping_pong_track_buffer_mapping[rows]
            for (kv, position), buffer in zip(batch.donors.values(), buffers, strict=True):
                kv.mamba_ping_pong_track_buffer = buffer
                entries += self._entries_of(kv, position)
        chain.bind(Chosen(ids, [_together([chosen.physical[0] for chosen in batch.slots.values()])]), entries=entries)
        if batch.sources:
            super().copy_state(chain.roles.state, torch.cat(batch.sources), ids)

    def bind_window(self, *args: Any, **kwargs: Any) -> None:
        self._allocator.pool.apply_staged()  # A staged free means the window page that its id had then.
        super().bind_window(*args, **kwargs)

    def rehome_window(self, *args: Any, **kwargs: Any) -> Any:
        self._allocator.pool.apply_staged()  # as in `bind_window`
        return super().rehome_window(*args, **kwargs)

    def _before_freeing(self, req: Any) -> None:
        if self._checkpoints and req.kv.req_pool_idx in self._checkpoints.donors:
            self.bind_checkpoints()

    def _entries_of(self, kv: Any, position: int) -> tuple[tuple[torch.Tensor, int], ...]:
        """A request keeps its ping-pong buffer, and the table keeps a copy."""
        table = self.requests
        copies = table.req_index_to_mamba_ping_pong_track_buffer_mapping
        offset = kv.req_pool_idx * table.mamba_ping_pong_track_buffer_size + position
        return (kv.mamba_ping_pong_track_buffer, position), (copies, offset)


def _joined(taken: Sequence[torch.Tensor]) -> torch.Tensor:
    """Successive takes from one free list. They are neighbours, unless the list has moved meanwhile."""
    if taken[0].untyped_storage().data_ptr() != taken[-1].untyped_storage().data_ptr():
        return torch.cat(list(taken))
    return taken[0].as_strided((sum(part.numel() for part in taken),), (1,))


def _together(takes: Sequence[PhysicalPages]) -> PhysicalPages:
    """Successive takes from a band that has not moved."""
    holes = [take.holes for take in takes if take.holes is not None]
    first = min((take.fresh.start for take in takes if take.fresh), default=0)
    fresh = range(first, first + sum(len(take.fresh) for take in takes))
    return PhysicalPages(takes[0].band, _joined(holes) if holes else None, fresh)
