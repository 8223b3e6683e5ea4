"""Closing streaming sessions, each with its pages, a working slot and one lazy checkpoint."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fusedpool.bench.operations.allocator import LIVE_REQUESTS, LIVE_TOKENS, Allocator, Ranges, Shape, Snapshot
from fusedpool.bench.operations.cases import PAGE_1, PAGE_64, WINDOW_64
from fusedpool.bench.operations.compare import Case, Rig, Trial
from fusedpool.bench.operations.ours import OurAllocator
from fusedpool.bench.operations.plain import FreeList, PlainAllocator
from fusedpool.pools.sessions import Holding, Sessions
from fusedpool.pools.state import StatePool
from fusedpool.profiles.timing import Call, Calls

NUM_STATE_SLOTS = 1024
_ROWS = list(range(LIVE_REQUESTS))
_ALL = Ranges(_ROWS, [0] * LIVE_REQUESTS, [LIVE_TOKENS] * LIVE_REQUESTS)


def ours(allocator: OurAllocator, backend: str) -> Trial:
    states = StatePool(NUM_STATE_SLOTS, LIVE_REQUESTS, policy="lazy", device=allocator.device, backend=backend)
    sessions, keys = Sessions(allocator.table, allocator.pool, states), [f"session {row}" for row in _ROWS]

    def calls() -> Calls:
        prefill = allocator.extend(_ALL)
        while True:
            prefill()
            states.acquire(_ROWS)
            for row, key in enumerate(keys):
                sessions.park(key, Holding(row=row, length=LIVE_TOKENS, evicted=0))
            yield close

    def close() -> None:
        sessions.close(keys)

    def snapshot() -> Snapshot:
        states.audit()
        return _snapshot(allocator, states.available())

    return Trial(calls(), snapshot, [allocator.pool, states])


def _baseline_parts(allocator: Any) -> tuple[Any, list[Call]]:
    """A baseline's allocator of state slots, and for each row a call that frees it outside any free group."""
    if isinstance(allocator, PlainAllocator):
        slots = FreeList(NUM_STATE_SLOTS, allocator.device)
        states = SimpleNamespace(alloc=slots.take, free=slots.give, available_size=lambda: len(slots.page_ids))
        return states, [allocator.release(Ranges([row], [0], [LIVE_TOKENS])) for row in _ROWS]

    from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator

    def free_row(row: int) -> None:
        allocator.stock.free_segments([(allocator.table[row][0:LIVE_TOKENS], 0)])

    return MambaSlotAllocator(NUM_STATE_SLOTS, str(allocator.device)), [partial(free_row, row) for row in _ROWS]


def baseline(allocator: Allocator) -> Trial:
    """One session at a time, as SGLang closes them: its row, its working slot, and each checkpoint that it holds."""
    states, free_rows = _baseline_parts(allocator)

    def close(working: list[torch.Tensor], pairs: list[torch.Tensor]) -> None:
        for free_row, slot, pair in zip(free_rows, working, pairs, strict=True):
            free_row()
            states.free(slot.unsqueeze(0))
            states.free(pair[0:1])

    def calls() -> Calls:
        prefill = allocator.extend(_ALL)
        while True:
            prefill()
            working, checkpoints = states.alloc(2 * LIVE_REQUESTS).view(2, -1)
            yield partial(close, list(working), list(torch.stack([checkpoints, torch.full_like(checkpoints, -1)], 1)))

    return Trial(calls(), lambda: _snapshot(allocator, states.available_size()))


def _snapshot(allocator: Allocator, free_slots: int) -> Snapshot:
    return {**allocator.snapshot(), "free state slots": torch.tensor(free_slots)}


def _build(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
    our_side = ours(OurAllocator(shape, rig.device, rig.backend), rig.backend)
    return our_side, baseline(rig.open_baseline(shape, rig.device))


_WORK = f"{LIVE_REQUESTS} lazy sessions, with their pages and state slots"
CASES = [
    Case("close_sessions", _WORK, shape.label, partial(_build, shape), target=50)
    for shape in (PAGE_1, PAGE_64, WINDOW_64)
]
