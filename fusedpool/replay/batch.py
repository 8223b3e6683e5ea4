"""The running requests, one array per field, so that a step is a few array operations at any batch size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedpool.replay.trace import Ints


@dataclass
class Batch:
    """Requests in order of admission. Lengths count tokens from the start of the prompt."""

    ids: Ints
    rows: Ints  # in the table
    lens: Ints  # held now
    prefill_lens: Ints  # held once prefill ends: the prompt, and any output from before a retraction
    final_lens: Ints  # held when the request is complete
    evicted: Ints  # window pages before this token are gone; a multiple of the page size

    @classmethod
    def start(cls, ids: list[int], rows: list[int], prefill_lens: list[int], final_lens: list[int]) -> "Batch":
        """Requests that hold nothing yet."""
        nothing = [0] * len(ids)
        return cls(*np.array([ids, rows, nothing, prefill_lens, final_lens, nothing], np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: Any) -> "Batch":
        return Batch(*(field[which] for field in vars(self).values()))

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
