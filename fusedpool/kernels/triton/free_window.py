import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.reclaim import PEER_ONLY, reclaim
from fusedpool.kernels.triton.runs import Index


@triton.jit
def fusedpool_free_window(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    slots_ptr: tl.int64,  # [count]
    slots_step: tl.int64,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Free the window peer of each page that the slots touch, where it still has one."""
    reclaim(
        phase, open_pool(pool_ptr), stamp, Index(slots_ptr, slots_step), None, 1, count, RULE=PEER_ONLY, BLOCK=BLOCK
    )
