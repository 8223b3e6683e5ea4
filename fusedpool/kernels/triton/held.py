import triton
import triton.language as tl

from fusedpool.kernels.triton.runs import Index
from fusedpool.kernels.triton.states import Rows, count_entries, load_tile


@triton.jit
def fusedpool_held(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    entries_ptr: tl.int64,  # [max_rows, 3] int64
    newest_ptr: tl.int64,  # [max_rows] int32
    max_rows: tl.int64,
    rows_ptr: tl.int64,  # [num_rows]
    rows_step: tl.int64,
    num_rows: tl.int64,
    eager: tl.int64,
    count: tl.int64,  # unused
    out_ptr: tl.int64,  # [] int64
    BLOCK: tl.constexpr,
) -> None:
    """Write to `out` how many slots the rows hold."""
    rows = Rows(entries_ptr, newest_ptr, max_rows, Index(rows_ptr, rows_step), num_rows, eager)
    total, first = num_rows * 0, num_rows * 0
    while first < num_rows:
        tile = load_tile(rows, first + tl.arange(0, BLOCK))
        total += tl.sum(tl.where(tile.valid, 3 - count_entries(tile.empty), 0))
        first += BLOCK
    tl.store(out_ptr.to(tl.pointer_type(tl.int64)), total)
