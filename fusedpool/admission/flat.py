"""The flat charge: all that a new request asks for, and a share of what the others may still write.

This is how SGLang admits, and what admission falls back on where its forecast is in doubt.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusedpool.admission.counts import Balance, Ints, PoolShape, Refusal, Request, column

MOST_ASKED = 4096  # output tokens of one request
LEAST_SHARE = 1e-6  # A budget's `output_ratio` must be above 0, and SGLang's share need not be.
DP_ATTENTION_SCALE = 0.3  # With DP attention, SGLang multiplies --schedule-conservativeness by this.


class FlatCharge(NamedTuple):
    pools: Mapping[str, PoolShape]
    share: float
    kept_tokens: int
    next_decode_tokens: int  # of the running requests

    def refusal(self, new: Request, balances: Sequence[Balance], running: Ints, admitted: Ints) -> Refusal | None:
        others = np.concatenate([running, admitted])
        asked = np.clip(column(others, "left"), 0, MOST_ASKED)
        growth = np.where(column(others, "ignores_eos"), asked, (asked * self.share).astype(np.int64))
        unprefilled = np.maximum(column(running, "length") - column(running, "allocated"), 0)
        full, window = growth.sum() + unprefilled.sum(), np.minimum(growth, self.kept_tokens).sum()
        for name, spare, needed, chunk_tokens in balances:
            pool = self.pools[name]
            # SGLang sets nothing aside in a window pool that stands beside a full one.
            set_aside = pool.cost(full, window) if pool.full or len(self.pools) == 1 else 0
            if not pool.window:  # The balance has the next decode already. Beside windows, SGLang too keeps a margin.
                set_aside -= pool.cost(min(self.next_decode_tokens, growth.sum()), 0)
            if (excess := needed + set_aside + self._asked(name, new, chunk_tokens) - spare) > 0:
                return Refusal(name, math.ceil(excess), for_growth=True)
        return None

    def _asked(self, name: str, new: Request, chunk_tokens: int) -> int:
        """What `new` takes of a pool after its chunk, if it writes all that it asks for."""
        pool, output, kept = self.pools[name], min(new.left, MOST_ASKED), self.kept_tokens
        window = min(output, kept) if pool.full else min(new.length - new.allocated + output, kept) - chunk_tokens
        return math.ceil(float(pool.cost(output, max(window, 0))))
