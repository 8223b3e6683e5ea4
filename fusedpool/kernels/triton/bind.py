import triton
import triton.language as tl

from fusedpool.kernels.ops import Band, Index, Placement, RowsCall, Table
from fusedpool.kernels.triton.bands import or_padding, page_of
from fusedpool.kernels.triton.pool import (
    BAD_COPY,
    EXHAUSTED,
    NOT_HELD,
    Pool,
    open_pool,
    publish_fault,
    report,
    report_call,
)
from fusedpool.kernels.triton.repeats import unless_repeated
from fusedpool.kernels.triton.runs import cell, covers, load_index

_TILES_ZEROED_AT_ONCE = tl.constexpr(8)


@triton.jit
def _physical_page(placement: Placement, nth: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    hole = load_index(placement.holes, nth, nth < placement.num_holes)
    page = tl.where(nth < placement.num_holes, hole, placement.first + (nth - placement.num_holes) * placement.step)
    return tl.where(nth < num_pages, or_padding(page, placement.band.num_physical), 0)


@triton.jit
def _zero_pages(placement: Placement, num_pages: tl.tensor, memory: tl.tensor, BLOCK: tl.constexpr) -> None:
    lanes = tl.arange(0, _TILES_ZEROED_AT_ONCE * BLOCK)
    parts = (placement.page_words + _TILES_ZEROED_AT_ONCE * BLOCK - 1) // (_TILES_ZEROED_AT_ONCE * BLOCK)
    task = tl.program_id(0).to(tl.int64)
    while task < num_pages * parts:
        page = tl.sum(_physical_page(placement, task // parts + tl.arange(0, 1), num_pages))
        word = task % parts * (_TILES_ZEROED_AT_ONCE * BLOCK) + lanes
        tl.store(memory + page * placement.page_words + word, 0, word < tl.where(page > 0, placement.page_words, 0))
        task += tl.num_programs(0)


@triton.jit
def _bind_pages(pool: Pool, placement: Placement, ids: Index, num_pages: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A faulty free leaves padding in the free lists. It is bound to its partner, which is then not left unbound."""
    first, count = num_pages * 0, tl.where(placement.band.num_virtual > 0, num_pages, 0)
    while first < count:
        nth = first + tl.arange(0, BLOCK)
        own = or_padding(load_index(ids, nth, nth < count), placement.band.num_virtual)
        page = _physical_page(placement, nth, count)
        tl.store(placement.band.to_physical + own, page, own > 0)
        tl.store(placement.band.to_virtual + page, own, page > 0)
        report(pool, nth * 0, EXHAUSTED, nth * 0, (nth < count) & ((own == 0) | (page == 0)))
        first += BLOCK


@triton.jit
def _grow_rows(
    pool: Pool,
    band: Band,
    ids: Index,
    num_pages: tl.tensor,
    table: Table,
    rows: Index,
    lens: Index,
    num_rows: tl.tensor,
    page_size: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    first, taken = num_rows * 0, num_rows * 0
    while first < num_rows:
        r = first + tl.arange(0, BLOCK)
        row, length = load_index(rows, r, r < num_rows), load_index(lens, r, r < num_rows)
        sound = (r < num_rows) & (length < table.width) & covers(table, row, length, length)
        offset = tl.where(sound, length % page_size, 0)
        fresh = (sound & (offset == 0)).to(tl.int64)
        nth = taken + tl.cumsum(fresh, 0) - fresh
        continues = sound & (length > 0)
        last = tl.load(cell(table, row, length - 1).to(tl.pointer_type(tl.int32)), continues, other=0)
        last = tl.maximum(last, 0).to(tl.int64) // page_size
        held = page_of(band, last) > 0
        new = or_padding(load_index(ids, nth, (fresh > 0) & (nth < num_pages)), band.num_virtual)
        own = tl.where(held & (offset > 0), last, new)
        slot = tl.where(own > 0, own * page_size + offset, 0)
        tl.store(cell(table, row, length).to(tl.pointer_type(tl.int32)), slot.to(tl.int32), sound)
        tl.store(out + r, slot, r < num_rows)
        faulty = (r < num_rows) & (~sound | (continues & ~held))
        report(pool, tl.where(sound, r, 0), tl.where(sound, NOT_HELD, BAD_COPY), last, faulty)
        taken += tl.sum(fresh)
        first += BLOCK
    report_call(pool, BAD_COPY, (num_rows > 0) & (taken != num_pages))


@triton.jit
def fusedpool_bind(
    call: RowsCall,
    ids: Index,
    num_pages: int,
    owner: Placement,
    window: Placement,
    memory: tl.tensor,
    table: Table,
    rows: Index,
    lens: Index,
    num_rows: int,
    page_size: int,
    out: tl.tensor,
    entries: tl.tensor,
    num_entries: int,
    BLOCK: tl.constexpr,
) -> None:
    """Every program zeroes, which needs nothing that another writes. The first does all the rest."""
    _zero_pages(owner, num_pages, memory, BLOCK)
    _zero_pages(window, num_pages, memory, BLOCK)
    if tl.program_id(0) == 0:
        pool, checked = open_pool(call), unless_repeated(call, table, rows, num_rows, BLOCK)
        _grow_rows(pool, owner.band, ids, num_pages, checked, rows, lens, num_rows, page_size, out, BLOCK)
        tl.debug_barrier()  # A row's last page is looked up before anything is bound.
        _bind_pages(pool, owner, ids, num_pages, BLOCK)
        _bind_pages(pool, window, ids, num_pages, BLOCK)
        first = num_entries * 0
        while first < 2 * num_entries:
            k = first + tl.arange(0, BLOCK)
            live = k < 2 * num_entries
            entry = tl.load(entries + k, live, other=0).to(tl.pointer_type(tl.int64))
            tl.store(entry, or_padding(load_index(ids, k // 2, live), owner.band.num_virtual), live)
            first += BLOCK
        tl.debug_barrier()
        publish_fault(pool, call.stamp)
