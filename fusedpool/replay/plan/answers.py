"""A plan: the least memory that carries a trace and the best split of the memory that there is, each with its flags."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fusedpool.replay.config import DEFAULT_MAX_RUNNING, MAX_TABLE_ENTRIES, Config, Sizes, choose_sizes, least_sizes
from fusedpool.replay.fit import Fit
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.plan.advice import assumptions, longest_context, what_would_fit
from fusedpool.replay.plan.gpus import GB
from fusedpool.replay.plan.requests import with_unknown_caps
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.plan.server import Server
from fusedpool.replay.plan.split import best_split, cost, replay_in
from fusedpool.replay.report import Report
from fusedpool.replay.trace import NO_LIMIT, Trace

_SPARE_ROWS_SHARE = 0.1  # of the pools' memory beyond one context: the most that goes to more running requests


@dataclass(frozen=True, kw_only=True)
class Pools:
    """One set of sizes, and how its replay went."""

    sizes: dict[str, int]  # tokens, or state slots
    pool_gb: dict[str, float]  # empty if a running server's file does not show what a token takes
    total_gb: float | None
    max_running: int
    peak_running: int
    mean_running: float
    rejected: int
    retractions: int
    work: float
    wait_seconds: dict[str, float]
    sglang_flags: str | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The JSON's `plan`, field for field. Sizes are of one GPU."""

    architecture: str
    gpu: str | None = None
    tp: int
    context_tokens: int
    unit_bytes: dict[str, int]
    weights_gb: float | None = None
    free_gb: float | None = None
    running: Pools | None = None  # those that a running server has
    pools: Pools  # those of the report: with --fit, the least
    best_split: Pools | None
    flags_for: str  # "plugin" or "stock"
    with_plugin: Pools
    without_plugin: Pools
    best_case: dict[str, Pools] | None  # those two, if requests whose limits are not known ask for just their output
    fits: bool | None = None  # whether the GPUs that were asked for hold the weights and `pools`
    longest_context: int | None = None  # that they hold, if that is less than `context_tokens`
    would_fit: list[str] = field(default_factory=list)
    assumptions: list[str]


class PoolsFailed(Exception):
    """One of a plan's replays found a leak or a fault."""

    def __init__(self, report: Report) -> None:
        self.report = report


