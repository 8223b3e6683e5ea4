"""The pools' queues as SGLang's scheduler uses them."""

import threading
from array import array
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from fusedpool.pools.alarms import Alarms
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.free_queue import FreeQueue, Target
from fusedpool.pools.ledger import Ledger
from fusedpool.pools.pages import PagePool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.device import Device

WRITTEN = torch.empty(0)  # stands for slots that the pool itself writes to the table


class Watched:
    """A queue that a scheduler ticks at each step, and whose faults it learns of by alarms."""

    pool: Any
    device: Device
    uncounted = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.alarms, self._thread = Alarms(self.pool), threading.get_ident()
        self._ledger: Ledger = self.pool._core.ledger

    if TYPE_CHECKING:

        def flush(self) -> None: ...

    def on_scheduler_thread(self) -> bool:
        """SGLang's watchdog reads the pools too, when the GPU may be hung. It must neither wait nor launch."""
        return threading.get_ident() == self._thread

    def tick(self) -> int:
        """End a step, on the scheduler's own thread and stream. Returns a stamp above those of all calls so far."""
        self._thread = threading.get_ident()
        self.before_forward()
        self.device.order()
        self.device.changed_stream = False
        return self._ledger.tick_without_reading()

    def before_forward(self) -> None:
        self.flush()

    def settle(self) -> None:
        self.flush()
        self.uncounted = False
        with suppress(PoolFault):  # The alarms have it.
            self.pool.settle()


class SchedulerQueue(Watched, FreeQueue):
    """`requests` is SGLang's request pool, where the queue is to take ranges of its `req_to_token`."""

    _insert: tuple[int, Any] | None

    def __init__(self, pool: PagePool | WindowPool, requests: Any = None) -> None:
        super().__init__(pool, torch.empty(0) if requests is None else requests.req_to_token)
        self.requests, self.width = requests, self.table.shape[-1]
        self.due_lens = array("q", [0]) * len(self.table)  # by row: no eviction falls due at a shorter length

    def available(self, side: int = 0) -> int:
        """Free tokens, exactly. Waits for the device only after a free for which stock would have waited too."""
        if self.uncounted and self.on_scheduler_thread():
            self.settle()
        return FreeQueue.available(self, side)

    def writes(self, requests: Any) -> bool:
        """Whether a kernel may write this request pool's table, and that is all that it keeps for a row's tokens."""
        return requests is self.requests and getattr(requests, "_aux_cache", None) is None

    def expect_insert(self, row: int, insert: Any) -> None:
        """Note that `insert.value` is about to be the prefix cache's own copy of `row`, which is then rewritten."""
        self._insert = (row, insert)

    def before_write(self, index: Any) -> None:
        """Call before `table[index]` is written."""
        if self._rows:
            row = index[0] if isinstance(index, tuple) else index
            if not isinstance(row, int) or (row in self._rows and not self._evict_from_copy(row)):
                self.flush()

    def free_pages(self, side: int = 0) -> torch.Tensor:
        self.flush()
        return self.sides[side].free_pages()

    def clear(self, *num_tokens: int) -> None:
        """Free everything, and leave each side its first `num_tokens`. The mapping's address may be in a CUDA graph."""
        self.pool.resize(*(tokens // self.page_size for tokens in num_tokens))
        self._forget()
        self.uncounted = False

    def _forget(self) -> None:
        super()._forget()
        self._insert = None

    def _evict_from_copy(self, row: int) -> bool:
        """Point the eviction just queued for `row` at the prefix cache's copy, which saves a launch per prefill."""
        if self._insert is None:
            return False
        (inserted_row, insert), self._insert = self._insert, None
        if inserted_row != row or insert.value is None or self._rows[row] != 1 or not self._evictions:
            return False
        evicted_row, start, end = self._evictions[-1]
        if evicted_row != row or end > len(insert.value):
            return False
        del self._evictions[-1], self._rows[row]
        self._runs.setdefault(Target.PEERS, []).append(insert.value[start:end])
        return True
