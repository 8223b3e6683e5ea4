import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import DONATED_MARK, NOT_HELD, holds, open_pool, publish_fault, report
from fusedpool.kernels.triton.runs import Index
from fusedpool.kernels.triton.states import Rows, load_tile


@triton.jit
def fusedpool_donate(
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
    out_ptr: tl.int64,  # [num_rows] int64
    BLOCK: tl.constexpr,
) -> None:
    """Move each row's newest checkpoint, or its -1, to `out`. The slot stays held, as a cache's."""
    rows = Rows(entries_ptr, newest_ptr, max_rows, Index(rows_ptr, rows_step), num_rows, eager)
    pool, first = open_pool(pool_ptr), num_rows * 0
    while first < num_rows:
        r = first + tl.arange(0, BLOCK)
        tile = load_tile(rows, r)
        slot = tl.load(tile.entries + 1 + tile.newest, tile.valid, other=-1)
        held = holds(pool.main, slot, tile.valid)
        tl.debug_barrier()  # Every copy of those loads must precede the stores.
        tl.store(pool.main.marks + slot, DONATED_MARK, held)
        report(pool, r, NOT_HELD, slot, ~held & (slot > 0))
        tl.store(tile.entries + 1 + tile.newest, -1, tile.valid)
        tl.store(out_ptr.to(tl.pointer_type(tl.int64)) + r, tl.where(held, slot, -1), r < num_rows)
        first += BLOCK
    tl.debug_barrier()
    publish_fault(pool, stamp)
