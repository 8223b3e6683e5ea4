import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import (
    BAD_PEER,
    NOT_HELD,
    OUT_OF_RANGE,
    Pool,
    claim,
    has_won,
    holds,
    map_pages,
    mark_held,
    open_pool,
    publish_fault,
    report,
)
from fusedpool.kernels.triton.runs import Index, load_index, program_share

_CLAIM, _WRITE = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _sweep(
    pool: Pool, slots: Index, window_slots: Index, count: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first, end = program_share(count)
    while first < end:
        index = first + tl.arange(0, BLOCK)
        page = load_index(slots, index, index < end) // pool.page_size
        peer = tl.maximum(load_index(window_slots, index, index < end) // pool.page_size, 0)
        if STEP == _CLAIM:
            held = holds(pool.main, page, page > 0)
            valid = held & ((peer == 0) | holds(pool.peer, peer, held))
            kind = tl.where(held, BAD_PEER, tl.where(page > pool.main.capacity, OUT_OF_RANGE, NOT_HELD))
            report(pool, index, kind, page, (page > 0) & ~valid)
            claim(pool.main, page, index, valid)
        else:
            won = has_won(pool.main, page, index, page > 0)
            tl.debug_barrier()  # Every copy of that load must precede the store.
            mark_held(pool.main, page, won)
            map_pages(pool, page, peer, won)
        first += BLOCK


@triton.jit
def fusedpool_remap(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    slots_ptr: tl.int64,  # [count]
    slots_step: tl.int64,
    count: tl.int64,
    window_slots_ptr: tl.int64,  # [count]
    window_slots_step: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Point each page that the slots touch at the matching window slot's page, or at nothing for page 0."""
    pool = open_pool(pool_ptr)
    slots, window_slots = Index(slots_ptr, slots_step), Index(window_slots_ptr, window_slots_step)
    if phase != _WRITE:
        _sweep(pool, slots, window_slots, count, _CLAIM, BLOCK)
        tl.debug_barrier()
    if phase != _CLAIM:
        _sweep(pool, slots, window_slots, count, _WRITE, BLOCK)
        if tl.program_id(0) == 0:
            publish_fault(pool, stamp)
