"""Runs a set-up several times on each side, and turns the runs into figures with their spread."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusedpool.bench.harness import SIDES, Harness, Spread
from fusedpool.bench.scheduler.job import Job, Run, StepCounts
from fusedpool.bench.scheduler.runs import Runner


@dataclass(frozen=True, kw_only=True)
class Side:
    step_us: Spread
    memory_us: Spread  # a step
    passes: Spread
    prefills: Spread
    retractions: Spread
    first_token_steps: Spread  # from a request's arrival, on average
    worst_first_token_steps: Spread
    last_token_steps: Spread  # on average
    work: Spread  # forward passes, and one more for each 250 tokens computed
    mean_decode_batch: float
    # These two are means over the decode passes at which somebody waited, or None if nobody did.
    running: float | None
    occupancy: float | None  # the running requests' tokens, over the full-attention pool
    output_tokens: int
    wall_s: float
    gpu_work: Mapping[str, StepCounts]  # by kind of step, from the counted run


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    server: Mapping[str, Any]
    pools: Mapping[str, Any]  # what stock built
    requests: int
    stock: Side
    ours: Side
    step_gain: Spread  # stock's time a step over ours
    run_gain: Spread  # the same for all steps together, which differs where the sides' batches do
    memory_gain: Spread  # the same for memory work, each as a share of the rest of its own run
    target: float | None  # for `memory_gain`
    verdict: str | None


def compare(name: str, job: Job, runner: Runner, harness: Harness, *, counts: bool, target: float | None) -> Comparison:
    timed = harness.repeat(lambda first: runner(replace(job, first=first)))
    counted = timed[-1]  # A timed run's counts are empty.
    if counts:
        counted = runner(replace(job, counting=True))
        harness.on_run()
    stock, ours = (_side([pair[side] for pair in timed], counted[side].counts) for side in SIDES)
    memory_gain = Spread.of(_memory_share(pair["stock"]) / _memory_share(pair["ours"]) for pair in timed)
    return Comparison(
        name=name,
        server=job.server,
        pools=timed[0]["stock"].pools,
        requests=len(job.requests),
        stock=stock,
        ours=ours,
        step_gain=Spread.of(_step_us(pair["stock"]) / _step_us(pair["ours"]) for pair in timed),
        run_gain=Spread.of(pair["stock"].step_ns / pair["ours"].step_ns for pair in timed),
        memory_gain=memory_gain,
        target=target,
        verdict=harness.judge(memory_gain, target),
    )


def _step_us(run: Run) -> float:
    return run.step_ns / run.load.passes / 1e3


def _memory_share(run: Run) -> float:
    return run.memory_ns / (run.step_ns - run.memory_ns)


def _side(runs: Sequence[Run], gpu_work: Mapping[str, StepCounts]) -> Side:
    first, load = runs[0], runs[0].load
    return Side(
        step_us=Spread.of(map(_step_us, runs)),
        memory_us=Spread.of(run.memory_ns / run.load.passes / 1e3 for run in runs),
        passes=Spread.of(run.load.passes for run in runs),
        prefills=Spread.of(run.load.prefills for run in runs),
        retractions=Spread.of(run.retractions for run in runs),
        first_token_steps=Spread.of(run.load.waited / len(run.outputs) for run in runs),
        worst_first_token_steps=Spread.of(run.load.worst_wait for run in runs),
        last_token_steps=Spread.of(run.load.latency / len(run.outputs) for run in runs),
        work=Spread.of(run.load.work for run in runs),
        mean_decode_batch=load.decoded / max(load.passes - load.prefills, 1),
        running=load.queued_running / load.queued_decodes if load.queued_decodes else None,
        occupancy=load.queued_occupancy / load.queued_decodes if load.queued_decodes else None,
        output_tokens=sum(first.outputs),
        wall_s=statistics.median(run.wall_s for run in runs),
        gpu_work=gpu_work,
    )
