import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, Call, Table
from fusedpool.kernels.triton.take import READ_ONLY, bounds_of, grow_rows


@triton.jit
def _growth_of(batch: Batch, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    start, end, window_start = bounds_of(batch, r, mask)
    return r, start, end, window_start


@triton.jit
def fusedpool_append(call: Call, batch: Batch, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    zero = batch.num_rows * 0
    last_slots = Table(batch.rows.address, batch.rows.stride, zero, batch.num_rows, zero + 0x7FFFFFFF)
    grow_rows(call, last_slots, batch, _growth_of, out, READ_ONLY, BLOCK)
