import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Index
from fusedpool.kernels.triton.reclaim import FREES_PAGE, reclaim


@triton.jit
def fusedpool_free(call: Call, slots: Index, count: int, BLOCK: tl.constexpr) -> None:
    reclaim(call, slots, None, 1, count, FREES_PAGE, BLOCK)
