"""The queue of a full server: when to look at it again, and who may pass a refused request."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any, NamedTuple

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.conversations import Conversations, Yielding
from fusedpool.admission.counts import Counts, Refusal
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.gathering import Gathering
from fusedpool.admission.quote import Quote

_NUM_PASSING = 32  # How many requests behind a refused one are considered.
_STEPS_BETWEEN_LOOKS = 64
_STEPS_BETWEEN_WINDOW_LOOKS = 8  # Windows slide, which makes room although nobody ends.


class Waiter(NamedTuple):
    """What the line needs to know of a waiting request."""

    written: int  # output tokens from before a retraction
    left: int  # and those that it may still write
    ignores_eos: bool
    priority: int | None = None


class Line:
    """A look at the queue costs the scheduler's time, so after a refusal it waits for room and for the `gathering`.

    A request that will be gone before the refused one could start may pass it. That moment is fixed once, so nobody
    starves. With `conversations`, warm requests also pass the cold ones that yield to them.

    For each admission pass call `release` and `order`, then `takes` for each request and `refuse` if it must wait, then
    `hold`. A request is any object that `describe` takes. `gathered_tokens` is the most that a gathered prefill may
    take.
    """

    def __init__(
        self,
        forecaster: Forecaster,
        counts: Counts,
        describe: Callable[[Any], Waiter],
        *,
        gathered_tokens: int,
        conversations: Conversations | None = None,
    ) -> None:
        self._conversations = conversations
        self._forecaster, self._counts, self._describe = forecaster, counts, describe
        self.gathering = Gathering(forecaster, gathered_tokens)
        self.refusal: Refusal | None = None  # why the queue is held
        self.passing: list[Any] = []  # the requests that may go ahead of the head, in this pass
        self.arrivals: list[Any] = []  # those queued during the hold, and not looked at yet
        self._yielding: Yielding | None = None  # the first cold request with no room, wherever it is in the queue
        self._num_warm_arrivals = 0  # during the hold
        self._head: Any = None  # the refused request
        self._quoted: tuple[AdmissionBudget, Quote] | None = None  # the head's, if the budget refused it for memory
        self._timed: Any = None  # the last head whose start was forecast
        self._timed_start = 0  # that step
        self._held_at = self._num_finished = 0  # the step, and the requests that had ended by then
        self._wanted = 0  # spare, in the refusal's pool

    def release(self) -> None:
        """Forget the refusal, unless others are passing that request."""
        if not self.passing:
            self.refusal = None

    def order(self, step: int, queue: Collection[Any], *, is_idle: bool) -> list[Any] | None:
        """The queue as this pass should take it, or None if that is as it stands."""
        if self.passing:
            return [*self.passing, *(request for request in queue if request not in self.passing)]
        if (conversations := self._conversations) is None:
            return None
        conversations.refresh(queue, step)
        self._yielding = conversations.first_to_yield(queue, step, is_idle=is_idle)
        if not (self._yielding and conversations.warm):
            return None
        requests = list(queue)
        place = requests.index(self._yielding.request)
        return requests[:place] + sorted(requests[place:], key=lambda request: request not in conversations.warm)

    def takes(self, request: Any) -> bool:
        """Whether this pass goes on to `request`. It ends at one that yields, and after those that pass the head."""
        if self._yielding and request == self._yielding.request:
            self.refuse(*self._yielding)
            return False
        return not self.passing or request in self.passing

    @property
    def head_yields(self) -> bool:
        """Whether the queue is held to keep conversations cached."""
        return self._yielding is not None and self.refusal is self._yielding.refusal

    def refuse(self, request: Any, refusal: Refusal) -> None:
        """Note a pass's first refusal."""
        if not self.refusal:
            self._head, self.refusal, self._quoted = request, refusal, None

    def refuse_quote(self, request: Any, refusal: Refusal | None, budget: AdmissionBudget, quote: Quote) -> None:
        """`refuse` a request that has been priced, which lets others pass it if the budget lacks memory for it.

        With no `refusal` from the budget, the server's own check has refused it.
        """
        if not self.refusal:
            self.refuse(request, refusal or budget.tightest(quote))
            self._quoted = (budget, quote) if refusal and refusal.lacking else None

    def let_pass(self, step: int, queue: Collection[Any]) -> list[Any]:
        """After a pass that admitted nobody: the requests that will be gone before the head could start.

        None does while any request yields, since a short answer may come with a long prompt.
        """
        if self._yielding or not (self.refusal and self._quoted and len(queue) > 1):
            return []
        budget, quote = self._quoted
        if self._timed != self._head and (pool := budget.short_of(quote)):
            # It can start before there is room for all its growth, so passing stops at half time.
            self._timed, self._timed_start = self._head, step + budget.steps_short(quote, pool) // 2
        front = islice(queue, _NUM_PASSING)
        self.passing = [request for request in front if request != self._head and self._may_pass(request, step)]
        return self.passing

    def hold(self, step: int) -> None:
        """End a pass, once the requests that it admitted have their memory. `step` follows their prefill."""
        self.passing, self.arrivals, self._num_warm_arrivals = [], [], 0
        self.gathering.end()
        if refusal := self.refusal:
            self._held_at, self._num_finished = step, self._forecaster.num_finished
            # A prompt can be cut into shorter chunks, so any more room is worth a look.
            self._wanted = self._counts.spare(refusal.pool, 0) + (refusal.lacking if refusal.for_growth else 1)

    def note_queued(self, request: Any) -> None:
        if self.refusal:
            self.arrivals.append(request)
            self._num_warm_arrivals += self._conversations is not None and request in self._conversations.warm

    def is_held(self, step: int, num_running: int, queue: Collection[Any]) -> bool:
        """Whether to skip this step's pass."""
        refusal = self.refusal
        if not (refusal and num_running and self._head in queue):
            return False
        has_news = self._has_news(step, len(queue))
        waited, finished = step - self._held_at, self._forecaster.num_finished - self._num_finished
        if self.head_yields and self._conversations:
            if self._conversations.is_overdue(self._head, step):
                return False
            finished = max(finished, self._num_warm_arrivals)  # Each can take the place that its last turn left.
        if not refusal.lacking:
            return waited < 1 and not has_news
        has_window = self._counts.pools[refusal.pool].window
        if finished or waited >= _STEPS_BETWEEN_LOOKS:
            # An arrival does not end a gathering: with a fixed number of clients, one follows each finish.
            # A prefill gives most of its window pages back at once, so room for the next does not wait on finishes.
            may_gather = refusal.for_growth or not has_window
            return may_gather and self.gathering.waits(finished, num_running, len(queue))
        if has_news or (has_window and refusal.for_growth and waited >= _STEPS_BETWEEN_WINDOW_LOOKS):
            return False
        return self._counts.spare(refusal.pool, self._wanted) < self._wanted

    def _has_news(self, step: int, num_waiting: int) -> bool:
        """Whether a request has arrived that might pass the head. Until the head's start is forecast, any might."""
        arrivals, self.arrivals = self.arrivals, []
        if self._yielding or not arrivals or num_waiting - len(arrivals) >= _NUM_PASSING:
            return False
        return self._timed != self._head or any(self._may_pass(request, step) for request in arrivals)

    def _may_pass(self, request: Any, step: int) -> bool:
        num_steps = self._timed_start - step
        if self._timed != self._head or num_steps <= 0:
            return False
        written, left, ignores_eos, priority = self._describe(request)
        ends_in_time = self._forecaster.ends_within(num_steps, written=written, left=left, ignores_eos=ignores_eos)
        return ends_in_time and priority == self._describe(self._head).priority
