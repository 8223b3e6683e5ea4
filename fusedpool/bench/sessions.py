"""Closing streaming sessions, each with its pages, a working slot and one lazy checkpoint."""

from functools import partial

import torch

from fusedpool.bench.counting import watch_pools
from fusedpool.bench.ours import OurSide
from fusedpool.bench.side import LIVE_REQUESTS, LIVE_TOKENS, Ranges, Side
from fusedpool.bench.trial import Calls, Snapshot, Trial
from fusedpool.pools.sessions import Holding, Sessions
from fusedpool.pools.state import StatePool

NUM_STATE_SLOTS = 1024
_ROWS = list(range(LIVE_REQUESTS))
_ALL = Ranges(_ROWS, [0] * LIVE_REQUESTS, [LIVE_TOKENS] * LIVE_REQUESTS)


def ours(side: OurSide, backend: str) -> Trial:
    states = StatePool(NUM_STATE_SLOTS, LIVE_REQUESTS, policy="lazy", device=side.device, backend=backend)
    sessions, keys = Sessions(side.table, side.pool, states), [f"session {row}" for row in _ROWS]

    def calls() -> Calls:
        prefill = side.extend(_ALL)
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
        return _snapshot(side, states.available())

    watch = partial(watch_pools, pools=[side.pool, states])
    return Trial(calls(), snapshot=snapshot, watch=watch, bytes_per_page=side.bytes_per_page())


def baseline(side: Side) -> Trial:
    """One session at a time, as SGLang closes them: its row, its working slot, and each checkpoint that it holds."""
    allocator = side.state_allocator(NUM_STATE_SLOTS)
    free_rows = [side.release_alone(row, LIVE_TOKENS) for row in _ROWS]

    def close(working: list[torch.Tensor], pairs: list[torch.Tensor]) -> None:
        for free_row, slot, pair in zip(free_rows, working, pairs, strict=True):
            free_row()
            allocator.free(slot.unsqueeze(0))
            allocator.free(pair[0:1])

    def calls() -> Calls:
        prefill = side.extend(_ALL)
        while True:
            prefill()
            working, checkpoints = allocator.alloc(2 * LIVE_REQUESTS).view(2, -1)
            yield partial(close, list(working), list(torch.stack([checkpoints, torch.full_like(checkpoints, -1)], 1)))

    return Trial(calls(), snapshot=lambda: _snapshot(side, allocator.available_size()), watch=side.watch)


def _snapshot(side: Side, free_slots: int) -> Snapshot:
    return {**side.snapshot(), "free state slots": torch.tensor(free_slots)}
