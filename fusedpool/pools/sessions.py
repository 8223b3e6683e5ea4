"""Streaming sessions, which keep their pages and state slots between turns."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch

from fusedpool.pools.leaks import Balance, Owner, check_balances
from fusedpool.pools.pages import PagePool
from fusedpool.pools.state import StatePool
from fusedpool.pools.window import WindowPool
from fusedpool.profiles import ranges
from fusedpool.runtime.checks import check_count, describe_table


@dataclass(frozen=True, kw_only=True, slots=True)
class Holding:
    """What one row of the table holds, besides its state slots."""

    row: int
    length: int
    start: int = 0  # The pages that begin before this token are a prefix cache's.
    evicted: int | None = None  # Just the window pages that end by this token are gone; None if that is not known.


class Sessions:
    """The open sessions on one table and its pools. Ending any number of them is one `release` per pool.

    A session is idle from `park` to `resume`, and running from then until the next `park`.
    """

    def __init__(self, table: torch.Tensor, pages: PagePool | WindowPool, states: StatePool | None = None) -> None:
        if not isinstance(pages, PagePool | WindowPool) or not isinstance(states, StatePool | None):
            raise TypeError("Sessions takes a PagePool or WindowPool and perhaps a StatePool; a UnifiedPool has both")
        if states is not None and states.device != pages.device:
            raise ValueError(f"the pages are on {pages.device}, but the states are on {states.device}")
        describe_table(table, pages.device)
        self._table, self._pages, self._states = table, pages, states
        self._num_rows = len(table) if states is None else min(len(table), states.max_requests)
        self._idle: dict[Hashable, Holding] = {}
        self._idle_since: dict[Hashable, float] = {}
        self._rows: dict[Hashable, int] = {}  # of all open sessions
        self._owners: dict[int, Hashable] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._rows

    def __len__(self) -> int:
        return len(self._rows)

    def idle(self) -> Mapping[Hashable, Holding]:
        """A live view of the idle sessions, in the order that they were parked."""
        return MappingProxyType(self._idle)

    def park(self, key: Hashable, holding: Holding, now: float = 0.0) -> None:
        """A turn has ended, and session `key` keeps its row. The first park opens the session."""
        self._check(key, holding)
        self._idle.pop(key, None)
        self._idle[key], self._idle_since[key] = holding, now
        self._rows[key], self._owners[holding.row] = holding.row, key

    def resume(self, key: Hashable) -> Holding:
        """The session's next turn starts, from what it holds."""
        if key not in self._idle:
            raise ValueError(f"session {key!r} is {'running already' if key in self else 'not open'}")
        del self._idle_since[key]
        return self._idle.pop(key)

    def close(self, keys: Iterable[Hashable]) -> list[Holding]:
        """End idle sessions, skipping keys that are not open. Returns what they held; those rows are free again."""
        if isinstance(keys, str | bytes):
            raise TypeError(f"close takes a list of keys; wrap a single one as [{keys!r}]")
        idle, ending = self._idle, {}
        for key in keys:
            if key in idle:
                ending[key] = idle[key]
            elif key in self._rows:
                raise ValueError(f"session {key!r} is running; abort it with what it holds now")
        self._end(ending)
        return list(ending.values())

    def abort(self, holdings: Mapping[Hashable, Holding]) -> None:
        """End sessions in the middle of a turn, their first one too, given what each holds now."""
        for key, holding in holdings.items():
            self._check(key, holding)
        if len({holding.row for holding in holdings.values()}) < len(holdings):
            raise ValueError("two of the sessions name the same row")
        self._end(holdings)

    def expire(self, before: float) -> dict[Hashable, Holding]:
        """End the sessions that have been idle since earlier than `before`, and return what they held."""
        ending = {key: self._idle[key] for key, since in self._idle_since.items() if since < before}
        self._end(ending)
        return ending

    def check_leaks(
        self,
        *,
        running: Iterable[Holding] = (),
        cached_slots: Sequence[torch.Tensor] | torch.Tensor = (),
        cached_states: Sequence[torch.Tensor] | torch.Tensor = (),
    ) -> dict[str, Balance]:
        """Balance free + cached + running + session-held against each pool's capacity, id by id, with one device read.

        `running` includes sessions in mid-turn, and `cached_slots` are runs that each begin a page. Raises `PoolFault`
        of kind `leak`, naming the pool, the amount and the ids.
        """
        running = list(running)
        for holding in running:
            self._check_bounds(holding)
        owners = [
            Owner([], _runs(cached_slots), _runs(cached_states)),
            *(Owner([(h.row, h.start, h.length) for h in group], (), ()) for group in (running, self._idle.values())),
        ]
        return ranges.within("check_leaks", None, check_balances, self._table, self._pages, self._states, owners)

    def _check_bounds(self, holding: Holding) -> None:
        if not isinstance(holding, Holding):
            raise TypeError(f"expected a Holding, not {type(holding).__name__}")
        check_count("row", holding.row, 0, self._num_rows - 1)
        check_count("length", holding.length, 0, self._table.shape[1])
        check_count("start", holding.start, 0, holding.length)
        check_count("evicted", 0 if holding.evicted is None else holding.evicted, 0, self._table.shape[1])

    def _check(self, key: Hashable, holding: Holding) -> None:
        self._check_bounds(holding)
        if self._owners.get(holding.row, key) != key:
            raise ValueError(f"row {holding.row} belongs to session {self._owners[holding.row]!r}")
        if self._rows.get(key, holding.row) != holding.row:
            raise ValueError(f"session {key!r} holds row {self._rows[key]}, not row {holding.row}")

    def _end(self, ending: Mapping[Hashable, Holding]) -> None:
        ranges.within("end_sessions", ending, self._release, ending)

    def _release(self, ending: Mapping[Hashable, Holding]) -> None:
        holdings = ending.values()
        rows, starts, ends = [h.row for h in holdings], [h.start for h in holdings], [h.length for h in holdings]
        # Forgotten first: after an interrupt, a leak that the check names is better than a second free.
        for key in ending:
            self._idle.pop(key, None)
            self._idle_since.pop(key, None)
            self._owners.pop(self._rows.pop(key, -1), None)
        known = [h.evicted for h in holdings if h.evicted is not None]
        self._pages.release(self._table, rows, starts, ends, evicted=known if len(known) == len(rows) else None)
        if self._states is not None:
            self._states.release(rows)


def _runs(given: Sequence[torch.Tensor] | torch.Tensor) -> Sequence[torch.Tensor]:
    """A vector is one run, and a matrix has one in each row."""
    return list(torch.atleast_2d(given)) if isinstance(given, torch.Tensor) else given
