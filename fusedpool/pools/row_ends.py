"""Where each row of a table ends, so that a growth over pages that the row still holds is refused.

Whole pages prove nothing, since a prefix cache may have taken them without a word to the pool. A page that is partly
filled can only be its row's. So a growth that would give such a row that page again, or an earlier one, would lose it.
"""

from array import array
from collections.abc import Callable

import torch

from fusedpool.kernels.ops import Table


class RowEnds:
    """The ends that the host has seen in the last table that it was given. To forget them is always safe."""

    def __init__(self, fetch: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._fetch = fetch
        # By row, an era above bit 32 and then the end. The last word is the present era; no other counts.
        self._ends = array("q", [1])
        self._table: Table | None = None

    def forget(self) -> None:
        self._ends[-1] += 1

    def of_table(self, table: Table) -> "array[int]":
        """The ends, for `plan` to compare a call with and to update."""
        if table != self._table:
            self._table = table
            self._ends[-1:-1] = array("q", [0]) * (table.num_rows + 1 - len(self._ends))
            self.forget()
        return self._ends

    def check_loss(self, table: torch.Tensor, row: int, end: int) -> None:
        """`plan` has met a growth over the row's partly filled page. Refuse it, unless the row was cleared or copied.

        This waits for the device.
        """
        slot = table[row, end - 1]
        if self._fetch((slot > 0) & ((table == slot).sum() == 1)):
            raise ValueError(
                f"row {row} already holds {end} tokens, and this call would replace their pages, so they "
                "would be lost; was the call made twice, or the row not released?"
            )
        self.forget()
