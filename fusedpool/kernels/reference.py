"""Every operation of `ops.py` in plain Python, one item at a time: the meaning that the kernels must match."""

from collections.abc import Iterator
from ctypes import c_char, c_int32
from typing import Any

import numpy as np

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Fault, Kind
from fusedpool.kernels.ops import (
    Batch,
    Buffer,
    Call,
    Entries,
    Index,
    Lengths,
    Pointer,
    Prefixes,
    RowsCall,
    Segments,
    Table,
)
from fusedpool.kernels.reference_bands import bind, rebind, unbind  # noqa: F401
from fusedpool.kernels.reference_pool import Pool, Range, has_repeats, open_pool, read, unless_repeated, words


def alloc(call: Call, num_tokens: int, num_pages: int, num_peers: int, out: Pointer) -> None:
    with open_pool(call) as pool:
        pool.take([(0, 0, num_tokens, 0)], lambda row, start: 0, (num_tokens, num_pages, num_peers), out)


def extend(call: RowsCall, prefixes: Prefixes, table: Table, batch: Batch, out: Pointer) -> None:
    table = unless_repeated(call, table, batch.rows, batch.num_rows)
    columns = (read(column, batch.num_rows) for column in (prefixes.addresses, batch.rows, batch.starts))
    for address, row, start in zip(*columns, strict=True):
        if address and 0 <= row < table.num_rows and start <= table.width:
            for position in range(start):
                _cell(table, row, position).value = words(address)[position]
    _grow(call, table, batch, out, decodes=False)


def append(call: Call, batch: Batch, out: Pointer) -> None:
    last_slots, *bounds = (read(column, batch.num_rows) for column in batch[:4])
    rows = zip(range(batch.num_rows), *bounds, strict=True)
    with open_pool(call) as pool:
        sound = [row for row in rows if 0 <= row[1] <= row[2] <= layout.MAX_SLOTS]
        pool.take(sound, lambda row, start: last_slots[row], batch[-3:], out)


def decode(call: RowsCall, table: Table, batch: Batch, out: Pointer) -> None:
    _grow(call, unless_repeated(call, table, batch.rows, batch.num_rows), batch, out, decodes=True)


def step(
    call: RowsCall,
    evict_stamp: int,
    decode_stamp: int,
    lengths: Lengths,
    table: Table,
    released: Batch,
    evicted: Batch,
    decoded: Batch,
    out: Pointer,
    window_out: Pointer,
) -> None:
    for r, olds in enumerate(
        zip(read(lengths.old, lengths.num_rows), read(lengths.old_original, lengths.num_rows), strict=True)
    ):
        words(lengths.grown)[r], words(lengths.grown_original, c_int32)[r] = olds[0] + 1, olds[1] + 1
    if released.num_pages:
        release(Call(*call[:3]), table, released)
    if evicted.num_pages:
        evict(Call(call.phase, call.pool, evict_stamp), table, evicted)
    if decoded.num_rows:
        decode(call._replace(stamp=decode_stamp), table, decoded, out)
    with open_pool(call) as pool:
        for index in range(decoded.num_rows if pool.peers else 0):
            words(window_out)[index] = pool.mapping[words(out)[index]]


def release(call: Call, table: Table, batch: Batch) -> None:
    with open_pool(call) as pool:
        slots = _page_starts(pool, table, batch, pool.size - 1)
        pool.reclaim(slots, batch.num_pages, frees_page=True, strict=True, of_rows=True)
    for row, start, end, _ in _ranges(table, batch):
        for position in range(pool.ceil(start) * pool.size, min(pool.ceil(end) * pool.size, table.width)):
            _cell(table, row, position).value = 0


def evict(call: Call, table: Table, batch: Batch) -> None:
    with open_pool(call) as pool:
        pool.reclaim(_page_starts(pool, table, batch, 0), batch.num_pages, frees_page=False, strict=True, of_rows=True)


def free(call: Call, slots: Index, count: int) -> None:
    with open_pool(call) as pool:
        pool.reclaim(read(slots, count), count, frees_page=True, strict=False)


