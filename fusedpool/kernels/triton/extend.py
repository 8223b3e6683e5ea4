import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Index, Table, load_index
from fusedpool.kernels.triton.take import RAGGED, Demand, grow_rows


@triton.jit
def _growth_of(rows: tl.tuple, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    window_start = load_index(rows[3], r, tl.where(rows[3].address != 0, mask, False))
    return load_index(rows[0], r, mask), load_index(rows[1], r, mask), load_index(rows[2], r, mask), window_start


@triton.jit
def fusedpool_extend(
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
    old_lens_ptr: tl.int64,  # [num_rows]
    old_lens_step: tl.int64,
    new_lens_ptr: tl.int64,  # [num_rows]
    new_lens_step: tl.int64,
    window_starts_ptr: tl.int64,  # [num_rows], or 0: fresh pages that end by here get no window peer
    window_starts_step: tl.int64,
    num_rows: tl.int64,
    num_tokens: tl.int64,
    num_pages: tl.int64,
    num_peers: tl.int64,
    out_ptr: tl.int64,  # [num_tokens] int64
    BLOCK: tl.constexpr,
) -> None:
    """Grow each row from its old length to its new one, filling its partial page first."""
    table = Table(table_ptr, row_step, column_step, max_rows, width)
    rows = (
        Index(rows_ptr, rows_step),
        Index(old_lens_ptr, old_lens_step),
        Index(new_lens_ptr, new_lens_step),
        Index(window_starts_ptr, window_starts_step),
    )
    demand = Demand(num_tokens, num_pages, num_peers)
    grow_rows(phase, open_pool(pool_ptr), stamp, table, rows, _growth_of, num_rows, demand, out_ptr, RAGGED, BLOCK)
