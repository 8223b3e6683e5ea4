import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, RowsCall, States
from fusedpool.kernels.triton.states import Rows, free_entries


@triton.jit
def fusedpool_release_states(call: RowsCall, states: States, rows: Index, num_rows: int, BLOCK: tl.constexpr) -> None:
    free_entries(call, Rows(states, rows, Index(num_rows * 0, num_rows * 0), num_rows), num_rows * 0 + 3, BLOCK)
