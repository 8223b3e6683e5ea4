"""Every operation in plain Python, one item at a time: the meaning that all other back ends must match."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fusedpool.kernels import layout
from fusedpool.kernels.arguments import Batch, Copies, Segments, StateRows, Step
from fusedpool.kernels.buffers import Marked, as_bits
from fusedpool.kernels.layout import Fault, Kind
from fusedpool.kernels.reference_call import Call
from fusedpool.kernels.state import Entries, View


def _ranges(shape: Sequence[int], batch: Batch, copies: Copies, *, one_token: bool = False) -> list[list[int]]:
    """Each [row, start, end, window start] that lies in the table, from the device copies where there are any."""
    packed = np.frombuffer(batch.packed, np.int32).reshape(-1, batch.num_rows)
    columns = [(packed[k] if copy is None else copy).tolist() for k, copy in enumerate(copies)]
    if one_token:
        columns.insert(1, [end - 1 for end in columns[1]])
    entries = [[*entry, 0][:4] for entry in zip(*columns, strict=True)]
    return [e for e in entries if 0 <= e[0] < shape[0] and 0 <= e[1] <= e[2] <= shape[1]]


def _grow_in(table: Tensor, pool: Call, rows: list[list[int]], batch: Batch, out: Tensor) -> None:
    cells = table.numpy()
    last_slots = {row: int(cells[row, old - 1]) for row, old, _, _ in rows if old}
    pool.grow(rows, last_slots, (batch.num_pages, batch.num_peers), out, table)


def _state_rows(entries: Entries, rows: StateRows) -> list[tuple[int, int]]:
    """Each row that exists, with its place in the call."""
    named = (np.frombuffer(rows.packed, np.int32) if rows.copy is None else rows.copy).tolist()
    return [(r, row) for r, row in enumerate(named) if 0 <= row < len(entries.slots)]


def _take_entries(pool: Call, entries: Entries, wanted: list[tuple[int, int]], expected: int) -> None:
    slots = entries.slots.numpy()
    missing = [cell for cell in wanted if slots[cell] < 0]
    if len(missing) != expected:
        pool.faults.append((0, Fault.BAD_COPY, 0))
    if len(missing) > pool.main.num_free():
        pool.faults.append((0, Fault.EXHAUSTED, 0))
        return
    for cell in missing:
        slots[cell] = pool.main.pop()


def _free_entries(pool: Call, entries: Entries, cells: list[tuple[int, int]], expected: int) -> None:
    slots = entries.slots.numpy()
    if len(cells) != expected:
        pool.faults.append((0, Fault.BAD_COPY, 0))
    pool.reclaim([int(slots[cell]) for cell in cells], frees_page=True, strict=True)
    for cell in cells:
        slots[cell] = -1


class Reference:
    name = "reference"
    tuning = "default"

    def __init__(self) -> None:
        self.launches = 0

    @contextmanager
    def _call(self, view: View, stamp: int) -> Iterator[Call]:
        self.launches += 1
        pool = Call(view)
        yield pool
        control = view.state.control.numpy()
        unread = control[layout.FAULT_STAMP] >> layout.OPERATION_BITS == stamp >> layout.OPERATION_BITS
        if pool.faults:
            _, kind, page = min(pool.faults)
            if not unread:
                control[layout.FAULT_STAMP : layout.FAULT_PAGE + 1] = stamp, kind, page
            alarm = view.state.alarms.numpy().reshape(-1, layout.ALARM_WORDS)[kind]
            alarm[:] = (*alarm[:2], stamp) if alarm[0] else (stamp, page, stamp)

    def alloc(self, view: View, stamp: int, num_pages: int, out: Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.grow([(0, 0, len(out), 0)], {}, (num_pages, num_pages), out)

    def extend(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        with self._call(view, stamp) as pool:
            _grow_in(table, pool, _ranges(table.shape, batch, copies), batch, out)

    def decode(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        with self._call(view, stamp) as pool:
            _grow_in(table, pool, _ranges(table.shape, batch, copies, one_token=True), batch, out)

    def append(self, view: View, stamp: int, last_slots: Tensor, batch: Batch, copies: Copies, out: Tensor) -> None:
        with self._call(view, stamp) as pool:
            rows = _ranges((batch.num_rows, layout.MAX_SLOTS), batch, (None, *copies[1:]))
            pool.grow(rows, dict(enumerate(last_slots.tolist())), (batch.num_pages, batch.num_peers), out)

    def step(self, view: View, stamp: int, table: Tensor, step: Step, out: Tensor, peers: Tensor) -> None:
        launches, columns = self.launches, io.BytesIO(step.packed)
        released = Batch(
            step.table, columns.read(12 * step.released_rows), step.released_rows, 0, step.released_pages, 0
        )
        evicted = Batch(step.table, columns.read(12 * step.evicted_rows), step.evicted_rows, 0, step.evicted_pages, 0)
        decoded = Batch(step.table, columns.read(), step.num_rows, step.num_rows, step.num_pages, step.num_pages)
        if released.num_pages:
            self.release(view, layout.restamp(stamp, "release"), table, released, (None,) * 3)
        if evicted.num_pages:
            self.evict(view, layout.restamp(stamp, "evict"), table, evicted, (None,) * 3)
        if decoded.num_rows:
            self.decode(view, layout.restamp(stamp, "decode"), table, decoded, (None,) * 2, out)
        if view.peer and view.mapping is not None:
            self.translate(view.mapping, out, peers)
        self.launches = launches + 1

    def _free_ranges(self, pool: Call, table: Tensor, batch: Batch, copies: Copies, *, frees_page: bool) -> None:
        rounding = pool.size - 1 if frees_page else 0
        cells = table.numpy()
        slots = [
            int(cells[row, n * pool.size])
            for row, start, end, _ in _ranges(table.shape, batch, copies)
            for n in range((start + rounding) // pool.size, (end + rounding) // pool.size)
        ]
        if len(slots) != batch.num_pages:
            pool.faults.append((0, Fault.BAD_COPY, 0))
        pool.reclaim(slots[: batch.num_pages], frees_page=frees_page, strict=True)

    def release(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies) -> None:
        with self._call(view, stamp) as pool:
            self._free_ranges(pool, table, batch, copies, frees_page=True)

    def evict(self, view: View, stamp: int, table: Tensor, batch: Batch, copies: Copies) -> None:
        with self._call(view, stamp) as pool:
            self._free_ranges(pool, table, batch, copies, frees_page=False)

    def free(self, view: View, stamp: int, slots: Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.reclaim(slots.tolist(), frees_page=True, strict=False)

    def free_window(self, view: View, stamp: int, slots: Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.reclaim(slots.tolist(), frees_page=False, strict=False)

    def free_segments(self, view: View, stamp: int, segments: Segments) -> None:
        with self._call(view, stamp) as pool:
            slots = [slot for run in segments.tensors for slot in run.tolist()[:: pool.size]]
            pool.reclaim(slots, frees_page=True, strict=True)

    def remap(self, view: View, stamp: int, slots: Tensor, window_slots: Tensor) -> None:
        with self._call(view, stamp) as pool:
            assert pool.peer
            targets: dict[int, int] = {}
            for index, (slot, window_slot) in enumerate(zip(slots.tolist(), window_slots.tolist(), strict=True)):
                page, peer = slot // pool.size, max(window_slot // pool.size, 0)
                if page > pool.main.capacity:
                    pool.faults.append((index, Fault.OUT_OF_RANGE, page))
                elif page > 0 and not pool.main.holds(page):
                    pool.faults.append((index, Fault.NOT_HELD, page))
                elif page > 0 and peer and not pool.peer.holds(peer):
                    pool.faults.append((index, Fault.BAD_PEER, page))
                elif page > 0:
                    targets.setdefault(page, peer)
            for page, peer in targets.items():
                pool.map_page(page, peer)

    def acquire(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int) -> None:
        slots, newest = entries.slots.numpy(), entries.newest.numpy()
        wanted = []
        for _, row in _state_rows(entries, rows):
            checkpoints = [1, 2] if entries.eager else [1 + newest[row]] if max(slots[row, 1:]) < 0 else []
            wanted += [(row, entry) for entry in [0, *checkpoints]]
        with self._call(view, stamp) as pool:
            _take_entries(pool, entries, wanted, count)

    def track(self, view: View, stamp: int, entries: Entries, rows: StateRows, count: int, out: Tensor) -> None:
        others = {r: (row, 2 - int(entries.newest[row])) for r, row in _state_rows(entries, rows)}
        with self._call(view, stamp) as pool:
            _take_entries(pool, entries, list(others.values()), count)
        out.numpy()[:] = [entries.slots.numpy()[others[r]] if r in others else -1 for r in range(rows.num_rows)]

    def commit(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        newest, named = entries.newest.numpy(), [row for _, row in _state_rows(entries, rows)]
        with self._call(view, stamp) as pool:
            if not entries.eager:
                _free_entries(pool, entries, [(row, 1 + newest[row]) for row in named], rows.num_rows)
        newest[named] ^= 1

    def donate(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: Tensor) -> None:
        slots, newest, donated = entries.slots.numpy(), entries.newest.numpy(), out.numpy()
        donated[:] = -1
        with self._call(view, stamp) as pool:
            for r, row in _state_rows(entries, rows):
                slot, slots[row, 1 + newest[row]] = int(slots[row, 1 + newest[row]]), -1
                if pool.main.holds(slot):
                    pool.main.marks[slot], donated[r] = layout.held_mark(Kind.DONATED), slot
                elif slot > 0:
                    pool.faults.append((r, Fault.NOT_HELD, slot))

    def release_states(self, view: View, stamp: int, entries: Entries, rows: StateRows) -> None:
        named = [row for _, row in _state_rows(entries, rows)]
        with self._call(view, stamp) as pool:
            _free_entries(pool, entries, [(row, entry) for row in named for entry in range(3)], 3 * rows.num_rows)
        entries.newest.numpy()[named] = 0

    def held(self, view: View, stamp: int, entries: Entries, rows: StateRows, out: Tensor) -> None:
        self.launches += 1
        out.numpy()[:] = sum((entries.slots.numpy()[row] >= 0).sum() for _, row in _state_rows(entries, rows))

    def translate(self, mapping: Tensor, slots: Tensor, out: Tensor) -> None:
        self.launches += 1
        entries = mapping.numpy()[:-1]
        out.numpy()[:] = [-1 if slot < 0 else entries[slot] if slot < len(entries) else 0 for slot in slots.tolist()]

    def _marked_slots(self, marked: Marked) -> Iterator[tuple[Tensor, int, int]]:
        """Each buffer with its slot axis first, a slot that is not negative, and the marker, all as bits."""
        self.launches += 1
        for buffer in marked.buffers:
            marker = marked.markers[buffer.dtype]
            markers = [marker] * len(marked.slots) if isinstance(marker, int) else as_bits(marker.detach()).tolist()
            for slot, bits in zip(marked.slots.tolist(), markers, strict=True):
                if slot >= 0:
                    yield as_bits(buffer.detach()).movedim(marked.dim, 0), slot, bits

    def fill_slots(self, marked: Marked) -> None:
        for buffer, slot, bits in self._marked_slots(marked):
            if slot < len(buffer):
                buffer.numpy()[slot] = bits

    def count_mismatches(self, marked: Marked) -> Tensor:
        counts = [
            int((buffer[slot] != bits).sum()) if slot < len(buffer) else buffer.shape[1:].numel()
            for buffer, slot, bits in self._marked_slots(marked)
        ]
        return torch.tensor(sum(counts), device="cpu")
