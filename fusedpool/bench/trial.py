"""One side of one row: all that timing, counting and checking need to know about it."""

from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Call: TypeAlias = Callable[[], Any]
# Yields a call to measure, is sent its result, puts the state back, and yields the next one, for ever.
Calls: TypeAlias = Generator[Call, Any, None]
Snapshot: TypeAlias = Mapping[str, torch.Tensor]


@dataclass
class Counts:
    launches: int = 0
    host_syncs: int = 0


class Trial:
    def __init__(
        self,
        calls: Calls,
        *,
        snapshot: Callable[[], Snapshot],
        watch: Callable[[Counts], AbstractContextManager[None]] = lambda counts: nullcontext(),
        host_tensors: Callable[[], list[torch.Tensor]] = list,
        bytes_per_page: float | None = None,
    ) -> None:
        self._calls = calls
        self.snapshot = snapshot  # audits the state, and copies what both sides must agree on
        self.watch = watch  # adds the launches and syncs that go around PyTorch's dispatcher
        self.host_tensors = host_tensors  # arguments that stay on the host when the pool is on a GPU
        self.bytes_per_page = bytes_per_page
        self.result: Any = None

    def prepare(self) -> Call:
        """Undo the last call, whose value the caller has put in `result`, and give the next one."""
        result, self.result = self.result, None
        return self._calls.send(result)
