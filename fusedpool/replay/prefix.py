"""What the prefix cache holds."""

from dataclasses import dataclass

import torch

from fusedpool import Holding
from fusedpool.replay.batch import Batch, Turn


@dataclass(eq=False)
class Piece:
    """A prefix's pages, or its checkpoint: on the device, on the host, or gone."""

    size: int  # on the host, in tokens' worth
    slots: torch.Tensor | None
    saved: list[torch.Tensor] | None = None  # the host's copy, which is empty without --verify


@dataclass(eq=False)
class Prefix:
    """A prompt up to `end`. It holds the tokens from its parent's end on, and the state at its own."""

    key: int
    parent: "Prefix | None"
    writer: int  # the request whose markers it carries
    start: int
    tail: int  # window pages before this token are gone
    end: int
    pages: Piece
    state: Piece | None
    users: int = 0  # requests that run on it, or on a longer prefix

    def chain(self) -> list["Prefix"]:
        """Itself, then each shorter prefix that it builds on."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain

    def at(self, row: int) -> Batch:
        """Its own tokens, as if a request held them in `row`."""
        holding = Holding(row=row, length=self.end, start=self.start, evicted=self.tail)
        return Batch.of([(self.writer, holding, Turn())])
