import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Table
from fusedpool.kernels.triton.take import READ_ONLY, Demand, grow_rows


@triton.jit
def _growth_of(rows: tl.tuple, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    return r * 0, r * 0, r * 0 + rows[0], r * 0


@triton.jit
def fusedpool_alloc(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    num_tokens: tl.int64,
    num_pages: tl.int64,
    num_peers: tl.int64,
    out_ptr: tl.int64,  # [num_tokens] int64
    BLOCK: tl.constexpr,
) -> None:
    """Hand out `num_tokens` slots on fresh pages."""
    zero = num_tokens * 0
    no_table = Table(zero, zero, zero, zero + 1, num_tokens)
    demand = Demand(num_tokens, num_pages, num_peers)
    grow_rows(
        phase,
        open_pool(pool_ptr),
        stamp,
        no_table,
        (num_tokens,),
        _growth_of,
        zero + 1,
        demand,
        out_ptr,
        READ_ONLY,
        BLOCK,
    )
