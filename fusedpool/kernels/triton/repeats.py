"""The check on rows that only the device has seen. If one comes twice, the call goes on as if none existed."""

import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, RowsCall, Table
from fusedpool.kernels.triton.pool import UNCLAIMED
from fusedpool.kernels.triton.runs import load_index
from fusedpool.kernels.triton.take import COMMIT, FILL


@triton.jit
def has_repeats(
    call: RowsCall,
    source: tl.tuple,
    KEY_OF: tl.constexpr,  # (source, r) -> each item's key, which is negative where there is no such row or item
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Whether two items have the same key.

    Each item claims its key, and the lowest wins whichever program comes first. So every program of FILL finds the same
    answer. They leave the claims, which the first program of COMMIT reads again and drops.
    """
    num_losers = tl.full([], 0, tl.int32)
    if (call.claims != 0) & (count > 1) & ((call.phase != COMMIT) | (tl.program_id(0) == 0)):
        claims, lanes = tl.cast(call.claims, tl.pointer_type(tl.int32)), tl.arange(0, BLOCK)
        first = count * 0
        while first < count:
            key = KEY_OF(source, first + lanes)
            tl.atomic_min(claims + key, first.to(tl.int32) + lanes, key >= 0, sem="relaxed")
            first += BLOCK
        tl.debug_barrier()
        first, losers = count * 0, tl.zeros([BLOCK], tl.int32)
        while first < count:
            key = KEY_OF(source, first + lanes)
            won = tl.load(claims + key, key >= 0, other=-1, volatile=True) == first + lanes
            tl.debug_barrier()  # Every copy of that load must precede the store.
            tl.store(claims + key, UNCLAIMED, tl.where(call.phase == FILL, False, won))
            losers += ((key >= 0) & ~won).to(tl.int32)
            first += BLOCK
        num_losers = tl.sum(losers)
    return num_losers != 0


@triton.jit
def _row_of(source: tl.tuple, r: tl.tensor) -> tl.tensor:
    rows, count, num_rows = source
    row = load_index(rows, r, r < count)
    return tl.where((r < count) & (row < num_rows), row, -1)


@triton.jit
def unless_repeated(call: RowsCall, table: Table, rows: Index, count: tl.tensor, BLOCK: tl.constexpr) -> Table:
    """`table`, or one with no rows if `rows` name one twice."""
    num_rows = tl.where(has_repeats(call, (rows, count, table.num_rows), _row_of, count, BLOCK), 0, table.num_rows)
    return Table(table.address, table.row_stride, table.column_stride, num_rows, table.width)
