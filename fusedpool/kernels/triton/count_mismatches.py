import triton
import triton.language as tl

from fusedpool.kernels.triton.markers import visit_buffers
from fusedpool.kernels.triton.runs import Index


@triton.jit
def fusedpool_count_mismatches(
    buffers_ptr: tl.int64,  # [num_buffers, 10] int64: see buffers.py
    num_buffers: tl.int64,
    slots_ptr: tl.int64,  # [count]
    slots_step: tl.int64,
    count: tl.int64,
    total_ptr: tl.int64,  # [] int64, added to
    BLOCK: tl.constexpr,
) -> None:
    """Add to `total` the elements of the slots whose bits differ from the marker's."""
    found = tl.sum(
        visit_buffers(buffers_ptr, num_buffers, Index(slots_ptr, slots_step), count, FILLS=False, BLOCK=BLOCK)
    )
    tl.atomic_add(total_ptr.to(tl.pointer_type(tl.int64)), found, found > 0, sem="relaxed")
