import triton
import triton.language as tl

from fusedpool.kernels.triton.markers import visit_buffers
from fusedpool.kernels.triton.runs import Index


@triton.jit
def fusedpool_fill_slots(
    buffers_ptr: tl.int64,  # [num_buffers, 10] int64: see buffers.py
    num_buffers: tl.int64,
    slots_ptr: tl.int64,  # [count]
    slots_step: tl.int64,
    count: tl.int64,
    total_ptr: tl.int64,  # unused
    BLOCK: tl.constexpr,
) -> None:
    """Write the marker to every element of the slots, in every buffer."""
    visit_buffers(buffers_ptr, num_buffers, Index(slots_ptr, slots_step), count, FILLS=True, BLOCK=BLOCK)
