import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.runs import Index, Table, load_index
from fusedpool.kernels.triton.take import READ_ONLY, Demand, grow_rows


@triton.jit
def _growth_of(rows: tl.tuple, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    window_start = load_index(rows[2], r, tl.where(rows[2].address != 0, mask, False))
    return r, load_index(rows[0], r, mask), load_index(rows[1], r, mask), window_start


@triton.jit
def fusedpool_append(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    last_slots_ptr: tl.int64,  # [num_rows]
    last_slots_step: tl.int64,
    old_lens_ptr: tl.int64,  # [num_rows]
    old_lens_step: tl.int64,
    new_lens_ptr: tl.int64,  # [num_rows]
    new_lens_step: tl.int64,
    window_starts_ptr: tl.int64,  # as in extend
    window_starts_step: tl.int64,
    num_rows: tl.int64,
    num_tokens: tl.int64,
    num_pages: tl.int64,
    num_peers: tl.int64,
    out_ptr: tl.int64,  # [num_tokens] int64
    BLOCK: tl.constexpr,
) -> None:
    """Extend with no table: each row's partial page is the one that its last slot is on."""
    lasts = Table(last_slots_ptr, last_slots_step, num_rows * 0, num_rows, num_rows * 0 + 0x7FFFFFFF)
    rows = (
        Index(old_lens_ptr, old_lens_step),
        Index(new_lens_ptr, new_lens_step),
        Index(window_starts_ptr, window_starts_step),
    )
    demand = Demand(num_tokens, num_pages, num_peers)
    grow_rows(phase, open_pool(pool_ptr), stamp, lasts, rows, _growth_of, num_rows, demand, out_ptr, READ_ONLY, BLOCK)
