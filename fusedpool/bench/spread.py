"""Whether a measured ratio meets its target, given how much it varies."""

import math

from fusedpool.profiles.timing import Time

MET, MISSED, UNCLEAR = "met", "MISSED", "unclear"


def judge(low: float, high: float, target: float) -> str:
    """For a figure, between `low` and `high`, that should be at least `target`."""
    return MET if low >= target else MISSED if high < target else UNCLEAR


def judge_ratio(slow: Time, fast: Time, target: float) -> str:
    """For `slow` over `fast`, which should be at least `target` wherever in their spreads the two lie."""
    (slow_low, slow_high), (fast_low, fast_high) = _bounds(slow), _bounds(fast)
    return judge(slow_low / fast_high, slow_high / fast_low if fast_low > 0 else math.inf, target)


def relative_spread(time: Time) -> float:
    """Half the interquartile range, over the median."""
    return (time.p75 - time.p25) / 2 / time.median if time.median else 0


def _bounds(time: Time) -> tuple[float, float]:
    """Wide enough for the quartiles, and for the spread that is printed."""
    half = (time.p75 - time.p25) / 2
    return min(time.p25, time.median - half), max(time.p75, time.median + half)
