"""Times trials in turns, so that a change in the machine's speed falls on all of them alike."""

import gc
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeAlias

import torch

Call: TypeAlias = Callable[[], Any]
# Yields a call to measure, is sent its result, puts the state back, and yields the next one, for ever.
Calls: TypeAlias = Generator[Call, Any, None]

CALLS_PER_TURN = 5  # after one that is not timed, which brings this trial back into the caches
_STALL_CYCLES_PER_US = 6000  # twice the host's time, on a GPU clocked at 3 GHz


class Repeated:
    """A trial: a call that can be made again and again from the same state."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.result: Any = None

    def prepare(self) -> Call:
        """Undo the last call, whose value the caller has put in `result`, and give the next one."""
        result, self.result = self.result, None
        return self._calls.send(result)


@dataclass(frozen=True)
class Effort:
    """How long to measure. Turns go on until both the time and the count are reached."""

    seconds: float
    turns: int


@dataclass(frozen=True)
class Time:
    """Microseconds for one call."""

    median: float
    p25: float
    p75: float
    samples: int


class Timing(NamedTuple):
    host: Time
    device: Time | None  # on a GPU


def summarise(samples: Sequence[float]) -> Time:
    p25, median, p75 = statistics.quantiles(samples, n=4, method="inclusive")
    return Time(median, p25, p75, len(samples))


def time_trials(trials: Sequence[Repeated], device: torch.device, effort: Effort) -> list[Timing]:
    on_gpu = device.type != "cpu"
    host: list[list[float]] = [[] for _ in trials]
    gpu: list[list[float]] = [[] for _ in trials]
    order = list(range(len(trials)))
    turns, deadline = 0, perf_counter_ns() + effort.seconds * 1e9
    with _undisturbed():
        while turns < effort.turns or perf_counter_ns() < deadline:
            for index in order:
                _, *times = (_host_us(trials[index], on_gpu) for _ in range(1 + CALLS_PER_TURN))
                host[index] += times
                if on_gpu:
                    gpu[index] += (_device_us(trials[index], statistics.median(times)) for _ in range(CALLS_PER_TURN))
            order.reverse()
            turns += 1
    return [Timing(summarise(h), summarise(g) if on_gpu else None) for h, g in zip(host, gpu, strict=True)]


def _host_us(trial: Repeated, on_gpu: bool) -> float:
    """Until the call returns. A GPU starts idle, and is waited for only if the call itself waits."""
    call = trial.prepare()
    if on_gpu:
        torch.cuda.synchronize()
    began = perf_counter_ns()
    result = call()
    ended = perf_counter_ns()
    trial.result = result
    return (ended - began) / 1e3


def _device_us(trial: Repeated, host_us: float) -> float:
    call = trial.prepare()
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The stream stalls while the host queues the call. Otherwise the events would time the gaps between launches.
    torch.cuda._sleep(int((host_us + 100) * _STALL_CYCLES_PER_US))
    began.record()
    trial.result = call()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) * 1e3


@contextmanager
def _undisturbed() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
