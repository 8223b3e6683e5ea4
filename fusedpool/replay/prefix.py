"""The nodes of the prefix cache's tree."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from fusedpool import Holding
from fusedpool.replay.batch import Batch, Turn
from fusedpool.replay.trace import Ints


@dataclass(eq=False)
class Piece:
    """A prefix's pages, or its Mamba checkpoint, on the device or on the host."""

    writer: int  # the request whose markers it carries
    slots: torch.Tensor | None  # None while it is on the host
    saved: list[torch.Tensor] = field(default_factory=list)  # the host's copy of its markers, with --verify


@dataclass(eq=False)
class Prefix:
    """The first `end` tokens of a request. The node holds the tokens from `start`, where its parent ends."""

    parent: "Prefix | None"
    name: Hashable  # among its parent's children
    keys: Ints  # of a request that begins with it
    start: int
    window_start: int  # window pages before this token are gone
    end: int
    pages: Piece
    state: Piece | None = None  # the checkpoint at `end`
    children: dict[Hashable, "Prefix"] = field(default_factory=dict)
    # The requests that keep its pages, its window pages and its checkpoint from being evicted.
    users: set[int] = field(default_factory=set)
    window_users: set[int] = field(default_factory=set)
    state_users: set[int] = field(default_factory=set)

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def num_window_tokens(self) -> int:
        return self.end - self.window_start

    def chain(self) -> list["Prefix"]:
        """Itself, then each shorter prefix that it builds on. The tree's root is left out."""
        chain, prefix = [], self
        while prefix.parent:
            chain.append(prefix)
            prefix = prefix.parent
        return chain

    def has_window(self, window: int) -> bool:
        """Whether all the window pages are there that the next token attends to."""
        first = self.end - window
        return all(link.window_start <= max(first, link.start) for link in self.chain() if link.end > first)

    def split(self, position: int, name: Hashable) -> "Prefix":
        """Give the tokens before `position` to a new parent, which is returned. `name` is this node's name under it."""
        assert self.parent
        pages, window_start = self.pages, min(self.window_start, position)
        counts = position - self.start, position - window_start  # of full slots, and of window slots
        front = Piece(pages.writer, None, [side[:count] for side, count in zip(pages.saved, counts, strict=False)])
        pages.saved = [side[count:] for side, count in zip(pages.saved, counts, strict=False)]
        if pages.slots is not None:
            front.slots, pages.slots = pages.slots[: counts[0]], pages.slots[counts[0] :]
        parent = replace(self, window_start=window_start, end=position, pages=front, state=None, state_users=set())
        parent.children, parent.users = {name: self}, set(self.users)
        parent.window_users = set(self.window_users) if window_start < position else set()
        self.parent.children[self.name] = parent
        self.parent, self.name, self.start, self.window_start = parent, name, position, max(self.window_start, position)
        return parent

    def at(self, row: int) -> Batch:
        """Its own tokens, as if a request held them in `row`."""
        holding = Holding(row=row, length=self.end, start=self.start, evicted=self.window_start)
        return Batch.of([(self.pages.writer, holding, Turn())])
