import triton
import triton.language as tl

from fusedpool.kernels.ops import Index
from fusedpool.kernels.triton.runs import load_index, program_share


@triton.jit
def fusedpool_translate(
    mapping: tl.tensor, num_slots: int, slots: Index, count: int, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first, end = program_share(count)
    while first < end:
        index = first + tl.arange(0, BLOCK)
        slot = load_index(slots, index, index < end)
        mapped = tl.load(mapping + slot, (slot >= 0) & (slot < num_slots), other=0)
        tl.store(out + index, tl.where(slot < 0, -1, mapped), index < end)
        first += BLOCK
