"""What the state kernels share. A row has three entries: its working slot, ping and pong, each -1 if it holds none."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import BAD_COPY, START, Pool, report_call, ring_at
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, reclaim
from fusedpool.kernels.triton.runs import Index, load_index
from fusedpool.kernels.triton.take import COMMIT, FILL, GRANTED, Demand, commit_take, decide, end_fill

_WIDE_STEP = tl.constexpr(8 | 1)


class Rows(NamedTuple):
    entries_ptr: tl.tensor  # [max_rows, 3] int64
    newest_ptr: tl.tensor  # [max_rows] int32: 0 if ping is the newest checkpoint, 1 if pong is
    max_rows: tl.tensor
    named: Index  # [num_rows], each named once
    num_rows: tl.tensor
    eager: tl.tensor


class Tile(NamedTuple):
    """One row per lane."""

    valid: tl.tensor
    entries: tl.tensor  # pointers to the first of three
    newest_at: tl.tensor
    newest: tl.tensor
    empty: tl.tensor  # a bit for each entry that holds nothing


@triton.jit
def load_tile(rows: Rows, r: tl.tensor) -> Tile:
    row = load_index(rows.named, r, r < rows.num_rows)
    valid = (r < rows.num_rows) & (row >= 0) & (row < rows.max_rows)
    entries = rows.entries_ptr.to(tl.pointer_type(tl.int64)) + row * 3
    newest_at = rows.newest_ptr.to(tl.pointer_type(tl.int32)) + row
    empty = tl.where(tl.load(entries, valid, other=0) < 0, 1, 0)
    empty |= tl.where(tl.load(entries + 1, valid, other=0) < 0, 2, 0)
    empty |= tl.where(tl.load(entries + 2, valid, other=0) < 0, 4, 0)
    return Tile(valid, entries, newest_at, tl.load(newest_at, valid, other=0), empty)


@triton.jit
def count_entries(bits: tl.tensor) -> tl.tensor:
    return (bits & 1) + (bits >> 1 & 1) + (bits >> 2)


@triton.jit
def take_entries(
    phase: tl.tensor,
    pool: Pool,
    stamp: tl.tensor,
    rows: Rows,
    WANTED: tl.constexpr,  # (tile, eager) -> a bit for each entry that should hold a slot
    expected: tl.tensor,
    out_ptr: tl.tensor,  # [num_rows] int64 for each row's other checkpoint entry, or 0
    BLOCK: tl.constexpr,
) -> None:
    """Give a slot to each wanted entry that is empty, or to none. Programs past the first only help to zero."""
    lanes, zero = tl.arange(0, BLOCK), expected * 0
    if phase != COMMIT:
        count, first = zero, zero
        while first < rows.num_rows:
            tile = load_tile(rows, first + lanes)
            count += tl.sum(count_entries(WANTED(tile, rows.eager) & tile.empty))
            first += BLOCK
        report_call(pool, BAD_COPY, count != expected)
        demand = Demand(zero, count, zero)
        end_fill(pool, demand, decide(pool, demand, zero == 0), BLOCK)
    if phase != FILL:
        commit_take(pool, stamp, zero, BLOCK)
        granted = tl.load(pool.control + GRANTED, volatile=True)
        taken, first = tl.load(pool.control + START, volatile=True), zero
        while (tl.program_id(0) == 0) & (first < rows.num_rows):
            r = first + lanes
            tile = load_tile(rows, r)
            other = tl.load(tile.entries + 2 - tile.newest, tile.valid, other=-1)
            tl.debug_barrier()  # Every copy of those loads must precede the stores.
            bits = tl.where(granted >= 0, WANTED(tile, rows.eager) & tile.empty, 0)
            counts = count_entries(bits)
            position = taken + tl.cumsum(counts, 0) - counts
            for entry in tl.static_range(3):
                fills = bits >> entry & 1
                slot = tl.load(ring_at(pool.main, position), fills != 0, other=0).to(tl.int64)
                tl.store(tile.entries + entry, slot, fills != 0)
                other = tl.where((fills != 0) & (2 - tile.newest == entry), slot, other)
                position += fills
            tl.store(out_ptr.to(tl.pointer_type(tl.int64)) + r, other, r < tl.where(out_ptr != 0, rows.num_rows, 0))
            taken += tl.sum(counts)
            first += BLOCK


@triton.jit
def _entry_runs(source: tl.tuple, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    rows, per_row = source
    tile = load_tile(rows, r)
    first = tile.entries + tl.where(per_row == 3, 0, 1 + tile.newest)
    return first.to(tl.int64), r * 0 + _WIDE_STEP, tl.where(tile.valid, per_row, 0)


@triton.jit
def free_entries(
    phase: tl.tensor, pool: Pool, stamp: tl.tensor, rows: Rows, per_row: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Free all 3 entries and start each row afresh, or the newest 1 or 0 and turn to the other. One program only."""
    reclaim(
        phase,
        pool,
        stamp,
        (rows, per_row),
        _entry_runs,
        rows.num_rows,
        rows.num_rows * per_row,
        FREES_PAGE | STRICT,
        BLOCK,
    )
    first = per_row * 0
    while first < rows.num_rows:
        tile = load_tile(rows, first + tl.arange(0, BLOCK))
        tl.debug_barrier()  # Every copy of those loads must precede the stores.
        freed = tl.where(tile.valid, tl.where(per_row == 3, 7, per_row << 1 + tile.newest), 0)
        for entry in tl.static_range(3):
            tl.store(tile.entries + entry, -1, freed >> entry & 1 != 0)
        tl.store(tile.newest_at, tl.where(per_row == 3, 0, tile.newest ^ 1), tile.valid)
        first += BLOCK
