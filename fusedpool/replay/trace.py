"""A trace: when each request arrives, and how long its prompt and output are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

MAX_REQUESTS = 50_000_000
MAX_TOKENS = 1 << 24  # of one prompt, or one output
BLOCK_TOKENS = 512  # prompt tokens that one of Mooncake's hash ids stands for
NO_LIMIT = -1  # the cap of a request that sets no limit on its output


class ReplayError(ValueError):
    """A trace or a setting that cannot be replayed. The message is one line, written for the user."""


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival. A request's id is its index. A field that the log lacks is None."""

    name: str
    arrivals: NDArray[np.float64]  # seconds after the first request
    prompts: Ints
    outputs: Ints
    # Each request's keys: one for each whole block of its prompt, and of its output if a later prompt repeats that.
    # A key stands for its block and all the tokens before, so requests with the same key share that whole prefix.
    prefixes: Sequence[Ints] | None = None
    block_tokens: int = BLOCK_TOKENS
    caps: Ints | None = None  # each request's max_new_tokens, or NO_LIMIT, or 0 where the log does not tell
    unknown_caps: Bools | None = None  # the requests whose limit the log hides or does not record, if there are any
    # A conversation's next turn is sent `delays` seconds after the answer that it follows, and not before `arrivals`.
    follows: Ints | None = None  # the id of the turn before, or -1
    delays: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.arrivals)

    def take(self, ids: Ints) -> "Trace":
        """A trace of just these requests, in this order, with times counted from the first of them."""
        new_ids = np.full(len(self) + 1, -1)  # The extra entry maps -1 to -1.
        new_ids[ids] = np.arange(len(ids))
        return replace(
            self,
            arrivals=self.arrivals[ids] - self.arrivals[ids[0]],
            prompts=self.prompts[ids],
            outputs=self.outputs[ids],
            prefixes=None if self.prefixes is None else [self.prefixes[request] for request in ids.tolist()],
            caps=None if self.caps is None else self.caps[ids],
            unknown_caps=None if self.unknown_caps is None else self.unknown_caps[ids],
            follows=None if self.follows is None else new_ids[self.follows[ids]],
            delays=None if self.delays is None else self.delays[ids],
        )


def burst(shape: str, *, limit: int | None = None) -> Trace:
    """Equal requests that all arrive at once, from `REQUESTSxPROMPTxOUTPUT`."""
    match = re.fullmatch(r"\s*(\d{1,18})\s*x\s*(\d{1,18})\s*x\s*(\d{1,18})\s*", shape, re.IGNORECASE)
    if match is None:
        raise ReplayError(f"--burst takes requests x prompt tokens x output tokens, like 256x4096x3072, not {shape!r}")
    count, prompt, output = map(int, match.groups())
    if not 1 <= count <= MAX_REQUESTS:
        raise ReplayError(f"--burst takes 1 to {MAX_REQUESTS:,} requests, not {count:,}")
    if not 1 <= prompt <= MAX_TOKENS or output > MAX_TOKENS:
        raise ReplayError(f"--burst takes prompts from 1, and outputs from 0, to {MAX_TOKENS:,} tokens, not {shape!r}")
    name = f"burst {count}x{prompt}x{output}"
    count = count if limit is None else min(count, limit)
    return Trace(name, np.zeros(count), np.full(count, prompt, np.int64), np.full(count, output, np.int64))
