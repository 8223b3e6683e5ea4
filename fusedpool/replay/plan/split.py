"""The best use of a given amount of memory, found by replaying a few splits of it."""

from collections.abc import Callable
from dataclasses import replace

from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config, Sizes, context_length, least_sizes
from fusedpool.replay.plan.requests import only, rushes
from fusedpool.replay.plan.server import Server
from fusedpool.replay.report import Report, run_replay
from fusedpool.replay.trace import Trace

_ROW_PADDING = 64  # tokens, at most
_STRIDES = (2, 1.4, 1.2)  # In turn, the ratio between two pools is tried this many times larger and smaller.


def best_split(
    trace: Trace, config: Config, server: Server, start: Sizes, on_progress: Callable[[int], None] | None = None
) -> Report | None:
    """The replay of the best pools that fill the server's free memory. None if that cannot hold one request.

    It starts from the proportions of `start`, which leaves each pool the same headroom. If memory then holds no request
    back, no split does better. Otherwise it seeks the fewest retractions, and then the shortest waits, in the rushes.
    """
    floors = least_sizes(trace, config)
    if not server.holds(floors):
        return None
    config = replace(config, verify=False)
    # The plugin takes the rows that it adds to the request table from the KV pool's memory.
    row_bytes = 4 * (context_length(trace, config) + config.page_size + _ROW_PADDING)
    table_bytes = start.max_running * row_bytes if config.slots_on_demand else 0

    def at(tilt: float) -> Sizes:
        return replace(start, capacities=_fill(server, start, floors, tilt, server.free_bytes - table_bytes))

    even, timeline = run_replay(trace, config, sizes=at(1), keep_timeline=True, on_progress=on_progress)
    if len(floors) == 1 or not even.ran_short or even.failed:
        return even
    kept = rushes(trace, timeline)
    part = only(trace, kept) if kept.any() and not config.caches(trace) else trace  # A part's cache would be cold.
    tried = [(at(1), even)] if part is trace else []

    def replay(tilt: float) -> Report:
        if not any(sizes == at(tilt) for sizes, _ in tried):
            tried.append((at(tilt), run_replay(part, config, sizes=at(tilt), on_progress=on_progress)[0]))
        return next(report for sizes, report in tried if sizes == at(tilt))

    tilt = 1.0
    for stride in _STRIDES:
        tilt = min((tilt, tilt * stride, tilt / stride), key=lambda tilt: _cost(replay(tilt)))
    if tilt == 1:
        return even
    tilted = replay(tilt) if part is trace else run_replay(trace, config, sizes=at(tilt), on_progress=on_progress)[0]
    return min(even, tilted, key=_cost)


def _cost(report: Report) -> tuple[float, ...]:
    """A replay in which the pools failed comes first, so that it is reported."""
    return (
        not report.failed,
        report.rejected,
        report.retractions,
        report.wait_seconds["max"],
        report.wait_seconds["p99"],
    )


def _fill(server: Server, start: Sizes, floors: dict[str, int], tilt: float, free: int) -> dict[str, int]:
    """Pools that take `free` bytes, the others `tilt` times as large beside the first as they are in `start`."""
    page = start.page_size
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
