"""Counts the work that code sends to a GPU, or would send if it had one: launches, copies and host syncs."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fusedpool.bench.placement import LAUNCH, SYNC, Operators, Transfers
from fusedpool.pools.base import Core, Pool

_PLUMBING = ("torch.", "fusedpool.bench", "fusedpool.runtime")  # Work is put down to the caller of these modules.


class WorkCounter:
    """Adds up three sources: torch's operators, Triton's kernels and the pools' own statistics.

    On a CPU, tensors must be made while the counter is active, so that it knows which of them stand for device memory.
    """

    def __init__(self, *, on_cpu: bool, paused: Callable[[], bool] = lambda: False) -> None:
        self._on_cpu, self._paused = on_cpu, paused
        self._counts: Counter[tuple[str, str]] = Counter()
        self._pools: Sequence[Pool] = ()
        self._pool_totals: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        kernels = nullcontext() if self._on_cpu else self.watch_triton()
        with Operators(self._note), Transfers(self._note, on_cpu=self._on_cpu), kernels:
            yield

    def watch_triton(self) -> AbstractContextManager[object]:
        from triton.runtime.jit import KernelInterface

        with_grid = KernelInterface.__getitem__

        def counted(kernel: Any, grid: Any) -> Any:
            if not kernel.fn.__module__.startswith("fusedpool."):  # The pools count their own kernels.
                self.note_kernel(kernel.fn.__name__)
            return with_grid(kernel, grid)

        return patch.object(KernelInterface, "__getitem__", counted)

    def note_kernel(self, name: str) -> None:
        self._counts[LAUNCH, name] += 1

    def start(self, pools: Sequence[Pool]) -> None:
        """Count from zero, and include what `pools` launch and wait for."""
        self._pools = pools
        self.take()

    def take(self) -> Counter[tuple[str, str]]:
        """What was counted since the last call, by the kind of work and the kernel or line that caused it."""
        totals: Counter[tuple[str, str]] = Counter()
        for pool in self._pools:
            stats = pool.stats()
            totals[LAUNCH, "fusedpool's pools"] += stats.launches
            totals[SYNC, "fusedpool's pools"] += stats.host_syncs
        counts = self._counts + (totals - self._pool_totals)
        self._counts, self._pool_totals = Counter(), totals
        return counts

    def _note(self, work: str, operator: str) -> None:
        if self._paused():
            return
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals["__name__"].startswith(_PLUMBING):
            frame = frame.f_back
        code = frame.f_code
        if not (work == SYNC and code is Core.fetch.__code__):  # That sync is in the pool's statistics.
            self._counts[work, f"{operator} at {Path(code.co_filename).name}:{frame.f_lineno} {code.co_name}"] += 1


def total(counts: Counter[tuple[str, str]], work: str) -> int:
    """One kind of work, from all sources."""
    return sum(count for (kind, _), count in counts.items() if kind == work)
