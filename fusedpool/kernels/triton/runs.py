"""The caller's tensors, and the search that deals ragged runs out one item per lane."""

import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, Table


@triton.jit
def load_index(vector: Index, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`vector[position]` as int64, or 0 where masked."""
    wide = vector.stride & 1
    element = vector.address + position * (vector.stride - wide)
    as_wide = tl.load(element.to(tl.pointer_type(tl.int64)), tl.where(wide == 1, mask, False), other=0)
    return as_wide + tl.load(element.to(tl.pointer_type(tl.int32)), tl.where(wide == 0, mask, False), other=0)


@triton.jit
def cell(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return table.address + row * table.row_stride + column * table.column_stride


@triton.jit
def covers(table: Table, row: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The host has checked its own copy of the bounds; this keeps a device copy that differs inside the table."""
    return (row >= 0) & (row < table.num_rows) & (start >= 0) & (start <= end) & (end <= table.width)


@triton.jit
def program_share(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's span of `count` items. Spans are consecutive, so program order is input order."""
    each = (count + tl.num_programs(0) - 1) // tl.num_programs(0)
    return tl.minimum(tl.program_id(0) * each, count), tl.minimum((tl.program_id(0) + 1) * each, count)


@triton.jit
def find_run(starts: tl.tensor, index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The last run that starts at or before each index, which passes over empty runs."""
    found = tl.full([BLOCK], 0, tl.int32)
    for bit in tl.static_range(1, 16):
        if BLOCK >> bit:
            further = found + (BLOCK >> bit)
            found = tl.where(tl.gather(starts, further, 0) <= index, further, found)
    return found
