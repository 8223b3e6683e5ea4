"""Measures one row: checks that both allocators do the same work, counts that work, and only then times it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from fusedpool.bench.counting import WorkCounter, total
from fusedpool.bench.harness import Harness, RunFailed, Spread
from fusedpool.bench.operations.allocator import Allocator, Shape, Snapshot
from fusedpool.bench.placement import LAUNCH, SYNC
from fusedpool.pools.base import Pool
from fusedpool.pools.faults import PoolFault
from fusedpool.profiles.timing import Calls, Effort, Repeated, Timing, time_trials

FULL, QUICK = Effort(seconds=0.3, turns=3), Effort(seconds=0.05, turns=1)  # for one run of a row


class Rig(NamedTuple):
    """Where the rows run, and against what."""

    device: torch.device
    backend: str
    baseline: str  # "sglang" or "plain"
    open_baseline: Callable[[Shape, torch.device], Allocator]
    effort: Effort


class Trial(Repeated):
    """One side of a row: the calls to time, a copy of its state, and the pools that it launches through."""

    def __init__(self, calls: Calls, snapshot: Callable[[], Snapshot], pools: Sequence[Pool] = ()) -> None:
        super().__init__(calls)
        self.snapshot, self.pools = snapshot, pools


class Case(NamedTuple):
    operation: str
    work: str
    setting: str  # tells the rows of one operation apart
    build: Callable[[Rig], tuple[Trial, Trial]]  # ours, then the baseline
    target: float | None = None  # the least gain, on a CPU and not against the plain baseline


@dataclass(frozen=True)
class Cost:
    """What one call costs."""

    host_us: Spread
    device_us: Spread | None  # on a GPU
    launches: int
    host_syncs: int


@dataclass(frozen=True, kw_only=True)
class Row:
    operation: str
    work: str
    setting: str
    against: str
    ours: Cost
    baseline: Cost
    gain: Spread  # the baseline's host time over ours
    target: float | None
    verdict: str | None


def compare(case: Case, rig: Rig, harness: Harness) -> Row:
    counter = WorkCounter(on_cpu=rig.device.type == "cpu")
    try:
        with counter.active():
            ours, baseline = case.build(rig)
            free_tokens = _check_first_calls(ours, baseline).get("free tokens")
            counts = {trial: count(trial, counter) for trial in (ours, baseline)}
        runs = harness.repeat(partial(_time_both, ours, baseline, rig))
        for trial in (ours, baseline):
            last = trial.snapshot()
            if free_tokens is not None and not torch.equal(last["free tokens"], free_tokens):
                raise RunFailed("the last timed call left other free tokens than the first")
    except PoolFault as fault:
        raise RunFailed(str(fault)) from fault

    def cost(trial: Trial) -> Cost:
        timings = [run[trial] for run in runs]
        device_us = [timing.device for timing in timings if timing.device]
        host_us = Spread.of(timing.host for timing in timings)
        return Cost(host_us, Spread.of(device_us) if device_us else None, *counts[trial])

    gain = Spread.of(run[baseline].host / run[ours].host for run in runs)
    target = case.target if rig.baseline != "plain" and rig.device.type == "cpu" else None
    return Row(
        operation=case.operation,
        work=case.work,
        setting=case.setting,
        against=rig.baseline,
        ours=cost(ours),
        baseline=cost(baseline),
        gain=gain,
        target=target,
        verdict=harness.judge(gain, target),
    )


def count(trial: Trial, counter: WorkCounter) -> tuple[int, int]:
    """The launches and host syncs of one untimed call."""
    call = trial.prepare()
    counter.start(trial.pools)
    trial.result = call()
    counts = counter.take()
    return total(counts, LAUNCH), total(counts, SYNC)


def _check_first_calls(ours: Trial, baseline: Trial) -> Snapshot:
    """Every allocator starts by handing out pages in order, so after one call even the ids must agree."""
    our_state, their_state = _state_after_call(ours), _state_after_call(baseline)
    if "table" in our_state and "result" not in our_state:  # A call that frees: only fusedpool clears released rows.
        their_state["table"] *= our_state["table"] != 0
    for name in our_state | their_state:
        if name not in our_state or name not in their_state or not torch.equal(our_state[name], their_state[name]):
            raise RunFailed(f"fusedpool and the baseline disagree on the {name}")
    return our_state


def _state_after_call(trial: Trial) -> dict[str, torch.Tensor]:
    trial.result = trial.prepare()()
    state = dict(trial.snapshot())
    if trial.result is not None:
        state["result"] = trial.result
    return state


def _time_both(ours: Trial, baseline: Trial, rig: Rig, first: str) -> dict[Trial, Timing]:
    order = (ours, baseline) if first == "ours" else (baseline, ours)
    return dict(zip(order, time_trials(order, rig.device, rig.effort), strict=True))
