import triton
import triton.language as tl

from fusedpool.kernels import layout
from fusedpool.kernels.ops import Call
from fusedpool.kernels.triton.pool import UNCLAIMED, counters_of, open_pool, ring_at, wrapped
from fusedpool.kernels.triton.runs import program_share

_COUNT = tl.constexpr(1)
_BLOCK_COUNTS = tl.constexpr(layout.word_of(layout.Control.block_counts))
_MAX_BLOCKS = tl.constexpr(layout.MAX_BLOCKS)


@triton.jit
def fusedpool_sort_free(call: Call, num_pages: int, BLOCK: tl.constexpr) -> None:
    """The statuses say which ids are free, in order, so compacting them is the sort.

    The first phase counts each program's share, and the second writes the ring. Neither changes what it reads.
    """
    pool, counting, programs = open_pool(call), call.phase == _COUNT, tl.arange(0, _MAX_BLOCKS)
    ring, counts = pool.pages, pool.control + _BLOCK_COUNTS
    rank = tl.sum(tl.load(counts + programs, programs < tl.where(counting, 0, tl.program_id(0)), other=0))
    start = wrapped(ring, counters_of(ring)[0])
    first, end = program_share(num_pages)
    while first < end:
        page = first + 1 + tl.arange(0, BLOCK)
        free = tl.load(ring.status + page, page <= end, other=UNCLAIMED + 1) <= UNCLAIMED
        ones = free.to(tl.int32)
        position = start + rank + tl.cumsum(ones, 0) - ones
        tl.store(ring_at(ring, position), page.to(tl.int32), tl.where(counting, False, free))
        rank += tl.sum(ones)
        first += BLOCK
    tl.store(counts + tl.program_id(0), rank, counting)
