import triton
import triton.language as tl

from fusedpool.kernels import layout
from fusedpool.kernels.ops import Band, Call
from fusedpool.kernels.triton.bands import or_padding
from fusedpool.kernels.triton.pool import BAD_COPY, WHOLE, open_pool, publish_fault, report_call
from fusedpool.kernels.triton.runs import program_share

_COUNT, _PAIR, _BIND = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
_BLOCK_COUNTS = tl.constexpr(layout.word_of(layout.Control.block_counts))
_MAX_BLOCKS = tl.constexpr(layout.MAX_BLOCKS)


@triton.jit
def _pad(pages: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    first, end = program_share(count)
    while first < end:
        k = first + tl.arange(0, BLOCK)
        tl.store(pages + k, 0, k < end)
        first += BLOCK


@triton.jit
def _leaving_or_vacant(
    band: Band, page: tl.tensor, stop: tl.tensor, new_first: tl.tensor, new_end: tl.tensor
) -> tl.tensor:
    """1 for a page that must leave, and 1 above bit 32 for one that can take it."""
    bound = tl.load(band.to_virtual + page, page < stop, other=-1) >= 0
    inside = (page >= new_first) & (page < new_end) & (page < stop)
    return (bound & ~inside).to(tl.int64) | (inside & ~bound).to(tl.int64) << 32


@triton.jit
def fusedpool_rebind(
    call: Call,
    band: Band,
    first: int,
    end: int,
    new_first: int,
    new_end: int,
    sources: tl.tensor,
    targets: tl.tensor,
    max_moves: int,
    holes: tl.tensor,
    num_holes: int,
    BLOCK: tl.constexpr,
) -> None:
    """The phases: count the pages that must leave and those that are vacant; rank and pair them; bind the pairs."""
    pool, whole, lanes = open_pool(call), call.phase == WHOLE, tl.arange(0, BLOCK)
    begin, stop = program_share(end - first)
    if whole | (call.phase == _COUNT):
        _pad(sources, max_moves, BLOCK)
        _pad(targets, max_moves, BLOCK)
        _pad(holes, num_holes, BLOCK)
        tile, count = begin, begin * 0
        while tile < stop:
            count += tl.sum(_leaving_or_vacant(band, first + tile + lanes, first + stop, new_first, new_end))
            tile += BLOCK
        tl.store(pool.control + _BLOCK_COUNTS + tl.program_id(0), count)
        tl.debug_barrier()
    if whole | (call.phase == _PAIR):
        programs = tl.arange(0, _MAX_BLOCKS)
        counts = tl.load(pool.control + _BLOCK_COUNTS + programs, programs < tl.num_programs(0), other=0, volatile=True)
        ranks, total = tl.sum(tl.where(programs < tl.program_id(0), counts, 0)), tl.sum(counts)
        moves = tl.minimum(tl.minimum(total & 0xFFFFFFFF, total >> 32), max_moves)
        report_call(pool, BAD_COPY, total != (moves | (moves + num_holes) << 32))
        tile = begin
        while tile < stop:
            page = first + tile + lanes
            kind = _leaving_or_vacant(band, page, first + stop, new_first, new_end)
            before = ranks + tl.cumsum(kind, 0) - kind
            leaving, vacant = before & 0xFFFFFFFF, before >> 32
            tl.store(sources + leaving, page, (kind == 1) & (leaving < moves))
            tl.store(targets + vacant, page, (kind > 1) & (vacant < moves))
            tl.store(holes + vacant - moves, page, (kind > 1) & (vacant >= moves) & (vacant - moves < num_holes))
            ranks += tl.sum(kind)
            tile += BLOCK
        tl.debug_barrier()
    if whole | (call.phase == _BIND):
        pair, last = program_share(max_moves)
        while pair < last:
            k = pair + lanes
            source = tl.load(sources + k, k < last, other=0, volatile=True)
            target = tl.load(targets + k, k < last, other=0, volatile=True)
            ids = tl.load(band.to_virtual + source, source > 0, other=-1, volatile=True)
            tl.debug_barrier()  # Every copy of that load must precede the store.
            tl.store(band.to_virtual + target, ids, ids >= 0)
            tl.store(band.to_physical + ids, target, or_padding(ids, band.num_virtual) > 0)
            tl.store(band.to_virtual + source, -1, ids >= 0)
            pair += BLOCK
        if tl.program_id(0) == 0:
            publish_fault(pool, call.stamp)
