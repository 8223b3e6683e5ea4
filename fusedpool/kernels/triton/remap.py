import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Index
from fusedpool.kernels.triton.pool import (
    BAD_PEER,
    NOT_HELD,
    OUT_OF_RANGE,
    Pool,
    claim,
    has_won,
    holds,
    map_pages,
    open_pool,
    page_of_slot,
    publish_fault,
    report,
    set_held,
)
from fusedpool.kernels.triton.runs import load_index, program_share

_CLAIM, _WRITE = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _sweep(
    pool: Pool, slots: Index, window_slots: Index, count: tl.tensor, PHASE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first, end = program_share(count)
    while first < end:
        index = first + tl.arange(0, BLOCK)
        page = page_of_slot(pool, load_index(slots, index, index < end))
        peer = page_of_slot(pool, load_index(window_slots, index, index < end))
        if PHASE == _CLAIM:
            held = holds(pool.pages, page, page > 0)
            valid = held & ((peer == 0) | holds(pool.peers, peer, held))
            kind = tl.where(held, BAD_PEER, tl.where(page > pool.pages.capacity, OUT_OF_RANGE, NOT_HELD))
            report(pool, index, kind, page, (page > 0) & ~valid)
            claim(pool.pages, page, index, valid)
        else:
            won = has_won(pool.pages, page, index, page > 0)
            tl.debug_barrier()  # Every copy of that load must precede the store.
            set_held(pool.pages, page, won)
            map_pages(pool, tl.where(won, page, 0).to(tl.int32), peer.to(tl.int32))
        first += BLOCK


@triton.jit
def fusedpool_remap(call: Call, slots: Index, window_slots: Index, count: int, BLOCK: tl.constexpr) -> None:
    """The first phase claims each page, so that its first occurrence wins. The second writes the mapping."""
    pool = open_pool(call)
    if call.phase != _WRITE:
        _sweep(pool, slots, window_slots, count, _CLAIM, BLOCK)
        tl.debug_barrier()
    if call.phase != _CLAIM:
        _sweep(pool, slots, window_slots, count, _WRITE, BLOCK)
        if tl.program_id(0) == 0:
            publish_fault(pool, call.stamp)
