"""The operations on the tables of SGLang's unified memory, in plain Python."""

from ctypes import c_int32

from fusedpool.kernels.layout import Fault
from fusedpool.kernels.ops import Band, Call, Freed, FreeList, Index, Placement, Pointer, RowsCall, Table
from fusedpool.kernels.reference_pool import open_pool, read, unless_repeated, words

_RECORD_WORDS = 14  # of a `Freed`


def bind(
    call: RowsCall,
    ids: Index,
    num_pages: int,
    owner: Placement,
    window: Placement,
    memory: Pointer,
    table: Table,
    rows: Index,
    lens: Index,
    num_rows: int,
    page_size: int,
    out: Pointer,
    entries: Pointer,
    num_entries: int,
) -> None:
    new = [_or_padding(each, owner.band.num_virtual) for each in read(ids, num_pages)]
    table = unless_repeated(call, table, rows, num_rows)
    with open_pool(call) as pool:
        taken = 0
        for r, (row, length) in enumerate(zip(read(rows, num_rows), read(lens, num_rows), strict=True)):
            words(out)[r] = 0
            if not (0 <= row < table.num_rows and 0 <= length < table.width):
                pool.faults.append((0, Fault.BAD_COPY, 0))
                continue
            cell = table.address + row * table.row_stride + length * table.column_stride
            page = max(words(cell - table.column_stride, c_int32)[0], 0) // page_size if length else 0
            if length and not _page_of(owner.band, page):
                pool.faults.append((r, Fault.NOT_HELD, page))
                page = 0
            if length % page_size == 0:
                page, taken = new[taken] if taken < num_pages else 0, taken + 1
            words(out)[r] = words(cell, c_int32)[0] = page and page * page_size + length % page_size
        if num_rows and taken != num_pages:
            pool.faults.append((0, Fault.BAD_COPY, 0))
        for placement in (owner, window):
            fresh = [placement.first + k * placement.step for k in range(num_pages - placement.num_holes)]
            for virtual, page in zip(
                read(ids, num_pages), read(placement.holes, placement.num_holes) + fresh, strict=True
            ):
                if placement.band.num_virtual and not _bind_page(placement, virtual, page, memory):
                    pool.faults.append((0, Fault.EXHAUSTED, 0))
    for k in range(2 * num_entries):
        words(words(entries)[k])[0] = new[k // 2]


def unbind(
    call: Call,
    bands: Pointer,
    num_bands: int,
    runs: Pointer,
    entries: Pointer,
    num_entries: int,
    released: Pointer,
    num_released: int,
    work: int,
) -> None:
    with open_pool(call) as pool:
        index = 0
        for number in range(num_bands):
            record = words(bands)[number * _RECORD_WORDS : (number + 1) * _RECORD_WORDS]
            freed = Freed._make((Band(*record[:4]), *record[4:8], FreeList(*record[8:11]), FreeList(*record[11:])))
            ids, holes = (words(old)[:count] for old, count, _ in (freed.ids, freed.holes))
            for _ in range(freed.num_runs):
                (address, stride, count), runs = words(runs)[:3], runs + 24
                for virtual in (max(slot, 0) // freed.page_size for slot in read(Index(address, stride), count)):
                    if page := _page_of(freed.band, virtual):
                        words(freed.band.to_physical)[virtual] = words(freed.band.to_virtual)[page] = -1
                    else:
                        known = virtual < freed.band.num_virtual
                        pool.faults.append((index, Fault.DOUBLE_FREE if known else Fault.OUT_OF_RANGE, virtual))
                    ids.append(page and virtual)
                    holes.append(page)
                    index += 1
            _write(freed.ids.out, ids, len(ids))
            _write(freed.holes.out, holes, len(holes))
    for address in words(entries)[:num_entries]:
        words(address)[0] = -1
    for k in range(num_released):
        address, count = words(released)[2 * k : 2 * k + 2]
        for position in range(count):
            words(address, c_int32)[position] = 0


def rebind(
    call: Call,
    band: Band,
    first: int,
    end: int,
    new_first: int,
    new_end: int,
    sources: Pointer,
    targets: Pointer,
    max_moves: int,
    holes: Pointer,
    num_holes: int,
) -> None:
    to_virtual = words(band.to_virtual)
    leaving = [page for page in range(first, end) if to_virtual[page] >= 0 and not new_first <= page < new_end]
    vacant = [page for page in range(new_first, new_end) if to_virtual[page] < 0]
    moves = min(len(leaving), len(vacant), max_moves)
    with open_pool(call) as pool:
        if (len(leaving), len(vacant)) != (moves, moves + num_holes):
            pool.faults.append((0, Fault.BAD_COPY, 0))
    _write(sources, leaving[:moves], max_moves)
    _write(targets, vacant[:moves], max_moves)
    _write(holes, vacant[moves:], num_holes)
    for source, target in zip(leaving[:moves], vacant, strict=False):
        to_virtual[target], to_virtual[source] = to_virtual[source], -1
        if _or_padding(to_virtual[target], band.num_virtual):
            words(band.to_physical)[to_virtual[target]] = target


def _or_padding(page: int, num_pages: int) -> int:
    return page if 0 < page < num_pages else 0


def _page_of(band: Band, virtual: int) -> int:
    return _or_padding(virtual, band.num_virtual) and _or_padding(words(band.to_physical)[virtual], band.num_physical)


def _bind_page(placement: Placement, virtual: int, page: int, memory: Pointer) -> bool:
    virtual, page = _or_padding(virtual, placement.band.num_virtual), _or_padding(page, placement.band.num_physical)
    if virtual:
        words(placement.band.to_physical)[virtual] = page
    if page:
        words(placement.band.to_virtual)[page] = virtual
        _write(memory + 8 * page * placement.page_words, [], placement.page_words)
    return bool(virtual and page)


def _write(address: Pointer, values: list[int], count: int) -> None:
    out = words(address)
    for k in range(count):
        out[k] = values[k] if k < len(values) else 0
