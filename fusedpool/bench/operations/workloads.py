"""The work of each pool operation, written once for every allocator.

A workload yields the call to measure, and then undoes it with the opposite operation of the same allocator.
"""

from collections.abc import Callable

import torch

from fusedpool.bench.operations.allocator import LIVE_REQUESTS, LIVE_TOKENS, Allocator, Ranges
from fusedpool.bench.operations.compare import Trial
from fusedpool.profiles.timing import Calls

Workload = Callable[[Allocator], Calls]

NUM_SLOTS = 4096
BATCH_REQUESTS = 32
EXTEND_TOKENS = 256
EVICT_TOKENS = 128


def start(workload: Workload, allocator: Allocator) -> Trial:
    """Prefill the live requests, and give the trial that runs `workload` among them."""
    allocator.extend(_ranges(LIVE_REQUESTS, 0, LIVE_TOKENS))()
    return Trial(workload(allocator), allocator.snapshot, allocator.pools)


def alloc(allocator: Allocator) -> Calls:
    call = allocator.alloc(NUM_SLOTS)
    while True:
        slots = yield call
        allocator.free_segments([slots])()


def extend(allocator: Allocator) -> Calls:
    ranges = _ranges(BATCH_REQUESTS, LIVE_TOKENS, LIVE_TOKENS + EXTEND_TOKENS)
    call, undo = allocator.extend(ranges), allocator.release(ranges)
    while True:
        yield call
        undo()


def decode(allocator: Allocator) -> Calls:
    call = allocator.decode(_ranges(LIVE_REQUESTS, LIVE_TOKENS, LIVE_TOKENS + 1))
    while True:
        slots = yield call
        allocator.free(slots)()
        allocator.settle()


def release(allocator: Allocator) -> Calls:
    ranges = _ranges(BATCH_REQUESTS, 0, LIVE_TOKENS)
    call, undo = allocator.release(ranges), allocator.extend(ranges)
    while True:
        yield call
        undo()


def free_segments(allocator: Allocator) -> Calls:
    ranges = _ranges(BATCH_REQUESTS, 0, LIVE_TOKENS)
    undo, slots = allocator.extend(ranges), _slots(allocator, ranges)
    while True:
        yield allocator.free_segments(list(slots.split(LIVE_TOKENS)))
        slots = undo()


def free(allocator: Allocator) -> Calls:
    ranges = _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS)
    undo, slots, order = allocator.extend(ranges), _slots(allocator, ranges), _shuffle(allocator)
    while True:
        yield allocator.free(slots[order])
        allocator.settle()
        slots = undo()


def evict(allocator: Allocator) -> Calls:
    ranges = _ranges(LIVE_REQUESTS, 0, EVICT_TOKENS)
    call, slots = allocator.evict(ranges), _slots(allocator, ranges)
    while True:
        yield call
        allocator.restore_window(slots)


def free_window(allocator: Allocator) -> Calls:
    slots = _slots(allocator, _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS))
    call = allocator.free_window(slots[_shuffle(allocator)])
    while True:
        yield call
        allocator.settle()
        allocator.restore_window(slots)


def translate(allocator: Allocator) -> Calls:
    call = allocator.translate(_slots(allocator, _ranges(NUM_SLOTS // LIVE_TOKENS, 0, LIVE_TOKENS)))
    while True:
        yield call


def _ranges(num_rows: int, start: int, end: int) -> Ranges:
    """The same positions of `num_rows` rows, spread evenly over the live ones."""
    return Ranges(list(range(0, LIVE_REQUESTS, LIVE_REQUESTS // num_rows)), [start] * num_rows, [end] * num_rows)


def _slots(allocator: Allocator, ranges: Ranges) -> torch.Tensor:
    return torch.cat([allocator.table[row, start:end] for row, start, end in zip(*ranges, strict=True)]).long()


def _shuffle(allocator: Allocator) -> torch.Tensor:
    return torch.randperm(NUM_SLOTS, generator=torch.Generator().manual_seed(0)).to(allocator.device)
