"""Frees as the prefix cache and the scheduler make them, one level above the allocator, where no copy is needed.

A tree node's slots are its own, and it drops them as it frees them. A request's slots are named by row and range.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.mem_cache.kv.advance import advance_tracking, coalesce_ranges, retire_window_rows
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.runtime_context import get_memory

from fusedpool.pools.entries import PING
from fusedpool.pools.staged_pages import Target
from fusedpool.pools.staged_slots import SlotRef
from fusedpool.sglang.allocators import NO_SLOT
from fusedpool.sglang.allocators.mamba.handles import SlotTensor
from fusedpool.sglang.allocators.watch import TableWatch
from fusedpool.sglang.counts import WINDOW


class BatchingStorage(StaticKVStorage):  # type: ignore[misc]
    def acquire(self, reqs: list[Any]) -> Any:
        # A row's next owner may write it behind the table's back, as beam search does.
        self._allocator.watch.before_write(slice(None))
        self._allocator.watch.note_new_owners((rows := super().acquire(reqs)) or ())
        return rows

    def take_rows(self, num_rows: int) -> Any:
        self._allocator.pool.apply_staged()  # as in `acquire`
        return super().take_rows(num_rows)

    # A tree node's slots are int64. Any others may be a view of the int32 table, and so are not ours to keep.

    def free_units(self, sub_pool: str, ids: torch.Tensor, *, rotation_base: int | None = None) -> None:
        target = Target.PEERS if sub_pool == WINDOW else Target.FULL
        self._allocator.pool.stage_run(target, ids, owned=ids.dtype is torch.int64)

    def free_token_rows(self, ids: torch.Tensor, *, rotation_base: int | None = None) -> None:
        self._allocator.pool.stage_run(Target.BOTH, ids, owned=ids.dtype is torch.int64)

    def free_owner_rows(self, ids: torch.Tensor) -> None:
        self._allocator.pool.stage_run(Target.FULL, ids, owned=ids.dtype is torch.int64)

    def free_state_slots(self, sub_pool: str, slots: torch.Tensor) -> None:
        self._allocator.state_slots.free(slots, owned=True)

    def release_row(self, req: Any) -> None:
        if (slots := self._allocator.state_slots) is not None:
            slots.pool.vacate(req.kv.req_pool_idx)
        super().release_row(req)

    def take_tracking_slot(self, req: Any, position: int) -> bool:
        state = self._allocator.state
        if fits := state.slots.available_size() > 0:
            state.set_entry(req.kv, position, state.slots.take_into(req.kv.req_pool_idx, PING + position))
        return bool(fits)

    def take_tracking_slots(self, candidates: Sequence[tuple[Any, int]], cache: Any) -> int:
        """Fill this position of each request's ping-pong buffer, for as many of the first as there is room for."""
        cache.evict_for_alloc(KVDemand(state_slots=len(candidates)))
        num_served = sum(self.take_tracking_slot(req, position) for req, position in candidates)
        self._allocator.state_slots.pool.apply_staged()  # The caller reads the ping-pong table next.
        return num_served

    def release_tracking_slot(self, req: Any, position: int) -> None:
        self._allocator.state_slots.free(req.kv.mamba_ping_pong_track_buffer[position])
        self._allocator.state.set_entry(req.kv, position, None)

    def donate_tracking_slot(self, sub_pool: str, req: Any, new_slot: Any) -> Any:
        """Cancel `new_slot`, which is only staged, and stage a new one for the donated entry."""
        state, position = self._allocator.state, self.requests.get_mamba_ping_pong_keep_idx(req)
        donated = req.kv.mamba_ping_pong_track_buffer[position]
        if new_slot is not NO_SLOT:
            state.slots.free(new_slot)
        if not req.kv.mamba_ping_pong_empty[position]:
            state.slots.pool.stage_donation(donated)
        replacement = None if new_slot is NO_SLOT else state.slots.take_into(req.kv.req_pool_idx, PING + position)
        state.set_entry(req.kv, position, replacement)
        return donated.view()

    @contextmanager
    def lease_state_slots(self, sub_pool: str, count: int) -> Iterator[None]:
        slots = self._allocator.state_slots
        # A cache with a host tier may read a checkpoint as soon as it has it.
        slots.defers_copies = not get_memory().enable_hierarchical_cache
        if not slots.defers_copies and not self.requests.enable_mamba_extra_buffer:
            slots.leased = [slot[None] for slot in slots.alloc(min(count, slots.available_size()))]
        try:
            yield
        finally:
            slots.defers_copies = False
            while slots.leased:
                slots.free(slots.leased.pop(), owned=True)
            slots.pool.apply_staged()  # The prefix cache may now read the checkpoints' tensors.

    def copy_state(self, sub_pool: str, src: torch.Tensor, dst: torch.Tensor | SlotRef) -> None:
        slots = self._allocator.state_slots
        if slots.defers_copies and isinstance(dst, SlotTensor) and dst.ref.staged:
            slots.pool.stage_copy(src, dst)
        else:
            slots.pool.apply_staged()  # SGLang's copy reads both tensors.
            super().copy_state(sub_pool, src, dst.view() if isinstance(dst, SlotRef) else dst)

    def window_ids(self, sub_pool: str, owner_ids: torch.Tensor) -> Any:
        # The tree asks at every insert, and only about live peers, which no staged free can change.
        return self._allocator.get_kvcache().full_to_swa_index_mapping.index_select(0, owner_ids)

    def advance(
        self,
        req: Any,
        frontier: int | None = None,
        *,
        window: int | None = None,
        tracking: Any = None,
        shares_prefixes: bool = False,
        window_sub_pool: str | None = None,
        **limits: Any,
    ) -> None:
        if tracking is not None:
            advance_tracking(self, req, tracking)
        if window is None:
            return
        pool, row = self._allocator.pool, req.kv.req_pool_idx
        retire_window_rows(
            req,
            frontier,
            window_sub_pool=window_sub_pool or WINDOW,
            sliding_window_size=window,
            page_size=pool.page_size,
            req_to_token_pool=self.requests,
            token_to_kv_pool_allocator=self._allocator,
            supports_prefix_sharing=shares_prefixes,
            free_segment=lambda slots, start_pos: pool.stage_evictions([(row, start_pos, start_pos + slots.numel())]),
            **limits,
        )


def release_row(watch: TableWatch, kv: Any, ranges: list[tuple[int, int]]) -> bool:
    """Stage these ranges of a request's row. False, with nothing staged, if a bound is not one that stock accepts."""
    page_size, nonempty = watch.page_size, []
    for start, end in coalesce_ranges(ranges) if len(ranges) > 1 else ranges:
        if start < end:
            if start % page_size or end > watch.width:
                return False
            nonempty.append((start, end))
    if not nonempty:
        return True
    # The request itself has evicted the peers from `gone_from` up to `gone_to`.
    gone_from = gone_to = 0
    if (evicted := kv.get_evicted_seqlen(WINDOW)) and evicted > (floor := kv.window_dead_lo(page_size)):
        gone_from, gone_to = floor, evicted
    if gone_from % page_size or gone_to % page_size:
        return False
    for start, end in nonempty:
        if start < gone_from:
            watch.pool.stage_release(kv.req_pool_idx, start, min(end, gone_from))
        if end > gone_from:
            watch.pool.stage_release(kv.req_pool_idx, max(start, gone_from), end, gone_to)
    return True
