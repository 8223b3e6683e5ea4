import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, RowsCall, States
from fusedpool.kernels.triton.states import Rows, Tile, take_entries


@triton.jit
def _wanted(tile: Tile, eager: tl.tensor) -> tl.tensor:
    return tl.where(eager != 0, 7, tl.where(tile.empty >> 1 == 3, (tile.newest + 1) * 2 + 1, 1))


@triton.jit
def fusedpool_acquire(
    call: RowsCall,
    states: States,
    rows: Index,
    named: Index,
    num_rows: int,
    num_slots: int,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_entries(call, Rows(states, rows, named, num_rows), _wanted, num_slots, out, BLOCK)
