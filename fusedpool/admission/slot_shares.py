"""Shares a pool's state slots between working states, running requests' checkpoints and cached states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from fusedpool.admission.checkpoints import CheckpointPolicy, Prompt, sure_requests
from fusedpool.admission.counts import Counts, Refusal


class SlotShares(ABC):
    """`stock_cap` is the most requests that SGLang would run. Up to there, every checkpoint is kept as it would be.

    Beyond it, or once a request lacks a slot, a pass is *priced*: the `CheckpointPolicy` says what is worth a slot.
    The plugin and the replay each add how their requests hold checkpoints.
    """

    def __init__(
        self, counts: Counts, block_tokens: int, is_cached: Callable[[Any], bool], *, stock_cap: int, host_tier: bool
    ) -> None:
        self.is_static = "state" in counts.pools
        self.pool = "state" if self.is_static else "unified"
        self._slot_size, self._stock_cap = counts.pools[self.pool].slot, stock_cap
        self._num_slots = int(counts.pools[self.pool].capacity / self._slot_size)
        self.policy = CheckpointPolicy(block_tokens, self._num_slots, is_cached)
        self.sure_requests = sure_requests(self._num_slots, stock_cap) if self.is_static else 0
        # Unified memory evicts by bytes, and a host tier keeps what the device gives up.
        self.chooses_victims = self.is_static and not host_tier
        self._priced = False
        self._kept: list[Any] = []  # the prefix cache's nodes whose states are worth their slots, the best first
        self._is_short = False  # whether the last pass left a request waiting for this pool

    def branch_point(self, prompt: Prompt, cached_tokens: int) -> int | None:
        """The more requests start at once, the more of them would prefill a common prefix before any has ended."""
        return self.policy.branch_point(prompt, cached_tokens) if self._priced or not self.is_static else None

    def is_past_stock_cap(self) -> bool:
        return self._num_running() >= self._stock_cap

    def open_pass(self, num_wanted: int) -> None:
        """`num_wanted` requests would run if there were slots for all."""
        self._reset(priced=self._is_short or num_wanted > self._stock_cap)

    def shed(self, refusal: Refusal, *, even_kept: bool = False) -> bool:
        """Give up the running requests' checkpoints that are worth least, for one that waits. False if none may go.

        In a pass that is not priced yet, it only prices them, which may free slots by itself.
        """
        if not self._lacks_slots(refusal):
            return False
        if self._priced:
            return self._give_up(max(round(refusal.lacking / self._slot_size), 1), even_kept=even_kept)
        self._priced = True
        self._weigh()
        return True

    def end_pass(self, refusal: Refusal | None) -> None:
        self._is_short = refusal is not None and self._lacks_slots(refusal)

    def _reset(self, *, priced: bool) -> None:
        self._priced, self._is_short, self._kept = priced, False, []
        self._weigh()

    def _lacks_slots(self, refusal: Refusal) -> bool:
        return refusal.pool == self.pool and refusal.lacking > 0

    def _reprice(self, step: int, running: Sequence[Prompt], waiting: Iterable[Prompt], num_waiting: int) -> None:
        kept = self.policy.reprice(step, running, islice(waiting, self._num_slots), num_waiting)
        self._kept = kept if self.chooses_victims else []

    def _set_aside(self, num_running: int, source: Any, num_checkpoints: int) -> int:
        """The slots that a request cannot have for its working state. The `source` that it resumes from is locked."""
        return 0 if num_running < self.sure_requests else len(self._kept) - (source in self._kept) + num_checkpoints

    def _num_kept(self, num_running: int) -> int:
        """Up to `sure_requests`, a request's own checkpoint comes before cached states, as it does in stock."""
        return len(self._kept) if num_running > self.sure_requests else 0

    def _note_resume(self, source: Any) -> None:
        if source in self._kept:
            self._kept.remove(source)

    @abstractmethod
    def _num_running(self) -> int: ...

    @abstractmethod
    def _weigh(self) -> None:
        """Find the requests that are owed a slot. In a priced pass, `_reprice` first."""

    @abstractmethod
    def _give_up(self, count: int, *, even_kept: bool) -> bool:
        """Drop up to so many checkpoints that are not worth their slots, the shortest first. False if there is none."""
