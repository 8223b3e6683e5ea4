"""`--fit`: the smallest pools that carry a trace, found by replaying it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config, Sizes, choose_sizes
from fusedpool.replay.report import NotCarried, Report, run_replay
from fusedpool.replay.trace import ReplayError, Trace

TOLERANCE = 0.01  # A search ends within this share of a size that fails.
DEFAULT_EXTRA_WAIT = 1.0


@dataclass(frozen=True, kw_only=True)
class Fit:
    sizes: Sizes
    max_wait: float
    replays: int


def fit_sizes(
    trace: Trace, config: Config, max_wait: float | None, on_progress: Callable[[int], None] | None = None
) -> Fit:
    """Sizes at which no request is rejected or retracted, or waits longer than `max_wait` seconds.

    Each pool in turn is bisected, beside the sizes found so far. A leak or a fault ends the search at once.
    """
    if (config.full_tokens, config.window_tokens, config.state_slots) != (None, None, None):
        raise ReplayError("--fit chooses the pool sizes; leave out --full-tokens, --window-tokens and --state-slots")
    config = replace(config, verify=False)
    sizes, replays = choose_sizes(trace, config), 1
    while True:
        ample, _ = run_replay(trace, config, sizes=sizes, on_progress=on_progress)
        had_spare = not ample.ran_short and not ample.rejected
        if had_spare or ample.failed or (max_wait is not None and _carries(ample, max_wait)):
            break
        sizes, replays = _doubled(sizes), replays + 1
    least_wait = ample.wait_seconds["max"]
    if max_wait is None:
        max_wait = round(least_wait + DEFAULT_EXTRA_WAIT, 6)
    if ample.failed:
        return Fit(sizes=sizes, max_wait=max_wait, replays=replays)
    if least_wait > max_wait:
        raise ReplayError(
            f"--max-wait {max_wait:g} is out of reach: with memory to spare, a request still waits "
            f"{math.ceil(least_wait * 1e3) / 1e3:.3f} s; raise it or --max-running, or speed up the clock"
        )

    for name, enough in sizes.capacities.items():
        unit = 1 if name == "state" else sizes.page_size
        low, high = 0, enough // unit
        while high - low > max(1, high * TOLERANCE):
            middle, replays = (low + high) // 2, replays + 1
            trial = replace(sizes, capacities=sizes.capacities | {name: middle * unit})
            try:
                report, _ = run_replay(trace, config, sizes=trial, max_wait=max_wait, on_progress=on_progress)
            except NotCarried:
                low = middle
                continue
            sizes, high = trial, middle
            if report.failed:
                return Fit(sizes=sizes, max_wait=max_wait, replays=replays)
    return Fit(sizes=sizes, max_wait=max_wait, replays=replays)


def _carries(report: Report, max_wait: float) -> bool:
    return not report.rejected and not report.retractions and report.wait_seconds["max"] <= max_wait


def _doubled(sizes: Sizes) -> Sizes:
    most_tokens = MAX_POOL_TOKENS // sizes.page_size * sizes.page_size
    capacities = {
        name: min(2 * size, MAX_STATE_SLOTS if name == "state" else most_tokens)
        for name, size in sizes.capacities.items()
    }
    if capacities == sizes.capacities:
        raise ReplayError(
            f"--fit: requests still lack memory in pools at the limit of {MAX_POOL_TOKENS:,} tokens; "
            "lower --max-running, or allow a longer --max-wait"
        )
    return replace(sizes, capacities=capacities)
