"""What the reference operations share: rings, growing rows and freeing slots, one item at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Fault, Kind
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
        if self.memory is not None and min(self.marks[page], Kind.STATE) not in (0, min(self.kind, Kind.STATE)):
            self.memory.numpy().reshape(self.capacity + 1, -1)[page] = 0
        self.marks[page] = layout.held_mark(self.kind)
        return page

    def push(self, page: int) -> None:
        self.ids[self.counters[1] % self.capacity] = page
        self.counters[1] += 1
        self.marks[page] = self.kind


class Call:
    """One call's hold on a pool, with the faults that it has met as (item, kind, page)."""

    def __init__(self, view: View) -> None:
        self.size = view.page_size
        self.main = _Side(view, view.main)
        self.peer = None if view.peer is None else _Side(view, view.peer)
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
        self,
        rows: Sequence[Sequence[int]],
        last_slots: Mapping[int, int],
        wanted: Sequence[int],
        out: torch.Tensor,
        table: torch.Tensor | None = None,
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
                if old % self.size and new > old:
                    page = max(last_slots[row] // self.size, 0)
                    if self.main.holds(page):
                        pages[row, old // self.size] = page
                        peers[row, old // self.size] = self.peer_of(page)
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
