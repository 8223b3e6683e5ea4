"""Turns each operation into argument words and launches it, on any compiled back end.

Every kernel takes int64 words only, in the order of its struct in `csrc/`: tensors travel as addresses and strides. So
no size, stride, alignment or index type can specialise a kernel, and all variants share this one lowering.
"""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedpool.kernels._planner import column_words
from fusedpool.kernels.arguments import Batch, Copies, Segments, StateRows, Step, index_words
from fusedpool.kernels.buffers import Marked, pack_records
from fusedpool.kernels.device import Device, Launch
from fusedpool.kernels.interrupts import uninterrupted
from fusedpool.kernels.layout import MAX_BLOCKS, ONE_BLOCK, OPERATION_CODES, PHASES, WHOLE, WORDS_PER_ITEM, restamp
from fusedpool.kernels.settings import Bucket, Setting, Tuning
from fusedpool.kernels.state import Entries, View

Words = tuple[int, ...]
# Pages. Reasoned, not measured: the step's one block would take 128 rounds a phase, against six more launches.
_MOST_FREED_IN_A_STEP = 1 << 15
_RUN = struct.Struct("3q")
_TO_RELEASE, _TO_EVICT, _TO_DECODE = (
    OPERATION_CODES[part] - OPERATION_CODES["step"] for part in ("release", "evict", "decode")
)


def _column_words(copies: Copies, address: int, num_rows: int) -> Words:
    """What the planner's `column_words` gives, for any tensors."""
    columns = [(address + 4 * num_rows * k, 4) if copy is None else index_words(copy) for k, copy in enumerate(copies)]
    return sum(columns, ())


def _ragged_words(batch: Batch, copies: Copies) -> Words:
    """A null index where the fourth column, the window starts, is absent; and the number of rows."""
    return (batch.num_rows,) if len(copies) == 4 else (0, 0, batch.num_rows)


def reclaiming(view: View, num_pages: int) -> int:
    """The work of freeing pages and clearing their mapping."""
    return num_pages if view.mapping is None else num_pages + num_pages * view.page_size // WORDS_PER_ITEM


