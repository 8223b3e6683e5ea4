"""How both benchmarks repeat a measurement, summarise its spread and judge it against a target."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

SIDES = ("stock", "ours")
REPEATS = 3
MET, MISSED, UNCLEAR = "met", "MISSED", "unclear"

Result = TypeVar("Result")


class RunFailed(Exception):
    """A run failed, or its two sides did different work, so there is nothing to compare."""


@dataclass(frozen=True)
class Spread:
    """A figure's median and range over the timed runs."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])


@dataclass(frozen=True)
class Harness:
    repeats: int = REPEATS
    on_run: Callable[[], None] = lambda: None  # called after each run, to show progress

    def repeat(self, run: Callable[[str], Result]) -> list[Result]:
        """Call `run(first)`, which measures both sides, `repeats` times. The sides take turns at going first."""
        results = []
        for index in range(self.repeats):
            results.append(run(SIDES[index % 2]))
            self.on_run()
        return results

    def judge(self, gain: Spread, target: float | None) -> str | None:
        """A target is met if every run reaches it, and missed if none does. One run has no spread to judge by."""
        if target is None:
            return None
        if self.repeats == 1 or gain.low < target <= gain.high:
            return UNCLEAR
        return MET if gain.low >= target else MISSED
