"""Times trials in turns, so that a change in the machine's speed falls on all of them alike."""

import gc
import math
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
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


class Effort(NamedTuple):
    """How long to measure. Turns go on until both the time and the count are reached."""

    seconds: float
    turns: int


class Timing(NamedTuple):
    """Median microseconds for one call."""

    host: float
    device: float  # 0 on the host, where the kernel's time is part of the call's
    noise: float  # how far the total may be off, at about 95% confidence

    @property
    def total(self) -> float:
        return self.host + self.device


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
    return list(map(summarise, host, gpu))


def summarise(host: Sequence[float], device: Sequence[float]) -> Timing:
    noise = math.hypot(*(_notch(samples) for samples in (host, device) if samples))
    return Timing(statistics.median(host), statistics.median(device) if device else 0, noise)


def _notch(samples: Sequence[float]) -> float:
    """How far the median may be off, as a box plot draws it."""
    p25, _, p75 = statistics.quantiles(samples, n=4, method="inclusive")
    return 1.57 * (p75 - p25) / math.sqrt(len(samples))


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
    collecting, threads = gc.isenabled(), torch.get_num_threads()
    gc.disable()
    torch.set_num_threads(1)  # After setting a trial up, torch's other threads would spin through the timed call.
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if collecting:
            gc.enable()
