import triton
import triton.language as tl

from fusedpool.kernels.ops import Entries, RowsCall
from fusedpool.kernels.triton.acquire import fusedpool_acquire


@triton.jit
def fusedpool_track(call: RowsCall, entries: Entries, num_slots: int, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    fusedpool_acquire(call, entries, num_slots, out, BLOCK)
