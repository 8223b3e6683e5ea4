"""What the reference operations share: rings, growing rows and freeing slots, one item at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_int32, c_int64, cast
from typing import Any

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Fault, Kind, held_status
from fusedpool.kernels.ops import Call, Index, RowsCall, Table

Range = tuple[int, int, int, int]  # row, start, end, window start


def words(address: int, kind: Any = c_int64) -> Any:
    return cast(address, POINTER(kind))


def read(vector: Index, count: int) -> list[int]:
    kind, stride = c_int64 if vector.stride & 1 else c_int32, vector.stride & ~1
    return [kind.from_address(vector.address + k * stride).value if vector.address else 0 for k in range(count)]


def has_repeats(call: RowsCall, keys: Sequence[object]) -> bool:
    return bool(call.claims) and len(set(keys)) < len(keys)


def unless_repeated(call: RowsCall, table: Table, rows: Index, count: int) -> Table:
    """`table`, or one with no rows if `rows` name one twice."""
    existing = [row for row in read(rows, count) if 0 <= row < table.num_rows]
    return table._replace(num_rows=0) if has_repeats(call, existing) else table


class Ring:
    def __init__(self, pool: layout.Pool, ring: layout.Ring) -> None:
        self.capacity, self.kind, self.ids, self.status = ring.capacity, ring.kind, ring.ids, ring.status
        self.counters, self._pool = ring.counters[0], pool

    def holds(self, page: int) -> bool:
        return 1 <= page <= self.capacity and bool(self.status[page] == held_status(self.kind))

    def num_free(self) -> int:
        return int(self.counters.tail - self.counters.head)

    def pop(self) -> int:
        page: int = self.ids[self.counters.head % self.capacity]
        self.counters.head += 1
        if self._pool.clears_all or min(self.status[page], Kind.STATE) not in (0, min(self.kind, Kind.STATE)):
            for word in range(page * self._pool.block_words, (page + 1) * self._pool.block_words):
                self._pool.memory[word] = 0
        self.status[page] = held_status(self.kind)
        return page

    def push(self, page: int) -> None:
        self.ids[self.counters.tail % self.capacity] = page
        self.counters.tail += 1
        self.status[page] = self.kind


class Pool:
    """One call's hold on a pool, with the faults that it has met as (item, kind, page)."""

    def __init__(self, pool: layout.Pool) -> None:
        self.size, self.mapping = pool.page_size, pool.mapping
        self.pages = Ring(pool, pool.pages)
        self.peers = Ring(pool, pool.peers) if pool.peers.capacity else None
        self.shares_ring = bytes(pool.pages.ids) == bytes(pool.peers.ids)
        self.faults: list[tuple[int, Fault, int]] = []

    def ceil(self, tokens: int) -> int:
        return layout.cdiv(int(tokens), self.size)

    def peer_of(self, page: int) -> int:
        return max(int(self.mapping[page * self.size] // self.size), 0) if self.mapping else 0

    def map_page(self, page: int, peer: int) -> None:
        for offset in range(self.size):
            self.mapping[page * self.size + offset] = peer and peer * self.size + offset

    def take(
        self,
        rows: Sequence[Range],
        last_slot: Callable[[int, int], int],
        counted: Sequence[int],
        out: int,
        *,
        decodes: bool = False,
    ) -> list[tuple[int, int, int]]:
        """Grow rows whose (tokens, pages, peers) the host has `counted`. Returns each new (row, position, slot)."""
        fresh = [(row, n) for row, start, end, _ in rows for n in range(self.ceil(start), self.ceil(end))]
        window_starts = {row: start // self.size for row, _, _, start in rows}
        peered = [(row, n) for row, n in fresh if self.peers and n >= window_starts[row]]
        tokens = [(row, position) for row, start, end, _ in rows for position in range(start, end)]
        slots = words(out)
        for index in range(counted[0]):
            slots[index] = 0
        if [len(tokens), len(fresh), len(peered)] != [counted[0], counted[1], counted[2] if self.peers else 0]:
            self.faults.append((0, Fault.BAD_COPY, 0))
            return []
        pages: dict[tuple[int, int], int] = {}
        peers: dict[tuple[int, int], int] = {}
        if len(fresh) + self.shares_ring * len(peered) > self.pages.num_free() or (
            self.peers and len(peered) > self.peers.num_free()
        ):
            self.faults.append((0, Fault.EXHAUSTED, 0))
        else:
            for row, start, end, _ in rows:
                if end > start and (start % self.size or (decodes and start)):
                    page = max(last_slot(row, start) // self.size, 0)
                    if not self.pages.holds(page):
                        self.faults.append((tokens.index((row, start)), Fault.NOT_HELD, page))
                    elif start % self.size:
                        pages[row, start // self.size] = page
                        peers[row, start // self.size] = self.peer_of(page)
            pages |= {key: self.pages.pop() for key in fresh}
            peers |= {key: self.peers.pop() for key in peered if self.peers}
        for index, (row, position) in enumerate(tokens):
            key, offset = (row, position // self.size), position % self.size
            if key in pages:
                slots[index] = pages[key] * self.size + offset
            if peers.get(key):
                self.mapping[slots[index]] = peers[key] * self.size + offset
        return [(*token, slots[index]) for index, token in enumerate(tokens)]

    def reclaim(
        self, slots: Sequence[int], counted: int, *, frees_page: bool, strict: bool, of_rows: bool = False
    ) -> None:
        """Free each slot's window peer, and its page too if `frees_page`. If `strict`, a repeat is a fault.

        In slots `of_rows`, padding is a fault too: it stands where the row's pages were released.
        """
        if len(slots) != counted:
            self.faults.append((0, Fault.BAD_COPY, 0))
        seen = set()
        for index, page in enumerate(slot // self.size for slot in slots[:counted]):
            if page <= 0 and of_rows:
                self.faults.append((index, Fault.DOUBLE_FREE, 0))
            if page <= 0 or (page in seen and not strict):
                continue
            seen.add(page)
            if page > self.pages.capacity:
                self.faults.append((index, Fault.OUT_OF_RANGE, page))
                continue
            peer = self.peer_of(page) if self.pages.holds(page) else 0
            if not (self.pages.holds(page) if frees_page else peer):
                if frees_page or strict:
                    self.faults.append((index, Fault.DOUBLE_FREE, page))
                continue
            if frees_page:
                self.pages.push(page)
            if peer:
                self.map_page(page, 0)
            if peer and self.peers and self.peers.holds(peer):
                self.peers.push(peer)
            elif peer and self.peers:
                self.faults.append((index, Fault.BAD_PEER, page))


@contextmanager
def open_pool(call: Call | RowsCall) -> Iterator[Pool]:
    """At the end, record the call's first fault, unless the host has yet to read one."""
    described = layout.Pool.from_address(call.pool)
    yield (pool := Pool(described))
    if pool.faults:
        _, kind, page = min(pool.faults)
        control, alarm = described.control[0], described.alarms[kind]
        if control.fault_stamp >> layout.OPERATION_BITS != call.stamp >> layout.OPERATION_BITS:
            control.fault_stamp, control.fault_kind, control.fault_page = call.stamp, kind, page
        if not alarm.first_stamp:
            alarm.first_stamp, alarm.page = call.stamp, page
        alarm.last_stamp = call.stamp
