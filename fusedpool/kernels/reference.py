"""Every operation in plain Python, one item at a time: the meaning that all other back ends must match."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from fusedpool.kernels import layout
from fusedpool.kernels.arguments import Batch, Copies
from fusedpool.kernels.buffers import Marked, as_bits
from fusedpool.kernels.layout import Fault
from fusedpool.kernels.state import Side, View


class _Side:
    def __init__(self, view: View, side: Side) -> None:
        ring = side.ring
        self.capacity, self.kind, self.memory = ring.capacity, side.kind, view.state.memory
        self.ids, self.marks = ring.ids.numpy(), ring.marks.numpy()
        self.counters = view.state.control.numpy()[2 * ring.number : 2 * ring.number + 2]  # head, tail

    def holds(self, page: int) -> bool:
        return 1 <= page <= self.capacity and bool(self.marks[page] == layout.held_mark(self.kind))

    def num_free(self) -> int:
        return int(self.counters[1] - self.counters[0])

    def pop(self) -> int:
        page = int(self.ids[self.counters[0] % self.capacity])
        self.counters[0] += 1
        if self.memory is not None and self.marks[page] not in (0, self.kind):
            self.memory.numpy().reshape(self.capacity + 1, -1)[page] = 0
        self.marks[page] = layout.held_mark(self.kind)
        return page

    def push(self, page: int) -> None:
        self.ids[self.counters[1] % self.capacity] = page
        self.counters[1] += 1
        self.marks[page] = self.kind


class _Pool:
    """One call's hold on a pool, with the faults that it has met as (item, kind, page)."""

    def __init__(self, view: View) -> None:
        self.size = view.page_size
        self.main = _Side(view, view.main)
        self.peer = view.peer and _Side(view, view.peer)
        self.shared = view.peer is not None and view.peer.ring is view.main.ring
        self.mapping = None if view.mapping is None else view.mapping.numpy()
        self.faults: list[tuple[int, Fault, int]] = []

    def ceil(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def peer_of(self, page: int) -> int:
        return 0 if self.mapping is None else max(int(self.mapping[page * self.size]) // self.size, 0)

    def map_page(self, page: int, peer: int) -> None:
        if self.mapping is not None:
            self.mapping[page * self.size : (page + 1) * self.size] = peer and peer * self.size + np.arange(self.size)

    def grow(
        self, table: torch.Tensor | None, rows: Sequence[Sequence[int]], wanted: Sequence[int], out: torch.Tensor
    ) -> None:
        """Grow each (row, old length, new length, window start). `wanted` is the host's (pages, peers)."""
        fresh = [(row, n) for row, old, new, _ in rows for n in range(self.ceil(old), self.ceil(new))]
        window_starts = {row: start // self.size for row, _, _, start in rows}
        peered = [(row, n) for row, n in fresh if self.peer and n >= window_starts[row]]
        tokens = [(row, position) for row, old, new, _ in rows for position in range(old, new)]
        out.numpy()[:] = 0
        if [len(tokens), len(fresh), len(peered)] != [len(out), wanted[0], wanted[1] if self.peer else 0]:
            self.faults.append((0, Fault.BAD_COPY, 0))
            return
        pages: dict[tuple[int, int], int] = {}
        peers: dict[tuple[int, int], int] = {}
        if len(fresh) + self.shared * len(peered) > self.main.num_free() or (
            self.peer and len(peered) > self.peer.num_free()
        ):
            self.faults.append((0, Fault.EXHAUSTED, 0))
        else:
            for row, old, new, _ in rows:
                if table is not None and old % self.size and new > old:
                    page = max(int(table[row, old - 1]) // self.size, 0)
                    if self.main.holds(page):
                        pages[row, old // self.size] = page
                        peers[row, old // self.size] = self.peer_of(page) if self.peer else 0
                    else:
                        self.faults.append((tokens.index((row, old)), Fault.NOT_HELD, page))
            pages |= {key: self.main.pop() for key in fresh}
            peers |= {key: self.peer.pop() for key in peered if self.peer}
        slots, cells = out.numpy(), None if table is None else table.numpy()
        for index, (row, position) in enumerate(tokens):
            key, offset = (row, position // self.size), position % self.size
            if key in pages:
                slots[index] = pages[key] * self.size + offset
            if peers.get(key) and self.mapping is not None:
                self.mapping[slots[index]] = peers[key] * self.size + offset
            if cells is not None:
                cells[row, position] = slots[index]

    def reclaim(self, slots: Sequence[int], *, frees_page: bool, strict: bool) -> None:
        """Free each slot's window peer, and its page too if `frees_page`. If `strict`, a repeat is a fault."""
        seen = set()
        for index, page in enumerate(slot // self.size for slot in slots):
            if page <= 0 or (page in seen and not strict):
                continue
            seen.add(page)
            if page > self.main.capacity:
                self.faults.append((index, Fault.OUT_OF_RANGE, page))
                continue
            peer = self.peer_of(page) if self.main.holds(page) else 0
            if not (self.main.holds(page) if frees_page else peer):
                if frees_page or strict:
                    self.faults.append((index, Fault.DOUBLE_FREE, page))
                continue
            if frees_page:
                self.main.push(page)
            if peer:
                self.map_page(page, 0)
            if peer and self.peer and self.peer.holds(peer):
                self.peer.push(peer)
            elif peer and self.peer:
                self.faults.append((index, Fault.BAD_PEER, page))


def _ranges(table: torch.Tensor, batch: Batch, copies: Copies, *, one_token: bool = False) -> list[list[int]]:
    """Each [row, start, end, window start] that lies in the table, from the device copies where there are any."""
    packed = np.frombuffer(batch.packed, np.int32).reshape(-1, batch.num_rows)
    columns = [(packed[k] if copy is None else copy).tolist() for k, copy in enumerate(copies)]
    if one_token:
        columns.insert(1, [end - 1 for end in columns[1]])
    entries = [[*entry, 0][:4] for entry in zip(*columns, strict=True)]
    return [e for e in entries if 0 <= e[0] < table.shape[0] and 0 <= e[1] <= e[2] <= table.shape[1]]


class Reference:
    name = "reference"

    def __init__(self) -> None:
        self.launches = 0

    @contextmanager
    def _call(self, view: View, stamp: int) -> Iterator[_Pool]:
        self.launches += 1
        pool = _Pool(view)
        yield pool
        control = view.state.control.numpy()
        unread = control[layout.FAULT_STAMP] >> layout.OPERATION_BITS == stamp >> layout.OPERATION_BITS
        if pool.faults and not unread:
            _, kind, page = min(pool.faults)
            control[layout.FAULT_STAMP : layout.FAULT_PAGE + 1] = stamp, kind, page

    def alloc(self, view: View, stamp: int, num_pages: int, out: torch.Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.grow(None, [(0, 0, len(out), 0)], (num_pages, num_pages), out)

    def extend(
        self, view: View, stamp: int, table: torch.Tensor, batch: Batch, copies: Copies, out: torch.Tensor
    ) -> None:
        with self._call(view, stamp) as pool:
            pool.grow(table, _ranges(table, batch, copies), (batch.num_pages, batch.num_peers), out)

    def decode(
        self, view: View, stamp: int, table: torch.Tensor, batch: Batch, copies: Copies, out: torch.Tensor
    ) -> None:
        with self._call(view, stamp) as pool:
            pool.grow(table, _ranges(table, batch, copies, one_token=True), (batch.num_pages, batch.num_peers), out)

    def _free_ranges(self, pool: _Pool, table: torch.Tensor, batch: Batch, copies: Copies, *, frees_page: bool) -> None:
        rounding = pool.size - 1 if frees_page else 0
        cells = table.numpy()
        slots = [
            int(cells[row, n * pool.size])
            for row, start, end, _ in _ranges(table, batch, copies)
            for n in range((start + rounding) // pool.size, (end + rounding) // pool.size)
        ]
        if len(slots) != batch.num_pages:
            pool.faults.append((0, Fault.BAD_COPY, 0))
        pool.reclaim(slots[: batch.num_pages], frees_page=frees_page, strict=True)

    def release(self, view: View, stamp: int, table: torch.Tensor, batch: Batch, copies: Copies) -> None:
        with self._call(view, stamp) as pool:
            self._free_ranges(pool, table, batch, copies, frees_page=True)

    def evict(self, view: View, stamp: int, table: torch.Tensor, batch: Batch, copies: Copies) -> None:
        with self._call(view, stamp) as pool:
            self._free_ranges(pool, table, batch, copies, frees_page=False)

    def free(self, view: View, stamp: int, slots: torch.Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.reclaim(slots.tolist(), frees_page=True, strict=False)

    def free_window(self, view: View, stamp: int, slots: torch.Tensor) -> None:
        with self._call(view, stamp) as pool:
            pool.reclaim(slots.tolist(), frees_page=False, strict=False)

    def free_segments(self, view: View, stamp: int, segments: Sequence[torch.Tensor], num_pages: int) -> None:
        with self._call(view, stamp) as pool:
            pool.reclaim(
                [slot for run in segments for slot in run.tolist()[:: pool.size]], frees_page=True, strict=True
            )

    def remap(self, view: View, stamp: int, slots: torch.Tensor, window_slots: torch.Tensor) -> None:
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

    def translate(self, mapping: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
        self.launches += 1
        entries = mapping.numpy()[:-1]
        out.numpy()[:] = [-1 if slot < 0 else entries[slot] if slot < len(entries) else 0 for slot in slots.tolist()]

    def _marked_slots(self, marked: Marked) -> Iterator[tuple[torch.Tensor, int, int]]:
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

    def count_mismatches(self, marked: Marked) -> torch.Tensor:
        counts = [
            int((buffer[slot] != bits).sum()) if slot < len(buffer) else buffer.shape[1:].numel()
            for buffer, slot, bits in self._marked_slots(marked)
        ]
        return torch.tensor(sum(counts), device="cpu")
