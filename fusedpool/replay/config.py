"""What to replay a trace on, and the pool sizes that follow from it."""

import warnings
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fusedpool.pools.state import Policy
from fusedpool.replay.trace import Ints, ReplayError, Trace
from fusedpool.runtime.backends import BackendChoice

MAX_POOL_TOKENS = 1 << 27
MAX_STATE_SLOTS = 1 << 20
MAX_TABLE_ENTRIES = 1 << 30
DEFAULT_MAX_RUNNING = 1024
# A pool of unstated size holds the largest request beside this many average ones.
AVERAGE_REQUESTS = 128

_Tokens = TypeVar("_Tokens", int, Ints)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The command's options. Sizes left at None are chosen from the trace."""

    model: str = "dense"
    page_size: int = 16
    full_tokens: int | None = None
    window_tokens: int | None = None
    window: int = 1024
    state_slots: int | None = None
    state_tokens: int = 1024
    policy: Policy = "lazy"
    unified: bool = False
    prefix_cache: bool | None = None
    host_tokens: int = 0
    turns: int = 1
    think_ms: float = 5000.0
    max_running: int | None = None
    max_new_tokens: int | None = None
    chunk_tokens: int = 8192
    decode_reserve: bool = True
    output_ratio: float = 1.0
    draft_tokens: int = 0
    draft_accept: float = 0.7
    step_ms: float = 25.0
    token_us: float = 10.0
    device: str = "cpu"
    backend: BackendChoice = "auto"
    verify: bool = False

    @property
    def windowed(self) -> bool:
        return self.model in ("swa", "mamba-swa")

    @property
    def stateful(self) -> bool:
        return self.model in ("mamba", "mamba-swa")

    def caches(self, trace: Trace) -> bool:
        return trace.prefixes is not None and (self.stateful if self.prefix_cache is None else self.prefix_cache)

    def step_seconds(self, num_tokens: int) -> float:
        """The clock: how long a prefill or decode step over `num_tokens` takes."""
        return self.step_ms * 1e-3 + num_tokens * self.token_us * 1e-6


@dataclass(frozen=True, kw_only=True)
class Sizes:
    page_size: int
    capacities: dict[str, int]  # by pool name: slots for "state", and otherwise whole pages' worth of tokens
    max_running: int  # the table's rows
    max_len: int  # and its width


def whole_pages(num_tokens: _Tokens, page_size: int) -> _Tokens:
    """`num_tokens`, rounded up to a multiple of the page size."""
    return -(-num_tokens // page_size) * page_size


def choose_sizes(trace: Trace, config: Config) -> Sizes:
    """Fill in the sizes that were not given, so that every request fits, and check all against the limits."""
    page = config.page_size
    if config.unified:
        if not config.stateful:
            raise ReplayError(
                f"--unified needs state slots, which --model {config.model} lacks; use mamba or mamba-swa"
            )
        page = whole_pages(config.state_tokens, page)  # A block is one page or one state slot.
    longest = trace.prompts + trace.outputs + config.draft_tokens
    capacities = {"full": _pool_tokens("full", config.full_tokens, longest, page, config)}
    if config.windowed:
        # All that the last turn prefills at first; later a window, which may start anywhere in a page.
        decode_tokens = config.draft_tokens + 1
        prefill = trace.prompts + trace.outputs * (config.turns - 1) // config.turns
        sliding = np.minimum(longest, config.window + decode_tokens + page - 1)
        peaks = np.maximum(prefill + decode_tokens, sliding)
        capacities["window"] = _pool_tokens("window", config.window_tokens, peaks, page, config)
    if config.stateful:
        # Under either policy, three for the request and one for the checkpoint that it donates.
        capacities["state"] = config.state_slots or 4 * min(len(trace), AVERAGE_REQUESTS + 1)
    if config.unified:
        capacities = {"unified": _unified_tokens(capacities, page, config)}

    most_tokens = next(iter(capacities.values()))
    max_len = int(longest.max(where=longest - config.draft_tokens <= most_tokens, initial=1))
    most_rows = MAX_TABLE_ENTRIES // max_len
    max_running = min(config.max_running or min(DEFAULT_MAX_RUNNING, most_rows), len(trace))
    if max_running > most_rows:
        raise ReplayError(
            f"{max_running:,} running requests of up to {max_len:,} tokens are over the table's limit of "
            f"{MAX_TABLE_ENTRIES:,} entries; pass --max-running {most_rows} or less"
        )
    return Sizes(page_size=page, capacities=capacities, max_running=max_running, max_len=max_len)


def _unified_tokens(static: dict[str, int], page: int, config: Config) -> int:
    """The memory of the static pools, in one."""
    per_slot = config.state_tokens if config.state_slots else page
    tokens = static["full"] + static.get("window", 0) + static["state"] * per_slot
    if not page <= tokens <= MAX_POOL_TOKENS:
        raise ReplayError(
            f"--unified: the pools add up to {tokens:,} tokens, which must be from one block of {page:,} to "
            f"{MAX_POOL_TOKENS:,}; change their sizes or --state-tokens"
        )
    return tokens // page * page


def _pool_tokens(name: str, given: int | None, peaks: Ints, page: int, config: Config) -> int:
    if given is None:
        pages = whole_pages(peaks, page) // page
        wanted = min(int(pages.sum()), int(pages.max() + AVERAGE_REQUESTS * pages.mean()), MAX_POOL_TOKENS // page)
        return max(wanted, 1) * page
    if given > MAX_POOL_TOKENS:
        raise ReplayError(f"--{name}-tokens {given} is over the limit of {MAX_POOL_TOKENS:,}")
    if config.unified and given >= 0:
        return given  # Only the sum must be whole blocks.
    if given < page:
        raise ReplayError(f"--{name}-tokens {given} is less than one page of {page} tokens")
    whole = given // page * page
    if whole != given:
        warnings.warn(f"--{name}-tokens {given} is not whole pages of {page} tokens; using {whole}", stacklevel=3)
    return whole
