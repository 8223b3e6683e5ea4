import triton
import triton.language as tl

from fusedpool.kernels.ops import Entries, RowsCall
from fusedpool.kernels.triton.entries import cell_of, no_slot
from fusedpool.kernels.triton.pool import BAD_COPY, START, open_pool, report_call, ring_at, wrapped
from fusedpool.kernels.triton.repeats import has_repeats
from fusedpool.kernels.triton.runs import load_index
from fusedpool.kernels.triton.take import COMMIT, FILL, GRANTED, Demand, commit_take, decide, end_fill


@triton.jit
def fusedpool_acquire(call: RowsCall, entries: Entries, num_slots: int, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Programs past the first only help to zero."""
    pool, lanes, zero = open_pool(call), tl.arange(0, BLOCK), num_slots * 0
    repeated = has_repeats(call, entries, cell_of, entries.num_items, BLOCK)
    if call.phase != COMMIT:
        count, first = zero, zero
        while first < entries.num_items:
            cell = tl.where(repeated, -1, cell_of(entries, first + lanes))
            count += tl.sum(tl.where(tl.load(entries.slots + cell, cell >= 0, other=1) <= 0, 1, 0))
            first += BLOCK
        report_call(pool, BAD_COPY, repeated | (count != num_slots))
        demand = Demand(zero, count, zero)
        end_fill(pool, demand, decide(pool, demand, zero == 0), BLOCK)
    if call.phase != FILL:
        commit_take(pool, call.stamp, zero, BLOCK)
        granted = tl.load(pool.control + GRANTED, volatile=True)
        taken, first = wrapped(pool.pages, tl.load(pool.control + START, volatile=True)), zero
        while (tl.program_id(0) == 0) & (first < entries.num_items):
            r = first + lanes
            cell = tl.where(repeated, -1, cell_of(entries, r))
            slot = tl.load(entries.slots + cell, cell >= 0, other=-1)
            tl.debug_barrier()  # Every copy of that load must precede the stores.
            fills = tl.where(granted >= 0, tl.where((cell >= 0) & (slot <= 0), 1, 0), 0)
            fresh = tl.load(ring_at(pool.pages, taken + tl.cumsum(fills, 0) - fills), fills != 0, other=0)
            slot = tl.where(fills != 0, fresh.to(tl.int64), tl.maximum(slot, no_slot(entries)))
            tl.store(entries.slots + cell, slot, fills != 0)
            if entries.working != 0:
                working = tl.cast(entries.working, tl.pointer_type(tl.int32))
                row = load_index(entries.rows, r, cell >= 0)
                tl.store(working + row, slot.to(tl.int32), cell == 3 * row)
            tl.store(out + r, slot, r < entries.num_items)
            taken += tl.sum(fills)
            first += BLOCK
