"""The queue behind a refused request: when to look at it again, and who may pass it."""

from collections.abc import Hashable
from typing import NamedTuple

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.counts import Counts, Refusal
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.quote import Quote

NUM_PASSING = 32  # How many requests behind a refused one are considered.
_GATHERED_SHARE, _MOST_STEPS_GATHERING = 32, 16
_STEPS_BETWEEN_LOOKS = 64
_STEPS_BETWEEN_WINDOW_LOOKS = 8  # Windows slide, which makes room although nobody ends.


class _Hold(NamedTuple):
    refusal: Refusal
    step: int
    wanted: int  # spare, in the refusal's pool
    num_finished: int


class Line:
    """A prefill costs a forward pass however few requests it starts, and a look costs the scheduler's time.

    So after a refusal nobody is looked at until a thirty-second of the running requests have ended. A request that will
    be gone before the refused one could start may pass it. That moment is fixed once, so nobody starves.
    """

    def __init__(self, forecaster: Forecaster, counts: Counts) -> None:
        self._forecaster, self._counts = forecaster, counts
        self._hold: _Hold | None = None
        self._head: Hashable | None = None
        self._head_starts = 0  # the step

    @property
    def refusal(self) -> Refusal | None:
        """Why the queue is held, if it is."""
        return self._hold.refusal if self._hold else None

    def hold(self, step: int, refusal: Refusal) -> None:
        """Call once the requests that the pass admitted have their memory. `step` follows their prefill."""
        # A prompt can be cut into shorter chunks, so any more room is worth a look.
        wanted = self._counts.spare(refusal.pool, 0) + (refusal.lacking if refusal.for_growth else 1)
        self._hold = _Hold(refusal, step, wanted, self._forecaster.num_finished)

    def release(self) -> None:
        self._hold = None

    def is_held(self, step: int, num_running: int, num_waiting: int) -> bool:
        if (hold := self._hold) is None or not num_running:
            return False
        waited, finished, refusal = step - hold.step, self._forecaster.num_finished - hold.num_finished, hold.refusal
        if not refusal.lacking:
            return waited < 1
        pool = self._counts.pools[refusal.pool]
        gathering = min(num_running // _GATHERED_SHARE, num_waiting) if waited < _MOST_STEPS_GATHERING else 1
        if finished >= max(gathering, 1) or waited >= _STEPS_BETWEEN_LOOKS:
            return False
        if gathering > 1:
            return True
        if pool.window and refusal.for_growth and waited >= _STEPS_BETWEEN_WINDOW_LOOKS:
            return False
        return self._counts.spare(refusal.pool, hold.wanted) < hold.wanted

    def note_head(self, head: Hashable, step: int, budget: AdmissionBudget, quote: Quote) -> None:
        """`budget` has refused the first in line."""
        if not self.knows(head) and (pool := budget.short_of(quote)):
            # It can start before there is room for all its growth, so passing stops at half time.
            self._head, self._head_starts = head, step + budget.steps_short(quote, pool) // 2

    def knows(self, head: Hashable) -> bool:
        """Whether `may_pass` can tell yet. Until it can, any arrival is worth a look."""
        return head == self._head

    def may_pass(self, head: Hashable, step: int, *, written: int, left: int, ignores_eos: bool) -> bool:
        num_steps = self._head_starts - step
        return (
            self.knows(head)
            and num_steps > 0
            and self._forecaster.ends_within(num_steps, written=written, left=left, ignores_eos=ignores_eos)
        )
