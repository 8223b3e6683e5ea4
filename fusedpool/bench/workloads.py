"""The work of each pool operation, written once for every side.

A workload yields the call to measure, and then undoes it with the opposite operation of the same allocator.
"""

from collections.abc import Callable

import torch

from fusedpool.bench.side import LIVE_REQUESTS, LIVE_TOKENS, Ranges, Side
from fusedpool.bench.trial import Calls, Trial

Workload = Callable[[Side], Calls]

NUM_SLOTS = 4096
BATCH_REQUESTS = 32
EXTEND_TOKENS = 256
EVICT_TOKENS = 128


def start(workload: Workload, side: Side) -> Trial:
    """Prefill the live requests, and give the trial that runs `workload` among them."""
    side.extend(_ranges(LIVE_REQUESTS, 0, LIVE_TOKENS))()
    return Trial(
        workload(side),
        snapshot=side.snapshot,
        watch=side.watch,
        host_tensors=lambda: side.host_tensors,
        bytes_per_page=side.bytes_per_page(),
    )


def alloc(side: Side) -> Calls:
    call = side.alloc(NUM_SLOTS)
    while True:
        slots = yield call
        side.free_segments([slots])()


def extend(side: Side) -> Calls:
    ranges = _ranges(BATCH_REQUESTS, LIVE_TOKENS, LIVE_TOKENS + EXTEND_TOKENS)
    call, undo = side.extend(ranges), side.release(ranges)
    while True:
        yield call
        undo()


def decode(side: Side) -> Calls:
    call = side.decode(_ranges(LIVE_REQUESTS, LIVE_TOKENS, LIVE_TOKENS + 1))
    while True:
        slots = yield call
        side.free(slots)()
        side.settle()


def release(side: Side, num_rows: int = BATCH_REQUESTS) -> Calls:
    ranges = _ranges(num_rows, 0, LIVE_TOKENS)
    call, undo = side.release(ranges), side.extend(ranges)
    while True:
        yield call
        undo()


def free_segments(side: Side) -> Calls:
    ranges = _ranges(BATCH_REQUESTS, 0, LIVE_TOKENS)
    undo, slots = side.extend(ranges), _slots(side, ranges)
    while True:
        yield side.free_segments(list(slots.split(LIVE_TOKENS)))
        slots = undo()


def free(side: Side) -> Calls:
    ranges = _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS)
    undo, slots, order = side.extend(ranges), _slots(side, ranges), _shuffle(side)
    while True:
        yield side.free(slots[order])
        side.settle()
        slots = undo()


def evict(side: Side) -> Calls:
    ranges = _ranges(LIVE_REQUESTS, 0, EVICT_TOKENS)
    call, slots = side.evict(ranges), _slots(side, ranges)
    while True:
        yield call
        side.restore_window(slots)


def free_window(side: Side) -> Calls:
    slots = _slots(side, _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS))
    call = side.free_window(slots[_shuffle(side)])
    while True:
        yield call
        side.settle()
        side.restore_window(slots)


def translate(side: Side) -> Calls:
    call = side.translate(_slots(side, _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS)))
    while True:
        yield call


def _ranges(num_rows: int, start: int, end: int) -> Ranges:
    """The same positions of `num_rows` rows, spread evenly over the live ones."""
    return Ranges(list(range(0, LIVE_REQUESTS, LIVE_REQUESTS // num_rows)), [start] * num_rows, [end] * num_rows)


def _slots(side: Side, ranges: Ranges) -> torch.Tensor:
    return torch.cat([side.table[row, start:end] for row, start, end in zip(*ranges, strict=True)]).long()


def _shuffle(side: Side) -> torch.Tensor:
    return torch.randperm(NUM_SLOTS, generator=torch.Generator().manual_seed(0)).to(side.device)
