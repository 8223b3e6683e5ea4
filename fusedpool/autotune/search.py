"""Finds the best setting for one operation at each size, for each back end."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from fusedpool.autotune.buckets import NEIGHBOURS, Winner, make_buckets
from fusedpool.autotune.contest import Contest
from fusedpool.autotune.space import candidates
from fusedpool.profiles.timing import Effort, Timing
from fusedpool.runtime.device import Device
from fusedpool.tuning.files import Choices
from fusedpool.tuning.settings import Setting, default_buckets, setting_for

FULL, QUICK = Effort(seconds=0.25, turns=5), Effort(seconds=0.02, turns=2)
LEAST_GAIN = 0.03  # However quiet the samples, two builds can differ by this much through code placement alone.


@dataclass(frozen=True)
class Outcome:
    """The winning setting at one size, for one back end."""

    backend: str
    size: int
    default: Setting
    winner: Setting
    scores: Mapping[Setting, Timing]  # of all that were timed

    @property
    def speedup(self) -> float | None:
        if self.winner == self.default or self.default not in self.scores:
            return None
        return round(self.scores[self.default].total / self.scores[self.winner].total, 3)


@dataclass(frozen=True)
class Tuned:
    operation: str
    choices: Choices
    outcomes: Sequence[Outcome]
    dropped: Mapping[Setting, str]

    @property
    def has_broken_default(self) -> bool:
        return any(outcome.default in self.dropped for outcome in self.outcomes)

    def speedups(self, backend: str) -> dict[int, float]:
        """The gain over the default, at each size where the default was timed. It is 1 where the default stays."""
        return {
            outcome.size: outcome.speedup if outcome.speedup and outcome.winner not in self.dropped else 1.0
            for outcome in self.outcomes
            if outcome.backend == backend and outcome.default in outcome.scores
        }


def beats(challenger: Timing, holder: Timing) -> bool:
    """Whether the gain is more than the noise."""
    return holder.total - challenger.total > max(challenger.noise + holder.noise, LEAST_GAIN * holder.total)


def tune_operation(
    operation: str,
    sizes: Iterable[int],
    new_device: Callable[[], Device],
    variants: Sequence[str],
    effort: Effort,
    on_size: Callable[[], None] = lambda: None,
) -> Tuned:
    """The first of `variants` is the one that `auto` takes with no table."""
    contest = Contest(operation, new_device, variants[0])
    space = [setting for name in variants for setting in candidates(name, operation, amd=bool(torch.version.hip))]
    backends = {name: [name] for name in variants} | ({"auto": list(variants)} if len(variants) > 1 else {})
    found: dict[int, list[Outcome]] = {}
    for size in sizes:
        found[size] = _measure(contest, size, space, backends, effort)
        on_size()
    while crossing := _next_crossing(found):
        size, finalists = crossing
        found[size] = _measure(contest, size, finalists, backends, effort)

    outcomes = [outcome for size in sorted(found) for outcome in found[size]]
    choices = {}
    for backend, members in backends.items():
        # A setting that won at one size may have proved wrong at a later one.
        winners: dict[int, Winner] = {
            outcome.size: (outcome.winner, outcome.speedup)
            for outcome in outcomes
            if outcome.backend == backend and outcome.winner not in contest.dropped
        }
        choices[backend] = make_buckets(winners, default_buckets(members[0], operation))
    return Tuned(operation, choices, outcomes, contest.dropped)


def _measure(
    contest: Contest, size: int, settings: Sequence[Setting], backends: Mapping[str, Sequence[str]], effort: Effort
) -> list[Outcome]:
    defaults = {name: setting_for(default_buckets(own[0], contest.operation), size) for name, own in backends.items()}
    contest.set_size(size)
    admitted = [setting for setting in dict.fromkeys([*defaults.values(), *settings]) if contest.admit(setting)]
    scores = contest.time(admitted, effort) if admitted else {}
    outcomes = []
    for backend, members in backends.items():
        own = {setting: score for setting, score in scores.items() if setting.variant in members}
        winner = _pick_winner(contest, defaults[backend], own, effort)
        outcomes.append(Outcome(backend, size, defaults[backend], winner, own))
    return outcomes


def _pick_winner(contest: Contest, default: Setting, scores: dict[Setting, Timing], effort: Effort) -> Setting:
    """The fastest sound setting if it clearly beats the default, or else the default. This updates `scores`."""
    for setting in sorted(scores, key=lambda setting: scores[setting].total):
        if default not in scores:
            if contest.vet(setting):
                return setting
        elif beats(scores[setting], scores[default]) and contest.vet(setting):
            # The best of many is partly the luckiest, so it must win again, and the second times are kept.
            scores.update(contest.time([default, setting], effort))
            return setting if beats(scores[setting], scores[default]) else default
    return default


def _next_crossing(found: Mapping[int, Sequence[Outcome]]) -> tuple[int, list[Setting]] | None:
    """The next size to measure, between two sizes whose winners differ in spreading, and those winners.

    None once every such pair of sizes is within a factor of two.
    """
    for low, high in pairwise(sorted(found)):
        pairs = [(below.winner, above.winner) for below, above in zip(found[low], found[high], strict=True)]
        if 2 * (low + 1) < high <= NEIGHBOURS * low and any(above.spread > below.spread for below, above in pairs):
            return math.isqrt(low * high), [setting for pair in pairs for setting in pair]
    return None
