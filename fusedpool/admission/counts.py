"""What admission needs to know of a server's memory, whoever allocates it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_Count = TypeVar("_Count", int, Ints)


class PoolShape(NamedTuple):
    """A pool's size, and how much of it goes to a full-attention token, a window token and a state slot."""

    capacity: int
    full: float = 0
    window: float = 0
    slot: float = 0

    def cost(self, full_tokens: Any, window_tokens: Any, num_slots: Any = 0) -> Any:
        """Of numbers, or of arrays."""
        return self.full * full_tokens + self.window * window_tokens + self.slot * num_slots


class Counts(Protocol):
    """A server's pools, as numbers."""

    page_size: int
    slots_per_request: int

    @property
    def pools(self) -> Mapping[str, PoolShape]: ...

    def spare(self, pool: str, wanted: int, /) -> int:
        """What is free or evictable now. A lower bound will do, if it is `wanted` or more."""


class Request(NamedTuple):
    """A request that runs or is about to. Lengths count tokens from the start of its prompt."""

    length: int  # once it is prefilled
    left: int  # decodes, at most
    allocated: int
    written: int = 0  # output tokens so far
    ignores_eos: bool = False
    started: int = 0  # the step at which it was admitted
    shared: int = 0  # tokens of full pages that others keep when it ends
    window_start: int = 0  # it holds the window pages from here on
    locked: int = 0  # a prefix cache keeps the window that ends here for it; or 0


Requests = Sequence[Request] | Ints  # An array has a row for each request, with the same fields.


class Balance(NamedTuple):
    pool: str
    spare: int
    needed: int  # for this pass's prefills, the newest request's among them, and for the next decode
    chunk_tokens: int  # the newest request's


class Refusal(NamedTuple):
    pool: str
    lacking: int  # how much more of it must be spare; 0 if the request only has to let a decode go first
    for_growth: bool  # Otherwise its prefill and the next decode do not fit.


def as_table(requests: Requests) -> Ints:
    return np.asarray(requests, np.int64).reshape(-1, len(Request._fields))


def column(table: Ints, field: str) -> Ints:
    return table[:, Request._fields.index(field)]


def never_fits(pools: Mapping[str, PoolShape], full_tokens: int, window_tokens: int, num_slots: int) -> str | None:
    """Why even the empty pools cannot hold so much, or None if they can."""
    for name, pool in pools.items():
        if (needed := math.ceil(pool.cost(full_tokens, window_tokens, num_slots))) > pool.capacity:
            unit = "tokens" if pool.full or pool.window else "slots"
            return f"needs {needed:,} {unit} of the {name} pool, which holds {pool.capacity:,}"
    return None


def whole_pages(num_tokens: _Count, page_size: int) -> _Count:
    """`num_tokens`, rounded up to a multiple of the page size."""
    return num_tokens if page_size == 1 else (num_tokens + (page_size - 1)) // page_size * page_size


def sliding_tokens(window: int, step_tokens: int, page_size: int) -> int:
    """The most window tokens, in whole pages, that a request holds if it evicts before each step of `step_tokens`."""
    return whole_pages(page_size - 1 + window + step_tokens, page_size)
