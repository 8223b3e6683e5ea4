"""The calls with which a scheduler stages frees and growths of KV pages. `base.py` says when they are applied."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch

from fusedpool.kernels import ops
from fusedpool.kernels.layout import cdiv
from fusedpool.kernels.ops import NO_PREFIXES, Lengths, Prefixes
from fusedpool.pools.base import Core
from fusedpool.pools.kv import KVPool, Part
from fusedpool.pools.rings import View
from fusedpool.profiles import ranges
from fusedpool.runtime._native import DECODE, EVICT, RELEASE, vector
from fusedpool.runtime.checks import HostInts

Span = tuple[int, ...]  # a row, a start and an end; for a release or a growth, also where its window peers begin


class Target(IntEnum):
    """What a free gives back, in launch order: a peer can be found only while its full page is held."""

    PEERS = 0  # the window peers of full slots
    BOTH = 1
    FULL = 2  # or the only side of a plain pool
    WINDOW = 3  # window slots


_PEERS, _BOTH, _FULL, _WINDOW = Target  # Found faster than an enum's attributes.


class StagingPool(KVPool):
    """The staging calls are for one thread, and for the one request table that `serve` names.

    They run between two forward passes, on cold caches, where every Python call shows. So they round up with no `cdiv`.
    """

    def __init__(self, core: Core, view: View) -> None:
        super().__init__(core, view)
        self.sides: tuple[Any, ...] = (self,)  # each a `PagePool`; a window pool has two
        self.uncounted = False  # whether frees that only the device can count were staged since the last `settle`
        self._unstage()

    def serve(self, table: torch.Tensor) -> None:
        """Name the table whose rows staged calls mean."""
        self.table, self._claims = table, self._core.row_claims(len(table))
        self._empty_int32 = self._empty(0, dtype=torch.int32).new_empty
        self._row_ends = None  # A scheduler checks its own books for leaks.

    def settle(self) -> None:
        self.uncounted = False
        super().settle()

    def stage_run(self, target: Target, slots: torch.Tensor, *, owned: bool = False) -> None:
        """Free slots that begin a page. Unless they are `owned`, the caller may overwrite them, so they are copied."""
        if num_pages := (slots.numel() + self._page_size - 1) // self._page_size:
            if self._peer_ring is None:
                target = _FULL
            elif target is not _FULL:
                self._ledger.staged[self._peer_ring] += num_pages
            if target is _FULL or target is _BOTH:
                self._ledger.staged[self._ring] += num_pages
            self.link.order()
            self._runs.setdefault(target, []).append(slots if owned else slots.to(torch.int64, copy=True))
            self._core.staged, self._evicts_first = self, bool(self._evictions)

    def stage_slots(self, target: Target, slots: torch.Tensor) -> None:
        """Free a copy of arbitrary slots. They count at once only at page size 1, where each is a page."""
        if self._page_size == 1:
            self.stage_run(target, slots)
        elif slots.numel():
            self.link.order()
            self._scattered.setdefault(target, []).append(slots.to(torch.int64, copy=True))
            self._core.staged, self._evicts_first, self.uncounted = self, bool(self._evictions), True

    def stage_release(self, row: int, start: int, end: int, evicted: int = 0) -> None:
        """Release part of a row, whose peers below `evicted` are gone. `start` and `evicted` begin pages."""
        size, staged = self._page_size, self._ledger.staged
        end_page = (end + size - 1) // size
        staged[self._ring] += end_page - start // size
        if self._peer_ring is not None:
            staged[self._peer_ring] += max(end_page - max(start, evicted) // size, 0)
        self._releases.append(span := (row, start, end, evicted))
        self.staged_rows.setdefault(row, []).append(span)
        self._core.staged = self

    def stage_evictions(self, spans: Iterable[Span]) -> None:
        """Free the window peers of each (row, start, end), whose bounds begin pages."""
        assert self._peer_ring is not None
        for span in spans:
            row, start, end = span
            self._ledger.staged[self._peer_ring] += (end - start) // self._page_size
            self._evictions.append(span)
            self.staged_rows.setdefault(row, []).append(span)
            self._core.staged = self

    def stage_growth(self, row: int, start: int, end: int, window_start: int = 0) -> bool:
        """Extend a row, with window peers from the page of `window_start` on. False if that does not fit."""
        first, stop = cdiv(start, self._page_size), cdiv(end, self._page_size)
        needed = {self._ring: stop - first}
        if self._peer_ring is not None:
            num_peers = max(stop - max(first, window_start // self._page_size), 0)
            needed[self._peer_ring] = needed.get(self._peer_ring, 0) + num_peers
        if any(count > self._ledger.available(ring) for ring, count in needed.items()):
            return False
        for ring, count in needed.items():
            self._ledger.staged[ring] -= count
        self._growths.append((row, start, end, window_start))
        self._core.staged = self
        return True

    def read_row_from(self, row: int, copy: torch.Tensor) -> bool:
        """Have the work that is staged on `row` read this copy of its slots. False, with nothing done, if it cannot."""
        span, *others = self.staged_rows[row]
        if others or not self._evictions or span is not self._evictions[-1]:
            return False
        _, start, end = span
        if end > len(copy):
            return False
        del self._evictions[-1], self.staged_rows[row]
        self._runs.setdefault(_PEERS, []).append(copy[start:end])
        return True

    def advance(
        self, rows: torch.Tensor, new_lens: HostInts, lens: torch.Tensor, original_lens: torch.Tensor
    ) -> tuple[torch.Tensor, ...] | None:
        """A server's decode step: the staged releases and evictions, and a slot for each row, in one launch.

        All but `new_lens` are on the device, so only the frees are uploaded. Gives the new slots, their window slots,
        and `lens` and `original_lens` each a token longer. Or None, with the frees done all the same.
        """
        old, count, _kept = vector(self.link, "lens", lens)
        old_original, num_original, _also_kept = vector(self.link, "original_lens", original_lens)
        if num_original != count:
            raise ValueError(f"original_lens has {num_original} entries, but lens has {count}")
        grown, grown_original = self._empty(count), self._empty_int32(count)
        lengths = Lengths(old, old_original, grown.data_ptr(), grown_original.data_ptr(), count)
        release, evict = self._parts_for_step() if self._core.staged else (None, None)
        # A `Part` is a verb, its columns on the host, and their copies on the device. The host has no rows, so the
        # kernel claims each one, to find any that comes twice. `KVPool._step` makes the launch.
        decode = DECODE, None, new_lens, rows, grown
        args = self.table, release, evict, decode, lengths, self._claims
        slots = ranges.within("step", count, self._step, *args) if ranges.active else self._step(*args)
        return None if slots is None else (*slots, grown, grown_original)

    def step_rows(self, rows: HostInts, new_lens: HostInts) -> tuple[torch.Tensor, torch.Tensor] | None:
        """`advance`, for rows that are on the host. Gives just the new slots and their window slots."""
        return ranges.within("step", rows, self._step, self.table, *self._parts_for_step(), (DECODE, rows, new_lens))

    def extend_rows(
        self, columns: Sequence[HostInts | None], *copies: torch.Tensor | None, prefixes: Prefixes = NO_PREFIXES
    ) -> torch.Tensor | None:
        """`extend`, from the columns (rows, starts, ends) and their device copies. It writes `prefixes` too."""
        self.apply_staged()
        _, starts, _ = columns
        return ranges.within("extend", starts, self._extend, self.table, (*columns, None), *copies, prefixes=prefixes)

    def _unstage(self) -> None:
        self._runs: dict[Target, list[torch.Tensor]] = {}
        self._scattered: dict[Target, list[torch.Tensor]] = {}
        self._releases: list[Span] = []
        self._evictions: list[Span] = []
        self._growths: list[Span] = []
        self.staged_rows: dict[int, list[Span]] = {}  # the releases and evictions, which read their rows at launch
        self._evicts_first = False  # whether slots were staged after an eviction, whose pages they may free
        self._core.staged, self._ledger.staged = None, [0, 0]

    def _forget_all(self) -> None:
        self._unstage()
        self.uncounted = False

    def _parts_for_step(self) -> tuple[Part | None, Part | None]:
        """The staged releases and evictions, for a fused step to do. All else that is staged is launched now."""
        releases, evictions, runs, scattered = self._releases, self._evictions, self._runs, self._scattered
        # A fused step releases first, which must not overtake an eviction from the same row.
        overtakes = releases and evictions and any(len(self.staged_rows[row]) > 1 for row, _, _ in evictions)
        if overtakes or self._evicts_first or self._growths:
            self._apply()
            return None, None
        self._unstage()
        if runs or scattered:
            self._free_tensors(runs, scattered)
        return (
            (RELEASE, *zip(*releases, strict=True)) if releases else None,
            (EVICT, *zip(*evictions, strict=True)) if evictions else None,
        )

    def _apply(self) -> None:
        evictions, releases, growths = self._evictions, self._releases, self._growths
        runs, scattered = self._runs, self._scattered
        self._unstage()
        if evictions:
            ranges.within("evict", evictions, self._evict, self.table, *zip(*evictions, strict=True))
        if runs or scattered:
            self._free_tensors(runs, scattered)
        if releases:
            rows, starts, ends, evicted = zip(*releases, strict=True)
            self.release(self.table, rows, starts, ends, evicted=evicted)
        if growths:
            self._grow(growths)

    _apply_for_forward = _apply  # The same as the base class's, with one call less.

    def _grow(self, growths: list[Span]) -> None:
        rows, starts, ends, window_starts = zip(*growths, strict=True)
        if self.extend(self.table, rows, starts, ends, window_starts=window_starts) is None:
            raise RuntimeError("the pages of a staged growth are gone, after a faulty free")

    def _free_tensors(
        self, runs: dict[Target, list[torch.Tensor]], scattered: dict[Target, list[torch.Tensor]]
    ) -> None:
        self.link.order()
        if self.link.changed_stream:  # Their memory may be another stream's, which would reuse it once they go.
            self.link.keep_alive(tensor for tensors in (*runs.values(), *scattered.values()) for tensor in tensors)
        for target in sorted(runs | scattered):
            pool = self if target <= _BOTH else self.sides[target is _WINDOW]
            if tensors := runs.get(target):
                if target > _BOTH and self._page_size == 1 and len(tensors) > 1 and tensors[0].numel() <= 2:
                    tensors = [torch.cat(tensors)]  # Joined, runs this short need no upload.
                op = ops.evict_segments if target is _PEERS else ops.free_segments
                ranges.within(op.name, tensors, pool._free_runs, op, tensors)
            if tensors := scattered.get(target):
                slots = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
                op = ops.free_window if target is _PEERS else ops.free
                ranges.within(op.name, slots, pool._free_slots, op, slots)
