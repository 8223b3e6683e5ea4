"""Turns each operation into argument words and launches it, on any compiled back end.

Every kernel takes int64 words only, in the order of its struct in `csrc/`: tensors travel as addresses and strides. So
no size, stride, alignment or index type can specialise a kernel, and all variants share this one lowering.
"""

from array import array
from collections.abc import Callable, Sequence

import torch

from fusedpool.kernels.arguments import Batch, Copies, StateRows, Table
from fusedpool.kernels.buffers import Marked, pack_records
from fusedpool.kernels.device import Device, Launch
from fusedpool.kernels.interrupts import uninterrupted
from fusedpool.kernels.layout import MAX_BLOCKS, ONE_BLOCK, PHASES, WHOLE
from fusedpool.kernels.settings import Bucket, Setting, Tuning
from fusedpool.kernels.state import Entries, View

Words = tuple[int, ...]
_NO_INDEX = (0, 0)
WORDS_PER_ITEM = 8  # Clearing this many mapping entries or buffer words counts as one item of work.


def index_words(vector: torch.Tensor, every: int = 1) -> tuple[int, int]:
    """The address of `vector[::every]` and its step in bytes, whose bit 0 says int64."""
    step = vector.stride()[0] * every
    return vector.data_ptr(), step * 8 + 1 if vector.dtype is torch.int64 else step * 4


