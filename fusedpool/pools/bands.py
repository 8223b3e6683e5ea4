"""Binds, unbinds and moves the pages of SGLang's unified memory, each in one launch for a whole batch.

There, every kind of page has a band of one buffer. Requests hold virtual pages, and two tables bind each to a physical
page, so that a band can move. The tables, and where each band lies, are SGLang's.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusedpool.kernels import ops
from fusedpool.kernels.layout import UNCLAIMED, Kind
from fusedpool.pools.base import Core, DeviceChoice, Pool, pool_call
from fusedpool.runtime._native import pack_words, vector
from fusedpool.runtime.backends import BackendChoice, Check
from fusedpool.runtime.checks import describe_table

BAND_OPERATIONS = ("bind", "unbind", "rebind", "fill_slots")
_LINE = 2048  # elements that one block zeroes at a time
_NO_BAND = ops.Placement(ops.Band(0, 0, 0, 0), ops.ABSENT, 0, 0, 0, 0)
_NO_ROWS = ops.Table(0, 0, 0, 0, 0), ops.ABSENT, ops.ABSENT, 0, 1, 0


class BandTables(NamedTuple):
    words: ops.Band
    page_size: int
    page_words: int  # to zero in a page that is handed out
    claims: torch.Tensor
    tables: tuple[torch.Tensor, torch.Tensor]  # to physical pages, and to virtual ones


class PhysicalPages(NamedTuple):
    """The physical pages that a band gives out: `holes`, and then `fresh`."""

    band: BandTables
    holes: torch.Tensor | None
    fresh: range


class Decode(NamedTuple):
    owner: BandTables  # of the table's pages
    table: torch.Tensor
    rows: torch.Tensor
    lens: torch.Tensor  # before the decode


class Runs:
    """Slots to free, one for each page, as they lie on the device. They are read at the launch."""

    def __init__(self) -> None:
        self.words: list[int] = []  # the address, stride and count of each run
        self.tensors: list[torch.Tensor] = []  # that hold them
        self.num_pages = 0

    def add(self, slots: torch.Tensor, step: int = 1) -> None:
        """Every `step`th element of a vector of int32 or int64."""
        size = slots.element_size()
        self.add_at(slots.data_ptr(), slots.stride(0) * step * size | size // 8, (slots.numel() + step - 1) // step)
        self.tensors.append(slots)

    def add_at(self, address: int, stride: int, count: int) -> None:
        self.words += address, stride, count
        self.num_pages += count


class FreeIds:
    """A first-in first-out list of at most `limit` ids, which grows in place. Its owner takes from the front.

    An entry is booked first, and written by the next `unbind`. It is never written again, so a view of it stays good.
    """

    def __init__(self, ids: torch.Tensor, limit: int) -> None:
        self._room, self._tail, self._limit, self._booked = ids, ids.numel(), limit, 0
        self._old: torch.Tensor | None = None  # what that `unbind` must copy to the start of the room

    def book(self, count: int, num_left: int) -> None:
        """`num_left` entries have not been taken. Room is made for all that can be freed before they are written."""
        booked = self._booked
        needed = count if booked else max(count, self._limit - num_left)
        if self._tail + needed > self._room.numel():
            if self._old is None:
                self._old = self.last(max(num_left - booked, 0), booked)
            self._tail = self._old.numel() + booked
            self._room = self._room.new_empty(self._tail + needed + self._limit)
        self._tail += count
        self._booked += count

    def last(self, count: int, skipped: int = 0) -> torch.Tensor:
        """The entries ahead of the `skipped` newest."""
        end = self._tail - skipped
        return self._room[end - count : end]

    def unwritten(self) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The old list and the new, for a `Freeing`. From here on they count as written."""
        old, booked, self._old, self._booked = self._old, self._booked, None, 0
        return old, self.last(booked if old is None else self._tail)


class Freeing(NamedTuple):
    """Each new list is as long as the old one and the freed pages together. An old one may be None."""

    band: BandTables
    runs: Runs
    old_ids: torch.Tensor | None
    ids: torch.Tensor
    old_holes: torch.Tensor | None
    holes: torch.Tensor


