"""Frees that wait for one launch. A scheduler frees request by request and node by node; each counts here at once.

Flush before anything could see or spoil a queued free: an allocation, a remap, a translation, a write to a queued
table row, or a forward pass.
"""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum

import torch

from fusedpool.pools.pages import PagePool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.checks import HostInts


class Target(IntEnum):
    """What a free gives back, in launch order: a peer can be found only while its full page is held."""

    PEERS = 0  # the window peers of full slots
    BOTH = 1
    FULL = 2  # or the only side of a plain pool
    WINDOW = 3  # window slots


_SIDES = {Target.PEERS: (1,), Target.BOTH: (0, 1), Target.FULL: (0,), Target.WINDOW: (1,)}  # that gain pages


class FreeQueue:
    """`table` is the one whose rows `release`, `evict` and `step` name."""

    def __init__(self, pool: PagePool | WindowPool, table: torch.Tensor) -> None:
        self.pool, self.table, self.page_size, self.device = pool, table, pool.page_size, pool._core.device
        self.sides = (pool.full, pool.window) if isinstance(pool, WindowPool) else (pool,)
        self.uncounted = False  # whether there have been frees that only the device can count
        self.num_set_aside = 0, 0  # pages of each side
        self._forget()

    def _forget(self) -> None:
        self._pending = False
        self._num_pages = [-self.num_set_aside[0], -self.num_set_aside[1]]  # counted and not yet launched, on each side
        self._runs: dict[Target, list[torch.Tensor]] = {}
        self._loose: dict[Target, list[torch.Tensor]] = {}
        self._releases: list[tuple[int, int, int, int]] = []
        self._evictions: list[tuple[int, int, int]] = []
        self._rows: Counter[int] = Counter()  # how many queued ranges each row has

    def available(self, side: int = 0) -> int:
        return self.sides[side].available() + self._num_pages[side] * self.page_size

    def set_aside(self, num_pages: int, num_peers: int) -> None:
        """Leave so many out of `available` from now on, for an allocation that is yet to be launched."""
        self._num_pages[0] += self.num_set_aside[0] - num_pages
        self._num_pages[1] += self.num_set_aside[1] - num_peers
        self.num_set_aside = num_pages, num_peers

    def add_run(self, target: Target, slots: torch.Tensor, *, owned: bool = False) -> None:
        """Queue slots that begin a page. Unless they are `owned`, the caller may overwrite them, so they are copied."""
        if num_pages := -(-slots.numel() // self.page_size):
            self.device.order()
            self._runs.setdefault(target, []).append(slots if owned else slots.to(torch.int64, copy=True))
            for side in _SIDES[target]:
                self._num_pages[side] += num_pages
            self._pending = True

    def add_slots(self, target: Target, slots: torch.Tensor) -> None:
        """Queue a copy of arbitrary slots. At page size 1 each is a page, and counts at once."""
        if self.page_size == 1:
            self.add_run(target, slots)
        elif slots.numel():
            self.device.order()
            self._loose.setdefault(target, []).append(slots.to(torch.int64, copy=True))
            self._pending = self.uncounted = True

    def release(self, row: int, start: int, end: int, evicted: int = 0) -> None:
        """Queue part of a row, whose peers below `evicted` are gone. `start` and `evicted` begin pages."""
        end_page = -(-end // self.page_size)
        self._num_pages[0] += end_page - start // self.page_size
        self._num_pages[1] += max(end_page - max(start, evicted) // self.page_size, 0)
        self._releases.append((row, start, end, evicted))
        self._rows[row] += 1
        self._pending = True

    def evict(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Queue the window peers of each (row, start, end), whose bounds begin pages."""
        if ranges := list(ranges):
            rows, starts, ends = zip(*ranges, strict=True)
            self._num_pages[1] += (sum(ends) - sum(starts)) // self.page_size
            self._evictions += ranges
            self._rows.update(rows)
            self._pending = True

    def step(self, rows: HostInts, new_lens: HostInts) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Flush and decode, in one launch if only ranges are queued. The new slots and their window slots, or None."""
        if not self._pending and not isinstance(self.pool, WindowPool):
            slots = self.pool.decode(self.table, rows, new_lens)
            return None if slots is None else (slots, slots)
        # A fused step releases first, which must not overtake an eviction from the same row.
        if self._runs or self._loose or (self._releases and any(self._rows[row] > 1 for row, _, _ in self._evictions)):
            self.flush()
        releases, evictions = list(zip(*self._releases, strict=True)), list(zip(*self._evictions, strict=True))
        self._forget()
        if isinstance(self.pool, WindowPool):
            return self.pool.step(self.table, rows, new_lens, release=releases or None, evict=evictions or None)
        slots = self.pool.step(self.table, rows, new_lens, release=releases[:3] or None)
        return None if slots is None else (slots, slots)

    def flush(self) -> None:
        if not self._pending:
            return
        pool, runs, loose = self.pool, self._runs, self._loose
        evictions, releases = self._evictions, self._releases
        self._forget()
        self.device.order()
        if self.device.changed_stream:  # Their memory may be another stream's, which would reuse it once they go.
            self.device.keep_alive(tensor for tensors in (*runs.values(), *loose.values()) for tensor in tensors)
        if isinstance(pool, WindowPool):
            if evictions:
                pool.evict(self.table, *zip(*evictions, strict=True))
            if Target.PEERS in runs:
                pool.evict_segments(runs.pop(Target.PEERS))
            if Target.PEERS in loose:
                pool.free_window(_joined(loose.pop(Target.PEERS)))
            if Target.BOTH in runs:
                pool.free_segments(runs.pop(Target.BOTH), peers_live=True)
            if Target.BOTH in loose:
                pool.free(_joined(loose.pop(Target.BOTH)))
        if releases:
            rows, starts, ends, evicted = zip(*releases, strict=True)
            if isinstance(pool, WindowPool):
                pool.release(self.table, rows, starts, ends, evicted=evicted)
            else:
                pool.release(self.table, rows, starts, ends)
        for target, tensors in runs.items():
            if self.page_size == 1 and tensors[0].numel() <= 2:
                tensors = [_joined(tensors)]  # Joined, runs this short need no upload.
            self.sides[target is Target.WINDOW].free_segments(tensors)
        for target, tensors in loose.items():
            self.sides[target is Target.WINDOW].free(_joined(tensors))


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
