"""What every free shares: put the pages that a list of slots names into the ring, once each and in input order.

CLAIM writes each item's index into its page's mark, where the lowest wins. COUNT counts each program's winners.
SCATTER ranks them and appends them. Winning a page also wins its mapping entries, so no two lanes share those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels import layout
from fusedpool.kernels.triton.pool import (
    BAD_COPY,
    BAD_PEER,
    DOUBLE_FREE,
    OUT_OF_RANGE,
    PEER_START,
    START,
    WHOLE,
    Pool,
    claim,
    counters_of,
    has_won,
    holds,
    map_pages,
    mark_held,
    peer_of,
    publish_fault,
    push,
    report,
    report_call,
)
from fusedpool.kernels.triton.runs import Index, Table, cell, covers, find_run, load_index, program_share

CLAIM, COUNT, SCATTER = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
# A rule is a set of these. Without FREES_PAGE only the window peer is freed; with STRICT a repeat is a fault.
PEER_ONLY, FREES_PAGE, STRICT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_BLOCK_COUNTS = tl.constexpr(layout.BLOCK_COUNTS)
_MAX_BLOCKS = tl.constexpr(layout.MAX_BLOCKS)


class Ranges(NamedTuple):
    table: Table
    rows: Index
    starts: Index
    ends: Index


@triton.jit
def range_runs(
    ranges: Ranges, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor, rounding: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The address, step and count of the first slot of each page in table ranges."""
    row, start = load_index(ranges.rows, r, mask), load_index(ranges.starts, r, mask)
    end = load_index(ranges.ends, r, mask)
    first = (start + rounding) // page_size
    count = tl.where(mask & covers(ranges.table, row, start, end), (end + rounding) // page_size - first, 0)
    return cell(ranges.table, row, first * page_size), r * 0 + ranges.table.column_step * page_size, count


@triton.jit
def _claim_pages(pool: Pool, index: tl.tensor, page: tl.tensor, RULE: tl.constexpr) -> None:
    held = holds(pool.main, page, page > 0)
    faulty = (page > 0) & ~held if RULE else page > pool.main.capacity
    report(pool, index, tl.where(page > pool.main.capacity, OUT_OF_RANGE, DOUBLE_FREE), page, faulty)
    claim(pool.main, page, index, held)
    if pool.has_peer:
        peer = peer_of(pool, page, held)
        claim(pool.peer, peer, index, holds(pool.peer, peer, held))


@triton.jit
def _visit(
    pool: Pool,
    index: tl.tensor,
    slot: tl.tensor,
    ranks: tl.tensor,
    reports: tl.tensor,
    STEP: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Do one step for a tile of items. `ranks` packs the pages and, above bit 32, the peers won so far."""
    page = slot // pool.page_size
    if STEP == CLAIM:
        _claim_pages(pool, index, page, RULE)
    else:
        won = has_won(pool.main, page, index, page > 0)
        peer = peer_of(pool, page, won)
        peer_won = has_won(pool.peer, peer, index, won)
        bad_peer = tl.where(pool.has_peer, (peer > 0) & ~peer_won, False)
        faulty = bad_peer
        if RULE & STRICT:
            faulty |= (page > 0) & (page <= pool.main.capacity) & ~won
        if RULE == STRICT:
            faulty |= won & (peer == 0)
        report(pool, index, tl.where(bad_peer, BAD_PEER, DOUBLE_FREE), page, tl.where(reports, faulty, False))
        counts = won.to(tl.int64) * (RULE & FREES_PAGE) | peer_won.to(tl.int64) << 32
        if STEP == SCATTER:
            # The compiler may load a mark again in another layout, on another thread: no store may overtake that.
            tl.debug_barrier()
            before = ranks + tl.cumsum(counts, 0) - counts
            rank, peer_rank = before & 0xFFFFFFFF, before >> 32
            rank += tl.where(pool.shares_ring, peer_rank, 0)  # In one ring, each peer follows its page.
            peer_rank = tl.where(pool.shares_ring, rank + (RULE & FREES_PAGE), peer_rank)
            if RULE & FREES_PAGE:
                push(pool.main, tl.load(pool.control + START, volatile=True) + rank, page, won)
            else:
                mark_held(pool.main, page, won)
            if pool.has_mapping:
                push(pool.peer, tl.load(pool.control + PEER_START, volatile=True) + peer_rank, peer, peer_won)
                map_pages(pool, page, page * 0, peer > 0)
        ranks += tl.sum(counts)
    return ranks


@triton.jit
def _sweep(
    pool: Pool,
    source: tl.tuple,
    RUNS_OF: tl.constexpr,
    num_runs: tl.tensor,
    num_items: tl.tensor,
    ranks: tl.tensor,
    reports: tl.tensor,
    STEP: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Do one step for this program's share of the items."""
    lanes = tl.arange(0, BLOCK)
    begin, end = program_share(num_items)
    if RUNS_OF is None:
        while begin < end:
            index = begin + lanes
            ranks = _visit(pool, index, load_index(source, index, index < end), ranks, reports, STEP, RULE)
            begin += BLOCK
    else:
        base = num_items * 0
        tile = base
        while tile < num_runs:
            address, step, count = RUNS_OF(source, tile + lanes, tile + lanes < num_runs, pool.page_size)
            starts = base + tl.cumsum(count, 0) - count
            first = tl.maximum(base, begin)
            base += tl.sum(count)
            stop = tl.minimum(base, end)
            while first < stop:
                index = first + lanes
                run = find_run(starts, index, BLOCK)
                slots = Index(tl.gather(address, run, 0), tl.gather(step, run, 0))
                slot = load_index(slots, index - tl.gather(starts, run, 0), index < stop)
                ranks = _visit(pool, index, slot, ranks, reports, STEP, RULE)
                first += BLOCK
            tile += BLOCK
        if STEP == CLAIM:
            report_call(pool, BAD_COPY, base != num_items)
    return ranks


@triton.jit
def reclaim(
    phase: tl.tensor,
    pool: Pool,
    stamp: tl.tensor,
    source: tl.tuple,  # whatever RUNS_OF needs, or an Index of slots where that is None
    RUNS_OF: tl.constexpr,  # (source, r, mask, page size) -> the address, step and count of each run of slots
    num_runs: tl.tensor,
    num_items: tl.tensor,  # as the host counted them
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Free the pages that the source names."""
    zero, whole, leader = num_items * 0, phase == WHOLE, tl.program_id(0) == 0
    if phase <= CLAIM:
        tail, peer_tail = counters_of(pool.main)[1], counters_of(pool.peer)[1]
        tl.store(pool.control + START, tail % pool.main.capacity, leader)
        tl.store(pool.control + PEER_START, peer_tail % tl.maximum(pool.peer.capacity, 1), leader)
        _sweep(pool, source, RUNS_OF, num_runs, num_items, zero, whole, CLAIM, RULE, BLOCK)
        tl.debug_barrier()
    if phase == COUNT:
        count = _sweep(pool, source, RUNS_OF, num_runs, num_items, zero, ~whole, COUNT, RULE, BLOCK)
        tl.store(pool.control + _BLOCK_COUNTS + tl.program_id(0), count)
    if whole | (phase == SCATTER):
        programs = tl.arange(0, _MAX_BLOCKS)
        counts = tl.load(
            pool.control + _BLOCK_COUNTS + programs, programs < tl.where(whole, 0, tl.num_programs(0)), other=0
        )
        earlier = tl.sum(tl.where(programs < tl.program_id(0), counts, 0))
        ranks = _sweep(pool, source, RUNS_OF, num_runs, num_items, earlier, whole, SCATTER, RULE, BLOCK)
        freed = tl.where(whole, ranks, tl.sum(counts))
        tl.debug_barrier()
        if leader:
            tl.atomic_add(pool.main.counters + 1, freed & 0xFFFFFFFF, sem="relaxed")
            tl.atomic_add(pool.peer.counters + 1, freed >> 32, pool.has_peer, sem="relaxed")
            publish_fault(pool, stamp)
