"""What a workload asks of an allocator, be it fusedpool, stock SGLang or the plain baseline."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusedpool.bench.trial import Counts, Snapshot
from fusedpool.profiles.timing import Call

POOL_TOKENS = 1 << 20
LIVE_REQUESTS = 256
LIVE_TOKENS = 1024
MAX_LEN = 2048


@dataclass(frozen=True)
class Shape:
    page_size: int
    windowed: bool = False
    num_tokens: int = POOL_TOKENS  # on each side of a window pool

    @property
    def num_pages(self) -> int:
        return self.num_tokens // self.page_size

    @property
    def label(self) -> str:
        size = "" if self.num_tokens == POOL_TOKENS else f" {self.num_tokens >> 20}M"
        return f"page {self.page_size}{' window' * self.windowed}{size}"


class Ranges(NamedTuple):
    """Positions `starts` up to `ends` of table rows."""

    rows: list[int]
    starts: list[int]
    ends: list[int]


class Column(NamedTuple):
    """Integers as a scheduler holds them for its batch."""

    host: torch.Tensor
    device: torch.Tensor


class Allocator(ABC):
    """An allocator and its table. Each verb only binds its arguments: the call that it returns does the work."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.table = torch.zeros(LIVE_REQUESTS, MAX_LEN, dtype=torch.int32, device=device)
        self.host_tensors: list[torch.Tensor] = []

    def column(self, values: list[int]) -> Column:
        host = torch.tensor(values, dtype=torch.int64)
        self.host_tensors.append(host)
        return Column(host, host.to(self.device, copy=True))

    def snapshot(self) -> Snapshot:
        self.audit()
        state = {"free tokens": torch.tensor(self.available()), "table": self.table.clone()}
        if self.shape.windowed:
            state["window slots"] = self.translate(self.table.flatten())()
        return state

    def watch(self, counts: Counts) -> AbstractContextManager[None]:
        """Add the launches and syncs that go around PyTorch's dispatcher."""
        return nullcontext()

    def audit(self) -> None:  # noqa: B027 - only fusedpool has one
        """Raise if an invariant fails."""

    def settle(self) -> None:  # noqa: B027 - only fusedpool has a ledger
        """Let the host learn what a free returned, as a server's ticks would."""

    def release_alone(self, row: int, end: int) -> Call:
        """Free one whole row, outside any batch."""
        return self.release(Ranges([row], [0], [end]))

    def state_allocator(self, num_slots: int) -> Any:
        """A baseline's free list of state slots, with `alloc`, `free` and `available_size`."""
        raise NotImplementedError(f"{type(self).__name__} is no baseline")

    def bytes_per_page(self) -> float | None:
        return None

    @abstractmethod
    def available(self) -> list[int]:
        """Free tokens after an audit: on the full side, then on the window side if there is one."""

    @abstractmethod
    def restore_window(self, slots: torch.Tensor) -> None:
        """Give whole pages of evicted `slots` new window peers. Never timed."""

    @abstractmethod
    def alloc(self, num_tokens: int) -> Call: ...

    @abstractmethod
    def extend(self, ranges: Ranges) -> Call: ...

    @abstractmethod
    def decode(self, ranges: Ranges) -> Call: ...

    @abstractmethod
    def release(self, ranges: Ranges) -> Call: ...

    @abstractmethod
    def free_segments(self, segments: list[torch.Tensor]) -> Call: ...

    @abstractmethod
    def free(self, slots: torch.Tensor) -> Call: ...

    @abstractmethod
    def evict(self, ranges: Ranges) -> Call: ...

    @abstractmethod
    def free_window(self, slots: torch.Tensor) -> Call: ...

    @abstractmethod
    def translate(self, slots: torch.Tensor) -> Call: ...
