"""The Python cost of the GPU path, on a CPU, with the launch, the copy and the CUDA runtime stubbed out."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter_ns
from unittest.mock import patch

import numpy as np
import torch

from fusedpool.bench import fake_cuda
from fusedpool.bench.harness import Harness, Spread
from fusedpool.pools.state import StatePool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime import device as devices
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import default_buckets

TARGET_US = 15
ROUNDS = 2000
BATCH = 256
_PAGE = 16
_FINISHED = 8


@dataclass(frozen=True, kw_only=True)
class PythonCost:
    operation: str
    host_us: Spread
    verdict: str | None


def _no_launches(device: devices.Device, operations: Iterable[str]) -> Launcher:
    assert isinstance(device, devices.GpuDevice)
    launch = device.on_current_stream(lambda blocks, args, stream: None)
    return Launcher("stub", device, {op: default_buckets("triton", op) for op in operations}, lambda *_: launch)


def _round(pool: WindowPool, states: StatePool) -> list[tuple[str, Callable[[], object]]]:
    """Calls that leave the ledgers as they found them. One with no name only prepares the next."""
    table, slots = torch.zeros(BATCH + _FINISHED, 4 * _PAGE, dtype=torch.int32), torch.arange(BATCH)
    rows, zeros = np.random.default_rng(0).permutation(BATCH), np.zeros(BATCH, np.int64)
    old, new, newer = zeros + _PAGE - 1, zeros + _PAGE, zeros + _PAGE + 1
    # In the step, some other requests finish, and one in a page's worth gives up a window page.
    others, gone = BATCH + np.arange(_FINISHED), new * (np.arange(BATCH) < BATCH // _PAGE)
    finished = others, zeros[:_FINISHED], new[:_FINISHED], zeros[:_FINISHED]
    leaving = rows[gone > 0], zeros[gone > 0], new[gone > 0]
    return [
        ("extend", lambda: pool.extend(table, rows, zeros, old)),
        ("decode", lambda: pool.decode(table, rows, new)),
        ("", lambda: pool.extend(table, *finished[:3])),
        ("step", lambda: pool.step(table, rows, newer, release=finished, evict=leaving)),
        ("translate", lambda: pool.translate(slots)),
        ("evict", lambda: pool.evict(table, rows, gone, new)),
        ("release", lambda: pool.release(table, rows, zeros, newer, evicted=new)),
        ("free", lambda: pool.free(slots)),
        ("acquire", lambda: states.acquire(rows)),
        ("track", lambda: states.track(rows)),
        ("commit", lambda: states.commit(rows)),
        ("release_states", lambda: states.release(rows)),
    ]


def measure(rounds: int, harness: Harness) -> list[PythonCost]:
    with ExitStack() as stack:
        fake_cuda.install(lambda *replacement: stack.enter_context(patch.object(*replacement, create=True)))
        pages_gpu, states_gpu = (devices.GpuDevice(torch.device("cpu")) for _ in range(2))
        pool = WindowPool(4 * BATCH, 4 * BATCH, _PAGE, device=pages_gpu, backend=_no_launches)
        calls = _round(pool, StatePool(3 * BATCH, BATCH, policy="lazy", device=states_gpu, backend=_no_launches))
        runs = harness.repeat(lambda first: _median_us(calls, rounds))
    costs = []
    for operation in filter(None, runs[0]):
        times = [run[operation] for run in runs]
        verdict = harness.judge(Spread.of(TARGET_US / time for time in times), 1)
        costs.append(PythonCost(operation=operation, host_us=Spread.of(times), verdict=verdict))
    return costs


def table(costs: list[PythonCost]) -> Iterator[list[str]]:
    yield [f"{BATCH} requests, as arrays", "us", f"under {TARGET_US} us"]
    for cost in costs:
        yield [cost.operation, f"{cost.host_us.median:.1f}", str(cost.verdict)]


def _median_us(calls: list[tuple[str, Callable[[], object]]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[int]] = {operation: [] for operation, _ in calls}
    for _ in range(rounds):
        for operation, call in calls:
            began = perf_counter_ns()
            call()
            samples[operation].append(perf_counter_ns() - began)
    return {operation: statistics.median(times) / 1e3 for operation, times in samples.items()}
