"""What to replay a trace on, and the pool sizes that follow from it."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from fusedpool.admission.counts import whole_pages
from fusedpool.admission.flat import MOST_ASKED
from fusedpool.pools.state import Policy
from fusedpool.replay.trace import NO_LIMIT, Ints, ReplayError, Trace
from fusedpool.runtime.backends import BackendChoice

MAX_POOL_TOKENS = 1 << 27
MAX_STATE_SLOTS = 1 << 20
MAX_TABLE_ENTRIES = 1 << 30
DEFAULT_MAX_RUNNING = 1024
# A pool of unstated size holds the largest request beside this many average ones.
AVERAGE_REQUESTS = 128
TRACK_TOKENS = 256  # between two checkpoints in decode; SGLang's default
_MAMBA_CHUNK_TOKENS = 64
_EVICTION_INTERVAL = 128  # SGLang lets this many tokens fall out of a request's window before it frees them.
_PROMPT_MARGIN = 6  # SGLang refuses a prompt that leaves fewer tokens of the context free.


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
    context_tokens: int | None = None  # of the longest request that the server takes; by default, the trace's longest
    chunk_tokens: int = 8192
    decode_reserve: bool = True
    output_ratio: float = 1.0
    conservativeness: float = 1.0  # a running server's --schedule-conservativeness
    has_radix_cache: bool = True  # False for a running server with --disable-radix-cache
    dp_attention: bool = False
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

    @property
    def disables_radix_cache(self) -> bool:
        """Whether the flags do. SGLang would then size a window or unified pool itself, whatever the others say."""
        return self.prefix_cache is False and not self.windowed and not self.unified

    @property
    def writes_checkpoints(self) -> bool:
        return self.stateful and self.has_radix_cache and not self.disables_radix_cache

    @property
    def slots_on_demand(self) -> bool:
        """Whether a checkpoint has a slot only if it is worth one, as with the plugin's admission."""
        return self.writes_checkpoints and self.decode_reserve

    @property
    def stock_slots_per_row(self) -> int:
        """SGLang allows one running request for this many slots of a static state pool, and starts with no fewer."""
        if not self.writes_checkpoints:
            return 1
        return 4 if self.policy == "lazy" else 5

    @property
    def slots_per_row(self) -> int:
        if not self.slots_on_demand:
            return self.stock_slots_per_row
        return 2 if self.draft_tokens else 1

    @property
    def slot_tokens(self) -> int:
        """What a state slot takes of a unified pool."""
        return max(self.state_tokens, self.page_size)

    @property
    def unified_shortfall(self) -> int:
        """SGLang's unified buffer is some pages and one request's slots, so it ends short of the pool's last page."""
        return -(self.stock_slots_per_row * self.slot_tokens) % self.page_size

    @property
    def uncounted_tokens(self) -> int:
        """What the plugin does not count on in a unified pool: a slot in whole pages, and a page of each other kind."""
        if not self.unified:
            return 0
        page = self.page_size
        return whole_pages(self.slot_tokens, page) + page * (1 + self.windowed) + self.unified_shortfall

    @property
    def window_behind(self) -> int:
        """SGLang's length of the window, which leaves out the token that attends."""
        return max(self.window - 1, 1)

    @property
    def kept_tokens(self) -> int:
        """How far behind its newest token a request keeps its window pages."""
        return whole_pages(self.window_behind, self.page_size)

    @property
    def eviction_interval(self) -> int:
        return TRACK_TOKENS if self.stateful else _EVICTION_INTERVAL

    @property
    def checkpoint_grid(self) -> int:
        """A prefill writes a Mamba checkpoint only at a multiple of this many tokens."""
        return math.lcm(_MAMBA_CHUNK_TOKENS, self.page_size)

    @property
    def prefill_tokens(self) -> int:
        """`chunk_tokens` in whole pages, as SGLang wants it."""
        return max(self.chunk_tokens // self.page_size, 1) * self.page_size

    def caps(self, trace: Trace) -> Ints:
        """Each request's limit on its output: the log's, or else `max_new_tokens`.

        With neither, it is `NO_LIMIT` if the log shows that the request set none. Otherwise it is 0, and the request
        asks for just its output, with `ignore_eos`.
        """
        if trace.caps is None:
            return np.broadcast_to(np.int64(self.max_new_tokens or 0), len(trace))
        return np.where(trace.caps > 0, trace.caps, self.max_new_tokens or trace.caps)

    def caches(self, trace: Trace) -> bool:
        """Whether the replay has a prefix cache. Like SGLang's it is on by default, but it needs the trace's keys."""
        return trace.prefixes is not None and self.prefix_cache is not False

    def step_seconds(self, num_tokens: int) -> float:
        """The clock: how long a prefill or decode step over `num_tokens` takes."""
        return self.step_ms * 1e-3 + num_tokens * self.token_us * 1e-6


@dataclass(frozen=True, kw_only=True)
class Sizes:
    page_size: int
    capacities: dict[str, int]  # by pool name: slots for "state", and otherwise whole pages' worth of tokens
    max_running: int  # the table's rows
    max_len: int  # and its width

    @property
    def most_tokens(self) -> int:
        """The size of the pool that holds all of a request's tokens: the full pool, or the unified one."""
        return next(iter(self.capacities.values()))


def context_needs(trace: Trace, config: Config) -> Ints:
    """The shortest context in which SGLang takes each request, with all that it asks for."""
    last_prompts = trace.prompts + trace.outputs * (config.turns - 1) // config.turns
    asked = last_prompts + np.maximum(config.caps(trace), _PROMPT_MARGIN)
    needs: Ints = np.maximum(asked, trace.prompts + trace.outputs) + 2 * config.draft_tokens
    return needs


def context_length(trace: Trace, config: Config) -> int:
    return config.context_tokens or int(context_needs(trace, config).max())


def least_sizes(trace: Trace, config: Config) -> dict[str, int]:
    """The smallest pools in which SGLang serves any request of that context length, uncut."""
    sizes = _least_static(trace, config)
    if not config.unified:
        return sizes
    states = whole_pages(sizes.pop("state") * config.slot_tokens, config.page_size)
    return {"unified": sum(sizes.values()) + states}


def least_window(trace: Trace, config: Config) -> int:
    """Up to two windows of its prompt stay locked beside a request's own. SGLang refuses under a window and a page."""
    kept, page = whole_pages(config.window, config.page_size), config.page_size
    held = 3 * kept + TRACK_TOKENS * config.stateful + config.draft_tokens
    return whole_pages(max(min(held, context_length(trace, config)), kept), page) + 2 * page


def running_limit(config: Config, sizes: Sizes) -> int:
    if "state" not in sizes.capacities:
        return sizes.max_running
    return min(sizes.max_running, max(sizes.capacities["state"] // config.slots_per_row, 1))


def choose_sizes(trace: Trace, config: Config) -> Sizes:
    """Fill in the sizes that were not given, so that every request fits, and check all against the limits."""
    page = config.page_size
    if config.unified and not config.stateful:
        raise ReplayError(f"--unified needs state slots, which --model {config.model} lacks; use mamba or mamba-swa")
    least = _least_static(trace, config)
    longest = trace.prompts + trace.outputs + config.draft_tokens
    # Admission charges a page beyond what a request asks for, and wants some left over.
    caps = config.caps(trace)
    charged = np.maximum(longest, trace.prompts + np.where(caps == NO_LIMIT, MOST_ASKED, caps)) + page + 1
    capacities = {"full": _pool_tokens("full", config.full_tokens, charged, least["full"], config)}
    if config.windowed:
        prefilling = np.minimum(trace.prompts, config.prefill_tokens) + config.kept_tokens
        peaks = np.minimum(charged, np.maximum(prefilling, 2 * config.kept_tokens + config.eviction_interval) + page)
        capacities["window"] = _pool_tokens("window", config.window_tokens, peaks, least["window"], config)
    if config.stateful:
        capacities["state"] = config.state_slots or config.stock_slots_per_row * min(len(trace), AVERAGE_REQUESTS + 1)
    if config.unified:
        capacities = {"unified": _unified_tokens(capacities, config)}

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


def _least_static(trace: Trace, config: Config) -> dict[str, int]:
    # SGLang cuts an output short, with no error, at the pool less the prompt's pages, one more page and one token.
    # With `ignore_eos` it wants another token to spare, and without that it never admits the request.
    sizes = {"full": whole_pages(context_length(trace, config) + 1, config.page_size) + 2 * config.page_size}
    if config.windowed:
        window = least_window(trace, config)
        sizes = {"full": max(sizes["full"], window), "window": window}  # It allows no larger window pool.
    if config.stateful:
        sizes["state"] = config.stock_slots_per_row
    return sizes


def _unified_tokens(static: dict[str, int], config: Config) -> int:
    """The memory of the static pools, in one."""
    page = config.page_size
    tokens = static["full"] + static.get("window", 0) + static["state"] * config.slot_tokens
    if not page <= tokens <= MAX_POOL_TOKENS:
        raise ReplayError(
            f"--unified: the pools add up to {tokens:,} tokens, which must be from one page of {page:,} to "
            f"{MAX_POOL_TOKENS:,}; change their sizes or --state-tokens"
        )
    return tokens // page * page


def _pool_tokens(name: str, given: int | None, peaks: Ints, least: int, config: Config) -> int:
    page = config.page_size
    if given is None:
        pages = whole_pages(peaks, page) // page
        wanted = min(int(pages.sum()), int(pages.max() + AVERAGE_REQUESTS * pages.mean()))
        return min(max(wanted, least // page), MAX_POOL_TOKENS // page) * page
    if given > MAX_POOL_TOKENS:
        raise ReplayError(f"--{name}-tokens {given} is over the limit of {MAX_POOL_TOKENS:,}")
    if config.unified and given >= 0:
        return given  # Only the sum must be whole pages.
    if given < page:
        raise ReplayError(f"--{name}-tokens {given} is less than one page of {page} tokens")
    whole = given // page * page
    if whole != given:
        warnings.warn(f"--{name}-tokens {given} is not whole pages of {page} tokens; using {whole}", stacklevel=3)
    return whole
