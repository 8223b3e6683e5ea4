"""What the state kernels share."""

import triton
import triton.language as tl

from fusedpool.kernels.ops import Entries
from fusedpool.kernels.triton.runs import load_index


@triton.jit
def cell_of(entries: Entries, r: tl.tensor) -> tl.tensor:
    """Where the entry that each item names lies in `entries.slots`, or -1 if it names none."""
    live = r < entries.num_items
    row, column = load_index(entries.rows, r, live), load_index(entries.columns, r, live)
    exists = live & (row >= 0) & (row < entries.max_rows) & (column >= 0) & (column < 3)
    return tl.where(exists, 3 * row + column, -1)


@triton.jit
def no_slot(entries: Entries) -> tl.tensor:
    """What an empty entry holds."""
    return tl.where(entries.working != 0, 0, -1)
