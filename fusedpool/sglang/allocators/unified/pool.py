"""The pool behind SGLang's chain allocator, which stages frees for one `unbind`.

The bands count a free at once, or as its free group ends, so SGLang's counts are right with no launch. The launch must
come before anything reads what it changes on the device: the free lists, a band's tables or a staged row.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusedpool.pools.bands import BandPool, Runs
from fusedpool.pools.selfcheck import check_backend


class _RowRun(NamedTuple):
    """A staged range of a row."""

    runs: Runs  # of its band
    first_word: int  # in `runs.words`
    start: int
    end: int


class ChainPool(BandPool):
    def __init__(self, chain: Any, table: torch.Tensor, backend: str) -> None:
        super().__init__(table.device, backend, check_backend)
        self.page_size: int = chain.page_size
        self._chain, self._address, self._width = chain, table.data_ptr(), table.shape[1]
        self.table, self._num_bytes = table, table.nbytes
        self._core.row_claims(len(table))  # now, and not while serving
        self.tables = {
            band: self.band(
                band.ids.virtual_to_physical[:-1],  # Each table ends in a sentinel.
                band.ids.physical_to_virtual[:-1],
                band.page_size,
                band.entry_bytes_per_page * band._zero_pages_on_alloc,
            )
            for band in chain.members
        }
        self.unstage()

    def stage_run(self, bands: Iterable[Any], slots: torch.Tensor, step: int = 1, *, owned: bool) -> None:
        """Free the page of every `step`th slot. Unless they are `owned`, the caller may overwrite them at once."""
        grouped, offset = self._chain.free_group is not None, slots.data_ptr() - self._address
        if slots.ndim == 1 and 0 <= offset < self._num_bytes and step == self.page_size and slots.stride(0) == 1:
            (row, start), owned = divmod(offset // 4, self._width), True  # The table's writers are watched.
            for band in bands:
                self._stage_range(band, row, start, start + slots.numel())
        else:
            if slots.ndim != 1 or (grouped and not owned):
                slots, step, owned = slots.flatten()[::step].clone(), 1, True
            for band in bands:
                self._runs_of(band).add(slots, step)
        if not owned:
            self.apply_staged()
        elif not grouped:
            self.book()

    def stage_evictions(self, spans: Iterable[tuple[int, int, int]]) -> None:
        """Free the window's pages of each (row, start, end). The caller books them."""
        window = self._chain.swa_attn_allocator
        for row, start, end in spans:
            self._stage_range(window, row, start, end)

    def stage_entry(self, band: Any, own: tuple[torch.Tensor, int], copy: tuple[torch.Tensor, int]) -> None:
        """Free the slot in an entry of a request's ping-pong buffer, and empty that entry and the table's copy."""
        self._runs_of(band).add_at(own[0].data_ptr() + 8 * own[1], 8 | 1, 1)
        self._entries += own, copy
        if self._chain.free_group is None:
            self.book()

    def clear_cells(self, row: int, start: int, end: int) -> None:
        """Have the launch that frees this range of a row write padding there, so that the row no longer names it."""
        if row in self.staged_rows and start < end:
            self._released += self._address + 4 * (row * self._width + start), min(end, self._width) - start

    def read_row_from(self, row: int, copy: torch.Tensor) -> bool:
        """Have the work that is staged on `row` read this copy of its slots. False, with nothing done, if it cannot."""
        cells = self._address + 4 * row * self._width
        if any(0 <= address - cells < 4 * self._width for address in self._released[::2]):
            return False  # The launch would clear what is about to be written.
        if any(staged.end > len(copy) for staged in self.staged_rows[row]):
            return False
        for runs, first_word, start, _ in self.staged_rows.pop(row):
            runs.words[first_word : first_word + 2] = copy.data_ptr() + 8 * start, 8 * self.page_size | 1
            runs.tensors.append(copy)
        return True

    def book(self) -> None:
        """Have each band count its staged pages as free."""
        if self._runs and self._chain.watch.on_scheduler_thread():
            for band, runs in self._runs.items():
                if count := runs.num_pages - self._booked.get(band, 0):
                    self._booked[band] = runs.num_pages
                    band.book(count)

    def unstage(self) -> None:
        self._runs: dict[Any, Runs] = {}  # by band
        self._booked: dict[Any, int] = {}  # how many of their pages
        self.staged_rows: dict[int, list[_RowRun]] = {}
        self._entries: list[tuple[torch.Tensor, int]] = []
        self._released: list[int] = []  # the address and count of each stretch of cells that the launch clears
        self._core.staged = None

    def _apply(self) -> None:
        if self._chain.watch.on_scheduler_thread():
            self.book()
            staged, entries, released = self._runs, self._entries, self._released
            self.unstage()
            self.unbind([band.freeing(runs) for band, runs in staged.items()], entries, released)

    def _runs_of(self, band: Any) -> Runs:
        if (runs := self._runs.get(band)) is None:
            runs = self._runs[band] = Runs()
            self._core.staged = self
        return runs

    def _stage_range(self, band: Any, row: int, start: int, end: int) -> None:
        runs, size = self._runs_of(band), self.page_size
        self.staged_rows.setdefault(row, []).append(tuple.__new__(_RowRun, (runs, len(runs.words), start, end)))
        runs.add_at(self._address + 4 * (row * self._width + start), 4 * size, (end - start + size - 1) // size)
