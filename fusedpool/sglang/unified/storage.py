"""Unified memory as the prefix cache and the scheduler use it, one level above the allocator."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.kv.requests import RequestTable
from sglang.srt.mem_cache.kv.storage import KVStorage

from fusedpool.sglang.unified.frees import ChainQueue


class WatchedTable(RequestTable):  # type: ignore[misc]
    """A queued free reads its row at the launch."""

    frees: ChainQueue

    def write(self, indices: Any, values: Any) -> None:
        self.frees.before_write(indices)
        super().write(indices, values)

    def alloc_rows(self, need_size: int, **options: Any) -> Any:
        self.frees.flush()  # A row's next owner may write it behind the table's back, as beam search does.
        return super().alloc_rows(need_size, **options)


class ChainStorage(KVStorage):  # type: ignore[misc]
    def take_tracking_slots(self, candidates: Sequence[tuple[Any, int]]) -> int:
        """Fill this position of each request's ping-pong buffer, for as many of the first as there is room for."""
        chain, count = self._allocator, len(candidates)
        if not chain.state_slots_fit(count):
            count = bisect_left(range(1, count), True, key=lambda wanted: not chain.state_slots_fit(wanted))
        served = candidates[:count]
        entries = [entry for req, position in served for entry in self._entries_of(req, position)]
        if chain.alloc_state_slots(count, entries) is None:
            return 0
        for req, position in served:
            req.kv.mamba_ping_pong_empty[position] = False
        return count

    def release_tracking_slot(self, req: Any, position: int) -> None:
        self._allocator.frees.release_entry(self._allocator.mamba_allocator, *self._entries_of(req, position))
        req.kv.mamba_ping_pong_empty[position] = True

    def free_state_slots(self, sub_pool: str, slots: torch.Tensor) -> None:
        self._allocator.state_slots.free(slots, owned=True)  # A node drops its slot as it frees it.

    def bind_window(self, *args: Any, **kwargs: Any) -> None:
        self._allocator.frees.flush()  # A queued free means the window page that its id had then.
        super().bind_window(*args, **kwargs)

    def rehome_window(self, *args: Any, **kwargs: Any) -> Any:
        self._allocator.frees.flush()
        return super().rehome_window(*args, **kwargs)

    def _entries_of(self, req: Any, position: int) -> tuple[tuple[torch.Tensor, int], ...]:
        """A request keeps its ping-pong buffer, and the table keeps a copy."""
        table, kv = self.requests, req.kv
        place = kv.req_pool_idx * table.mamba_ping_pong_track_buffer_size + position
        return (kv.mamba_ping_pong_track_buffer, position), (
            table.req_index_to_mamba_ping_pong_track_buffer_mapping,
            place,
        )
