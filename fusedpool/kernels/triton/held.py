import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Index, States
from fusedpool.kernels.triton.states import Rows, count_entries, load_tile


@triton.jit
def fusedpool_held(call: Call, states: States, rows: Index, num_rows: int, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    total, first = num_rows * 0, num_rows * 0
    while first < num_rows:
        tile = load_tile(Rows(states, rows, Index(num_rows * 0, num_rows * 0), num_rows), first + tl.arange(0, BLOCK))
        total += tl.sum(tl.where(tile.valid, 3 - count_entries(tile.empty), 0))
        first += BLOCK
    tl.store(out, total)
