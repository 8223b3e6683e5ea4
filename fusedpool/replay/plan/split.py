"""The best use of a given amount of memory, found by replaying a few splits of it."""

from collections.abc import Callable
from dataclasses import replace

from fusedpool.admission.counts import whole_pages
from fusedpool.admission.flat import MOST_ASKED
from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config, Sizes, context_needs, least_sizes
from fusedpool.replay.plan.requests import only, rushes
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.plan.server import Server
from fusedpool.replay.report import Report, run_replay
from fusedpool.replay.trace import Trace

_STRIDES = (2, 1.4, 1.2)  # In turn, the ratio between two pools is tried this many times larger and smaller.


def best_split(
    trace: Trace,
    config: Config,
    server: Server | RunningServer,
    start: Sizes,
    on_progress: Callable[[int], None] | None = None,
) -> Report | None:
    """The replay of the best pools that fill the server's free memory. None if that cannot hold one request.

    It starts from the proportions of `start`, which leaves each pool the same headroom. If memory then holds no request
    back, no split does better. Otherwise it seeks the fewest retractions, and then the shortest waits, in the rushes.
    """
    floors = least_sizes(trace, config)
    if not server.holds(floors):
        return None
    config = replace(config, verify=False)

    def at(tilt: float) -> Sizes:
        return replace(start, capacities=_fill(server, start, floors, tilt))

    if ample := _replay_if_ample(trace, config, at(1), on_progress):
        return ample
    even, timeline = run_replay(trace, config, sizes=at(1), keep_timeline=True, on_progress=on_progress)
    if len(floors) == 1 or not even.ran_short or even.failed:
        return even
    kept = rushes(trace, timeline)
    part = only(trace, kept) if kept.any() and not config.caches(trace) else trace  # A part's cache would be cold.
    tried = [(at(1), even)] if part is trace else []

    def replay(tilt: float) -> Report:
        if not any(sizes == at(tilt) for sizes, _ in tried):
            tried.append((at(tilt), replay_in(part, config, at(tilt), on_progress)))
        return next(report for sizes, report in tried if sizes == at(tilt))

    tilt = 1.0
    for stride in _STRIDES:
        tilt = min((tilt, tilt * stride, tilt / stride), key=lambda tilt: cost(replay(tilt)))
    if tilt == 1:
        return even
    return min(even, replay(tilt) if part is trace else replay_in(trace, config, at(tilt), on_progress), key=cost)


def replay_in(trace: Trace, config: Config, sizes: Sizes, on_progress: Callable[[int], None] | None) -> Report:
    return run_replay(trace, replace(config, verify=False), sizes=sizes, on_progress=on_progress)[0]


def _replay_if_ample(
    trace: Trace, config: Config, sizes: Sizes, on_progress: Callable[[int], None] | None
) -> Report | None:
    """Huge pools are slow to make. If they hold the whole trace at once, smaller ones that also do replay the same."""
    whole_trace = int((context_needs(trace, config) + MOST_ASKED + 2 * sizes.page_size).sum())
    pools = {name: size for name, size in sizes.capacities.items() if name != "state"}
    most = whole_pages(2 * whole_trace + max(least_sizes(trace, config).values()), sizes.page_size)
    if config.unified:
        most += whole_pages(len(trace) * config.stock_slots_per_row * config.slot_tokens, sizes.page_size)
    if max(pools.values()) <= most:
        return None
    smaller = replace(sizes, capacities=sizes.capacities | {name: min(size, most) for name, size in pools.items()})
    report, _ = run_replay(trace, config, sizes=smaller, on_progress=on_progress)
    return None if report.ran_short else replace(report, pool_tokens=pools)


def cost(report: Report) -> tuple[float, ...]:
    """What a split is judged by, the lowest first. A replay in which the pools failed wins, so that it is reported."""
    return (
        not report.failed,
        report.rejected,
        report.retractions,
        report.wait_seconds["max"],
        report.wait_seconds["p99"],
    )


def _fill(server: Server | RunningServer, start: Sizes, floors: dict[str, int], tilt: float) -> dict[str, int]:
    """Pools that take the free memory, the others `tilt` times as large beside the first as they are in `start`."""
    page, free = start.page_size, server.free_bytes
    unit = server.pool_bytes(dict.fromkeys(floors, 1))
    first, *others = floors
    ratios = {name: tilt * start.capacities[name] / start.capacities[first] for name in others}
    if "window" in ratios:
        ratios["window"] = min(ratios["window"], 1)  # SGLang allows no more.
    capacities = {}
    for name in others:
        unsized = [other for other in others if other not in capacities]
        wanted = free * ratios[name] / (unit[first] + sum(ratios[other] * unit[other] for other in unsized))
        most = (free - sum(floors[other] * unit[other] for other in (first, *unsized) if other != name)) // unit[name]
        step, limit = (1, MAX_STATE_SLOTS) if name == "state" else (page, MAX_POOL_TOKENS)
        capacities[name] = max(int(min(wanted, most, limit)) // step * step, floors[name])
        free -= capacities[name] * unit[name]
    return {first: max(min(free // unit[first], MAX_POOL_TOKENS) // page * page, floors[first])} | capacities
