"""SGLang frees request by request and node by node. This queue counts each free at once, and launches them together.

It is flushed before anything could see or spoil a queued free: an allocation, a remap, a translation, a write to a
queued table row, a row's reissue, or a forward pass.
"""

import threading
from collections import Counter
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch

from fusedpool.pools.alarms import Alarms
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.page import PagePool
from fusedpool.pools.window import WindowPool

_PIECE_TOKENS = 1 << 18


class Target(IntEnum):
    """What a free gives back, in launch order: a peer can be found only while its full page is held."""

    PEERS = 0  # the window peers of full slots
    BOTH = 1
    FULL = 2  # or the only side of a plain pool
    WINDOW = 3  # window slots


_SIDES = {Target.PEERS: (1,), Target.BOTH: (0, 1), Target.FULL: (0,), Target.WINDOW: (1,)}  # that gain pages


class FreeQueue:
    def __init__(self, pool: PagePool | WindowPool, requests: Any = None) -> None:
        self.pool = pool
        self.requests = requests  # SGLang's request table, whose rows `release` and `evict` name
        self.sides = (pool.full, pool.window) if isinstance(pool, WindowPool) else (pool,)
        self.page_size = pool.page_size
        self.device, self.alarms = pool._core.device, Alarms(pool)
        self._unsure = False  # whether there are frees, queued or launched, that only the device can count
        self._thread = threading.get_ident()
        self._forget()

    def on_scheduler_thread(self) -> bool:
        """SGLang's watchdog reads the pools too, when the GPU may be hung. It must neither wait nor launch."""
        return threading.get_ident() == self._thread

    def _forget(self) -> None:
        self._pending = False
        self._num_pages = [0, 0]  # counted and not yet launched, on each side
        self._runs: dict[Target, list[torch.Tensor]] = {}
        self._loose: dict[Target, list[torch.Tensor]] = {}
        self._releases: list[tuple[int, int, int, int]] = []
        self._evictions: list[tuple[int, int, int]] = []
        self._rows: Counter[int] = Counter()  # how many queued ranges each row has
        self._insert: tuple[int, Any] | None = None

    def available(self, side: int = 0) -> int:
        """Free tokens, exactly. Waits for the device only after a free for which stock would have waited too."""
        if self._unsure and self.on_scheduler_thread():
            self.settle()
        return self.sides[side].available() + self._num_pages[side] * self.page_size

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
            self._pending = self._unsure = True

    def release(self, row: int, start: int, end: int, evicted: int = 0) -> None:
        """Queue part of a row, whose peers below `evicted` are gone. `start` and `evicted` begin pages."""
        end_page = -(-end // self.page_size)
        self._num_pages[0] += end_page - start // self.page_size
        self._num_pages[1] += max(end_page - max(start, evicted) // self.page_size, 0)
        self._releases.append((row, start, end, evicted))
        self._rows[row] += 1
        self._pending = True

    def evict(self, ranges: list[tuple[int, int, int]]) -> None:
        """Queue the window peers of each (row, start, end), whose bounds begin pages."""
        if ranges:
            rows, starts, ends = zip(*ranges, strict=True)
            self._num_pages[1] += (sum(ends) - sum(starts)) // self.page_size
            self._evictions += ranges
            self._rows.update(rows)
            self._pending = True

    def expect_insert(self, row: int, insert: Any) -> None:
        """Note that `insert.value` is about to be the prefix cache's own copy of `row`, which is then rewritten."""
        self._insert = (row, insert)

    def before_write(self, index: Any) -> None:
        """Call before `table[index]` is written."""
        if self._rows:
            row = index[0] if isinstance(index, tuple) else index
            if not isinstance(row, int) or (row in self._rows and not self._evict_from_copy(row)):
                self.flush()

    def _evict_from_copy(self, row: int) -> bool:
        """Point the eviction just queued for `row` at the prefix cache's copy, which saves a launch per prefill."""
        if self._insert is None:
            return False
        (inserted_row, insert), self._insert = self._insert, None
        if inserted_row != row or insert.value is None or self._rows[row] != 1 or not self._evictions:
            return False
        evicted_row, start, end = self._evictions[-1]
        if evicted_row != row or end > len(insert.value):
            return False
        del self._evictions[-1], self._rows[row]
        self._runs.setdefault(Target.PEERS, []).append(insert.value[start:end])
        return True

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
                pool.evict(self.requests.req_to_token, *zip(*evictions, strict=True))
            if Target.PEERS in runs:
                row = _as_table_row(runs.pop(Target.PEERS), self.page_size)
                pool.evict(row, (0,), (0,), (row.shape[1],))
            if Target.PEERS in loose:
                pool.free_window(_joined(loose.pop(Target.PEERS)))
            if Target.BOTH in runs:
                pool.free_segments(runs.pop(Target.BOTH), peers_live=True)
            if Target.BOTH in loose:
                pool.free(_joined(loose.pop(Target.BOTH)))
        if releases:
            rows, starts, ends, evicted = zip(*releases, strict=True)
            if isinstance(pool, WindowPool):
                pool.release(self.requests.req_to_token, rows, starts, ends, evicted=evicted)
            else:
                pool.release(self.requests.req_to_token, rows, starts, ends)
        for target, tensors in runs.items():
            if self.page_size == 1 and tensors[0].numel() <= 2:
                tensors = [_joined(tensors)]  # State slots come in ones and twos. Joined, they need no upload.
            self.sides[target is Target.WINDOW].free_segments(tensors)
        for target, tensors in loose.items():
            self.sides[target is Target.WINDOW].free(_joined(tensors))

    def tick(self) -> int:
        """End a step, on the scheduler's own thread and stream. Returns a stamp above those of all calls so far."""
        self._thread = threading.get_ident()
        self.flush()
        self.device.order()
        self.device.changed_stream = False
        return self.pool._core.ledger.end_step()

    def settle(self) -> None:
        self.flush()
        self._unsure = False
        with suppress(PoolFault):  # The alarms have it.
            self.pool.settle()

    def free_pages(self, side: int = 0) -> torch.Tensor:
        self.flush()
        return self.sides[side].free_pages()

    def clear(self, *num_tokens: int) -> None:
        """Free everything, and leave each side its first `num_tokens`: the mapping's address may be in a CUDA graph."""
        for side, wanted in zip(self.sides, num_tokens, strict=True):
            if wanted // self.page_size > side.num_pages:
                raise ValueError(f"a pool of {side.num_pages * self.page_size} tokens cannot grow to {wanted}")
        self._forget()
        self._unsure = False
        self.pool.clear()
        for side, wanted in zip(self.sides, num_tokens, strict=True):
            if (num_pages := wanted // self.page_size) < side.num_pages:
                _hold_all_but(side, num_pages)


def _hold_all_but(pool: PagePool, num_pages: int) -> None:
    """Send an empty pool's first pages round the ring and take the rest, in pieces, since memory is short by now."""
    piece = max(_PIECE_TOKENS // pool.page_size, 1)
    for count, kept in ((num_pages, True), (pool.num_pages - num_pages, False)):
        for done in range(0, count, piece):
            slots = pool.alloc(min(piece, count - done) * pool.page_size)
            assert slots is not None
            if kept:
                pool.free_segments([slots])


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _as_table_row(runs: list[torch.Tensor], page_size: int) -> torch.Tensor:
    """The runs end to end as a table of one row, each padded to whole pages."""
    pieces = []
    for run in runs:
        pieces.append(run)
        if missing := -run.numel() % page_size:
            pieces.append(run[-1:].expand(missing))
    return _joined(pieces).to(torch.int32).unsqueeze(0)
