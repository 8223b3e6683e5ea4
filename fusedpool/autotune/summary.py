"""What a run of the tuner changed, and what it gained."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusedpool.autotune.search import Tuned
from fusedpool.tuning.settings import Bucket, Setting, setting_for


@dataclass(frozen=True)
class Change:
    """Calls of `min_work` to `max_work` items have another setting than before the run."""

    operation: str
    min_work: int
    max_work: int
    was: Setting
    now: Setting
    speedup: float | None  # over the default, if `now` is not that


@dataclass(frozen=True)
class Summary:
    changes: Sequence[Change]
    speedups: Mapping[tuple[str, int], float]  # over the default, by operation and size; 1 where the default stays

    @property
    def mean_speedup(self) -> float | None:
        return statistics.geometric_mean(self.speedups.values()) if self.speedups else None


def summarize(results: Sequence[Tuned], before: Mapping[str, Sequence[Bucket]], backend: str) -> Summary:
    """`before` has the buckets that `backend` used until this run."""
    changes = [one for t in results for one in _changes(t.operation, before[t.operation], t.choices[backend])]
    speedups = {
        (tuned.operation, outcome.size): (outcome.winner not in tuned.dropped and outcome.speedup) or 1.0
        for tuned in results
        for outcome in tuned.outcomes
        if outcome.backend == backend and outcome.default in outcome.scores
    }
    return Summary(changes, speedups)


def _changes(operation: str, old: Sequence[Bucket], new: Sequence[Bucket]) -> Iterator[Change]:
    bounds = sorted({bucket.max_work for bucket in (*old, *new)})
    for below, bound in zip([0, *bounds], bounds, strict=False):
        was, now = setting_for(old, bound), next(bucket for bucket in new if bound <= bucket.max_work)
        if was != now.setting:
            yield Change(operation, below + 1, bound, was, now.setting, now.speedup)
