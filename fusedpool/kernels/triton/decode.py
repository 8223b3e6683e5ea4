import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, RowsCall, Table
from fusedpool.kernels.triton.repeats import unless_repeated
from fusedpool.kernels.triton.runs import load_index
from fusedpool.kernels.triton.take import ONE_EACH, grow_rows


@triton.jit
def _growth_of(batch: Batch, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    end = tl.maximum(load_index(batch.ends, r, mask), 0)
    return load_index(batch.rows, r, mask), end - 1, end, r * 0


@triton.jit
def fusedpool_decode(call: RowsCall, table: Table, batch: Batch, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    checked = unless_repeated(call, table, batch.rows, batch.num_rows, BLOCK)
    grow_rows(call, checked, batch, _growth_of, out, ONE_EACH, BLOCK)
