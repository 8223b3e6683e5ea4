import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Index
from fusedpool.kernels.triton.reclaim import PEER_ONLY, reclaim


@triton.jit
def fusedpool_free_window(call: Call, slots: Index, count: int, BLOCK: tl.constexpr) -> None:
    reclaim(call, slots, None, 1, count, PEER_ONLY, BLOCK)
