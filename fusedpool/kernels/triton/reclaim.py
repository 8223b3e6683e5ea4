"""What every free shares: put the pages that a list of slots names into the ring, once each and in input order.

CLAIM writes each item's index into its page's status, where the lowest wins. COUNT counts each program's winners.
SCATTER ranks them and appends them. Winning a page also wins its mapping entries, so no two lanes share those.
A phase that is launched twice in a row does no more than once, which is how an interrupted call is finished.
"""

import triton
import triton.language as tl

from fusedpool.kernels import layout
from fusedpool.kernels.ops import Call, Index, Segments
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
    open_pool,
    peer_of,
    publish_fault,
    push,
    report,
    report_call,
    set_held,
    wrapped,
)
from fusedpool.kernels.triton.runs import cell, covers, find_run, load_index, program_share

CLAIM, COUNT, SCATTER = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
# A rule is a set of these. Without FREES_PAGE only the window peer is freed; with STRICT a repeat is a fault.
PEER_ONLY, FREES_PAGE, STRICT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_BLOCK_COUNTS = tl.constexpr(layout.word_of(layout.Control.block_counts))
_MAX_BLOCKS = tl.constexpr(layout.MAX_BLOCKS)


@triton.jit
def range_runs(ranges: tl.tuple, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first slots of each row's pages, from its start up to its end, with both rounded up or down."""
    table, batch, rounds_up = ranges
    row, start, end = (
        load_index(batch.rows, r, mask),
        load_index(batch.starts, r, mask),
        load_index(batch.ends, r, mask),
    )
    rounding = (page_size - 1) * rounds_up
    first = (start + rounding) // page_size
    count = tl.where(mask & covers(table, row, start, end), (end + rounding) // page_size - first, 0)
    return cell(table, row, first * page_size), r * 0 + table.column_stride * page_size, count


@triton.jit
def segment_runs(segments: Segments, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    words, uploaded = segments.others + (r - 1) * 3, mask & (r > 0)
    return (
        tl.where(r == 0, segments.first.address, tl.load(words, uploaded, other=0)),
        tl.where(r == 0, segments.first.stride, tl.load(words + 1, uploaded, other=0)),
        tl.where(r == 0, segments.first_count, tl.load(words + 2, uploaded, other=0)),
    )


@triton.jit
def _claim_pages(pool: Pool, index: tl.tensor, page: tl.tensor, RULE: tl.constexpr) -> None:
    held = holds(pool.pages, page, page > 0)
    faulty = (page > 0) & ~held if RULE else page > pool.pages.capacity
    report(pool, index, tl.where(page > pool.pages.capacity, OUT_OF_RANGE, DOUBLE_FREE), page, faulty)
    claim(pool.pages, page, index, held)
    if pool.has_peers:
        peer = peer_of(pool, page, held)
        claim(pool.peers, peer, index, holds(pool.peers, peer, held))


@triton.jit
def _visit(
    pool: Pool,
    index: tl.tensor,
    slot: tl.tensor,
    starts: tl.tuple,  # the ring positions of the first page and the first peer
    ranks: tl.tensor,
    reports: tl.tensor,
    PHASE: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Do one phase for a tile of items. `ranks` packs the pages and, above bit 32, the peers won so far."""
    page = slot // pool.page_size
    if PHASE == CLAIM:
        _claim_pages(pool, index, page, RULE)
    else:
        won = has_won(pool.pages, page, index, page > 0)
        peer = peer_of(pool, page, won)
        peer_won = has_won(pool.peers, peer, index, won)
        bad_peer = tl.where(pool.has_peers, (peer > 0) & ~peer_won, False)
        faulty = bad_peer
        if RULE & STRICT:
            faulty |= (page > 0) & (page <= pool.pages.capacity) & ~won
        if RULE == STRICT:
            faulty |= won & (peer == 0)
        report(pool, index, tl.where(bad_peer, BAD_PEER, DOUBLE_FREE), page, tl.where(reports, faulty, False))
        counts = won.to(tl.int64) * (RULE & FREES_PAGE) | peer_won.to(tl.int64) << 32
        if PHASE == SCATTER:
            # The compiler may load a status again in another layout, on another thread: no store may overtake that.
            tl.debug_barrier()
            before = ranks + tl.cumsum(counts, 0) - counts
            rank, peer_rank = before & 0xFFFFFFFF, before >> 32
            rank += tl.where(pool.shares_ring, peer_rank, 0)  # In one ring, each peer follows its page.
            peer_rank = tl.where(pool.shares_ring, rank + (RULE & FREES_PAGE), peer_rank)
            if RULE & FREES_PAGE:
                push(pool.pages, starts[0] + rank, page, won)
            else:
                set_held(pool.pages, page, won)
            if pool.has_mapping:
                push(pool.peers, starts[1] + peer_rank, peer, peer_won)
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
    tails: tl.tuple,
    ranks: tl.tensor,
    reports: tl.tensor,
    PHASE: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Do one phase for this program's share of the items."""
    lanes = tl.arange(0, BLOCK)
    begin, end = program_share(num_items)
    positions = wrapped(pool.pages, tails[0]), wrapped(pool.peers, tails[1])
    if RUNS_OF is None:
        while begin < end:
            index = begin + lanes
            ranks = _visit(pool, index, load_index(source, index, index < end), positions, ranks, reports, PHASE, RULE)
            begin += BLOCK
    else:
        base = num_items * 0
        tile = base
        while tile < num_runs:
            address, stride, count = RUNS_OF(source, tile + lanes, tile + lanes < num_runs, pool.page_size)
            starts = base + tl.cumsum(count, 0) - count
            first = tl.maximum(base, begin)
            base += tl.sum(count)
            stop = tl.minimum(base, end)
            while first < stop:
                index = first + lanes
                run = find_run(starts, index, BLOCK)
                slots = Index(tl.gather(address, run, 0), tl.gather(stride, run, 0))
                slot = load_index(slots, index - tl.gather(starts, run, 0), index < stop)
                ranks = _visit(pool, index, slot, positions, ranks, reports, PHASE, RULE)
                first += BLOCK
            tile += BLOCK
        if PHASE == CLAIM:
            report_call(pool, BAD_COPY, base != num_items)
    return ranks


@triton.jit
def reclaim(
    call: Call,
    source: tl.tuple,  # whatever RUNS_OF needs, or an Index of slots where that is None
    RUNS_OF: tl.constexpr,  # (source, r, mask, page size) -> the address, stride and count of each run of slots
    num_runs: tl.tensor,
    num_items: tl.tensor,  # as the host counted them
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Free the pages that the source names."""
    pool, zero, whole, leader = open_pool(call), num_items * 0, call.phase == WHOLE, tl.program_id(0) == 0
    if call.phase <= CLAIM:
        tl.store(pool.control + START, counters_of(pool.pages)[1], leader)
        tl.store(pool.control + PEER_START, counters_of(pool.peers)[1], leader)
        _sweep(pool, source, RUNS_OF, num_runs, num_items, (zero, zero), zero, whole, CLAIM, RULE, BLOCK)
        tl.debug_barrier()
    if call.phase == COUNT:
        count = _sweep(pool, source, RUNS_OF, num_runs, num_items, (zero, zero), zero, ~whole, COUNT, RULE, BLOCK)
        tl.store(pool.control + _BLOCK_COUNTS + tl.program_id(0), count)
    if whole | (call.phase == SCATTER):
        tails = tl.load(pool.control + START, volatile=True), tl.load(pool.control + PEER_START, volatile=True)
        programs = tl.arange(0, _MAX_BLOCKS)
        counts = tl.load(
            pool.control + _BLOCK_COUNTS + programs, programs < tl.where(whole, 0, tl.num_programs(0)), other=0
        )
        earlier = tl.sum(tl.where(programs < tl.program_id(0), counts, 0))
        ranks = _sweep(pool, source, RUNS_OF, num_runs, num_items, tails, earlier, whole, SCATTER, RULE, BLOCK)
        freed = tl.where(whole, ranks, tl.sum(counts))
        pages, peers = freed & 0xFFFFFFFF, freed >> 32
        tl.debug_barrier()
        if leader:
            tl.store(pool.pages.counters + 1, tails[0] + pages + tl.where(pool.shares_ring, peers, 0))
            tl.store(pool.peers.counters + 1, tails[1] + peers, pool.has_peers & ~pool.shares_ring)
            publish_fault(pool, call.stamp)
