import triton
import triton.language as tl

from fusedpool.kernels.triton.runs import Index, load_index, program_share


@triton.jit
def fusedpool_translate(
    mapping_ptr: tl.int64,  # [num_slots] int64
    num_slots: tl.int64,
    slots_ptr: tl.int64,  # [count]
    slots_step: tl.int64,
    count: tl.int64,
    out_ptr: tl.int64,  # [count] int64
    BLOCK: tl.constexpr,
) -> None:
    """Look up window slots: -1 for a negative slot, and padding for one past the pool."""
    first, end = program_share(count)
    while first < end:
        index = first + tl.arange(0, BLOCK)
        slot = load_index(Index(slots_ptr, slots_step), index, index < end)
        mapped = tl.load(mapping_ptr.to(tl.pointer_type(tl.int64)) + slot, (slot >= 0) & (slot < num_slots), other=0)
        tl.store(out_ptr.to(tl.pointer_type(tl.int64)) + index, tl.where(slot < 0, -1, mapped), index < end)
        first += BLOCK
