"""What SGLang does behind a pool's back: forward passes, and writes to the request table.

A pool applies its staged work before any of its own operations. `pools/base.py` lists what it cannot see coming.
"""

import threading
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fusedpool.pools.faults import PoolFault

WRITTEN = torch.empty(0)  # stands for slots that the pool itself writes to the table


class Watch:
    """Ends a pool's step before each forward pass. The scheduler learns of faults from `alarms`, and never waits."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.device, self.alarms = pool, pool.link, pool.alarms
        self._thread = threading.get_ident()

    def on_scheduler_thread(self) -> bool:
        """SGLang's watchdog reads the pools too, when the GPU may be hung. It must neither wait nor launch."""
        return threading.get_ident() == self._thread

    def tick(self) -> int:
        """End a step, on the scheduler's own thread and stream. Returns a stamp above those of all calls so far."""
        self._thread = threading.get_ident()
        stamp: int = self.pool.end_step()
        return stamp

    def settle(self) -> None:
        """Wait for the device, after which the pool's counts are exact."""
        with suppress(PoolFault):  # The alarms have it.
            self.pool.settle()


class _Insert(NamedTuple):
    """The prefix cache is about to copy a row into `params.value`, and then to rewrite the row."""

    params: Any
    staged: Sequence[object]  # the pool's own list of what is staged on that row
    num_staged: int  # its length then. Anything staged later may mean slots that the copy lacks.


class TableWatch(Watch):
    """For a pool of pages, whose staged frees read rows of the table at their launch. `requests` holds that table."""

    def __init__(self, pool: Any, requests: Any) -> None:
        super().__init__(pool)
        self.requests, self.table = requests, requests.req_to_token
        self.width, self.page_size = self.table.shape[1], pool.page_size
        self.due_lens = array("q", [0]) * len(self.table)  # by row: no eviction falls due at a shorter length
        self._insert: _Insert | None = None

    def writes(self, requests: Any) -> bool:
        """Whether a kernel may write this request pool's table, and that is all that it keeps for a row's tokens."""
        return requests is self.requests and getattr(requests, "_aux_cache", None) is None

    def note_new_owners(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.due_lens[row] = 0

    def expect_insert(self, row: int, params: Any) -> None:
        """`params.value` is about to be the prefix cache's own copy of `row`, which is then rewritten."""
        if staged := self.pool.staged_rows.get(row):
            self._insert = _Insert(params, staged, len(staged))

    def before_write(self, index: Any) -> None:
        """Call before `table[index]` is written."""
        staged_rows: Mapping[int, Sequence[object]] = self.pool.staged_rows
        if staged_rows:
            row = index[0] if isinstance(index, tuple) else index
            if not isinstance(row, int) or (row in staged_rows and not self._reads_copy(row, staged_rows[row])):
                self.pool.apply_staged()

    def _reads_copy(self, row: int, staged: Sequence[object]) -> bool:
        """Point the staged frees of `row` at the prefix cache's copy, which saves a launch for each prefill."""
        insert, self._insert = self._insert, None
        if insert is None or insert.staged is not staged or insert.num_staged != len(staged):
            return False
        return insert.params.value is not None and bool(self.pool.read_row_from(row, insert.params.value))
