"""Rows that wait for one `extend`. A scheduler admits request by request, and each counts here at once."""

from fusedpool.pools.free_queue import FreeQueue
from fusedpool.pools.window import WindowPool


class GrowthQueue:
    """Flush before a queued row is read or released. Until then, `frees` counts its pages as taken."""

    def __init__(self, frees: FreeQueue) -> None:
        self._frees = frees
        self._ranges: list[tuple[int, int, int, int]] = []

    def add(self, row: int, start: int, end: int, window_start: int = 0) -> bool:
        """Queue a row's growth, with window peers from the page of `window_start` on. False if it does not fit."""
        frees, size = self._frees, self._frees.page_size
        first, stop = -(-start // size), -(-end // size)
        counts = stop - first, max(stop - max(first, window_start // size), 0)
        if any(counts[side] * size > frees.available(side) for side in range(len(frees.sides))):
            return False
        frees.set_aside(frees.num_set_aside[0] + counts[0], frees.num_set_aside[1] + counts[1])
        self._ranges.append((row, start, end, window_start))
        return True

    def flush(self) -> None:
        if not self._ranges:
            return
        frees, (rows, starts, ends, window_starts) = self._frees, zip(*self._ranges, strict=True)
        self._ranges = []
        frees.set_aside(0, 0)
        frees.flush()
        if isinstance(frees.pool, WindowPool):
            slots = frees.pool.extend(frees.table, rows, starts, ends, window_starts=window_starts)
        else:
            slots = frees.pool.extend(frees.table, rows, starts, ends)
        if slots is None:
            raise RuntimeError("the pages that were set aside are gone: they were allocated, or a free was faulty")
