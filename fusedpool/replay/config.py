"""What to replay a trace on, and the pool sizes that follow from it."""

import warnings
from dataclasses import dataclass

import numpy as np

from fusedpool.replay.trace import Ints, ReplayError, Trace

MAX_POOL_TOKENS = 1 << 27
MAX_TABLE_ENTRIES = 1 << 30
DEFAULT_MAX_RUNNING = 1024
# A pool of unstated size holds the largest request beside this many average ones.
AVERAGE_REQUESTS = 128


@dataclass(frozen=True, kw_only=True)
class Config:
    """The command's options. Sizes left at None are chosen from the trace."""

    model: str = "dense"
    page_size: int = 16
    full_tokens: int | None = None
    window_tokens: int | None = None
    window: int = 1024
    max_running: int | None = None
    chunk_tokens: int = 8192
    decode_reserve: bool = True
    output_ratio: float = 1.0
    draft_tokens: int = 0
    draft_accept: float = 0.7
    step_ms: float = 25.0
    token_us: float = 10.0
    device: str = "cpu"
    backend: str = "auto"
    verify: bool = False

    @property
    def windowed(self) -> bool:
        return self.model == "swa"

    def step_seconds(self, num_tokens: int) -> float:
        """The clock: how long a prefill or decode step over `num_tokens` takes."""
        return self.step_ms * 1e-3 + num_tokens * self.token_us * 1e-6


@dataclass(frozen=True, kw_only=True)
class Sizes:
    pool_tokens: dict[str, int]  # by pool name, whole pages' worth
    max_running: int  # the table's rows
    max_len: int  # and its width


def choose_sizes(trace: Trace, config: Config) -> Sizes:
    """Fill in the sizes that were not given, so that every request fits, and check all against the limits."""
    page, decode_tokens = config.page_size, config.draft_tokens + 1
    longest = trace.prompts + trace.outputs + config.draft_tokens
    pool_tokens = {"full": _pool_tokens("full", config.full_tokens, longest, page)}
    if config.windowed:
        # The whole prompt at first; later a window, which may start anywhere in a page.
        sliding = np.minimum(longest, config.window + decode_tokens + page - 1)
        peaks = np.maximum(trace.prompts + decode_tokens, sliding)
        pool_tokens["window"] = _pool_tokens("window", config.window_tokens, peaks, page)

    max_len = int(longest.max(where=longest - config.draft_tokens <= pool_tokens["full"], initial=1))
    most_rows = MAX_TABLE_ENTRIES // max_len
    max_running = min(config.max_running or min(DEFAULT_MAX_RUNNING, most_rows), len(trace))
    if max_running > most_rows:
        raise ReplayError(
            f"{max_running:,} running requests of up to {max_len:,} tokens are over the table's limit of "
            f"{MAX_TABLE_ENTRIES:,} entries; pass --max-running {most_rows} or less"
        )
    return Sizes(pool_tokens=pool_tokens, max_running=max_running, max_len=max_len)


def _pool_tokens(name: str, given: int | None, peaks: Ints, page: int) -> int:
    if given is None:
        pages = -(-peaks // page)
        wanted = min(int(pages.sum()), int(pages.max() + AVERAGE_REQUESTS * pages.mean()), MAX_POOL_TOKENS // page)
        return max(wanted, 1) * page
    if given > MAX_POOL_TOKENS:
        raise ReplayError(f"--{name}-tokens {given} is over the limit of {MAX_POOL_TOKENS:,}")
    if given < page:
        raise ReplayError(f"--{name}-tokens {given} is less than one page of {page} tokens")
    whole = given // page * page
    if whole != given:
        warnings.warn(f"--{name}-tokens {given} is not whole pages of {page} tokens; using {whole}", stacklevel=3)
    return whole
