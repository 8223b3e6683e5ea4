"""Run a replay to its end, and sum it up."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.config import Config, choose_sizes
from fusedpool.replay.memory import Memory
from fusedpool.replay.record import Record
from fusedpool.replay.scheduler import Scheduler, Stalled
from fusedpool.replay.trace import Trace

Timeline = dict[str, NDArray[np.float64]]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The command's JSON, field for field."""

    trace: str
    model: str
    device: str
    backend: str
    page_size: int
    window: int | None
    pool_tokens: dict[str, int]
    max_running: int
    decode_reserve: bool
    step_ms: float
    token_us: float
    requests: int
    completed: int
    rejected: int
    first_rejection: str | None
    input_tokens: int
    output_tokens: int
    steps: int
    retractions: int
    peak_running: int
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


def run_replay(
    trace: Trace, config: Config, *, keep_timeline: bool = False, on_progress: Callable[[int], None] | None = None
) -> tuple[Report, Timeline]:
    """Replay `trace`. `on_progress` is told how many requests are completed or rejected, whenever that changes."""
    sizes = choose_sizes(trace, config)
    memory = Memory(config, sizes)
    record = Record(trace, sizes.pool_tokens, keep_timeline=keep_timeline)
    scheduler = Scheduler(trace, config, memory, record)
    before, started, ended = memory.pool.stats(), time.perf_counter(), 0
    try:
        while not scheduler.done:
            scheduler.step()
            if on_progress and ended != (ended := record.completed + record.rejected):
                on_progress(ended)
    except Stalled as stall:
        memory.faults.append(f"stopped at step {record.steps:,}: {stall}")
        memory.release(scheduler.running)
    # Before the closing audit, whose sync is no part of serving.
    after, wall_seconds = memory.pool.stats(), time.perf_counter() - started
    leaked = memory.leaked_pages()

    waits = record.waits[~np.isnan(record.waits)]
    quantiles = np.quantile(waits, [0.5, 0.99, 1]).round(6).tolist() if len(waits) else [0.0] * 3
    report = Report(
        trace=trace.name,
        model=config.model,
        device=str(memory.table.device),
        backend=after.backend,
        page_size=config.page_size,
        window=config.window if config.windowed else None,
        pool_tokens=sizes.pool_tokens,
        max_running=sizes.max_running,
        decode_reserve=config.decode_reserve,
        step_ms=config.step_ms,
        token_us=config.token_us,
        requests=len(trace),
        completed=record.completed,
        rejected=record.rejected,
        first_rejection=record.first_rejection,
        input_tokens=record.input_tokens,
        output_tokens=record.output_tokens,
        steps=record.steps,
        retractions=record.retractions,
        peak_running=record.peak_running,
        peak_usage=record.peak_usage(),
        wait_seconds=dict(zip(("p50", "p99", "max"), quantiles, strict=True)),
        modelled_seconds=round(scheduler.now, 6),
        verified=config.verify,
        marker_mismatches=memory.markers.mismatches() if memory.markers else 0,
        leaked=leaked,
        faults=memory.faults,
        launches=after.launches - before.launches,
        host_syncs=after.host_syncs - before.host_syncs,
        wall_seconds=round(wall_seconds, 3),
    )
    return report, record.timeline()
