"""The running requests, one array per field, so that a step is a few array operations at any batch size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedpool import Holding
from fusedpool.replay.trace import Ints


class Turn(NamedTuple):
    """What a request has to do now. Lengths count tokens from the start of its first prompt."""

    prompt_len: int = 0
    prefill_len: int = 0  # the prompt, and any output from before a retraction
    final_len: int = 0  # with all its output
    cap_len: int = 0  # with all that it asks for
    ignores_eos: bool = False


@dataclass
class Batch:
    """Requests in order of admission."""

    ids: Ints
    rows: Ints  # in the table
    lens: Ints  # held now
    starts: Ints  # pages before this token belong to the prefix cache; a multiple of the page size
    evicted: Ints  # window pages before this token are gone; a multiple of the page size
    locked: Ints  # of its window tokens, those that stand for its prompt's window; see windows.py
    over: Ints  # 1 if it had written its last token when this step began
    hits: Ints  # tokens that it found in the prefix cache
    branches: Ints  # the end of a shared prefix that it is to cache a window or a checkpoint for; or 0
    checkpoints: Ints  # where its last Mamba checkpoint was written; or 0
    prompt_lens: Ints  # from here on, the fields of its `Turn`
    prefill_lens: Ints
    final_lens: Ints
    cap_lens: Ints
    ignore_eos: Ints

    @classmethod
    def of(cls, requests: Sequence[tuple[int, Holding, Turn]]) -> "Batch":
        """From each request's id, what it holds and its turn. The other fields start at 0."""
        table = [(request, held.row, held.length, held.start, held.evicted, *turn) for request, held, turn in requests]
        columns = list(np.array(table, np.int64).reshape(-1, 5 + len(Turn._fields)).T.copy())
        return cls(*columns[:5], *np.zeros((5, len(table)), np.int64), *columns[5:])

    @property
    def num_checkpoints(self) -> int:
        """How many of the requests have a Mamba checkpoint that the prefix cache lacks."""
        return int(np.count_nonzero(self.checkpoints > self.starts))

    def holdings(self) -> dict[Any, Holding]:
        """By request."""
        fields = (field.tolist() for field in (self.ids, self.rows, self.lens, self.starts, self.evicted))
        return {
            request: Holding(row=row, length=length, start=start, evicted=evicted)
            for request, row, length, start, evicted in zip(*fields, strict=True)
        }

    def turn(self, index: int) -> Turn:
        lens = self.prompt_lens, self.prefill_lens, self.final_lens, self.cap_lens
        prompt_len, prefill_len, final_len, cap_len = (int(field[index]) for field in lens)
        return Turn(prompt_len, prefill_len, final_len, cap_len, bool(self.ignore_eos[index]))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: Any) -> "Batch":
        return Batch(*[field[which] for field in vars(self).values()])

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
