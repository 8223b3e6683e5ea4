import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Entries
from fusedpool.kernels.triton.entries import cell_of


@triton.jit
def fusedpool_held(call: Call, entries: Entries, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    total, first = entries.num_items * 0, entries.num_items * 0
    while first < entries.num_items:
        cell = cell_of(entries, first + tl.arange(0, BLOCK))
        total += tl.sum(tl.where(tl.load(entries.slots + cell, cell >= 0, other=0) > 0, 1, 0))
        first += BLOCK
    tl.store(out, total)
