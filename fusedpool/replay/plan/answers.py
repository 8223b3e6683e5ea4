"""The least memory that carries a trace and the best split of the memory that there is, each with its flags."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusedpool.replay.config import DEFAULT_MAX_RUNNING, MAX_TABLE_ENTRIES, Config, Sizes
from fusedpool.replay.fit import Fit
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.plan.advice import assumptions, what_would_fit
from fusedpool.replay.plan.gpus import GB
from fusedpool.replay.plan.server import GRAPH_MIB, Server
from fusedpool.replay.plan.split import best_split
from fusedpool.replay.report import Report
from fusedpool.replay.trace import Trace

_GRAPH_SHARE = 0.1  # the most of the free memory that goes to room for more running requests


@dataclass(frozen=True, kw_only=True)
class Pools:
    """One set of sizes, and how its replay went."""

    sizes: dict[str, int]  # tokens, or state slots
    pool_gb: dict[str, float]
    total_gb: float
    max_running: int
    retractions: int
    wait_seconds: dict[str, float]
    sglang_flags: str | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The JSON's `plan`, field for field. Sizes are of one GPU."""

    architecture: str
    gpu: str | None
    tp: int
    unit_bytes: dict[str, int]
    weights_gb: float
    free_gb: float | None
    pools: Pools  # those of the report: with --fit, the least
    best_split: Pools | None
    fits: bool | None  # whether the GPUs that were asked for hold the weights and `pools`
    would_fit: list[str]
    assumptions: list[str]


def make_plan(
    trace: Trace,
    config: Config,
    asked: Server,
    server: Server,
    report: Report,
    fit: Fit | None,
    on_progress: Callable[[int], None] | None = None,
) -> tuple[Plan, Report]:
    """For `server`, which is `asked` unless that cannot hold the weights. `report` is of `fit`, if there is one.

    Also returns the report to show: that one, unless the pools failed in a later replay.
    """
    best = None
    if fit and server.gpu:
        rows = config.max_running or _rows(server, fit.sizes)
        server = replace(server, max_running_requests=rows)
        best = best_split(trace, config, server, replace(fit.sizes, max_running=rows), on_progress)

    def pools(replayed: Report) -> Pools:
        sizes = replayed.pool_tokens | ({"state": replayed.state_slots} if replayed.state_slots else {})
        priced = server.pool_bytes(sizes)
        flags = [*server.flags(sizes), sglang_flags(trace, config, replayed)]
        return Pools(
            sizes=sizes,
            pool_gb={name: _gb(size) for name, size in priced.items()},
            total_gb=_gb(sum(priced.values())),
            max_running=replayed.max_running,
            retractions=replayed.retractions,
            wait_seconds=replayed.wait_seconds,
            sglang_flags=" ".join(flags) if fit else None,
        )

    least, asked = pools(report), replace(server, tp=asked.tp)
    fits = asked.holds(least.sizes) if asked.gpu else None
    plan = Plan(
        architecture=server.model.architecture,
        gpu=server.gpu.name if server.gpu else None,
        tp=server.tp,
        unit_bytes=server.unit_bytes,
        weights_gb=_gb(server.weights.bytes_per_gpu(server.tp)),
        free_gb=_gb(server.free_bytes) if server.gpu else None,
        pools=least,
        best_split=pools(best) if best else None,
        fits=fits,
        would_fit=what_would_fit(asked, least.sizes) if fits is False else [],
        assumptions=assumptions(server, trace, config),
    )
    return plan, best if best and best.failed else report


def _rows(server: Server, least: Sizes) -> int:
    """Running requests grow with the pools. Each takes memory for a CUDA graph, so they have a limit."""
    growth = server.free_bytes / sum(server.pool_bytes(least.capacities).values())
    affordable = least.max_running + int(server.free_bytes * _GRAPH_SHARE) // ((GRAPH_MIB << 20) + server.request_bytes)
    rows = max(min(math.ceil(least.max_running * growth), affordable), server.graph_batch)
    return min(rows, DEFAULT_MAX_RUNNING, MAX_TABLE_ENTRIES // least.max_len)


def _gb(size: int) -> float:
    return round(size / GB, 3)
