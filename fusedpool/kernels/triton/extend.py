import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, Call, Table
from fusedpool.kernels.triton.runs import load_index
from fusedpool.kernels.triton.take import RAGGED, bounds_of, grow_rows


@triton.jit
def _growth_of(batch: Batch, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    start, end, window_start = bounds_of(batch, r, mask)
    return load_index(batch.rows, r, mask), start, end, window_start


@triton.jit
def fusedpool_extend(call: Call, table: Table, batch: Batch, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    grow_rows(call, table, batch, _growth_of, out, RAGGED, BLOCK)
