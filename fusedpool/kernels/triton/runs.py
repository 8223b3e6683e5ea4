"""The caller's tensors, and the search that deals ragged runs out one item per lane."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels.ops import Index, Table

# A wide tile has several items on each thread, whose loads travel together. More would not fit in the registers.
DEPTH, WIDEST = tl.constexpr(4), tl.constexpr(1024)
_COUNT_BITS, _COUNT_MASK = tl.constexpr(48), tl.constexpr((1 << 48) - 1)
_FAR = tl.constexpr(1 << 30)  # past any item of a call


class Runs(NamedTuple):
    """A tile of runs, laid end to end. Items are numbered as in the call."""

    starts: tl.tensor  # [BLOCK] int32: each run's first item
    first: tl.tensor  # the first run's
    end: tl.tensor
    surplus: tl.tensor  # the items that are not the first of their run
    reach: tl.tensor  # how many runs an item might be in, given only its number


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
def lay_out(counts: tl.tensor, num_runs: tl.tensor, first: tl.tensor) -> Runs:
    """`counts` is 0 from `num_runs` on, which may be past the tile."""
    counts = counts.to(tl.int64)
    sums = tl.sum(counts | (counts > 0).to(tl.int64) << _COUNT_BITS)
    total, filled = sums & _COUNT_MASK, sums >> _COUNT_BITS
    num_runs = tl.minimum(num_runs, counts.shape[0])
    starts = tl.minimum(first + tl.cumsum(counts, 0) - counts, _FAR).to(tl.int32)
    surplus = tl.minimum(total - filled, _FAR)
    reach = tl.minimum(surplus + num_runs - filled + 1, num_runs)
    return Runs(starts, first, first + total, surplus.to(tl.int32), reach.to(tl.int32))


@triton.jit
def find_run(runs: Runs, index: tl.tensor) -> tl.tensor:
    """The last run that starts at or before each int32 index, which passes over empty runs.

    The tile's kth item is in run k, less at most the surplus and plus at most the empty runs. Each halving of that
    reach costs two barriers, and there is none for a lone run, or for runs of one item each.
    """
    last: tl.constexpr = runs.starts.shape[0] - 1
    found = tl.minimum(tl.maximum(index - runs.first.to(tl.int32) - runs.surplus, 0), last)
    reach = runs.reach
    while reach > 1:
        further = tl.minimum(found + (reach >> 1), last)
        found = tl.where(tl.gather(runs.starts, further, 0) <= index, further, found)
        reach -= reach >> 1
    return found


@triton.jit
def load_runs(runs: Runs, slots: Index, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The slot at each int32 index, where `slots` has an address for each run, and a stride for each or for all."""
    run = find_run(runs, index)
    stride: tl.tensor = slots.stride
    origin = tl.gather(slots.address - runs.starts * (stride & -2), run, 0)
    if len(stride.shape) > 0:
        stride = tl.gather(stride, run, 0)
    return load_index(Index(origin, stride), index, mask)
