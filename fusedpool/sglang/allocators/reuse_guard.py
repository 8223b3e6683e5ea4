"""SGLang's reuse guard. A transfer follows no stream, so it must not get a page that a forward pass still writes."""

from typing import Any

from fusedpool.pools.staged_pages import StagingPool


class ReuseGuard:
    """An ordered pool reuses a page only after a sort, which here waits for the event that stood at the last free.

    Events come from one stream, so that one covers all earlier frees. A later one would be a longer wait than stock's.
    """

    def __init__(self, pool: StagingPool) -> None:
        assert pool.order is not None
        self._pool, self._order = pool, pool.order
        pool.order.before_sort = self._wait
        self._event: Any = None
        self._due: Any = None
        self._num_unsorted = 0

    def set_event(self, event: Any) -> None:
        self._note_frees()
        self._event = event

    def _note_frees(self) -> None:
        """Only a free adds to the unsorted pages, so frees themselves need do nothing for the guard."""
        before, self._num_unsorted = self._num_unsorted, self._order.num_unsorted()
        if self._event is not None and (self._num_unsorted != before or self._pool.uncounted):
            self._due = self._event

    def _wait(self) -> bool:
        self._note_frees()
        due, self._due, self._num_unsorted = self._due, None, 0
        if due is not None:
            due.synchronize()
        return due is not None