def free_window(call: Call, slots: Index, count: int) -> None:
    with open_pool(call) as pool:
        pool.reclaim(read(slots, count), count, frees_page=False, strict=False)


def free_segments(call: Call, segments: Segments) -> None:
    with open_pool(call) as pool:
        pool.reclaim(_joined(segments), segments.num_pages, frees_page=True, strict=True)


def evict_segments(call: Call, segments: Segments) -> None:
    with open_pool(call) as pool:
        pool.reclaim(_joined(segments), segments.num_pages, frees_page=False, strict=True)


def remap(call: Call, slots: Index, window_slots: Index, count: int) -> None:
    with open_pool(call) as pool:
        assert pool.peers
        targets: dict[int, int] = {}
        for index, (slot, window_slot) in enumerate(zip(read(slots, count), read(window_slots, count), strict=True)):
            page, peer = slot // pool.size, max(window_slot // pool.size, 0)
            if page > pool.pages.capacity:
                pool.faults.append((index, Fault.OUT_OF_RANGE, page))
            elif page > 0 and not pool.pages.holds(page):
                pool.faults.append((index, Fault.NOT_HELD, page))
            elif page > 0 and peer and not pool.peers.holds(peer):
                pool.faults.append((index, Fault.BAD_PEER, page))
            elif page > 0:
                targets.setdefault(page, peer)
        for page, peer in targets.items():
            pool.map_page(page, peer)


def sort_free(call: Call, num_pages: int) -> None:
    with open_pool(call) as pool:
        cells = [position % num_pages for position in range(pool.pages.counters.head, pool.pages.counters.tail)]
        for cell, page in zip(cells, sorted(pool.pages.ids[cell] for cell in cells), strict=True):
            pool.pages.ids[cell] = page


