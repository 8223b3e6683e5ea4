"""How soon a later prompt comes back for the state that a request leaves, learnt from those that have been left."""

from bisect import bisect_right

import numpy as np

_REMEMBERED = 4096  # states
_WITNESSES = 256  # states that speak for each age
_NEVER = 1 << 62
# Ages, in steps. Each band is half as long again as the last.
_EDGES = np.concatenate([[0], np.cumsum([(4 * 3**band) >> band for band in range(24)])])
_EDGE_LIST = _EDGES.tolist()
# What a hopeful cold server assumes: three states in four are wanted again at once, and one in ten in each later band.
_PRIOR_RETURNS = np.array([3.0] + [0.1] * (len(_EDGES) - 2))
_PRIOR_STATES = np.array([4.0] + [1.0] * (len(_EDGES) - 2))


class Returns:
    """A life table. To follow shifts, each band of ages goes by the newest states that got so far.

    Unless it is `hopeful`, it assumes that no state is wanted again until it has seen one that was.
    """

    def __init__(self, *, hopeful: bool) -> None:
        self._prior_returns = _PRIOR_RETURNS * hopeful
        self._weights = np.zeros(_REMEMBERED)
        self._left_at = np.zeros(_REMEMBERED, np.int64)
        self._ages = np.zeros(_REMEMBERED, np.int64)  # at which each was wanted again
        self._count = self._first = 0  # States are numbered; those before the first are forgotten.

    def note_left(self, step: int, weight: float = 1) -> int:
        """Returns the state's number, for `note_return`. States count in proportion to their weights."""
        index = self._count % _REMEMBERED
        self._left_at[index], self._ages[index], self._weights[index] = step, _NEVER, weight
        self._count += 1
        return self._count - 1

    def note_return(self, number: int, step: int) -> None:
        if number >= self._count - _REMEMBERED:
            self._ages[number % _REMEMBERED] = step - self._left_at[number % _REMEMBERED]

    def forget(self) -> None:
        self._first = self._count

    def estimate(self, step: int) -> "Holding":
        newest_first = np.arange(self._count - 1, max(self._count - _REMEMBERED, self._first) - 1, -1) % _REMEMBERED
        ages, elapsed = self._ages[newest_first], step - self._left_at[newest_first]
        weights = self._weights[newest_first]
        returned, witnesses = self._prior_returns.copy(), _PRIOR_STATES.copy()
        for band, end in enumerate(_EDGES[1:].tolist()):
            returns = ages < end
            known = np.flatnonzero(returns | (elapsed >= end))[:_WITNESSES]
            if not len(known):
                break
            returned[band] += len(known) * (weights[known] @ returns[known]) / weights[known].sum()
            witnesses[band] += len(known)
            goes_on = ~returns & (elapsed >= end)
            ages, elapsed, weights = ages[goes_on], elapsed[goes_on], weights[goes_on]
        return Holding(np.concatenate([[1], np.cumprod(1 - returned / witnesses)]))


class Holding:
    """What a hit costs, in steps of one slot, if states are held for as long as makes that least."""

    def __init__(self, unwanted: np.ndarray) -> None:
        """`unwanted` is the chance, at the start of each band, that a state has not been wanted yet."""
        self._unwanted = unwanted
        self._held = np.concatenate([[0], np.cumsum((unwanted[:-1] + unwanted[1:]) / 2 * np.diff(_EDGES))])
        self._by_band: dict[int, float] = {}

    def from_age(self, age: int) -> float:
        """Of a state that was left `age` steps ago."""
        band = min(bisect_right(_EDGE_LIST, age) - 1, len(_EDGES) - 2)
        if band not in self._by_band:
            self._by_band[band] = self._least(band, 0)
        return self._by_band[band]

    def from_before(self, num_steps: float) -> float:
        """Of a state that will be left after `num_steps`, and takes a slot until then."""
        return self._least(0, num_steps)

    def horizon(self, steps_per_hit: float, least_hits: float) -> int:
        """The age up to which it pays best to hold states, if a hit is worth so many steps of holding one.

        It is 0 unless that gains `least_hits` for each state, after what the holding costs.
        """
        gains = 1 - self._unwanted - self._held / steps_per_hit
        return int(_EDGES[gains.argmax()]) if gains.max() >= least_hits else 0

    def _least(self, band: int, lead: float) -> float:
        unwanted, held = self._unwanted[band:], self._held[band:]
        return float(((lead * unwanted[0] + held[1:] - held[0]) / (unwanted[0] - unwanted[1:])).min())
