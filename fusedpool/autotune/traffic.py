"""Finds the sizes of call that some traffic makes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusedpool.autotune.workloads import MAX_SIZE
from fusedpool.kernels import ops
from fusedpool.runtime.backends import load_kernel
from fusedpool.runtime.device import Device
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import default_buckets

_QUANTILES = (0.05, 0.5, 0.95, 1.0)
# Operations that a server may use in place of one that a replay calls, for calls of the same size.
_STANDS_IN_FOR = {"alloc": "extend", "append": "extend", "free_segments": "release", "evict_segments": "evict"}


class Traffic:
    """Pass `backend` to pools on the host, run them, and then ask for `sizes`."""

    def __init__(self) -> None:
        self.calls: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by operation, then by work

    def backend(self, device: Device, operations: Iterable[str]) -> Launcher:
        calls = self.calls

        class Recording(Launcher):
            def launch(self, op: ops.Operation, weights: ops.Weights, args: tuple[Any, ...]) -> None:
                calls[op.name][op.size(weights, *args)] += 1
                if op is ops.step:  # A server may make the step's three calls separately.
                    call, _, _, _, table, released, evicted, decoded, out, _ = args
                    parts = {ops.release: (released,), ops.evict: (evicted,), ops.decode: (decoded, out)}
                    for part, own in parts.items():
                        if size := part.size(weights, call, table, *own):
                            calls[part.name][size] += 1
                super().launch(op, weights, args)

        return Recording("cpu", device, {name: default_buckets("cpu", name) for name in operations}, load_kernel)

    def sizes(self) -> dict[str, tuple[int, ...]]:
        """For each operation that was called: small, usual, large and largest calls, as the nearest powers of two."""
        sizes = {operation: _typical(counts) for operation, counts in self.calls.items()}
        return {name: sizes[other] for name, other in _STANDS_IN_FOR.items() if other in sizes} | sizes


def _typical(counts: Counter[int]) -> tuple[int, ...]:
    works = np.quantile(list(counts.elements()), _QUANTILES, method="inverted_cdf")
    return tuple(sorted({min(1 << round(math.log2(max(work, 1))), MAX_SIZE) for work in works}))