class BandPool(Pool):
    """Has no pages of its own: only the kernels, and the record of their faults."""

    def __init__(self, device: DeviceChoice, backend: BackendChoice, check: Check | None) -> None:
        super().__init__(core := Core({"unused": 1}, BAND_OPERATIONS, device, backend, check))
        self._view = core.state.view(1, core.state.rings[0], Kind.FULL)

    def band(self, to_physical: torch.Tensor, to_virtual: torch.Tensor, page_size: int, zeroed: int = 0) -> BandTables:
        """The tables are contiguous int64. `zeroed` is the bytes of a page, if it is to be handed out as zeros."""
        words = ops.Band(to_physical.data_ptr(), to_virtual.data_ptr(), len(to_physical), len(to_virtual))
        claims = self._core.state.allocate(len(to_physical), torch.int32).fill_(UNCLAIMED)
        return BandTables(words, page_size, zeroed // 8, claims, (to_physical, to_virtual))

    @pool_call
    def bind(
        self,
        ids: torch.Tensor,
        physical: Sequence[PhysicalPages],
        memory: torch.Tensor,
        *,
        decode: Decode | None = None,
        entries: Sequence[tuple[torch.Tensor, int]] = (),
    ) -> torch.Tensor | None:
        """Bind the virtual pages `ids` in one or two bands, or in none if there are none.

        With `decode`, each row grows by a token, on the next id if its page is full, and the new slots are returned.
        `entries` has two cells for each id, which are given it. A cell is an int64 tensor and an offset in it.
        """
        if not physical and decode is None:
            return None
        device, out, growth, claims = self.link, None, _NO_ROWS, 0
        placements = [*map(_placement, physical), _NO_BAND, _NO_BAND]
        if decode is not None:
            owner, table, rows, lens = decode
            (row_index, count, rows), (len_index, _, lens) = vector(device, "rows", rows), vector(device, "lens", lens)
            out, words = self._empty(count), describe_table(table, self.device)
            claims = self._core.row_claims(words.num_rows)
            growth = words, row_index, len_index, count, owner.page_size, out.data_ptr()
            if not physical:
                placements[0] = _NO_BAND._replace(band=owner.words)
        index, num_pages, ids = vector(device, "ids", ids)
        uploaded = device.upload(_addresses(entries)) if entries else 0
        self._launch(
            ops.bind,
            self._view,
            *(index, num_pages, placements[0], placements[1], memory.data_ptr()),
            *(*growth, uploaded, len(entries) // 2),
            claims=claims,
        )
        return out

    @pool_call
    def unbind(
        self, bands: Sequence[Freeing], entries: Sequence[tuple[torch.Tensor, int]] = (), released: Sequence[int] = ()
    ) -> None:
        """Free each band's runs and write its new lists. Then empty the entries and cells that the runs were in.

        `entries` become -1. `released` has the address and count of each stretch of table cells, which become padding.
        """
        records, runs, work = b"", array("q"), sum(released[1::2]) // ops.CELLS_PER_ITEM
        alive = [tensor for freeing in bands for tensor in freeing.runs.tensors]
        for band, own, old_ids, ids, old_holes, holes in bands:
            free_ids, free_holes = _free_list(old_ids, ids), _free_list(old_holes, holes)
            counts = band.page_size, len(own.words) // 3, own.num_pages
            records += pack_words((band.words, band.claims.data_ptr(), *counts, free_ids, free_holes))
            runs.extend(own.words)
            work += own.num_pages + (free_ids.num_old + free_holes.num_old) // ops.WORDS_PER_ITEM
        self.link.order()
        if self.link.changed_stream:
            self.link.keep_alive(alive)
        address = self.link.upload(records + runs.tobytes() + _addresses(entries) + array("q", released).tobytes())
        first_run = address + len(records)
        first_entry = first_run + 8 * len(runs)
        emptied = first_entry, len(entries), first_entry + 8 * len(entries), len(released) // 2
        self._launch(ops.unbind, self._view, address, len(bands), first_run, *emptied, work)

    @pool_call
    def rebind(self, band: BandTables, old: range, new: range, num_live: int) -> tuple[torch.Tensor, ...]:
        """Bind the `num_live` pages in the span `old` to pages in `new`, where those that lie in both stay.

        Returns the pages to copy from and those to copy to, both padded with page 0, and the holes that are left.
        """
        first, end = min(old.start, new.start), max(old.stop, new.stop)
        if not (first > 0 and end <= band.words.num_physical and 0 <= num_live <= len(new)):
            raise ValueError(f"{num_live} pages cannot move from {old} to {new}, of {band.words.num_physical}")
        shared = max(min(old.stop, new.stop) - max(old.start, new.start), 0)
        max_moves, num_holes = min(num_live, len(old) - shared), len(new) - num_live
        sources, targets, holes = self._empty(max_moves), self._empty(max_moves), self._empty(num_holes)
        self._launch(
            ops.rebind,
            self._view,
            *(band.words, first, end, new.start, new.stop),
            *(sources.data_ptr(), targets.data_ptr(), max_moves, holes.data_ptr(), num_holes),
        )
        return sources, targets, holes

    def zeroer(self, buffer: torch.Tensor) -> Callable[[torch.Tensor], None]:
        """A function that zeroes rows of a contiguous matrix, on the current stream and behind no other.

        A state can be many megabytes, so each row is cut into lines for the marker kernel's blocks to share.
        """
        (num_rows, width), size = buffer.shape, buffer.element_size()
        lines, rest = divmod(width, _LINE)
        parts = [(0, lines, _LINE)] if lines else []  # the start, number and length of some lines
        if rest:
            parts.append((lines * _LINE, 1, rest))
        described = [
            ops.Buffer(buffer.data_ptr() + start * size, num_rows, width, count, length, length, 1, size, 0, -1)
            for start, count, length in parts
        ]
        records = self._core.state.allocate(len(parts) * len(ops.Buffer._fields), torch.int64)
        records.copy_(torch.tensor(described, device="cpu").flatten())
        weights = ops.Weights(slot_elements=width)

        def zero(rows: torch.Tensor) -> None:
            index, count, rows = vector(self.link, "rows", rows)
            if count:
                self._launcher.launch(ops.fill_slots, weights, (records.data_ptr(), len(parts), index, count))

        return zero


def _placement(pages: PhysicalPages) -> ops.Placement:
    band, holes, fresh = pages
    index, count = (ops.ABSENT, 0) if holes is None else (ops.Index(holes.data_ptr(), 8 | 1), holes.numel())
    return ops.Placement(band.words, index, count, fresh.start, fresh.step, band.page_words)


def _free_list(old: torch.Tensor | None, new: torch.Tensor) -> ops.FreeList:
    words = (0, 0, new.data_ptr()) if old is None else (old.data_ptr(), old.numel(), new.data_ptr())
    return tuple.__new__(ops.FreeList, words)  # with no Python call


def _addresses(entries: Sequence[tuple[torch.Tensor, int]]) -> bytes:
    return array("q", [tensor.data_ptr() + 8 * offset for tensor, offset in entries]).tobytes()
