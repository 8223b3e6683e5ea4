import triton
import triton.language as tl

from fusedpool.kernels.ops import Index
from fusedpool.kernels.triton.markers import visit_buffers


@triton.jit
def fusedpool_fill_slots(buffers: tl.tensor, num_buffers: int, slots: Index, count: int, BLOCK: tl.constexpr) -> None:
    visit_buffers(buffers, num_buffers, slots, count, FILLS=True, BLOCK=BLOCK)
