import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.reclaim import STRICT, Ranges, range_runs, reclaim
from fusedpool.kernels.triton.runs import Index, Table


@triton.jit
def evicted_runs(ranges: Ranges, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    return range_runs(ranges, r, mask, page_size, rounding=0)


@triton.jit
def fusedpool_evict(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    table_ptr: tl.int64,  # [max_rows, width] int32
    row_step: tl.int64,
    column_step: tl.int64,
    max_rows: tl.int64,
    width: tl.int64,
    rows_ptr: tl.int64,  # [num_rows]
    rows_step: tl.int64,
    starts_ptr: tl.int64,  # [num_rows]
    starts_step: tl.int64,
    ends_ptr: tl.int64,  # [num_rows]
    ends_step: tl.int64,
    num_rows: tl.int64,
    num_pages: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Free the window peers of pages floor(start / P) up to floor(end / P) of each row."""
    table = Table(table_ptr, row_step, column_step, max_rows, width)
    ranges = Ranges(table, Index(rows_ptr, rows_step), Index(starts_ptr, starts_step), Index(ends_ptr, ends_step))
    reclaim(phase, open_pool(pool_ptr), stamp, ranges, evicted_runs, num_rows, num_pages, STRICT, BLOCK)