def acquire(call: RowsCall, entries: Entries, num_slots: int, out: Pointer) -> None:
    slots, cells = words(entries.slots), _cells(entries)
    with open_pool(call) as pool:
        if has_repeats(call, list(cells.values())):
            pool.faults.append((0, Fault.BAD_COPY, 0))
            cells = {}
        empty = [cell for cell in cells.values() if slots[cell] <= 0]
        if len(empty) != num_slots:
            pool.faults.append((0, Fault.BAD_COPY, 0))
        if len(empty) > pool.pages.num_free():
            pool.faults.append((0, Fault.EXHAUSTED, 0))
        else:
            for cell in empty:
                slots[cell] = pool.pages.pop()
    for item in range(entries.num_items):
        words(out)[item] = max(slots[cells[item]] if item in cells else -1, _no_slot(entries))
    for cell in cells.values():
        if entries.working and cell % 3 == 0:
            words(entries.working, c_int32)[cell // 3] = max(slots[cell], 0)


def track(call: RowsCall, entries: Entries, num_slots: int, out: Pointer) -> None:
    acquire(call, entries, num_slots, out)


def commit(call: Call, entries: Entries) -> None:
    slots, cells = words(entries.slots), _cells(entries).values()
    with open_pool(call) as pool:
        pool.reclaim([slots[cell] for cell in cells], entries.num_items, frees_page=True, strict=True)
    for cell in cells:
        slots[cell] = _no_slot(entries)


def donate(call: Call, entries: Entries, out: Pointer) -> None:
    slots = words(entries.slots)
    for item in range(entries.num_items):
        words(out)[item] = -1
    with open_pool(call) as pool:
        for item, cell in _cells(entries).items():
            slot, slots[cell] = slots[cell], _no_slot(entries)
            if pool.pages.holds(slot):
                pool.pages.status[slot], words(out)[item] = layout.held_status(Kind.DONATED), slot
            elif slot > 0:
                pool.faults.append((item, Fault.NOT_HELD, slot))


def release_states(call: Call, entries: Entries) -> None:
    commit(call, entries)


def held(call: Call, entries: Entries, out: Pointer) -> None:
    words(out)[0] = sum(words(entries.slots)[cell] > 0 for cell in _cells(entries).values())


def translate(mapping: Pointer, num_slots: int, slots: Index, count: int, out: Pointer) -> None:
    entries, results = words(mapping), words(out)
    for index, slot in enumerate(read(slots, count)):
        results[index] = -1 if slot < 0 else entries[slot] if slot < num_slots else 0


def fill_slots(buffers: Pointer, num_buffers: int, slots: Index, count: int) -> None:
    for elements, slot, marker in _marked_slots(buffers, num_buffers, slots, count):
        elements[slot : slot + 1] = marker


def count_mismatches(buffers: Pointer, num_buffers: int, slots: Index, count: int, total: Pointer) -> None:
    for elements, slot, marker in _marked_slots(buffers, num_buffers, slots, count):
        words(total)[0] += int(
            (elements[slot] != marker).sum() if slot < len(elements) else np.prod(elements.shape[1:])
        )


def _cell(table: Table, row: int, position: int) -> c_int32:
    return c_int32.from_address(table.address + row * table.row_stride + position * table.column_stride)


def _grow(call: RowsCall, table: Table, batch: Batch, out: Pointer, *, decodes: bool) -> None:
    def last_slot(row: int, start: int) -> int:
        return _cell(table, row, start - 1).value

    with open_pool(call) as pool:
        taken = pool.take(_ranges(table, batch), last_slot, batch[-3:], out, decodes=decodes)
    for row, position, slot in taken:
        _cell(table, row, position).value = slot


def _ranges(table: Table, batch: Batch) -> list[Range]:
    """Those that lie in the table."""
    rows, starts, ends, window_starts = (read(column, batch.num_rows) for column in batch[:4])
    ranges = zip(rows, starts if batch.starts.address else [end - 1 for end in ends], ends, window_starts, strict=True)
    return [each for each in ranges if 0 <= each[0] < table.num_rows and 0 <= each[1] <= each[2] <= table.width]


def _page_starts(pool: Pool, table: Table, batch: Batch, rounding: int) -> list[int]:
    return [
        _cell(table, row, n * pool.size).value
        for row, start, end, _ in _ranges(table, batch)
        for n in range((start + rounding) // pool.size, (end + rounding) // pool.size)
    ]


def _joined(segments: Segments) -> list[int]:
    slots = read(segments.first, segments.first_count)
    for k in range(segments.num_segments - 1):
        address, stride, count = words(segments.others)[3 * k : 3 * k + 3]
        slots += read(Index(address, stride), count)
    return slots


def _cells(entries: Entries) -> dict[int, int]:
    """For each item that names an entry, where that entry lies in `entries.slots`."""
    named = enumerate(zip(read(entries.rows, entries.num_items), read(entries.columns, entries.num_items), strict=True))
    return {item: 3 * row + column for item, (row, column) in named if 0 <= row < entries.max_rows and 0 <= column < 3}


def _no_slot(entries: Entries) -> int:
    return 0 if entries.working else -1


def _marked_slots(buffers: Pointer, num_buffers: int, slots: Index, count: int) -> Iterator[tuple[Any, int, int]]:
    """Each buffer as an array of bits, a slot that is not negative, and its marker."""
    for k in range(num_buffers):
        buffer = Buffer(*words(buffers)[k * len(Buffer._fields) : (k + 1) * len(Buffer._fields)])
        shape = buffer.num_slots, buffer.num_lines, buffer.line_length
        strides = buffer.slot_stride, buffer.line_stride, buffer.element_stride
        elements = _array(buffer.address, shape, strides, buffer.element_size)
        markers: Any = [buffer.marker] * count
        if buffer.marker_stride >= 0:
            markers = _array(buffer.marker, (count,), (buffer.marker_stride,), buffer.element_size)
        yield from ((elements, slot, markers[nth]) for nth, slot in enumerate(read(slots, count)) if slot >= 0)


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Any:
    first = np.frombuffer(memoryview((c_char * size).from_address(address or 1)), f"i{size}")
    return np.lib.stride_tricks.as_strided(first, shape, [stride * size for stride in strides])
