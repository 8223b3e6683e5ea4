"""The rival design: page ids in lists on the host, and one upload of the page table a step, as in vLLM.

This is the design at its cheapest, and not vLLM's code. It keeps no object, reference count or hash for a page, finds
the requests that need one with numpy, and checks nothing.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fusedpool.bench.operations.allocator import LIVE_REQUESTS, LIVE_TOKENS, MAX_LEN, Shape, Snapshot
from fusedpool.bench.operations.compare import Case, Rig, Trial
from fusedpool.bench.operations.ours import OurAllocator
from fusedpool.kernels.layout import cdiv
from fusedpool.pools.window import WindowPool
from fusedpool.profiles.timing import Calls
from fusedpool.replay.trace import Ints

FEW, FINISHED, EVICTING, EVICT_TOKENS = 8, 8, 16, 128
PREFILLS, PREFILL_TOKENS = 32, 256

_ROWS = np.arange(LIVE_REQUESTS)
_ZEROS = np.zeros_like(_ROWS)
_LENS = LIVE_TOKENS + _ROWS % 64  # staggered, so that a page boundary comes to few requests at a time


class Step(NamedTuple):
    """The first rows finish, the next ones evict the start of their windows, and `rows` grow to `ends`."""

    rows: Ints
    ends: Ints
    finished: int = 0
    evicting: int = 0


DECODE = Step(_ROWS, _LENS + 1)
SMALL_DECODE = Step(_ROWS[:FEW], _LENS[:FEW] + 1)
BUSY_DECODE = Step(_ROWS[FINISHED:], _LENS[FINISHED:] + 1, FINISHED, EVICTING)
PREFILL = Step(_ROWS[:PREFILLS], _LENS[:PREFILLS] + PREFILL_TOKENS)


class _Lists:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.size, sides = shape.page_size, 2 if shape.windowed else 1
        self.free = [deque(range(1, shape.num_pages + 1)) for _ in range(sides)]
        self.held: list[list[list[int]]] = [[[] for _ in _ROWS] for _ in range(sides)]
        self.host = torch.zeros(LIVE_REQUESTS, sides, MAX_LEN // self.size, dtype=torch.int32)
        if device.type != "cpu":
            self.host = self.host.pin_memory()
        self.table, self.on_device = self.host.numpy().swapaxes(0, 1), self.host.to(device, copy=True)

    def grow(self, rows: Ints, starts: Ints, ends: Ints) -> None:
        before, after = cdiv(starts, self.size), cdiv(ends, self.size)
        growing = np.flatnonzero(after > before)
        growth = list(zip(rows[growing].tolist(), before[growing].tolist(), after[growing].tolist(), strict=True))
        for free, held, table in zip(self.free, self.held, self.table, strict=True):
            take = free.popleft
            for row, first, last in growth:
                if last == first + 1:
                    table[row, first] = page = take()
                    held[row].append(page)
                else:
                    table[row, first:last] = pages = [take() for _ in range(first, last)]
                    held[row] += pages

    def release(self, row: int, first_page: int = 0) -> None:
        for free, held in zip(self.free, self.held, strict=True):
            free.extend(held[row][first_page:])
            del held[row][first_page:]

    def evict(self, row: int, num_tokens: int) -> None:
        pages, count = self.held[1][row], num_tokens // self.size
        self.free[1].extend(pages[:count])
        del pages[:count]

    def upload(self, rows: Ints, positions: Ints) -> torch.Tensor:
        """Send the table's rows in use, and the slots of the step's new tokens on each side."""
        used = rows[-1] + 1
        self.on_device[:used].copy_(self.host[:used], non_blocking=True)
        slots = self.table[:, rows, positions // self.size] * np.int64(self.size) + positions % self.size
        return torch.from_numpy(slots).to(self.on_device.device, non_blocking=True)


def rival(step: Step, shape: Shape, device: torch.device) -> Trial:
    lists, starts, slots = _Lists(shape, device), _LENS[step.rows], [torch.zeros(0)]
    growth, grown = step.ends - starts, step.rows[cdiv(step.ends, lists.size) > cdiv(starts, lists.size)].tolist()
    lists.grow(_ROWS, _ZEROS, _LENS)

    def call() -> None:
        for row in range(step.finished):
            lists.release(row)
        if shape.windowed:
            for row in range(step.finished, step.finished + step.evicting):
                lists.evict(row, EVICT_TOKENS)
        lists.grow(step.rows, starts, step.ends)
        if step is PREFILL:
            positions = np.arange(growth.sum()) + np.repeat(step.ends - growth.cumsum(), growth)
            slots[0] = lists.upload(np.repeat(step.rows, growth), positions)
        else:
            slots[0] = lists.upload(step.rows, starts)

    def undo() -> None:
        again = step.finished + step.evicting
        for row in range(again):
            lists.release(row)
        for row in grown:
            lists.release(row, cdiv(int(_LENS[row]), lists.size))
        lists.grow(_ROWS[:again], _ZEROS[:again], _LENS[:again])

    def snapshot() -> Snapshot:
        return {"free tokens": torch.tensor([len(free) * lists.size for free in lists.free]), "new slots": slots[0]}

    return Trial(_calls(call, undo), snapshot)


def ours(step: Step, allocator: OurAllocator) -> Trial:
    pool, table = allocator.pool, allocator.table
    pool.extend(table, _ROWS, _ZEROS, _LENS)
    slots: list[torch.Tensor] = []
    done, evicting = slice(step.finished), slice(step.finished, step.finished + step.evicting)
    frees = {"release": (_ROWS[done], _ZEROS[done], _LENS[done])} if step.finished else {}
    if step.finished and isinstance(pool, WindowPool):
        frees["release"] += (_ZEROS[done],)  # type: ignore[assignment]
        frees["evict"] = _ROWS[evicting], _ZEROS[evicting], _ZEROS[evicting] + EVICT_TOKENS
    grow = partial(pool.step, table, step.rows, step.ends, **frees)
    if step is PREFILL:
        grow = partial(pool.extend, table, step.rows, _LENS[step.rows], step.ends)

    def call() -> None:
        taken = grow()
        if isinstance(taken, torch.Tensor) and isinstance(pool, WindowPool):
            taken = taken, pool.translate(taken)
        assert taken is not None
        slots[:] = taken if isinstance(taken, tuple) else [taken]

    def undo() -> None:
        pool.release(table, step.rows, _LENS[step.rows], step.ends)
        if step.finished:
            again = slice(evicting.stop)
            pool.release(table, _ROWS[evicting], _ZEROS[evicting], _LENS[evicting])
            pool.extend(table, _ROWS[again], _ZEROS[again], _LENS[again])
        pool.settle()

    def snapshot() -> Snapshot:
        pool.audit()
        return {"free tokens": torch.tensor(allocator.available()), "new slots": torch.stack(slots)}

    return Trial(_calls(call, undo), snapshot, [pool])


def _calls(call: Callable[[], None], undo: Callable[[], None]) -> Calls:
    while True:
        yield call
        undo()


def _build(step: Step, shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
    return ours(step, OurAllocator(shape, rig.device, rig.backend)), rival(step, shape, rig.device)


CASES = [
    Case("host_lists", work, shape.label, partial(_build, step, shape))
    for step, work in (
        (SMALL_DECODE, f"a decode of {FEW}"),
        (DECODE, f"a decode of {LIVE_REQUESTS}"),
        (BUSY_DECODE, f"a decode after {FINISHED} finishes"),
        (PREFILL, f"a prefill of {PREFILLS} by {PREFILL_TOKENS}"),
    )
    for shape in (Shape(1), Shape(16), Shape(16, windowed=True))
]
