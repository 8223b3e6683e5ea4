import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Index
from fusedpool.kernels.triton.states import Rows, free_entries


@triton.jit
def fusedpool_commit(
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
    out_ptr: tl.int64,  # unused
    BLOCK: tl.constexpr,
) -> None:
    """Make each row's other entry its newest checkpoint. If lazy, free the old one."""
    rows = Rows(entries_ptr, newest_ptr, max_rows, Index(rows_ptr, rows_step), num_rows, eager)
    free_entries(phase, open_pool(pool_ptr), stamp, rows, 1 - eager, BLOCK)
