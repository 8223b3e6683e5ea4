"""Which waiting requests may start, without taking the pages that running ones need next."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fusedpool.pools.pages import PagePool
from fusedpool.pools.state import StatePool
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.checks import HostInts, check_count


@dataclass(frozen=True, kw_only=True)
class Quote:
    """What one request costs, priced once. Token counts are whole pages' worth."""

    total_tokens: int
    """Full-side room to set aside: the rest of the prompt, the expected output and `shared_tokens`."""
    current_tokens: int
    """The part of `total_tokens` that this chunk allocates, `shared_tokens` included."""
    window_tokens: int
    """Window room to set aside: the most that its prefill adds and, under the decode reserve, the first decode."""
    window_rings: int
    """Where the window is a ring, 1 for a request that holds no tokens yet; else 0."""
    peak_tokens: int
    """The most that it ever holds on the full side, if it writes all its output."""
    peak_window_tokens: int
    """The most that it ever holds on the window side."""
    state_slots: int = 0
    """The state slots that it has yet to take."""
    shared_tokens: int = 0
    """The KV room that those slots use up: 0 unless pages and states share a unified pool."""
    row: int | None = None
    """Its row in the state pool, if it was quoted with one."""


class AdmissionBudget:
    """One admission pass over a pool. Build it, `quote` and `admit` requests, then allocate for those admitted.

    A request keeps all its window pages until its second decode, so back-to-back prefills can fill the window
    pool and leave nothing for the next decode. The budget sets those pages aside first.

    Args:
        states: the state pool beside static pages. A `UnifiedPool` brings its own.
        running_lens: the tokens that each running request holds.
        remaining_tokens: the tokens that each may still write.
        decode_tokens: the tokens that one decode takes per request: 1, plus any draft tokens.
        decode_reserve: whether to set window pages aside for the next decode.
        output_ratio: the share of remaining output to set full-side pages aside for. Below 1 overbooks.
        sliding_window: the window in tokens. With it, a request is taken to give up the window pages outside it before
            each chunk, and from its second decode on. Without, it is charged for its whole prompt.
        window_rings: free per-request window rings, where the window is a ring. No window pages are charged then.
    """

    def __init__(
        self,
        pool: PagePool | WindowPool | UnifiedPool,
        *,
        states: StatePool | None = None,
        running_lens: HostInts = (),
        remaining_tokens: HostInts = (),
        decode_tokens: int = 1,
        decode_reserve: bool = True,
        output_ratio: float = 1.0,
        sliding_window: int | None = None,
        window_rings: int | None = None,
    ) -> None:
        if isinstance(pool, UnifiedPool):
            if states is not None and states is not pool.states:
                raise ValueError("a UnifiedPool has its own state slots; leave `states` out")
            states = pool.states
            pool = pool.pages
        if not isinstance(pool, PagePool | WindowPool):
            raise TypeError(f"pool must be a PagePool, a WindowPool or a UnifiedPool, not {type(pool).__name__}")
        if not isinstance(states, StatePool | None):
            raise TypeError(f"states must be a StatePool, not {type(states).__name__}")
        lens, remaining = _counts("running_lens", running_lens), _counts("remaining_tokens", remaining_tokens)
        if len(lens) != len(remaining):
            raise ValueError(f"running_lens has {len(lens)} entries but remaining_tokens has {len(remaining)}")
        if not 0 < output_ratio <= 1:
            raise ValueError(f"output_ratio must be above 0 and at most 1, not {output_ratio}")
        self._page_size = pool.page_size
        self._full = pool.full if isinstance(pool, WindowPool) else pool
        self._window = pool.window if isinstance(pool, WindowPool) and window_rings is None else None
        self._states = states
        # Asked of the parts, so that a unified pool that is passed piecemeal is still judged jointly.
        self._states_share = states is not None and states._core is pool._core
        self._window_shares = self._window is not None and pool._account.shares_ring
        self._slots_claimed = 0
        self._slots_by_row: dict[int, int] = {}
        self._decode_tokens = check_count("decode_tokens", decode_tokens, least=1)
        self._decode_reserve = decode_reserve
        self._output_ratio = output_ratio
        self._sliding_window = (
            None if sliding_window is None else check_count("sliding_window", sliding_window, least=1)
        )
        self._free_rings = None if window_rings is None else check_count("window_rings", window_rings)

        decoding = remaining > 0
        lens, remaining = lens[decoding], remaining[decoding]
        held = self._whole_pages_sum(lens)
        # The last decode starts one token short of the end, and its drafts run past it.
        expected = np.ceil(remaining * output_ratio).astype(np.int64) + (self._decode_tokens - 1)
        self._full_claimed = self._whole_pages_sum(lens + expected) - held
        self._window_claimed = self._whole_pages_sum(lens + self._decode_tokens) - held if decode_reserve else 0

    def quote(
        self,
        *,
        prompt_tokens: int,
        max_new_tokens: int,
        held_tokens: int = 0,
        chunk_tokens: int | None = None,
        row: int | None = None,
    ) -> Quote:
        """Price a request that already holds `held_tokens` of its prompt and now prefills up to `chunk_tokens` more.

        The price covers the whole rest of the prompt, so a request whose first chunk is admitted can always finish
        its prefill, as long as its next chunk is no longer, and is the first thing that the next pass admits.

        With `row`, it pays only for the state slots that the row lacks now, and pays for them once, whether they are
        bound before `admit`, after it or after the pass. Without, it pays for a whole set.
        """
        prompt, output = check_count("prompt_tokens", prompt_tokens), check_count("max_new_tokens", max_new_tokens)
        held = check_count("held_tokens", held_tokens)
        if held > prompt:
            raise ValueError(f"held_tokens ({held}) is more than prompt_tokens ({prompt})")
        chunk_end = (
            prompt if chunk_tokens is None else min(prompt, held + check_count("chunk_tokens", chunk_tokens, least=1))
        )
        first_decode = self._decode_tokens if output else 0
        drafts = max(first_decode - 1, 0)
        paid = self._whole_pages(held)
        window_tokens = peak_window_tokens = 0
        if self._window is not None:
            reserved = first_decode if self._decode_reserve else 0
            window_tokens = self._prefill_peak(prompt, held, chunk_end, reserved) - (paid - self._window_start(held))
            prefill_peak = self._prefill_peak(prompt, held, chunk_end, first_decode)
            peak_window_tokens = max(prefill_peak, self._sliding_peak(prompt, output))
        row = None if row is None else check_count("row", row)
        state_slots = 0
        if self._states is not None:
            state_slots = self._states.slots_per_request if row is None else self._states.needs([row])
        shared = state_slots * self._page_size if self._states_share else 0
        return Quote(
            total_tokens=self._whole_pages(prompt + math.ceil(output * self._output_ratio) + drafts) - paid + shared,
            current_tokens=self._whole_pages(chunk_end) - paid + shared,
            window_tokens=window_tokens,
            window_rings=int(self._free_rings is not None and held == 0),
            peak_tokens=self._whole_pages(prompt + output + drafts),
            peak_window_tokens=peak_window_tokens,
            state_slots=state_slots,
            shared_tokens=shared,
            row=row,
        )

    def admit(self, quote: Quote) -> bool:
        """Debit `quote` if it fits beside all that is set aside already. A refusal debits nothing."""
        if self.short_of(quote):
            return False
        self._full_claimed += quote.total_tokens - quote.shared_tokens
        self._window_claimed += quote.window_tokens
        self._slots_claimed += quote.state_slots
        if quote.row is not None and quote.state_slots:
            self._slots_by_row[quote.row] = quote.state_slots
        if self._free_rings is not None:
            self._free_rings -= quote.window_rings
        return True

    def short_of(self, quote: Quote) -> str | None:
        """What `admit` would lack, so that a cache knows what to evict: full, window, state, unified or rings."""
        if self._free_rings is not None and quote.window_rings > self._free_rings:
            return "rings"
        full = self._full_claimed + quote.total_tokens - quote.shared_tokens
        slots = self._slots_claimed + quote.state_slots - self._slots_bound(quote)
        demands = self._demands(full, self._window_claimed + quote.window_tokens, slots)
        return next((name for name, pool, amount in demands if not pool.fits(amount)), None)

    def never_fits(self, quote: Quote) -> str | None:
        """Why even the empty pool cannot carry this request to its end, or None if it can."""
        slots = 0 if self._states is None else self._states.slots_per_request
        for name, pool, needed in self._demands(quote.peak_tokens, quote.peak_window_tokens, slots):
            if isinstance(pool, StatePool):
                unit, capacity = "slots", pool.num_slots
            else:
                unit, capacity = "tokens", pool.num_pages * self._page_size
            if needed > capacity:
                return f"needs {needed:,} {unit} of the {name} pool, which holds {capacity:,}"
        return None

    def _demands(self, full: int, window: int, slots: int) -> list[tuple[str, PagePool | StatePool, int]]:
        """What each ring must have free. Kinds that share one are added up: a slot takes a page's block."""
        apart: list[tuple[str, PagePool | StatePool, int]] = []
        if self._window_shares:
            full += window
        elif self._window is not None:
            apart.append(("window", self._window, window))
        if self._states_share:
            full += slots * self._page_size
        elif self._states is not None:
            apart.append(("state", self._states, slots))
        return [("unified" if self._window_shares or self._states_share else "full", self._full, full), *apart]

    def _slots_bound(self, quote: Quote) -> int:
        """Quoted slots that their rows have taken since, which the pool has therefore debited itself."""
        if self._states is None:
            return 0
        quoted = self._slots_by_row if quote.row is None else self._slots_by_row | {quote.row: quote.state_slots}
        return sum(quoted.values()) - self._states.needs(list(quoted)) if quoted else 0

    def _window_start(self, length: int) -> int:
        """Where the window pages of a request of `length` tokens begin, once it has evicted."""
        window, page = self._sliding_window, self._page_size
        return 0 if window is None else max(length - window, 0) // page * page

    def _prefill_peak(self, prompt: int, held: int, chunk_end: int, decoded: int) -> int:
        """The most window tokens held from now until `decoded` tokens past the prompt."""
        unevicted = self._whole_pages(prompt + decoded) - self._window_start(held)
        if self._sliding_window is None:
            return unevicted
        return min(unevicted, sliding_tokens(self._sliding_window, chunk_end - held + decoded, self._page_size))

    def _sliding_peak(self, prompt: int, output: int) -> int:
        """The most window tokens held in any decode after the first, each of which follows an eviction."""
        window, page = self._sliding_window, self._page_size
        if window is None or output < 2:
            return 0
        last = prompt + output - 1
        # Holdings rise between evictions and repeat every page, so they peak at the end or before the last eviction.
        starts = last, last - max(last - window, 0) % page - 1
        return max(self._whole_pages(n + self._decode_tokens) - self._window_start(n) for n in starts)

    def _whole_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size) * self._page_size

    def _whole_pages_sum(self, lens: NDArray[np.int64]) -> int:
        return int(((lens + (self._page_size - 1)) // self._page_size).sum()) * self._page_size


def sliding_tokens(window: int, step_tokens: int, page_size: int) -> int:
    """The most window tokens, in whole pages, that a request holds if it evicts before each step of `step_tokens`."""
    return -(-(page_size - 1 + window + step_tokens) // page_size) * page_size


def _counts(name: str, values: HostInts) -> NDArray[np.int64]:
    array = values.numpy() if isinstance(values, torch.Tensor) and values.is_cpu else values
    if isinstance(array, torch.Tensor):
        raise TypeError(f"{name} must be on the host, not on {array.device}")
    array = np.asarray(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat sequence of integers, not {array.dtype} of shape {array.shape}")
    counts = array.astype(np.int64, copy=False)
    if counts.size and counts.min() < 0:
        raise ValueError(f"{name} must not be negative, but holds {counts.min()}")
    return counts
