"""SGLang's reuse guard. A transfer follows no stream, so it must not get a page that a forward pass still writes."""

from typing import Any

from fusedpool.pools.free_queue import FreeQueue


class ReuseGuard:
    """An ordered pool reuses a page only after a sort, which here waits for the event that stood at the last free.

    Events come from one stream, so that one covers all earlier frees. A later one would be a longer wait than stock's.
    """

    def __init__(self, frees: FreeQueue) -> None:
        self._frees, self._ledger, order = frees, frees.pool._core.ledger, frees.pool._core.order
        assert order is not None
        order.before_sort = self._wait
        self._event: Any = None
        self._due: Any = None
        self._num_unsorted = 0

    def set_event(self, event: Any) -> None:
        self._note_frees()
        self._event = event

    def _note_frees(self) -> None:
        """Only a free adds to the unsorted pages, so frees themselves need do nothing for the guard."""
        frees, before = self._frees, self._num_unsorted
        self._num_unsorted = FreeQueue.available(frees) // frees.page_size - self._ledger.num_sorted[0]
        if self._event is not None and (self._num_unsorted != before or frees.uncounted):
            self._due = self._event

    def _wait(self, ring: int) -> None:
        self._note_frees()
        if self._due is not None:
            self._ledger.host_syncs += 1
            self._due.synchronize()
        self._due, self._num_unsorted = None, 0
