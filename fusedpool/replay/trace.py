"""A trace: when each request arrives, and how long its prompt and output are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

MAX_REQUESTS = 50_000_000
MAX_TOKENS = 1 << 24  # of one prompt, or one output
BLOCK_TOKENS = 512  # prompt tokens that one of Mooncake's hash ids stands for


class ReplayError(ValueError):
    """A trace or a setting that cannot be replayed. The message is one line, written for the user."""


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival. A request's id is its index."""

    name: str
    arrivals: NDArray[np.float64]  # seconds after the first
    prompts: Ints
    outputs: Ints
    prefixes: Sequence[Ints] | None = None  # per request, an id for the prompt up to the end of each whole block
    block_tokens: int = BLOCK_TOKENS
    caps: Ints | None = None  # each request's max_new_tokens, or 0 where the log gives none

    def __len__(self) -> int:
        return len(self.arrivals)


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
