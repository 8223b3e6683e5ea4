import triton
import triton.language as tl

from fusedpool.kernels.layout import Kind, held_status
from fusedpool.kernels.ops import Call, Entries
from fusedpool.kernels.triton.entries import cell_of, no_slot
from fusedpool.kernels.triton.pool import NOT_HELD, holds, open_pool, publish_fault, report

_DONATED = tl.constexpr(held_status(Kind.DONATED))


@triton.jit
def fusedpool_donate(call: Call, entries: Entries, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    pool, first = open_pool(call), entries.num_items * 0
    while first < entries.num_items:
        r = first + tl.arange(0, BLOCK)
        cell = cell_of(entries, r)
        slot = tl.load(entries.slots + cell, cell >= 0, other=-1)
        held = holds(pool.pages, slot, cell >= 0)
        tl.debug_barrier()  # Every copy of those loads must precede the stores.
        tl.store(pool.pages.status + slot, _DONATED, held)
        report(pool, r, NOT_HELD, slot, ~held & (slot > 0))
        tl.store(entries.slots + cell, no_slot(entries), cell >= 0)
        tl.store(out + r, tl.where(held, slot, -1), r < entries.num_items)
        first += BLOCK
    tl.debug_barrier()
    publish_fault(pool, call.stamp)
