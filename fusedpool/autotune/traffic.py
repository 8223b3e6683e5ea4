"""Finds the sizes of call that some traffic makes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from fusedpool.autotune.workloads import MAX_SIZE
from fusedpool.kernels.state import View
from fusedpool.runtime.backends import load_kernel
from fusedpool.runtime.checks import Step
from fusedpool.runtime.device import Device, Launch
from fusedpool.runtime.launcher import Launcher, reclaiming
from fusedpool.tuning.settings import default_tuning

_QUANTILES = (0.05, 0.5, 0.95, 1.0)
# Operations that a server may use in place of one that a replay calls, for calls of the same size.
_STANDS_IN_FOR = {"alloc": "extend", "append": "extend", "free_segments": "release"}


class Traffic:
    """Pass `backend` to pools on the host, run them, and then ask for `sizes`."""

    def __init__(self) -> None:
        self.calls: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by operation, then by work

    def backend(self, device: Device, operations: Iterable[str]) -> Launcher:
        calls = self.calls

        class Recording(Launcher):
            def _choose(self, operation: str, work: int) -> tuple[Launch, int]:
                calls[operation][work] += 1
                return super()._choose(operation, work)

            def step(
                self, view: View, stamp: int, table: torch.Tensor, step: Step, out: torch.Tensor, peers: torch.Tensor
            ) -> None:
                """A server may make a step's three calls apart."""
                works = reclaiming(view, step.released_pages), reclaiming(view, step.evicted_pages), step.num_rows
                for operation, work in zip(("release", "evict", "decode"), works, strict=True):
                    if work:
                        calls[operation][work] += 1
                super().step(view, stamp, table, step, out, peers)

        return Recording("cpu", device, default_tuning("cpu", operations), load_kernel)

    def sizes(self) -> dict[str, tuple[int, ...]]:
        """For each operation that was called: small, usual, large and largest calls, as the nearest powers of two."""
        sizes = {operation: _typical(counts) for operation, counts in self.calls.items()}
        return {name: sizes[other] for name, other in _STANDS_IN_FOR.items() if other in sizes} | sizes


def _typical(counts: Counter[int]) -> tuple[int, ...]:
    wanted, sizes, seen = [share * counts.total() for share in _QUANTILES], set(), 0
    for work, count in sorted(counts.items()):
        if any(seen < rank <= seen + count for rank in wanted):
            sizes.add(min(1 << round(math.log2(max(work, 1))), MAX_SIZE))
        seen += count
    return tuple(sorted(sizes))
