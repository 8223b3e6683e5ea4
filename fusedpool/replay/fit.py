"""`--fit`: the smallest pools that carry a trace, found by replaying it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config, Sizes, choose_sizes, least_sizes
from fusedpool.replay.report import NotCarried, Report, run_replay
from fusedpool.replay.trace import ReplayError, Trace

TOLERANCE = 0.01  # A search ends within this share of a size that fails.
DEFAULT_EXTRA_WAIT = 1.0
_MOST_OF_TRACE = 0.25  # A longer busy stretch is too slow to search on.


@dataclass(frozen=True, kw_only=True)
class Fit:
    sizes: Sizes
    report: Report  # of those sizes, without `verify`
    max_wait: float
    replays: int


def fit_sizes(
    trace: Trace,
    config: Config,
    max_wait: float | None,
    on_progress: Callable[[int], None] | None = None,
    price: Callable[[dict[str, int]], dict[str, int]] | None = None,
) -> Fit:
    """Sizes at which no request is rejected or retracted, or waits longer than `max_wait` seconds.

    SGLang can be given just these. Each pool in turn is bisected, beside the sizes found so far. A leak or a fault ends
    the search at once. The first pool has the first use of the allowed wait, so with a `price` the dearest goes first.
    """
    if (config.full_tokens, config.window_tokens, config.state_slots) != (None, None, None):
        raise ReplayError("--fit chooses the pool sizes; leave out --full-tokens, --window-tokens and --state-slots")
    config = replace(config, verify=False)
    sizes, replays = _within_full(choose_sizes(trace, config), raise_full=True), 1
    while True:
        ample, _ = run_replay(trace, config, sizes=sizes, on_progress=on_progress)
        had_spare = not ample.ran_short and not ample.rejected
        if had_spare or ample.failed or (max_wait is not None and _carries(ample, max_wait)):
            break
        sizes, replays = _doubled(sizes), replays + 1
    least_wait = ample.wait_seconds["max"]
    if max_wait is None:
        max_wait = round(least_wait + DEFAULT_EXTRA_WAIT, 6)
    if least_wait > max_wait and not ample.failed:
        raise ReplayError(
            f"--max-wait {max_wait:g} is out of reach: with memory to spare, a request still waits "
            f"{math.ceil(least_wait * 1e3) / 1e3:.3f} s; raise it or --max-running, or speed up the clock"
        )

    search = _Search(trace, config, max_wait, on_progress, sizes, ample, replays)
    floors = least_sizes(trace, config)
    costs = price(sizes.capacities) if price else dict.fromkeys(floors, 0)
    for name in sorted(floors, key=lambda name: -costs[name] * ample.peak_usage[name]):
        search.shrink(name, floors[name])
    search.drop_spare_rows()
    return Fit(sizes=search.sizes, report=search.report, max_wait=max_wait, replays=search.replays)


@dataclass
class _Search:
    """`sizes` carry the whole trace, and `report` is their replay."""

    trace: Trace
    config: Config
    max_wait: float
    on_progress: Callable[[int], None] | None
    sizes: Sizes
    report: Report
    replays: int
    rush: Trace | None = None  # the last busy stretch that a pool was too small for

    def shrink(self, name: str, least: int) -> None:
        """Bisect one pool.

        One rush of requests decides the size. So after a failure, that busy stretch alone is bisected, and the whole
        trace then either confirms the size or shows a worse stretch. The next pool starts from the same one.
        """
        unit = self.config.slots_per_row if name == "state" else self.sizes.page_size

        def at(units: int) -> Sizes:
            return _within_full(replace(self.sizes, capacities=self.sizes.capacities | {name: units * unit}))

        low, high = least // unit - 1, self.sizes.capacities[name] // unit
        # A pool that holds the model's whole context often carries the trace as it is.
        holds_context = self.config.context_tokens and name in ("full", "unified")
        if holds_context and high > low + 1 and not self.report.failed and self._adopt(at(low + 1)) is None:
            return
        stretch = self.rush if self.rush and self._carries(self.rush, self.sizes) else None
        while _apart(low, high) and not self.report.failed:
            trial = high if stretch else max(math.isqrt(low * high), low + 1)  # Low trials fail soon, so cost less.
            while stretch and _apart(low, trial):
                middle = (low + trial) // 2
                low, trial = (low, middle) if self._carries(stretch, at(middle)) else (middle, trial)
            if trial == high:
                return
            busy = self._adopt(at(trial))
            if busy is None:
                high, stretch = trial, None
            else:
                low, stretch = trial, self._stretch(busy, at(trial))
                self.rush = stretch or self.rush

    def drop_spare_rows(self) -> None:
        rows = max(self.report.peak_rows, 1)
        if rows < self.sizes.max_running and not self.report.failed:
            self._adopt(replace(self.sizes, max_running=rows))

    def _adopt(self, sizes: Sizes) -> range | None:
        """Take these sizes if they carry the trace. Otherwise return the requests that they were too small for."""
        self.replays += 1
        try:
            self.report, _ = run_replay(
                self.trace, self.config, sizes=sizes, max_wait=self.max_wait, on_progress=self.on_progress
            )
        except NotCarried as failure:
            return failure.requests
        self.sizes = sizes
        return None

    def _stretch(self, busy: range, sizes: Sizes) -> Trace | None:
        """Those requests as a trace of their own, if that is short and fails too. A cold cache would mislead."""
        trace = self.trace
        if self.config.caches(trace) or not 0 < len(busy) <= len(trace) * _MOST_OF_TRACE:
            return None
        stretch = trace.take(np.arange(busy.start, busy.stop))
        return None if self._carries(stretch, sizes) else stretch

    def _carries(self, stretch: Trace, sizes: Sizes) -> bool:
        self.replays += 1
        try:
            run_replay(stretch, self.config, sizes=sizes, max_wait=self.max_wait)
        except NotCarried:
            return False
        return True


def _apart(low: int, high: int) -> bool:
    return high - low > max(1, high * TOLERANCE)


def _carries(report: Report, max_wait: float) -> bool:
    return not report.rejected and not report.retractions and report.wait_seconds["max"] <= max_wait


def _within_full(sizes: Sizes, *, raise_full: bool = False) -> Sizes:
    """SGLang allows no window pool that is larger than the full one."""
    capacities = dict(sizes.capacities)
    if capacities.get("window", 0) > capacities.get("full", 0):
        capacities["full" if raise_full else "window"] = capacities["window" if raise_full else "full"]
    return replace(sizes, capacities=capacities)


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
