"""What a workload asks of an allocator: fusedpool, stock SGLang or the plain baseline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from fusedpool.pools.base import Pool
from fusedpool.profiles.timing import Call

POOL_TOKENS = 1 << 20
LIVE_REQUESTS = 256
LIVE_TOKENS = 1024
MAX_LEN = 2048

Snapshot: TypeAlias = Mapping[str, torch.Tensor]  # the state that both sides of a row must agree on, by name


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
        window = " window" if self.windowed else ""
        size = "" if self.num_tokens == POOL_TOKENS else f" {self.num_tokens >> 20}M"
        return f"page {self.page_size}{window}{size}"


class Ranges(NamedTuple):
    """Positions `starts` up to `ends` of table rows."""

    rows: list[int]
    starts: list[int]
    ends: list[int]


class Column(NamedTuple):
    """One integer for each request of a batch. A scheduler keeps a copy on the host and one on the device."""

    host: torch.Tensor
    device: torch.Tensor


class Allocator(ABC):
    """An allocator and its request table. An operation's method only binds its arguments, and returns the call."""

    pools: Sequence[Pool] = ()  # fusedpool's, whose launches torch does not see

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.table = torch.zeros(LIVE_REQUESTS, MAX_LEN, dtype=torch.int32, device=device)

    def column(self, values: list[int]) -> Column:
        host = torch.tensor(values, dtype=torch.int64)
        return Column(host, host.to(self.device, copy=True))

    def snapshot(self) -> Snapshot:
        for pool in self.pools:
            pool.audit()
        state = {"free tokens": torch.tensor(self.available()), "table": self.table.clone()}
        if self.shape.windowed:
            state["window slots"] = self.translate(self.table.flatten())()
        return state

    def settle(self) -> None:
        """Let the host learn what a free returned, as a server's ticks would."""
        for pool in self.pools:
            pool.settle()

    @abstractmethod
    def available(self) -> list[int]:
        """Free tokens on the full side, then on the window side if there is one."""

    @abstractmethod
    def restore_window(self, slots: torch.Tensor) -> None:
        """Give whole pages of evicted `slots` new window pages. This undoes an eviction, and is never timed."""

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
