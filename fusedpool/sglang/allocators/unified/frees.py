"""Frees, which wait for one launch.

They are booked at once, or as their free group ends, so SGLang's counts are right without a launch. That comes before
anything reads what they change on the device: the free lists, a band's tables or a queued row of the request table.
"""

from array import array
from collections.abc import Iterable
from typing import Any

import torch

from fusedpool.pools.bands import BandPool, Runs
from fusedpool.sglang.allocators.frees import Watched


class ChainQueue(Watched):
    def __init__(self, pool: BandPool, chain: Any, table: torch.Tensor) -> None:
        self.pool, self.device = pool, pool._device
        super().__init__()
        self.page_size: int = chain.page_size
        self._chain, self._address, self._width = chain, table.data_ptr(), table.shape[1]
        self.table, self._num_bytes = table, table.nbytes
        pool._core.row_claims(len(table))  # now, and not while serving
        self.due_lens = array("q", [0]) * len(table)  # by row: no eviction falls due at a shorter length
        self._runs: dict[Any, Runs] = {}  # by band
        self._booked: dict[Any, int] = {}  # how many of their pages
        self._rows: dict[int, list[tuple[Runs, int, int, int]]] = {}  # where each run's words are, its start and end
        self._entries: list[tuple[torch.Tensor, int]] = []
        self._released: list[int] = []  # the address and count of each stretch of cells that the launch clears
        self._insert: tuple[int, Any] | None = None

    def add(self, bands: Iterable[Any], slots: torch.Tensor, step: int = 1, *, owned: bool) -> None:
        """Free the page of every `step`th slot. Unless they are `owned`, the caller may overwrite them at once."""
        grouped, offset = self._chain.free_group is not None, slots.data_ptr() - self._address
        if slots.ndim == 1 and 0 <= offset < self._num_bytes and step == self.page_size and slots.stride(0) == 1:
            (row, start), owned = divmod(offset // 4, self._width), True  # Its writers are watched.
            for band in bands:
                self._add_range(band, row, start, start + slots.numel())
        else:
            if slots.ndim != 1 or (grouped and not owned):
                slots, step, owned = slots.flatten()[::step].clone(), 1, True
            for band in bands:
                self._runs_of(band).add(slots, step)
        if not owned:
            self.flush()
        elif not grouped:
            self.book()

    def evict(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Queue the window's pages of each (row, start, end). The caller books them."""
        window = self._chain.swa_attn_allocator
        for row, start, end in ranges:
            self._add_range(window, row, start, end)

    def clear_cells(self, row: int, start: int, end: int) -> None:
        """Have the launch that frees this range of a row write padding there, so that the row no longer names it."""
        if row in self._rows and start < end:
            self._released += self._address + 4 * (row * self._width + start), min(end, self._width) - start

    def release_entry(self, band: Any, own: tuple[torch.Tensor, int], copy: tuple[torch.Tensor, int]) -> None:
        """Free the slot in an entry of a request's ping-pong buffer, and empty that entry and the table's copy."""
        self._runs_of(band).add_at(own[0].data_ptr() + 8 * own[1], 8 | 1, 1)
        self._entries += own, copy
        if self._chain.free_group is None:
            self.book()

    def expect_insert(self, row: int, insert: Any) -> None:
        """Note that `insert.value` is about to be the prefix cache's own copy of `row`, which is then rewritten."""
        self._insert = (row, insert)

    def before_write(self, index: Any) -> None:
        """Call before `table[index]` is written."""
        if self._rows:
            row = index[0] if isinstance(index, tuple) else index
            if not isinstance(row, int) or (row in self._rows and not self._read_from_copy(row)):
                self.flush()

    def book(self) -> None:
        for band, runs in self._runs.items() if self._runs and self.on_scheduler_thread() else ():
            if count := runs.num_pages - self._booked.get(band, 0):
                self._booked[band] = runs.num_pages
                band.book(count)

    def flush(self) -> None:
        if self._runs and self.on_scheduler_thread():
            self.book()
            queued, entries, released = self._runs, self._entries, self._released
            self.forget()
            self.pool.unbind([band.freeing(runs) for band, runs in queued.items()], entries, released)

    def forget(self) -> None:
        self._runs, self._booked, self._rows, self._entries, self._released, self._insert = {}, {}, {}, [], [], None

    def _runs_of(self, band: Any) -> Runs:
        if (runs := self._runs.get(band)) is None:
            runs = self._runs[band] = Runs()
        return runs

    def _add_range(self, band: Any, row: int, start: int, end: int) -> None:
        runs, size = self._runs_of(band), self.page_size
        self._insert = None  # The row may have changed since that copy was made.
        self._rows.setdefault(row, []).append((runs, len(runs.words), start, end))
        runs.add_at(self._address + 4 * (row * self._width + start), 4 * size, -((start - end) // size))

    def _read_from_copy(self, row: int) -> bool:
        """Point what is queued for `row` at the prefix cache's copy, which saves a launch for each prefill."""
        if self._insert is None:
            return False
        (inserted_row, insert), self._insert = self._insert, None
        copy, cells = insert.value, self._address + 4 * row * self._width
        if any(0 <= address - cells < 4 * self._width for address in self._released[::2]):
            return False  # The launch would clear what is about to be written.
        if inserted_row != row or copy is None or any(end > len(copy) for *_, end in self._rows[row]):
            return False
        for runs, place, start, _ in self._rows.pop(row):
            runs.words[place : place + 2] = copy.data_ptr() + 8 * start, 8 * self.page_size | 1
            runs.tensors.append(copy)
        return True
