import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, RowsCall, States
from fusedpool.kernels.triton.states import Rows, free_entries


@triton.jit
def fusedpool_commit(
    call: RowsCall, states: States, rows: Index, named: Index, num_rows: int, BLOCK: tl.constexpr
) -> None:
    free_entries(call, Rows(states, rows, named, num_rows), tl.where(named.address != 0, 1, 1 - states.eager), BLOCK)