@dataclass(frozen=True)
class Planner:
    """`report` is the replay that was asked for: with a `fit`, that of the least pools."""

    trace: Trace
    config: Config
    report: Report
    fit: Fit | None
    on_progress: Callable[[int], None] | None = None

    def plan(self, server: Server | RunningServer, asked_tp: int) -> Plan:
        """A `Server` has `asked_tp` GPUs, unless so few cannot hold the weights."""
        return self._for_config(server, asked_tp) if isinstance(server, Server) else self._for_running_server(server)

    def _for_config(self, server: Server, asked_tp: int) -> Plan:
        least, needs, best = _capacities(self.report), self._needs(), None
        rows = least_rows = self.config.max_running or self.report.max_running
        server = replace(server, max_running_requests=rows)
        if self.fit and server.gpu:
            rows = self.config.max_running or self._rows(server, needs)
            server, start = replace(server, max_running_requests=rows), replace(needs, max_running=rows)
            best = best_split(self.trace, self.config, server, start, self.on_progress)
        if best:
            other = best_split(self.trace, self._other_side, server, self._for_other_side(start), self.on_progress)
        else:
            other = self._replay(self._other_side, replace(needs, capacities=least))
        assert other
        plan = replace(self._compare(server, best or self.report, other, best), weights_gb=_gb(server.weights_bytes))
        if not server.gpu:
            return plan
        # GPUs that are too small get a lower limit on running requests, but the least pools need their own.
        asked = replace(server, tp=asked_tp, max_running_requests=max(rows, least_rows))
        would_fit = [] if asked.holds(least) else what_would_fit(asked, least)
        holds_context = server.holds(least_sizes(self.trace, self.config))
        longest = None if holds_context else longest_context(server, self.trace, self.config)
        if self.fit and asked_tp == server.tp and longest:
            shorter = longest_context(asked, self.trace, self.config, needs.capacities)
            would_fit += [f"--context-length {shorter}"] if shorter else []
        plan = replace(plan, gpu=server.gpu.name, free_gb=_gb(server.free_bytes))
        return replace(plan, fits=asked.holds(least), would_fit=would_fit, longest_context=longest)

    def _for_running_server(self, server: RunningServer) -> Plan:
        """The server keeps its pools, unless they run short and another split of their memory does better."""
        sizes, now, best, fits = server.replay_sizes(self.trace, self.config), self.report, None, None
        if self.fit:
            best = now = self._replay(self.config, sizes)
            if now.ran_short and server.is_priced and len(sizes.capacities) > 1:
                needs = replace(self._needs(), max_running=sizes.max_running)
                best = min(now, best_split(self.trace, self.config, server, needs, self.on_progress) or now, key=cost)
            least = _capacities(self.report)
            fits = all(least[name] <= size for name, size in sizes.capacities.items())
            fits = fits or (server.is_priced and server.holds(least))
        plan = self._compare(server, now, self._replay(self._other_side, sizes), best)
        return replace(plan, running=replace(self._pools(server, now), sizes=server.sizes), fits=fits)

    def _compare(self, server: Server | RunningServer, own: Report, other: Report, best: Report | None) -> Plan:
        """What every plan has. `own` and `other` are the replays of the same memory on either side."""
        sides = {"with_plugin" if side.decode_reserve else "without_plugin": side for side in (own, other)}
        best_case = None
        unknown = self.trace.unknown_caps
        if unknown is not None and (self.config.caps(self.trace)[unknown] == NO_LIMIT).any():
            # That guess is where the plugin gains most, so its opposite is shown too.
            best_case = {name: self._pools(server, self._at_best(side)) for name, side in sides.items()}
        return Plan(
            architecture=server.architecture,
            tp=server.tp,
            context_tokens=self.config.context_tokens or server.context_tokens,
            unit_bytes=server.unit_bytes,
            pools=self._pools(server, self.report),
            best_split=self._pools(server, best) if best else None,
            flags_for="plugin" if self.config.decode_reserve else "stock",
            with_plugin=self._pools(server, sides["with_plugin"]),
            without_plugin=self._pools(server, sides["without_plugin"]),
            best_case=best_case,
            assumptions=assumptions(server, self.trace, self.config),
        )

    @property
    def _other_side(self) -> Config:
        """Without the plugin if the plan is with it, and the other way round."""
        return replace(self.config, decode_reserve=not self.config.decode_reserve)

    def _for_other_side(self, needs: Sizes) -> Sizes:
        """A request has more state slots without the plugin, so that side gets a split of its own."""
        if "state" not in needs.capacities:
            return needs
        slots = needs.capacities["state"] * self._other_side.slots_per_row // self.config.slots_per_row
        return replace(needs, capacities=needs.capacities | {"state": max(slots, 1)})

    def _at_best(self, report: Report) -> Report:
        """The same replay, if the requests whose limits are not known ask for just their output."""
        config = replace(self.config, decode_reserve=report.decode_reserve)
        sizes = replace(self._needs(), capacities=_capacities(report), max_running=report.max_running)
        return replay_in(with_unknown_caps(self.trace, 0), config, sizes, self.on_progress)

    def _replay(self, config: Config, sizes: Sizes) -> Report:
        return replay_in(self.trace, config, sizes, self.on_progress)

    def _needs(self) -> Sizes:
        """The report's sizes. A pool that has its size only to hold the whole context is cut to what was used of it."""
        sizes = self.fit.sizes if self.fit else choose_sizes(self.trace, self.config)
        name, size = next(iter(sizes.capacities.items()))
        if size > least_sizes(self.trace, self.config)[name]:
            return sizes
        used = max(round(size * self.report.peak_usage[name]), 1)
        return replace(sizes, capacities=sizes.capacities | {name: used})

    def _growth(self, server: Server, needs: Sizes) -> float:
        """How many times the memory holds `needs`. The first pool takes a whole context, however little it needs."""
        rows_bytes = needs.max_running * server.request_bytes
        first_bytes, *others_bytes = server.pool_bytes(needs.capacities).values()
        memory, rest_bytes = server.free_bytes + rows_bytes, sum(others_bytes) + rows_bytes
        return min(memory / (first_bytes + rest_bytes), (memory - self._context_bytes(server)) / rest_bytes)

    def _context_bytes(self, server: Server) -> int:
        """What one request of the whole context takes of the first pool."""
        return next(iter(server.pool_bytes(least_sizes(self.trace, self.config)).values()))

    def _rows(self, server: Server, needs: Sizes) -> int:
        """The limit on running requests. It grows with the pools, and on to SGLang's default while that is cheap."""
        grown = max(int(needs.max_running * self._growth(server, needs)), 1)
        fewest = replace(server, max_running_requests=min(needs.max_running, grown))
        pools_bytes = fewest.free_bytes - max(grown - needs.max_running, 0) * server.request_bytes
        spare_bytes = _SPARE_ROWS_SHARE * max(pools_bytes - self._context_bytes(server), 0)
        kept = _capacities(self.report)
        if not server.holds(kept):
            kept = least_sizes(self.trace, self.config)

        def too_many(rows: int) -> bool:
            more = replace(server, max_running_requests=rows)
            grown_bytes = max(min(rows, grown) - needs.max_running, 0) * server.request_bytes
            return not more.holds(kept) or more.free_bytes + grown_bytes < fewest.free_bytes - spare_bytes

        usual = replace(server, max_running_requests=None).graph_batch
        most = min(max(grown, usual, needs.max_running), DEFAULT_MAX_RUNNING, MAX_TABLE_ENTRIES // needs.max_len)
        return max(bisect_left(range(1, most + 1), True, key=too_many), 1)

    def _pools(self, server: Server | RunningServer, report: Report) -> Pools:
        if report.failed:
            raise PoolsFailed(report)
        sizes, config = _capacities(report), replace(self.config, decode_reserve=report.decode_reserve)
        priced = server.pool_bytes(sizes) if server.is_priced else {}
        flags = sglang_flags(self.trace, config, report, attn_dp=server.attn_dp, with_drafts=isinstance(server, Server))
        return Pools(
            sizes=sizes,
            pool_gb={name: _gb(size) for name, size in priced.items()},
            total_gb=_gb(sum(priced.values())) if priced else None,
            max_running=report.max_running,
            peak_running=report.peak_running,
            mean_running=report.mean_running,
            rejected=report.rejected,
            retractions=report.retractions,
            work=report.work,
            wait_seconds=report.wait_seconds,
            sglang_flags=" ".join([*server.flags(sizes), flags]) if self.fit else None,
        )


def _capacities(report: Report) -> dict[str, int]:
    return report.pool_tokens | ({"state": report.state_slots} if report.state_slots else {})


def _gb(size: int) -> float:
    return round(size / GB, 3)
