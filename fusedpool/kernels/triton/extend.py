import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, Prefixes, RowsCall, Table
from fusedpool.kernels.triton.repeats import unless_repeated
from fusedpool.kernels.triton.runs import cell, covers, load_index
from fusedpool.kernels.triton.take import COMMIT, RAGGED, bounds_of, grow_rows


@triton.jit
def _growth_of(batch: Batch, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    start, end, window_start = bounds_of(batch, r, mask)
    return load_index(batch.rows, r, mask), start, end, window_start


@triton.jit
def _write_prefixes(prefixes: Prefixes, table: Table, batch: Batch, BLOCK: tl.constexpr) -> None:
    """A program to a row. The growth reads none of these cells, since a prefix ends a page."""
    r = tl.program_id(0).to(tl.int64)
    while r < batch.num_rows:
        live = r < batch.num_rows
        address, row = load_index(prefixes.addresses, r, live), load_index(batch.rows, r, live)
        start, first = load_index(batch.starts, r, live), r * 0
        count = tl.where((address != 0) & covers(table, row, first, start), start, 0)
        while first < count:
            k = first + tl.arange(0, BLOCK)
            slots = tl.load(address.to(tl.pointer_type(tl.int64)) + k, k < count, other=0)
            tl.store(cell(table, row, k).to(tl.pointer_type(tl.int32)), slots.to(tl.int32), k < count)
            first += BLOCK
        r += tl.num_programs(0)


@triton.jit
def fusedpool_extend(
    call: RowsCall, prefixes: Prefixes, table: Table, batch: Batch, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    checked = unless_repeated(call, table, batch.rows, batch.num_rows, BLOCK)
    if (prefixes.num_tokens > 0) & (call.phase != COMMIT):
        _write_prefixes(prefixes, checked, batch, BLOCK)
    grow_rows(call, checked, batch, _growth_of, out, RAGGED, BLOCK)
