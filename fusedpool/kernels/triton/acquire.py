import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Index
from fusedpool.kernels.triton.states import Rows, Tile, take_entries


@triton.jit
def _wanted(tile: Tile, eager: tl.tensor) -> tl.tensor:
    return tl.where(eager != 0, 7, tl.where(tile.empty >> 1 == 3, (tile.newest + 1) * 2 + 1, 1))


@triton.jit
def fusedpool_acquire(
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
    count: tl.int64,  # the slots that the host expects to be taken
    out_ptr: tl.int64,  # 0
    BLOCK: tl.constexpr,
) -> None:
    """Give each row a working slot and both checkpoints if eager, or one if lazy, less what it holds."""
    rows = Rows(entries_ptr, newest_ptr, max_rows, Index(rows_ptr, rows_step), num_rows, eager)
    take_entries(phase, open_pool(pool_ptr), stamp, rows, _wanted, count, out_ptr, BLOCK)
