"""One allocator in one row: all that timing, counting and checking need to know about it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusedpool.profiles.timing import Calls, Repeated

Snapshot: TypeAlias = Mapping[str, torch.Tensor]


@dataclass
class Counts:
    launches: int = 0
    host_syncs: int = 0


class Trial(Repeated):
    def __init__(
        self,
        calls: Calls,
        *,
        snapshot: Callable[[], Snapshot],
        watch: Callable[[Counts], AbstractContextManager[None]] = lambda counts: nullcontext(),
        host_tensors: Callable[[], list[torch.Tensor]] = list,
        bytes_per_page: float | None = None,
    ) -> None:
        super().__init__(calls)
        self.snapshot = snapshot  # audits the state, and copies what both allocators must agree on
        self.watch = watch  # adds the launches and syncs that go around PyTorch's dispatcher
        self.host_tensors = host_tensors  # arguments that stay on the host when the pool is on a GPU
        self.bytes_per_page = bytes_per_page