def _scrubbing(view: View, num_blocks: int) -> int:
    """The work of zeroing blocks of a unified pool, were all of them to change kind."""
    return num_blocks * view.state.block_bytes // (8 * WORDS_PER_ITEM)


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

    def _run(self, operation: str, work: int, words: Words) -> None:
        launch, blocks = self._choose(operation, work)
        if blocks == 1 or PHASES[operation] == ONE_BLOCK:
            launch(1, (WHOLE, *words))
            self.launches += 1
            return
        with uninterrupted():
            for phase in range(1, PHASES[operation] + 1):
                launch(blocks, (phase, *words))
                self.launches += 1

    def _run_stateless(self, operation: str, work: int, words: Words) -> None:
        launch, blocks = self._choose(operation, work)
        launch(blocks, words)
        self.launches += 1

    def _columns(self, batch: Batch, copies: Copies) -> tuple[Words, object]:
        """Each column from its device copy, or else from the one upload, which must be kept until the launch."""
        words: Words = ()
        address, kept = 0, None
        offset, column_bytes = 0, 4 * batch.num_rows
        for copy in copies:
            if copy is None and kept is None:
                address, kept = self._device.upload(batch.packed)
            words += (address + offset, 4) if copy is None else index_words(copy)
            offset += column_bytes
        return words, kept

    def _take(
        self, operation: str, view: View, words: Words, tokens: int, pages: int, out: torch.Tensor, peers: int
    ) -> None:
        work = tokens + _scrubbing(view, pages + peers) if view.state.block_bytes else tokens
        self._run(operation, work, (*words, tokens, pages, peers, out.data_ptr()))

    def _reclaim(self, operation: str, view: View, num_pages: int, words: Words) -> None:
        self._run(operation, reclaiming(view, num_pages), words)

    def alloc(self, view: View, stamp: int, num_pages: int, out: torch.Tensor) -> None:
        self._take("alloc", view, (view.address, stamp), out.numel(), num_pages, out, num_pages if view.peer else 0)

    def extend(self, view: View, stamp: int, table: Table, batch: Batch, copies: Copies, out: torch.Tensor) -> None:
        columns, _kept = self._columns(batch, copies)
        words = (view.address, stamp, *table.words, *columns, *_NO_INDEX * (4 - len(copies)), batch.num_rows)
        self._take("extend", view, words, batch.num_tokens, batch.num_pages, out, batch.num_peers if view.peer else 0)

    def decode(self, view: View, stamp: int, table: Table, batch: Batch, copies: Copies, out: torch.Tensor) -> None:
        columns, _kept = self._columns(batch, copies)
        words = (view.address, stamp, *table.words, *columns)
        self._take("decode", view, words, batch.num_tokens, batch.num_pages, out, batch.num_peers if view.peer else 0)

    def append(self, view: View, stamp: int, batch: Batch, copies: Copies, out: torch.Tensor) -> None:
        columns, _kept = self._columns(batch, copies)
        words = (view.address, stamp, *columns, *_NO_INDEX * (4 - len(copies)), batch.num_rows)
        self._take("append", view, words, batch.num_tokens, batch.num_pages, out, batch.num_peers if view.peer else 0)

    def step(
        self, view: View, stamps: Words, table: Table, batches: Sequence[Batch], outs: Sequence[torch.Tensor]
    ) -> None:
        released, evicted, decoded = batches
        address, _kept = self._device.upload(released.packed + evicted.packed + decoded.packed)
        words = (
            *(view.address, *stamps, *table.words, address),
            *(released.num_rows, released.num_pages, evicted.num_rows, evicted.num_pages),
            *(decoded.num_rows, decoded.num_pages, outs[0].data_ptr(), outs[-1].data_ptr()),
        )
        self._run("step", released.num_pages + evicted.num_pages + decoded.num_rows, words)

    def _free_ranges(self, operation: str, view: View, stamp: int, table: Table, batch: Batch, copies: Copies) -> None:
        columns, _kept = self._columns(batch, copies)
        words = (view.address, stamp, *table.words, *columns, batch.num_rows, batch.num_pages)
        self._reclaim(operation, view, batch.num_pages, words)

    def release(self, view: View, stamp: int, table: Table, batch: Batch, copies: Copies) -> None:
        self._free_ranges("release", view, stamp, table, batch, copies)

    def evict(self, view: View, stamp: int, table: Table, batch: Batch, copies: Copies) -> None:
        self._free_ranges("evict", view, stamp, table, batch, copies)

    def free(self, view: View, stamp: int, slots: torch.Tensor) -> None:
        count = slots.numel()
        self._run("free", count, (view.address, stamp, *index_words(slots), count))

    def free_window(self, view: View, stamp: int, slots: torch.Tensor) -> None:
        count = slots.numel()
        self._run("free_window", count, (view.address, stamp, *index_words(slots), count))

    def free_segments(self, view: View, stamp: int, segments: Sequence[torch.Tensor], num_pages: int) -> None:
        size = view.page_size
        runs: list[int] = []
        for segment in segments:
            runs += index_words(segment, size)
            runs.append(-(-segment.numel() // size))
        others, _kept = self._device.upload(array("q", runs[3:]).tobytes()) if len(segments) > 1 else (0, None)
        self._reclaim(
            "free_segments", view, num_pages, (view.address, stamp, *runs[:3], others, len(segments), num_pages)
        )

    def remap(self, view: View, stamp: int, slots: torch.Tensor, window_slots: torch.Tensor) -> None:
        count = slots.numel()
        self._run("remap", count, (view.address, stamp, *index_words(slots), count, *index_words(window_slots)))

    def _on_rows(
        self,
        operation: str,
        view: View,
        stamp: int,
        entries: Entries,
        rows: StateRows,
        count: int,
        out: torch.Tensor | None,
    ) -> None:
        address, _kept = self._device.upload(rows.packed) if rows.copy is None else (0, None)
        named = (address, 4) if rows.copy is None else index_words(rows.copy)
        result = 0 if out is None else out.data_ptr()
        words = (view.address, stamp, *entries.words, *named, rows.num_rows, int(entries.eager), count, result)
        # One block does the rows, however many. Only zeroing is worth spreading.
        self._run(operation, 1 + _scrubbing(view, count), words)

    def acquire(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int) -> None:
        self._on_rows("acquire", view, stamp, entries, rows, count, None)

    def track(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int, out: torch.Tensor) -> None:
        self._on_rows("track", view, stamp, entries, rows, count, out)

    def commit(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        self._on_rows("commit", view, stamp, entries, rows, 0, None)

    def donate(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: torch.Tensor) -> None:
        self._on_rows("donate", view, stamp, entries, rows, 0, out)

    def release_states(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        self._on_rows("release_states", view, stamp, entries, rows, 0, None)

    def held(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: torch.Tensor) -> None:
        self._on_rows("held", view, stamp, entries, rows, 0, out)

    def translate(self, mapping: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
        count = slots.numel()
        words = (mapping.data_ptr(), mapping.numel() - 1, *index_words(slots), count, out.data_ptr())
        self._run_stateless("translate", count, words)

    def fill_slots(self, marked: Marked) -> None:
        if marked.slots.numel() and marked.layout.num_records:
            address, _kept = self._device.upload(pack_records(marked))
            self._mark("fill_slots", marked, address)

    def count_mismatches(self, marked: Marked) -> torch.Tensor:
        uploaded = self._device.to_tensor(pack_records(marked))
        if marked.slots.numel() and marked.layout.num_records:
            self._mark("count_mismatches", marked, uploaded.data_ptr())
        return uploaded.view(torch.int64)[0]

    def _mark(self, operation: str, marked: Marked, address: int) -> None:
        count, layout = marked.slots.numel(), marked.layout
        words = (address + 8, layout.num_records, *index_words(marked.slots), count, address)
        self._run_stateless(operation, count * layout.slot_elements, words)
