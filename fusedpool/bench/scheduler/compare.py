"""Runs a set-up several times on each side, and turns the runs into figures with their spread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusedpool.bench.harness import SIDES, Harness, Spread
from fusedpool.bench.scheduler.job import Job, Run, StepCounts
from fusedpool.bench.scheduler.runs import Runner

# What is reported of each side, with its spread. Waits are in forward passes from a request's arrival.
FIGURES: dict[str, Callable[[Run], float]] = {
    "step_us": lambda run: run.step_ns / run.load.passes / 1e3,
    "memory_us": lambda run: run.memory_ns / run.load.passes / 1e3,  # a step
    "passes": lambda run: run.load.passes,
    "prefills": lambda run: run.load.prefills,
    "retractions": lambda run: run.retractions,
    "first_token_steps": lambda run: run.load.waited / len(run.outputs),
    "worst_first_token_steps": lambda run: run.load.worst_wait,
    "last_token_steps": lambda run: run.load.latency / len(run.outputs),
    "work": lambda run: run.load.work,  # forward passes, and one more for each 250 tokens computed
}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    server: Mapping[str, Any]
    pools: Mapping[str, Any]  # what stock built
    requests: int
    stock: Mapping[str, Any]  # figures by name
    ours: Mapping[str, Any]
    step_gain: Spread  # stock's time a step over ours
    run_gain: Spread  # the same for all steps together, which differs where the sides' batches do
    memory_gain: Spread  # `step_gain`, for memory work
    target: float | None  # for `memory_gain`
    verdict: str | None


def compare(name: str, job: Job, runner: Runner, harness: Harness, *, counts: bool, target: float | None) -> Comparison:
    timed = harness.repeat(lambda first: runner(replace(job, first=first)))
    counted = timed[-1]  # A timed run's counts are empty.
    if counts:
        counted = runner(replace(job, counting=True))
        harness.on_run()
    stock, ours = (_side([pair[side] for pair in timed], counted[side].counts) for side in SIDES)

    def gain(figure: Callable[[Run], float]) -> Spread:
        return Spread.of(figure(pair["stock"]) / figure(pair["ours"]) for pair in timed)

    # In like steps the rest of the time is the same work on both sides, and so a measure of the machine's pace.
    like_steps = stock["passes"] == ours["passes"]
    memory_gain = gain(_memory_over_rest if like_steps else FIGURES["memory_us"])
    return Comparison(
        name=name,
        server=job.server,
        pools=timed[0]["stock"].pools,
        requests=len(job.requests),
        stock=stock,
        ours=ours,
        step_gain=gain(FIGURES["step_us"]),
        run_gain=gain(lambda run: run.step_ns),
        memory_gain=memory_gain,
        target=target,
        verdict=harness.judge(memory_gain, target),
    )


def _memory_over_rest(run: Run) -> float:
    return run.memory_ns / (run.step_ns - run.memory_ns)


def _side(runs: Sequence[Run], gpu_work: Mapping[str, StepCounts]) -> dict[str, Any]:
    load = runs[0].load
    return {
        **{name: Spread.of(map(figure, runs)) for name, figure in FIGURES.items()},
        # These two are means over the decode passes at which somebody waited, or None if nobody did.
        "running": load.queued_running / load.queued_decodes if load.queued_decodes else None,
        "occupancy": load.queued_occupancy / load.queued_decodes if load.queued_decodes else None,
        "output_tokens": sum(runs[0].outputs),
        "gpu_work": gpu_work,  # by kind of step, from the counted run
    }
