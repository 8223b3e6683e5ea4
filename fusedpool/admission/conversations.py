"""Keeps conversations in the prefix cache between their turns, in a server that has no room for all of them.

In arrival order, each request of such a server evicts the history that a later one needs, and every turn is prefilled
whole. So a request whose history is cached, a *warm* one, goes first. The others are *cold*, and yield: they wait while
they would evict a warm request's history, or one whose next turn should come soon. A request that is too small to
evict much counts as warm.

A history of H tokens saves H / `TOKENS_PER_PASS` passes when it is hit. In a pool of P tokens it makes the batch
smaller, at H / P of a pass for each step that it is held. So a hit is worth P / `TOKENS_PER_PASS` steps of holding,
whatever H is. How soon turns follow each other is learnt, and nothing is held before one has.

Nothing is locked. The prefix cache evicts what was used least recently, so it is enough to leave it the room.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, NamedTuple

from fusedpool.admission.beginnings import Beginnings, Keys, num_common, remember
from fusedpool.admission.counts import Counts, PoolShape, Refusal
from fusedpool.admission.forecaster import RecentMean
from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.admission.returns import Returns

_PATIENCE = 2  # A request yields for at most so many times the work that was queued ahead of it.
_LEAST_GAIN = 2  # Holding must save so many times the work that it costs.
_LEAST_SAVED = 0.15  # It must also save this share of all histories' prefills, since others wait for it.
_WARM_SHARE = 0.25  # of a request's own tokens, that must be cached
_SMALL_SHARE = 1 / 8  # of the mean of those
_REMEMBERED_HISTORIES = 1 << 13
_NUM_LOOKED_UP, _NUM_JUDGED = 32, 128  # requests, in one pass
_STEPS_BETWEEN_ESTIMATES = 16
_WORK_BETWEEN_LOOK_UPS = 16


class _History(NamedTuple):
    """What a turn has left in the prefix cache."""

    key: Hashable
    shared_tokens: int
    own_tokens: int
    ended: int  # the step
    number: int  # in `Returns`


@dataclass(slots=True)
class Turn:
    """A request, as a turn of its conversation."""

    key: Hashable | None  # of its prompt's last whole block. A prompt that has this key continues the conversation.
    shared_tokens: int  # that other conversations begin with too, such as a system prompt
    own_tokens: int  # the rest of its prompt
    deadline: float  # in work. From then on it waits only for room, and for those that came before it.
    history: _History | None  # of the turn before
    was_looked_up: bool = False


class Yielding(NamedTuple):
    request: Any
    refusal: Refusal


class Conversations:
    """Keep one for each scheduler, and tell it of each arrival, start, finish and idle spell.

    Args:
        turn_of: gives what `note_arrival` returned for a request.
        look_up: gives how many tokens of a waiting request are cached, and makes those the most recently used.
        block_tokens: the tokens between two keys of a prompt.
        window: how many of a history's tokens have window pages.
    """

    def __init__(
        self,
        counts: Counts,
        turn_of: Callable[[Any], Turn],
        look_up: Callable[[Any], int],
        *,
        block_tokens: int,
        window: int,
    ) -> None:
        self._counts, self._turn_of, self._look_up = counts, turn_of, look_up
        self._block_tokens = block_tokens
        self._window = window + 2 * counts.page_size  # It begins and ends within a page.
        self._pools = {name: pool for name, pool in counts.pools.items() if pool.full or pool.window}
        self._beginnings, self._returns = Beginnings(), Returns(hopeful=False)
        self._histories: OrderedDict[Hashable, _History] = OrderedDict()  # with no next turn yet, the oldest first
        # Waiting requests, in order of arrival. Those that may have a cached prefix to lose are watched.
        self._watched: dict[Any, Turn] = {}
        self.warm: dict[Any, Turn] = {}  # some of the watched
        self._last_keys: Keys = ()
        self._next_look_up = 0.0  # in work
        self._own_tokens, self._output_tokens = RecentMean(), RecentMean()
        self._large_tokens = RecentMean()  # the own tokens of requests that are not small, which make up a queue
        self._prefilled_tokens = 0
        self._has_returns = False  # since the last idle spell
        self._horizon = self._next_estimate = 0  # for how many steps a history is held; the step

    def note_arrival(self, request: Any, keys: Keys, prompt_tokens: int, ahead: Collection[Any], step: int) -> Turn:
        """Call before it joins the queue `ahead`. `keys` name each prefix of it that the prefix cache could give."""
        if len(self._watched) > len(ahead):
            self._drop_departed(list(self._watched), ahead, step)
        shared = self._beginnings.note(keys)[0] * self._block_tokens
        history = self._histories.pop(next(filter(self._histories.__contains__, reversed(keys)), None), None)
        if history:
            self._returns.note_return(history.number, step)
            shared, self._has_returns = history.shared_tokens, True
        own = prompt_tokens - shared
        self._own_tokens.add(own)
        if not self._is_small(own):
            self._large_tokens.add(own)
        key = keys[-1] if len(keys) * self._block_tokens > shared else None
        patience = _PATIENCE * len(ahead) * self._mean_work() if ahead else 0
        turn = Turn(key, shared, own, self._work(step) + patience, history)
        # A prompt that shares more with an earlier one than with the last has a document, which may have been evicted.
        has_document = shared > num_common(keys, self._last_keys) * self._block_tokens + TOKENS_PER_PASS
        if history or (self._has_returns and self._is_small(own) and not has_document):
            self.warm[request] = self._watched[request] = turn
        elif has_document:
            self._watched[request] = turn
        self._last_keys = keys
        return turn

    def note_start(self, request: Any, prefill_tokens: int) -> None:
        self._unwatch(request)
        self._prefilled_tokens += prefill_tokens

    def note_finish(self, request: Any, output_tokens: int, step: int) -> None:
        self._output_tokens.add(output_tokens)
        turn = self._turn_of(request)
        if turn.key is not None:
            own_tokens = turn.own_tokens + output_tokens
            self._remember(
                _History(turn.key, turn.shared_tokens, own_tokens, step, self._returns.note_left(step, own_tokens))
            )

    def note_idle(self) -> None:
        """Nothing runs or waits. The next requests may be of another kind, so the old ones hold nobody back."""
        self._returns.forget()
        self._has_returns, self._horizon = False, 0

    def is_overdue(self, request: Any, step: int) -> bool:
        return self._turn_of(request).deadline <= self._work(step)

    def refresh(self, queue: Collection[Any], step: int) -> None:
        """Call before each pass. It looks up the first requests that are watched, to find which are still warm.

        That goes from the last to the first, whose prefix is then evicted last. SGLang does the same at every 32nd
        pass, which is too seldom where one pass starts many requests.
        """
        self._drop_departed(list(islice(self._watched, _NUM_LOOKED_UP)), queue, step)
        if len(queue) < 2:
            return
        if is_due := self._work(step) >= self._next_look_up:
            self._next_look_up = self._work(step) + _WORK_BETWEEN_LOOK_UPS
        for request, turn in reversed(list(islice(self._watched.items(), _NUM_LOOKED_UP))):
            if (is_due or not turn.was_looked_up) and not (request in self.warm and self._is_small(turn.own_tokens)):
                turn.was_looked_up, cached = True, self._look_up(request)
                if request in self.warm and cached - turn.shared_tokens < _WARM_SHARE * turn.own_tokens:
                    self._unwatch(request)

    def first_to_yield(self, queue: Collection[Any], step: int, *, is_idle: bool) -> Yielding | None:
        """The first cold request for which there is no room beside the histories that are held.

        Warm requests should go ahead of it, and the cold ones behind it wait too. An idle server takes the first of its
        queue in any case.
        """
        front = list(islice(queue, _NUM_JUDGED)) if self._has_returns else []
        if all(request in self.warm or self.is_overdue(request, step) for request in front):
            return None
        held = self._held_sizes(step)
        if not held:
            return None
        # A prefill takes window pages for all its tokens at once, and evicts for them.
        room = {
            name: self._counts.spare(name, 0) - self._cost(pool, held) - pool.cost(0, self._large_tokens.value)
            for name, pool in self._pools.items()
        }
        for place, request in enumerate(front):
            if request in self.warm:
                continue
            size = self._turn_of(request).own_tokens + round(self._output_tokens.value)
            room = {name: room[name] - self._cost(pool, [size]) for name, pool in self._pools.items()}
            name = min(room, key=room.__getitem__)
            must_start = self.is_overdue(request, step) or (is_idle and place == 0)
            if room[name] < 0 and not must_start:
                self._next_look_up = 0  # A request that passed as warm after its eviction would evict the others.
                return Yielding(request, Refusal(name, math.ceil(-room[name]), for_growth=True))
        return None

    def _held_sizes(self, step: int) -> list[int]:
        """The tokens of each warm request, and of each history that is young enough to be worth holding."""
        if step >= self._next_estimate:
            steps_per_hit = self._capacity() / TOKENS_PER_PASS / _LEAST_GAIN
            self._horizon = self._returns.estimate(step).horizon(steps_per_hit, _LEAST_SAVED)
            self._next_estimate = step + _STEPS_BETWEEN_ESTIMATES
        young = takewhile(lambda history: step - history.ended < self._horizon, reversed(self._histories.values()))
        return [history.own_tokens for history in young] + [turn.own_tokens for turn in self.warm.values()]

    def _is_small(self, own_tokens: int) -> bool:
        return own_tokens < _SMALL_SHARE * self._own_tokens.value

    def _drop_departed(self, requests: list[Any], queue: Collection[Any], step: int) -> None:
        """A request that has left the queue with no start was aborted or rejected. Its history awaits another try."""
        for request in requests:
            if request not in queue:
                if history := self._watched[request].history:
                    self._remember(history._replace(ended=step))
                self._unwatch(request)

    def _unwatch(self, request: Any) -> None:
        self.warm.pop(request, None)
        self._watched.pop(request, None)

    def _remember(self, history: _History) -> None:
        self._histories.pop(history.key, None)
        remember(self._histories, history.key, history, _REMEMBERED_HISTORIES)

    def _cost(self, pool: PoolShape, sizes: list[int]) -> float:
        """What histories of these sizes take of a pool."""
        window_tokens = sum(min(size, self._window) for size in sizes) if pool.window else 0
        return float(pool.cost(sum(sizes), window_tokens, len(sizes) * self._counts.slots_per_request))

    def _capacity(self) -> float:
        """How many tokens of average histories the tightest pool holds."""
        size = max(round(self._large_tokens.value), 1)
        return min(pool.capacity * size / self._cost(pool, [size]) for pool in self._pools.values())

    def _mean_work(self) -> float:
        """Of a cold request in a full server: its prefill, and its share of the decodes."""
        return self._large_tokens.value * (1 / TOKENS_PER_PASS + self._output_tokens.value / self._capacity())

    def _work(self, step: int) -> float:
        """The server's work so far. It stands in for a clock, on which ranks would not agree."""
        return step + self._prefilled_tokens / TOKENS_PER_PASS
