"""What a set of requests will take of one pool, at each of the coming steps.

A request grows until it ends, and then gives back all that it holds. In a window pool it stops growing once its window
slides. Only the end of an `ignore_eos` request is certain, and the others count by their chance of still running.

Sums are of integers, so that ranks on different CPUs agree.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedpool.admission.counts import Ints, PoolShape, Request, whole_pages
from fusedpool.admission.lengths import Survival

_SURE = 1024  # a chance of 1, in fixed point


def _steps_ahead() -> Ints:
    steps = [0]
    while steps[-1] < 1 << 31:
        steps.append(steps[-1] + 1 + steps[-1] // 16)
    return np.array(steps)


_STEPS = _steps_ahead()


class Habits(NamedTuple):
    """How the server's requests hold memory."""

    page_size: int
    decode_tokens: int
    slots_per_request: int
    kept_tokens: int  # how far behind its newest token a request keeps its window pages
    unlocks_prompts: bool  # whether a cached prompt's window goes once the request's own has left it


class Demand(NamedTuple):
    """By step ahead, in the pool's units and beyond what the requests hold now."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    shown: NDArray[np.float64]  # the mean, if no output gets longer than the traffic has shown
    spike: float  # the most that requests take for a single step, by turning a page together


class Forecast:
    """Looks `num_steps` ahead: at each step at first, and then at steps that are a sixteenth apart."""

    def __init__(self, pool: PoolShape, habits: Habits, survival: Survival, num_steps: int) -> None:
        self._pool, self._habits, self._survival = pool, habits, survival
        if not pool.full:  # By then every window slides, and has turned a page.
            num_steps = min(num_steps, habits.kept_tokens + 2 * habits.page_size)
        self.steps = _STEPS[: np.searchsorted(_STEPS, num_steps) + 1]
        # Each stands for the steps since the one before. It has their last size, and the chance of reaching the one
        # before, as a request's pages come back a step after its last.
        self._since = np.concatenate([[0], self.steps[:-1]])
        self._num_offsets = habits.page_size if pool.window else 0
        self.sums = np.zeros((3 + self._num_offsets, len(self.steps)), np.int64)

    def reaches(self, num_steps: int) -> bool:
        return bool(num_steps <= self.steps[-1] or not self._pool.full)

    def demand(self, sums: Ints) -> Demand:
        spikes = sums[3:].max(0, initial=0) * (self._pool.window * self._habits.page_size / _SURE)
        mean, variance, shown = sums[:3] / _SURE
        return Demand(mean + spikes, np.sqrt(variance), shown + spikes, float(spikes.max()))

    def sums_of(self, requests: Ints) -> Ints:
        """[3 + offsets in a page, steps]: the mean, the variance, the mean as shown, and the spikes at each offset."""
        pool, page_size = self._pool, self._habits.page_size
        each: Any = Request(*requests.T[..., None])  # Every field is a column, with a row for each request.
        left, allocated, shared, certain = each.left, each.allocated, each.shared, each.ignores_eos

        chances, last = self._survival.chances, len(self._survival.chances) - 1
        written = np.minimum(each.written, last - 1)
        going_on = chances[np.minimum(written + self._since, last)] * (_SURE / chances[written])
        chance = np.where(certain, _SURE, going_on.astype(np.int64)) * (self._since < np.maximum(left, 1))
        chance[:, 0] = _SURE

        grown = each.length + np.minimum(self.steps, np.maximum(left - 1, 0))  # before each step's decode
        end = whole_pages(np.maximum(grown + self._habits.decode_tokens * (left > 0), allocated), page_size)
        held_end = whole_pages(allocated, page_size)
        slots = self._habits.slots_per_request
        held_slots = slots * (allocated > shared)  # A request takes its slots with its first page.
        size, held = end - shared, held_end - shared
        spikes: list[Ints] = []
        if pool.window:
            start = self._window_starts(grown, each.window_start, each.locked)
            spikes = [self._spikes(start, end, each.length, chance)]
            window, held_window = end - start, held_end - each.window_start // page_size * page_size
            size, held = pool.cost(size, window, slots), pool.cost(held, held_window, held_slots)
        elif pool.slot:
            size, held = pool.cost(size, 0, slots), pool.cost(held, 0, held_slots)
        size, held_sum = size.astype(np.int64, copy=False), int(held.astype(np.int64).sum()) * _SURE

        expected = size * chance
        variance = (expected // _SURE * size * (_SURE - chance)).sum(0)
        shown = (certain > 0) | (written + self._since < self._survival.shown)
        return np.vstack([expected.sum(0) - held_sum, variance, (expected * shown).sum(0) - held_sum, *spikes])

    def _window_starts(self, grown: Ints, start: Ints, locked: Ints) -> Ints:
        """Where each request's window pages begin, if a locked prompt's are counted as lying just before its own."""
        habits, kept = self._habits, self._habits.kept_tokens
        if habits.unlocks_prompts:
            first = np.where(grown - kept >= locked, grown, locked) - kept
        else:
            first = np.maximum(grown - kept, locked) - np.minimum(locked, kept)
        starts: Ints = np.maximum(start, first) // habits.page_size * habits.page_size
        return starts

    def _spikes(self, start: Ints, end: Ints, length: Ints, chance: Ints) -> Ints:
        """A window may take its next page just before it gives up its last, between two steps that are looked at.

        Requests at the same offset in a page do so at once.
        """
        page_size, num_steps = self._habits.page_size, len(self.steps)
        if page_size == 1:
            return np.zeros((1, num_steps), np.int64)
        widest = ((self._habits.kept_tokens + self._habits.decode_tokens - 2) // page_size + 2) * page_size
        turns = (end - start < widest)[:, 1:] & (start[:, 1:] > start[:, :-1])
        cells = length % page_size * num_steps + np.arange(1, num_steps)
        by_offset = np.bincount(cells.ravel(), (turns * chance[:, 1:]).ravel(), page_size * num_steps)
        return by_offset.astype(np.int64).reshape(page_size, num_steps)
