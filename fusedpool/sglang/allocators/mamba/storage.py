"""SGLang's state storage, which gives requests their Mamba slots and takes them back."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.kv.state_storage import StateSlotsExhausted, StateStorage

from fusedpool.pools.entries import NO_ROW, PING, WORKING
from fusedpool.pools.staged_slots import SlotRef
from fusedpool.sglang.allocators.mamba.handles import Checkpoint, SlotTensor
from fusedpool.sglang.allocators.mamba.slots import MambaPool, SlotAdapter
from fusedpool.sglang.allocators.watch import Watch


class StateAdapter(StateStorage):  # type: ignore[misc]
    slots: SlotAdapter
    empty_entry: SlotRef

    @classmethod
    def adopt(cls, state: Any, pool: MambaPool, requests: Any) -> None:
        """Turn SGLang's state storage and its slot allocator, which must have nothing allocated, into adapters."""
        del state.slots.free_slots
        state.__class__, state.slots.__class__ = cls, SlotAdapter
        state.slots.pool, state.slots.watch, state.slots.leased = pool, Watch(pool), []
        state.empty_entry = Checkpoint(pool.slots.new_full((1,), -1), 0, staged=False)
        pool.serve(requests, state.pool)

    def acquire(self, table: Any, reqs: Sequence[Any], rows: Sequence[int]) -> None:
        """One launch gives every request what it lacks, and writes both of the table's columns."""
        pool, kvs = self.slots.pool, {row: req.kv for req, row in zip(reqs, rows, strict=True)}
        fresh = {row: kv for row, kv in kvs.items() if kv.mamba_pool_idx is None}
        tracks = table.enable_mamba_extra_buffer
        untracked = {row: kv for row, kv in kvs.items() if tracks and kv.mamba_ping_pong_track_buffer is None}
        needed = len(fresh) + (len(untracked) * table.mamba_initial_tracking_slots if untracked else 0)
        if needed > pool.available():
            raise StateSlotsExhausted(
                f"{needed} Mamba slots are needed and {pool.available()} are free; "
                "raise --max-mamba-cache-size or --mamba-full-memory-ratio"
            )
        taken_early = {}
        for row, kv in kvs.items():
            if (slot := kv.mamba_pool_idx) is None:
                continue
            ref = getattr(slot, "ref", None)
            if ref and ref.staged and ref.row == NO_ROW:  # It was staged when its prefix was matched.
                pool.bind(ref, row, WORKING)
            elif not ref or ref.row != row:  # A load from the host needed it at once.
                taken_early[row] = kv
        if fresh:
            refs = pool.stage_fill([(row, WORKING) for row in fresh])
            views = refs[0].ids[refs[0].index : refs[-1].index + 1].unbind()
            for kv, view, ref in zip(fresh.values(), views, refs, strict=True):
                kv.mamba_pool_idx, kv.mamba_needs_clear = SlotTensor.of(view, ref), True
        if untracked:
            self._start_tracking(table, untracked)
        pool.acquire_staged()
        if taken_early:
            early_rows, ids = self._on_device(taken_early)
            table.req_index_to_mamba_index_mapping[early_rows] = ids.int()
        if fresh and (self.pool.replayssm_write_pos is not None or self.own_state is not None):
            fresh_rows, ids = self._on_device(fresh)
            if self.pool.replayssm_write_pos is not None:
                self.pool.replayssm_write_pos.index_fill_(0, ids, 0)
            if self.own_state is not None:
                self.own_state.reset_state_slots(ids, fresh_rows)

    def release(self, table: Any, req: Any, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        kv = req.kv
        kv.mamba_pool_idx = getattr(kv.mamba_pool_idx, "ref", kv.mamba_pool_idx)  # which spares a tensor
        super().release(table, req, mamba_ping_pong_track_buffer_to_keep)

    def alloc_ping_pong_buffer(self, table: Any, req: Any) -> bool:
        if fits := self.slots.available_size() >= table.mamba_initial_tracking_slots:
            self._start_tracking(table, {req.kv.req_pool_idx: req.kv})
        return bool(fits)

    def set_entry(self, kv: Any, position: int, slot: SlotRef | None) -> None:
        kv.mamba_ping_pong_track_buffer[position] = self.empty_entry if slot is None else slot
        kv.mamba_ping_pong_empty[position] = slot is None

    def _start_tracking(self, table: Any, kvs: dict[int, Any]) -> None:
        """`kvs` are by row."""
        width, count = table.mamba_ping_pong_track_buffer_size, table.mamba_initial_tracking_slots
        columns, last = range(PING, PING + count), 0 if table.enable_mamba_extra_buffer_lazy else width - 1
        taken = self.slots.pool.stage_fill([(row, column) for row in kvs for column in columns]) if count else []
        rest, empty = [self.empty_entry] * (width - count), [position >= count for position in range(width)]
        for nth, kv in enumerate(kvs.values()):
            first = nth * count
            kv.mamba_ping_pong_track_buffer, kv.mamba_ping_pong_empty = taken[first : first + count] + rest, [*empty]
            kv.mamba_next_track_idx, kv.mamba_last_track_idx, kv.mamba_prev_track_seqlen = 0, last, None

    def _on_device(self, kvs: dict[int, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.slots.pool.link.to_tensor(array("q", kvs).tobytes(), torch.int64)
        return rows, torch.stack([kv.mamba_pool_idx for kv in kvs.values()])
