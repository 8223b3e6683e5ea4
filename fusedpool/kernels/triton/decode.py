import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Index, Table, load_index
from fusedpool.kernels.triton.take import ONE_EACH, Demand, grow_rows


@triton.jit
def one_more(rows: tl.tuple, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    new_len = tl.maximum(load_index(rows[1], r, mask), 0)
    return load_index(rows[0], r, mask), new_len - 1, new_len, r * 0


@triton.jit
def fusedpool_decode(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    table_ptr: tl.int64,  # [max_rows, width] int32
    row_step: tl.int64,
    column_step: tl.int64,
    max_rows: tl.int64,
    width: tl.int64,
    rows_ptr: tl.int64,  # [num_tokens]
    rows_step: tl.int64,
    new_lens_ptr: tl.int64,  # [num_tokens]
    new_lens_step: tl.int64,
    num_tokens: tl.int64,
    num_pages: tl.int64,
    num_peers: tl.int64,
    out_ptr: tl.int64,  # [num_tokens] int64
    BLOCK: tl.constexpr,
) -> None:
    """Grow each row by one token, to its new length."""
    table = Table(table_ptr, row_step, column_step, max_rows, width)
    rows = (Index(rows_ptr, rows_step), Index(new_lens_ptr, new_lens_step))
    demand = Demand(num_tokens, num_pages, num_peers)
    grow_rows(phase, open_pool(pool_ptr), stamp, table, rows, one_more, num_tokens, demand, out_ptr, ONE_EACH, BLOCK)
