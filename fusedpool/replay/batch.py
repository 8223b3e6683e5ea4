"""The running requests, one array per field, so that a step is a few array operations at any batch size."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedpool import Holding
from fusedpool.replay.trace import Ints


@dataclass
class Batch:
    """Requests in order of admission. Lengths count tokens from the start of the prompt."""

    ids: Ints
    rows: Ints  # in the table
    lens: Ints  # held now
    starts: Ints  # pages before this token belong to the prefix cache; a multiple of the page size
    prefill_lens: Ints  # held once prefill ends: the prompt, and any output from before a retraction
    final_lens: Ints  # held when the turn is complete
    evicted: Ints  # window pages before this token are gone; a multiple of the page size

    @classmethod
    def of(cls, requests: Sequence[tuple[int, Holding, int, int]]) -> "Batch":
        """From each one's id, what it holds, and its lengths at the end of prefill and of the turn."""
        fields = [
            (request, held.row, held.length, held.start, prefill_len, final_len, held.evicted)
            for request, held, prefill_len, final_len in requests
        ]
        return cls(*np.array(fields, np.int64).reshape(-1, 7).T.copy())

    def holdings(self) -> dict[Hashable, Holding]:
        """By request."""
        fields = (field.tolist() for field in (self.ids, self.rows, self.lens, self.starts, self.evicted))
        return {
            request: Holding(row=row, length=length, start=start, evicted=evicted)
            for request, row, length, start, evicted in zip(*fields, strict=True)
        }

    def growing(self) -> Ints:
        """Rows for the decode reserve. A trace gives each request's end, as `ignore_eos` does."""
        lens, none = np.maximum(self.lens, self.prefill_lens), np.zeros_like(self.lens)
        return np.stack([self.evicted, lens, lens, none, none, self.final_lens - lens, none + 1], axis=1)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: Any) -> "Batch":
        return Batch(*(field[which] for field in vars(self).values()))

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
