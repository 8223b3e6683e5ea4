"""What the state kernels share. A row has three entries: its working slot, ping and pong, each -1 if it holds none."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Index, States
from fusedpool.kernels.triton.pool import BAD_COPY, START, open_pool, report_call, ring_at, wrapped
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, reclaim
from fusedpool.kernels.triton.runs import load_index
from fusedpool.kernels.triton.take import COMMIT, FILL, GRANTED, Demand, commit_take, decide, end_fill

_INT64_STRIDE = tl.constexpr(8 | 1)


class Rows(NamedTuple):
    """The rows that a call names, each once."""

    states: States
    named: Index
    num_rows: tl.tensor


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
    valid = (r < rows.num_rows) & (row >= 0) & (row < rows.states.max_rows)
    entries = rows.states.entries + row * 3
    newest_at = tl.cast(rows.states.newest, tl.pointer_type(tl.int32)) + row
    empty = tl.where(tl.load(entries, valid, other=0) < 0, 1, 0)
    empty |= tl.where(tl.load(entries + 1, valid, other=0) < 0, 2, 0)
    empty |= tl.where(tl.load(entries + 2, valid, other=0) < 0, 4, 0)
    return Tile(valid, entries, newest_at, tl.load(newest_at, valid, other=0), empty)


@triton.jit
def count_entries(bits: tl.tensor) -> tl.tensor:
    return (bits & 1) + (bits >> 1 & 1) + (bits >> 2)


@triton.jit
def take_entries(
    call: Call,
    rows: Rows,
    WANTED: tl.constexpr,  # (tile, eager) -> a bit for each entry that should hold a slot
    expected: tl.tensor,
    out: tl.tensor,  # [num_rows] for each row's other checkpoint entry, or None
    BLOCK: tl.constexpr,
) -> None:
    """Give a slot to each wanted entry that is empty, or to none. Programs past the first only help to zero."""
    pool, lanes, zero = open_pool(call), tl.arange(0, BLOCK), expected * 0
    if call.phase != COMMIT:
        count, first = zero, zero
        while first < rows.num_rows:
            tile = load_tile(rows, first + lanes)
            count += tl.sum(count_entries(WANTED(tile, rows.states.eager) & tile.empty))
            first += BLOCK
        report_call(pool, BAD_COPY, count != expected)
        demand = Demand(zero, count, zero)
        end_fill(pool, demand, decide(pool, demand, zero == 0), BLOCK)
    if call.phase != FILL:
        commit_take(pool, call.stamp, zero, BLOCK)
        granted = tl.load(pool.control + GRANTED, volatile=True)
        taken, first = wrapped(pool.pages, tl.load(pool.control + START, volatile=True)), zero
        while (tl.program_id(0) == 0) & (first < rows.num_rows):
            r = first + lanes
            tile = load_tile(rows, r)
            other = tl.load(tile.entries + 2 - tile.newest, tile.valid, other=-1)
            tl.debug_barrier()  # Every copy of those loads must precede the stores.
            bits = tl.where(granted >= 0, WANTED(tile, rows.states.eager) & tile.empty, 0)
            counts = count_entries(bits)
            position = taken + tl.cumsum(counts, 0) - counts
            for entry in tl.static_range(3):
                fills = bits >> entry & 1
                slot = tl.load(ring_at(pool.pages, position), fills != 0, other=0).to(tl.int64)
                tl.store(tile.entries + entry, slot, fills != 0)
                other = tl.where((fills != 0) & (2 - tile.newest == entry), slot, other)
                position += fills
            if out is not None:
                tl.store(out + r, other, r < rows.num_rows)
            taken += tl.sum(counts)
            first += BLOCK


@triton.jit
def _entry_runs(source: tl.tuple, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    rows, per_row = source
    tile = load_tile(rows, r)
    first = tile.entries + tl.where(per_row == 3, 0, 1 + tile.newest)
    return first.to(tl.int64), r * 0 + _INT64_STRIDE, tl.where(tile.valid, per_row, 0)


@triton.jit
def free_entries(call: Call, rows: Rows, per_row: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Free all 3 entries and start each row afresh, or the newest 1 or 0 and turn to the other. One program only."""
    reclaim(call, (rows, per_row), _entry_runs, rows.num_rows, rows.num_rows * per_row, FREES_PAGE | STRICT, BLOCK)
    first = per_row * 0
    while first < rows.num_rows:
        tile = load_tile(rows, first + tl.arange(0, BLOCK))
        tl.debug_barrier()  # Every copy of those loads must precede the stores.
        freed = tl.where(tile.valid, tl.where(per_row == 3, 7, per_row << 1 + tile.newest), 0)
        for entry in tl.static_range(3):
            tl.store(tile.entries + entry, -1, freed >> entry & 1 != 0)
        tl.store(tile.newest_at, tl.where(per_row == 3, 0, tile.newest ^ 1), tile.valid)
        first += BLOCK
