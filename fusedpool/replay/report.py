"""Run a replay to its end, and sum it up."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.replay.config import Config, Sizes, choose_sizes, running_limit
from fusedpool.replay.memory import Memory, Stalled
from fusedpool.replay.record import Record, Tally
from fusedpool.replay.scheduler import Scheduler
from fusedpool.replay.trace import Trace

Timeline = dict[str, NDArray[np.float64]]


@dataclass(kw_only=True)
class Report(Tally):
    """The command's JSON, field for field."""

    trace: str
    model: str
    device: str
    backend: str
    page_size: int
    window: int | None
    pool_tokens: dict[str, int]
    state_slots: int | None
    state_tokens: int | None
    policy: str | None
    unified: bool
    prefix_cache: bool
    host_tokens: int
    turns: int
    max_running: int
    decode_reserve: bool
    step_ms: float
    token_us: float
    requests: int
    work: float
    mean_running: float
    cache_hit_rate: float
    spills: int
    load_backs: int
    peak_usage: dict[str, float]
    wait_seconds: dict[str, float]
    modelled_seconds: float
    verified: bool
    marker_mismatches: int
    leaked: int
    faults: list[str]
    launches: int
    host_syncs: int
    wall_seconds: float

    @property
    def failed(self) -> bool:
        return bool(self.leaked or self.marker_mismatches or self.faults)

    @property
    def admission(self) -> str:
        return "fusedpool admission" if self.decode_reserve else "stock admission"

    @property
    def printable_trace(self) -> str:
        return "".join(char if char.isprintable() else "?" for char in self.trace)

    def size_of(self, pool: str) -> str:
        return f"{self.state_slots:,} slots" if pool == "state" else f"{self.pool_tokens[pool]:,} tokens"


class NotCarried(Exception):
    """A replay with a `max_wait` was given up, at a longer wait, a retraction or a rejection."""

    def __init__(self, requests: range) -> None:
        self.requests = requests  # those that had arrived since the server was last idle


def run_replay(
    trace: Trace,
    config: Config,
    *,
    sizes: Sizes | None = None,
    max_wait: float | None = None,
    keep_timeline: bool = False,
    on_progress: Callable[[int], None] | None = None,
) -> tuple[Report, Timeline]:
    """Replay `trace`. `on_progress` is told how many requests are completed or rejected, whenever that changes.

    With `max_wait`, raises `NotCarried` at the first longer wait, retraction or rejection.
    """
    sizes = sizes or choose_sizes(trace, config)
    memory = Memory(config, sizes)
    record = Record(trace, sizes.capacities, keep_timeline=keep_timeline)
    scheduler = Scheduler(trace, config, sizes, memory, record)
    before, started, ended = memory.stats(), time.perf_counter(), 0
    try:
        while not scheduler.done:
            scheduler.step()
            if max_wait is not None and (record.longest_wait > max_wait or record.retractions or record.rejected):
                raise NotCarried(scheduler.busy_with)
            if on_progress and record.completed + record.rejected > ended:
                ended = record.completed + record.rejected
                on_progress(ended)
    except Stalled as stall:
        memory.faults.append(f"stopped at step {record.steps:,}: {stall}")
    # Before the closing audit, whose sync is no part of serving.
    after, wall_seconds = memory.stats(), time.perf_counter() - started
    scheduler.shut_down()
    leaked = memory.leaked()

    admitted = ~np.isnan(record.waits)
    waits = record.waits[admitted]
    quantiles = np.quantile(waits, [0.5, 0.99, 1]).round(6).tolist() if len(waits) else [0.0] * 3
    report = Report(
        **asdict(record),
        trace=trace.name,
        model=config.model,
        device=str(memory.table.device),
        backend=after[0].backend,
        page_size=sizes.page_size,
        window=config.window if config.windowed else None,
        pool_tokens={name: size for name, size in sizes.capacities.items() if name != "state"},
        state_slots=sizes.capacities.get("state"),
        state_tokens=config.state_tokens if config.stateful else None,
        policy=config.policy if config.stateful else None,
        unified=config.unified,
        prefix_cache=config.caches(trace),
        host_tokens=config.host_tokens,
        turns=config.turns,
        max_running=running_limit(config, sizes),
        decode_reserve=config.decode_reserve,
        step_ms=config.step_ms,
        token_us=config.token_us,
        requests=len(trace),
        work=round(record.steps + record.computed_tokens / TOKENS_PER_PASS, 1),
        mean_running=round(record.mean_running(), 3),
        cache_hit_rate=record.cached_tokens / max(int(trace.prompts[admitted].sum()), 1),
        spills=scheduler.cache.evictor.spills,
        load_backs=scheduler.cache.load_backs,
        peak_usage=record.peak_usage(),
        wait_seconds=dict(zip(("p50", "p99", "max"), quantiles, strict=True)),
        modelled_seconds=round(scheduler.now, 6),
        verified=config.verify,
        marker_mismatches=memory.markers.mismatches() if memory.markers else 0,
        leaked=leaked,
        faults=memory.faults,
        launches=sum(stats.launches for stats in after) - sum(stats.launches for stats in before),
        host_syncs=sum(stats.host_syncs for stats in after) - sum(stats.host_syncs for stats in before),
        wall_seconds=round(wall_seconds, 3),
    )
    return report, record.timeline()
