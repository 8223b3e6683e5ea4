"""Closing streaming sessions, each with its pages, a working slot and one lazy checkpoint."""

from functools import partial

import torch

from fusedpool.bench.allocator import LIVE_REQUESTS, LIVE_TOKENS, Allocator, Ranges
from fusedpool.bench.counting import watch_pools
from fusedpool.bench.ours import OurAllocator
from fusedpool.bench.trial import Snapshot, Trial
from fusedpool.pools.sessions import Holding, Sessions
from fusedpool.pools.state import StatePool
from fusedpool.profiles.timing import Calls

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

    watch = partial(watch_pools, pools=[allocator.pool, states])
    return Trial(calls(), snapshot=snapshot, watch=watch, bytes_per_page=allocator.bytes_per_page())


def baseline(allocator: Allocator) -> Trial:
    """One session at a time, as SGLang closes them: its row, its working slot, and each checkpoint that it holds."""
    states = allocator.state_allocator(NUM_STATE_SLOTS)
    free_rows = [allocator.release_alone(row, LIVE_TOKENS) for row in _ROWS]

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

    return Trial(calls(), snapshot=lambda: _snapshot(allocator, states.available_size()), watch=allocator.watch)


def _snapshot(allocator: Allocator, free_slots: int) -> Snapshot:
    return {**allocator.snapshot(), "free state slots": torch.tensor(free_slots)}