class Launcher:
    def __init__(
        self, name: str, device: Device, tuning: Tuning, load: Callable[[Device, str, Setting], Launch]
    ) -> None:
        self.name = name
        self.tuning = "default"  # or the tables that the buckets came from
        self.launches = 0
        self._device = device
        self._load = load
        self._buckets: dict[str, list[tuple[int, int, Launch]]] = {}
        for operation, buckets in tuning.items():
            self.use(operation, buckets)

    def use(self, operation: str, buckets: Sequence[Bucket]) -> None:
        """Load these buckets' kernels, and launch `operation` by them from now on."""
        self._buckets[operation] = [
            (b.max_work, b.setting.spread * b.setting.block, self._load(self._device, operation, b.setting))
            for b in buckets
        ]

    def _choose(self, operation: str, work: int) -> tuple[Launch, int]:
        """The kernel for this much work, and its blocks."""
        for max_work, work_per_block, launch in self._buckets[operation]:
            if work <= max_work:
                return launch, min(-(-work // work_per_block), MAX_BLOCKS) if work_per_block else 1
        raise AssertionError(f"the last bucket of {operation} must take any size")

    def _spreads(self, operation: str) -> bool:
        """Whether its largest calls take many blocks."""
        return self._buckets[operation][-1][1] > 0

    def _run(self, operation: str, work: int, words: Words) -> None:
        """`words` begin with WHOLE, whose place each phase of a spread operation takes."""
        launch, blocks = self._choose(operation, work)
        if blocks == 1 or PHASES[operation] == ONE_BLOCK:
            launch(1, words)
            self.launches += 1
            return
        with uninterrupted():
            for phase in range(1, PHASES[operation] + 1):
                launch(blocks, (phase, *words[1:]))
                self.launches += 1

    def _run_stateless(self, operation: str, work: int, words: Words) -> None:
        launch, blocks = self._choose(operation, work)
        launch(blocks, words)
        self.launches += 1

    def _columns(self, packed: bytes, num_rows: int, copies: Copies) -> tuple[Words, object]:
        """Each column from its device copy, or else from the one upload, which must be kept until the launch."""
        address, kept = 0, None
        for copy in copies:
            if copy is None:
                address, kept = self._device.upload(packed)
                break
        return column_words(copies, address, num_rows) or _column_words(copies, address, num_rows), kept

    def alloc(self, view: View, stamp: int, num_pages: int, out: Tensor) -> None:
        tokens, peers = out.numel(), num_pages if view.peer else 0
        words = (WHOLE, view.address, stamp, tokens, num_pages, peers, out.data_ptr())
        self._run("alloc", tokens + (num_pages + peers) * view.scrub_work, words)

    def _grow(
        self, operation: str, view: View, stamp: int, batch: Batch, copies: Copies, more: Words, out: Tensor
    ) -> None:
        """`more` goes between the columns and the host's counts."""
        table, packed, num_rows, tokens, pages, peers = batch
        columns, _kept = self._columns(packed, num_rows, copies)
        if view.peer is None:
            peers = 0
        words = (WHOLE, view.address, stamp, *table, *columns, *more, tokens, pages, peers, out.data_ptr())
        self._run(operation, tokens + (pages + peers) * view.scrub_work, words)

    def extend(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        self._grow("extend", view, stamp, batch, copies, _ragged_words(batch, copies), out)

    def decode(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        self._grow("decode", view, stamp, batch, copies, (), out)

    def append(self, view: View, stamp: int, last_slots: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        self._grow("append", view, stamp, batch, copies, _ragged_words(batch, copies), out)

    def step(self, view: View, stamp: int, table: Tensor, step: Step, out: Tensor, peers: Tensor) -> None:
        table_words, packed, released_rows, released, evicted_rows, evicted, num_rows, num_pages, _, _ = step
        address, _kept = self._device.upload(packed)
        if released + evicted > _MOST_FREED_IN_A_STEP and self._spreads("release"):
            self._free_apart(view, stamp, step, address)
            released = evicted = 0
            if not num_rows:
                return
        stamps = stamp + _TO_RELEASE, stamp + _TO_EVICT, stamp + _TO_DECODE  # A fault names its part.
        counts = released_rows, released, evicted_rows, evicted, num_rows, num_pages
        words = (WHOLE, view.address, *stamps, *table_words, address, *counts, out.data_ptr(), peers.data_ptr())
        self._run("step", released + evicted + num_rows, words)

    def _free_apart(self, view: View, stamp: int, step: Step, address: int) -> None:
        """Launch a step's frees by their own kernels, from its upload at `address`."""
        parts = ("release", step.released_rows, step.released_pages), ("evict", step.evicted_rows, step.evicted_pages)
        for operation, num_rows, pages in parts:
            columns = _column_words((None,) * 3, address, num_rows)
            words = (WHOLE, view.address, restamp(stamp, operation), *step.table, *columns, num_rows, pages)
            if pages:
                self._run(operation, reclaiming(view, pages), words)
            address += 12 * num_rows

    def _free_ranges(self, operation: str, view: View, stamp: int, batch: Batch, copies: Copies) -> None:
        table, packed, num_rows, _, pages, _ = batch
        columns, _kept = self._columns(packed, num_rows, copies)
        self._run(operation, reclaiming(view, pages), (WHOLE, view.address, stamp, *table, *columns, num_rows, pages))

    def release(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies) -> None:
        self._free_ranges("release", view, stamp, batch, copies)

    def evict(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies) -> None:
        self._free_ranges("evict", view, stamp, batch, copies)

    def free(self, view: View, stamp: int, slots: Tensor) -> None:
        count = slots.numel()
        self._run("free", count, (WHOLE, view.address, stamp, *index_words(slots), count))

    def free_window(self, view: View, stamp: int, slots: Tensor) -> None:
        count = slots.numel()
        self._run("free_window", count, (WHOLE, view.address, stamp, *index_words(slots), count))

    def free_segments(self, view: View, stamp: int, segments: Segments) -> None:
        tensors, packed, num_pages = segments
        others, _kept = self._device.upload(packed[_RUN.size :]) if len(tensors) > 1 else (0, None)
        words = (WHOLE, view.address, stamp, *_RUN.unpack_from(packed), others, len(tensors), num_pages)
        self._run("free_segments", reclaiming(view, num_pages), words)

    def remap(self, view: View, stamp: int, slots: Tensor, window_slots: Tensor) -> None:
        count = slots.numel()
        self._run("remap", count, (WHOLE, view.address, stamp, *index_words(slots), count, *index_words(window_slots)))

    def _on_rows(
        self,
        operation: str,
        view: View,
        stamp: int,
        entries: Entries,
        rows: StateRows,
        count: int,
        out: Tensor | None,
    ) -> None:
        address, _kept = self._device.upload(rows.packed) if rows.copy is None else (0, None)
        named = (address, 4) if rows.copy is None else index_words(rows.copy)
        result = 0 if out is None else out.data_ptr()
        words = (WHOLE, view.address, stamp, *entries.words, *named, rows.num_rows, int(entries.eager), count, result)
        # One block does the rows, however many. Only zeroing is worth spreading.
        self._run(operation, 1 + count * view.scrub_work, words)

    def acquire(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int) -> None:
        self._on_rows("acquire", view, stamp, entries, rows, count, None)

    def track(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int, out: Tensor) -> None:
        self._on_rows("track", view, stamp, entries, rows, count, out)

    def commit(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        self._on_rows("commit", view, stamp, entries, rows, 0, None)

    def donate(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: Tensor) -> None:
        self._on_rows("donate", view, stamp, entries, rows, 0, out)

    def release_states(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        self._on_rows("release_states", view, stamp, entries, rows, 0, None)

    def held(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: Tensor) -> None:
        self._on_rows("held", view, stamp, entries, rows, 0, out)

    def translate(self, mapping: Tensor, slots: Tensor, out: Tensor) -> None:
        count = slots.numel()
        words = (mapping.data_ptr(), mapping.numel() - 1, *index_words(slots), count, out.data_ptr())
        self._run_stateless("translate", count, words)

    def fill_slots(self, marked: Marked) -> None:
        if marked.slots.numel() and marked.layout.num_records:
            address, _kept = self._device.upload(pack_records(marked))
            self._mark("fill_slots", marked, address)

    def count_mismatches(self, marked: Marked) -> Tensor:
        uploaded = self._device.to_tensor(pack_records(marked))
        if marked.slots.numel() and marked.layout.num_records:
            self._mark("count_mismatches", marked, uploaded.data_ptr())
        return uploaded.view(torch.int64)[0]

    def _mark(self, operation: str, marked: Marked, address: int) -> None:
        count, layout = marked.slots.numel(), marked.layout
        words = (address + 8, layout.num_records, *index_words(marked.slots), count, address)
        self._run_stateless(operation, count * layout.slot_elements, words)
