import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Entries
from fusedpool.kernels.triton.entries import cell_of, no_slot
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, reclaim

_INT64_STRIDE = tl.constexpr(8 | 1)


@triton.jit
def _entry_runs(entries: Entries, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    cell = cell_of(entries, r)
    return (entries.slots + cell).to(tl.int64), page_size * 0 + _INT64_STRIDE, (cell >= 0).to(tl.int64)


@triton.jit
def fusedpool_commit(call: Call, entries: Entries, BLOCK: tl.constexpr) -> None:
    reclaim(call, entries, _entry_runs, entries.num_items, entries.num_items, FREES_PAGE | STRICT, BLOCK)
    first = entries.num_items * 0
    while first < entries.num_items:
        cell = cell_of(entries, first + tl.arange(0, BLOCK))
        tl.store(entries.slots + cell, no_slot(entries), cell >= 0)
        first += BLOCK
