"""Launches an operation by the setting that was tuned for its size: in one block, or in one launch for each phase."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fusedpool.kernels.layout import MAX_BLOCKS, cdiv
from fusedpool.kernels.ops import STATELESS, Operation, Weights
from fusedpool.runtime.device import Device, Kernel
from fusedpool.tuning.settings import Bucket, Setting

# `backends.load_kernel`: for Triton, that is `triton_compiler.load`, which compiles `kernels/triton/OPERATION.py`.
Load = Callable[[Device, str, Setting], Kernel]


class Launcher:
    def __init__(self, name: str, device: Device, buckets: Mapping[str, Sequence[Bucket]], load: Load) -> None:
        self.name, self.device, self._load = name, device, load
        self.tuning = "default"  # or the tuned tables that the buckets came from
        self.launches = 0
        # Work that must not stop half way. Each piece may be done twice, so after a Ctrl-C `finish` can take it up.
        self.unfinished: list[Callable[[], None]] = []
        self._kernels: dict[str, list[tuple[int, int, Kernel]]] = {}
        self._at_any_size: dict[str, Kernel | None] = {}  # where one kernel in one block serves them all
        for operation in buckets:
            self.use(operation, buckets[operation])

    def use(self, operation: str, buckets: Sequence[Bucket]) -> None:
        """Load these buckets' kernels, and launch `operation` by them from now on."""
        self._kernels[operation] = [
            (b.max_work, b.setting.spread * b.setting.block, self._load(self.device, operation, b.setting))
            for b in buckets
        ]
        (_, spreads, kernel), *others = self._kernels[operation]
        self._at_any_size[operation] = None if spreads or others else kernel

    def launch(self, op: Operation, weights: Weights, args: tuple[Any, ...]) -> None:
        """`args` are those that `op` declares."""
        kernel, blocks = self._at_any_size[op.name], 1
        if kernel is None:
            kernel, blocks = self.choose(op, op.size(weights, *args))
        if blocks == 1 or op.phases <= STATELESS:
            kernel(blocks if op.phases else 1, args)
            self.launches += 1
        else:
            (_, *call), *rest = args
            self.unfinished = [partial(kernel, blocks, ((phase + 1, *call), *rest)) for phase in range(op.phases)]
            self.launches += op.phases
            self.finish()

    def finish(self) -> None:
        while self.unfinished:
            self.unfinished[0]()
            del self.unfinished[0]

    def spreads(self, op: Operation, size: int) -> bool:
        """Whether this much work takes several blocks."""
        return self._at_any_size[op.name] is None and self.choose(op, size)[1] > 1

    def choose(self, op: Operation, size: int) -> tuple[Kernel, int]:
        """The kernel for this much work, and its blocks."""
        for max_work, work_per_block, kernel in self._kernels[op.name]:
            if size <= max_work:
                return kernel, min(cdiv(size, work_per_block), MAX_BLOCKS) if work_per_block else 1
        raise AssertionError(f"the last bucket of {op.name} must take any size")
