import triton
import triton.language as tl

from fusedpool.kernels.ops import Index
from fusedpool.kernels.triton.markers import visit_buffers


@triton.jit
def fusedpool_count_mismatches(
    buffers: tl.tensor, num_buffers: int, slots: Index, count: int, total: tl.tensor, BLOCK: tl.constexpr
) -> None:
    found = tl.sum(visit_buffers(buffers, num_buffers, slots, count, FILLS=False, BLOCK=BLOCK))
    tl.atomic_add(total, found, found > 0, sem="relaxed")
