"""Which checkpoints of a Mamba model are worth their slots while requests wait for slots.

One more slot runs one more request. In a batch of B, that saves 1/B of a pass at every step. A checkpoint that is hit
saves its tokens, at `TOKENS_PER_PASS` to a pass. It is kept if that is more than its slot would have saved until then.

Requests that wrote no checkpoint are remembered too, so the chance of a hit is learnt whatever is kept.

A step here is a decode pass, since a larger batch saves no prefill.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedpool.admission.beginnings import Beginning, Beginnings, Keys, remember
from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.admission.returns import Returns

_REMEMBERED_STATES, _REMEMBERED_LIVES = 1 << 13, 256
_STEPS_BETWEEN_ESTIMATES = 16


def sure_requests(num_slots: int, stock_cap: int) -> int:
    """How many requests start whatever is cached: one for every three slots, as under SGLang's best flags."""
    return max(num_slots // 3, stock_cap)


@dataclass(eq=False, slots=True)
class State:
    """The state after a prefix, which the prefix cache has or could have had."""

    length: int
    gain: int  # the tokens that a hit saves, beyond a shorter prefix that many prompts share
    used: int  # the step at which it was last left or wanted
    number: int | None  # in `Returns`; None if it was cached for many prompts, and not for a next turn
    handle: Any = None  # the cache's name for it, while it may be there
    hits: int = 0

    @property
    def is_shared(self) -> bool:
        return self.number is None or self.hits > 1


@dataclass(slots=True)
class Prompt:
    """What a prompt has in common with earlier requests."""

    keys: Keys
    started: int = 0  # the step at which it was last admitted
    wants: State | None = None  # the longest state that it could resume from
    shared_tokens: int = 0  # up to the longest state on its way that many prompts share
    common_tokens: int = 0  # with an earlier prompt
    beginning: Beginning | None = None  # the longest within those


class CheckpointPolicy:
    """Keep one for each scheduler. A key names a whole prefix, and prefixes end every `block_tokens`.

    `is_cached` tells whether a handle still has its state.
    """

    def __init__(self, block_tokens: int, num_slots: int, is_cached: Callable[[Any], bool]) -> None:
        self.block_tokens, self._num_slots, self._is_cached = block_tokens, num_slots, is_cached
        self._states: OrderedDict[Hashable, State] = OrderedDict()
        self._cached: OrderedDict[State, None] = OrderedDict()  # those with handles, oldest first
        self._beginnings = Beginnings()
        self._lives: deque[int] = deque(maxlen=_REMEMBERED_LIVES)  # the steps that requests ran for
        self._returns = Returns(hopeful=True)
        self._holding, self._estimated = self._returns.estimate(0), 0
        self._least_gain = 0.0

    def note_arrival(self, keys: Keys, step: int) -> Prompt:
        """`keys` name each prefix of a new prompt."""
        prompt = Prompt(keys)
        for key in filter(self._states.__contains__, keys):
            known = self._states[key]
            if not known.is_shared:
                prompt.wants = known
            elif known.handle is not None:
                prompt.wants, prompt.shared_tokens = known, known.length
        if state := prompt.wants:
            if state.number is not None and not state.hits:
                self._returns.note_return(state.number, step)
            state.hits, state.used = state.hits + 1, step
            if state in self._cached:
                self._cached.move_to_end(state)
        num_common, prompt.beginning = self._beginnings.note(keys)
        prompt.common_tokens = num_common * self.block_tokens
        return prompt

    def note_match(self, prompt: Prompt, cached_tokens: int) -> State | None:
        """A shared state may have been cached since the prompt arrived. Returns the one that it would resume from."""
        count = cached_tokens // self.block_tokens
        state = self._states.get(prompt.keys[count - 1]) if 0 < count <= len(prompt.keys) else None
        if not (state and state.is_shared):
            return None
        prompt.shared_tokens = state.length
        return state

    def note_start(self, prompt: Prompt, cached_tokens: int, step: int) -> None:
        prompt.started = step
        if state := self.note_match(prompt, cached_tokens):
            state.hits, state.used = state.hits + (state is not prompt.wants), step

    def branch_point(self, prompt: Prompt, cached_tokens: int) -> int | None:
        """Where its prefill should stop to cache a prefix that other prompts share, if that is worth a pass and a slot.

        SGLang sees such a prefix only once a request that has it has ended, and has left a checkpoint.
        """
        known, history = cached_tokens, prompt.wants
        # A next turn whose history was evicted shares nothing with others. One that misses a cached state is no next
        # turn: with `no_buffer` a state lies beyond its last whole block, and the prompt differs before it.
        if history and not history.is_shared and history.length > known and not self._has(history):
            known = history.length
        num_hits = prompt.beginning.sightings - 2 if prompt.beginning else 0  # beyond the earlier prompt and this one
        saved = max(prompt.common_tokens - known, 0) * num_hits
        return prompt.common_tokens if saved >= 2 * TOKENS_PER_PASS else None

    def note_finish(self, prompt: Prompt, key: Hashable, length: int, handle: Any, step: int) -> None:
        """A request's last checkpoint follows `length` tokens. `handle` is None unless the cache has it."""
        self._lives.append(step - prompt.started)
        if self._renews_shared(key, handle, step):
            return
        if length > (prompt.wants.length if prompt.wants else 0):
            number = self._returns.note_left(step)
            self._add(key, State(length, length - prompt.shared_tokens, step, number, handle))
        elif prompt.wants and not prompt.wants.is_shared:  # Its next turn will want the same state.
            prompt.wants.hits, prompt.wants.used, prompt.wants.number = 0, step, self._returns.note_left(step)

    def note_shared(self, prompt: Prompt, key: Hashable, length: int, handle: Any, step: int) -> None:
        """The cache has a state for a prefix that several prompts share."""
        if not self._renews_shared(key, handle, step):
            self._add(key, State(length, length - prompt.shared_tokens, step, None, handle, hits=1))

    def reprice(self, step: int, running: Sequence[Prompt], waiting: Iterable[Prompt], num_waiting: int) -> list[Any]:
        """The handles of the cached states that are worth their slots now, the best first. Also updates `keeps`.

        `waiting` is the front of the queue.
        """
        if step >= self._estimated + _STEPS_BETWEEN_ESTIMATES:
            self._holding, self._estimated = self._returns.estimate(step), step
        batch = max(len(running), min(len(running) + num_waiting, sure_requests(self._num_slots, 0)), 1)
        mean_age = sum(step - prompt.started for prompt in running) / max(len(running), 1)
        life = max(sum(self._lives) / max(len(self._lives), 1), mean_age)
        rent, gap = TOKENS_PER_PASS / batch, life / batch  # in tokens for a step; in steps between two admissions
        queued = num_waiting * gap
        self._least_gain = rent * (self._holding.from_before(life) + queued)

        worth: dict[State, float] = {}  # in tokens saved for each step held
        for position, prompt in enumerate(waiting, 1):
            if (state := prompt.wants) and state.handle is not None:
                worth[state] = worth.get(state, 0) + state.gain / (1 + position * gap)
        for state in self._cached:
            if state.is_shared:  # It is held for as long again as it has been idle.
                worth[state] = worth.get(state, 0) + state.gain * state.hits / (1 + step - state.used)
            elif not state.hits:
                worth[state] = state.gain / (self._holding.from_age(step - state.used) + queued)
        kept = sorted((state for state in worth if worth[state] >= rent), key=worth.__getitem__, reverse=True)
        for state in kept:
            if not self._is_cached(state.handle):
                self._forget_handle(state)
        return list(dict.fromkeys(state.handle for state in kept if state.handle is not None))

    def keeps(self, prompt: Prompt, length: int) -> bool:
        """Whether a request of `length` tokens should have a slot for its checkpoint."""
        return length - prompt.shared_tokens >= self._least_gain

    def _has(self, state: State) -> bool:
        return state.handle is not None and self._is_cached(state.handle)

    def _renews_shared(self, key: Hashable, handle: Any, step: int) -> bool:
        """Whether `key` names a shared state. That state keeps its hits, and only takes the new handle, if any."""
        state = self._states.get(key)
        if not (state and state.is_shared):
            return False
        if handle is not None:
            state.used, state.handle = step, handle
            self._add(key, state)
        return True

    def _add(self, key: Hashable, state: State) -> None:
        if (old := self._states.pop(key, state)) is not state:
            self._forget_handle(old)
        remember(self._states, key, state, _REMEMBERED_STATES)
        if state.handle is not None:
            self._cached[state] = None
            self._cached.move_to_end(state)
            if len(self._cached) > 2 * self._num_slots:
                self._forget_handle(next(iter(self._cached)))

    def _forget_handle(self, state: State) -> None:
        self._cached.pop(state, None)
        state.handle = None
