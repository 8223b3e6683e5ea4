"""Which waiting requests may start, without taking the pages that running ones need next."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from fusedpool.admission.counts import Balance, Counts, Ints, Refusal, Requests, never_fits, sliding_tokens, whole_pages
from fusedpool.admission.flat import FlatCharge
from fusedpool.admission.forecast import Habits
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.outlook import Outlook
from fusedpool.admission.pool_counts import PoolCounts
from fusedpool.admission.quote import Quote
from fusedpool.pools.pages import PagePool
from fusedpool.pools.state import StatePool
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.checks import HostInts, check_count

_NEVER_SLIDES = 1 << 40
_NOTHING = Quote(total_tokens=0, current_tokens=0, window_tokens=0, window_rings=0, peak_tokens=0, peak_window_tokens=0)


class AdmissionBudget:
    """One admission pass over a pool. Build it, `quote` and `admit` requests, then allocate for those admitted.

    A request keeps all its window pages until its second decode, so back-to-back prefills can fill the window
    pool and leave nothing for the next decode. The budget sets those pages aside first.

    Args:
        pool: one of fusedpool's, or the `Counts` of any allocator.
        states: the state pool beside static pages. A `UnifiedPool` brings its own.
        running_lens: the tokens that each running request holds.
        remaining_tokens: the tokens that each may still write. With a forecaster, these may be left out.
        decode_tokens: the tokens that one decode takes per request: 1, plus any draft tokens.
        decode_reserve: whether to set window pages aside for the next decode.
        output_ratio: the share of remaining output to set full-side pages aside for. Below 1 overbooks.
        sliding_window: the window in tokens. With it, a request is taken to give up the window pages outside it before
            each chunk, and from its second decode on. Without, it is charged for its whole prompt.
        window_rings: where each request keeps its window in a circular buffer of its own, how many of those are free.
            No window pages are charged then.
        forecaster: with it, only the next decode is set aside, and further growth is forecast.
        list_running: gives the forecaster every request that holds memory. It is called only when memory is short.
        step: forward passes so far, for the forecaster.
        num_waiting: requests in the queue, for the forecaster.
        crowded: with a forecaster, a decode goes between the prefills of a stream of arrivals, however much is free.
    """

    def __init__(
        self,
        pool: PagePool | WindowPool | UnifiedPool | Counts,
        *,
        states: StatePool | None = None,
        running_lens: HostInts = (),
        remaining_tokens: HostInts = (),
        decode_tokens: int = 1,
        decode_reserve: bool = True,
        output_ratio: float = 1.0,
        sliding_window: int | None = None,
        window_rings: int | None = None,
        forecaster: Forecaster | None = None,
        list_running: Callable[[], Requests] | None = None,
        step: int = 0,
        num_waiting: int = 1,
        crowded: bool = False,
    ) -> None:
        self._states: StatePool | None = None
        if isinstance(pool, PagePool | WindowPool | UnifiedPool):
            pool = PoolCounts(pool, states, rings=window_rings is not None)
            self._states = pool.states
        elif not hasattr(pool, "spare"):
            kinds = "a PagePool, a WindowPool or a UnifiedPool, or Counts"
            raise TypeError(f"pool must be {kinds}, not {type(pool).__name__}")
        lens, remaining = _counts("running_lens", running_lens), _counts("remaining_tokens", remaining_tokens)
        if len(lens) != len(remaining) and (forecaster is None or len(remaining)):
            raise ValueError(f"running_lens has {len(lens)} entries but remaining_tokens has {len(remaining)}")
        if not 0 < output_ratio <= 1:
            raise ValueError(f"output_ratio must be above 0 and at most 1, not {output_ratio}")
        self._counts, self._page_size = pool, pool.page_size
        self._has_window = any(shape.window for shape in pool.pools.values())
        self._shared_slot_tokens = max(math.ceil(shape.slot) if shape.full else 0 for shape in pool.pools.values())
        self._slots_claimed = 0
        self._slots_by_row: dict[int, int] = {}
        self._decode_tokens = check_count("decode_tokens", decode_tokens, least=1)
        self._decode_reserve = decode_reserve
        self._output_ratio = output_ratio
        self._sliding_window = (
            None if sliding_window is None else check_count("sliding_window", sliding_window, least=1)
        )
        self._free_rings = None if window_rings is None else check_count("window_rings", window_rings)

        if len(remaining):
            lens, remaining = lens[remaining > 0], remaining[remaining > 0]
        held = self._whole_pages_sum(lens)
        self.next_decode_tokens = self._whole_pages_sum(lens + self._decode_tokens) - held
        self._full_claimed = self.next_decode_tokens
        self._window_claimed = self.next_decode_tokens if decode_reserve else 0
        self._outlook = None
        if forecaster is None:
            # The last decode starts one token short of the end, and its drafts run past it.
            expected = np.ceil(remaining * output_ratio).astype(np.int64) + (self._decode_tokens - 1)
            self._full_claimed = self._whole_pages_sum(lens + expected) - held
        elif list_running is None:
            raise TypeError("a forecaster needs list_running, a function that gives the running requests")
        else:
            kept = forecaster.kept_tokens or self._sliding_window or _NEVER_SLIDES
            habits = Habits(
                pool.page_size, self._decode_tokens, pool.slots_per_request, kept, forecaster.unlocks_prompts
            )
            self._outlook = Outlook(
                forecaster,
                FlatCharge(pool.pools, output_ratio, kept, self.next_decode_tokens),
                habits,
                list_running,
                step=step,
                num_waiting=num_waiting,
                crowded=crowded,
            )

    def quote(
        self,
        *,
        prompt_tokens: int,
        max_new_tokens: int,
        held_tokens: int = 0,
        chunk_tokens: int | None = None,
        row: int | None = None,
        written_tokens: int = 0,
        ignore_eos: bool = False,
    ) -> Quote:
        """Price a request that already holds `held_tokens` of its prompt and now prefills up to `chunk_tokens` more.

        The price covers the whole rest of the prompt, so a request whose first chunk is admitted can always finish
        its prefill, as long as its next chunk is no longer, and is the first thing that the next pass admits.

        With `row`, it pays only for the state slots that the row lacks now, and pays for them once, whether they are
        bound before `admit`, after it or after the pass. Without, it pays for a whole set.

        With a forecaster, the window pool is charged for this chunk alone, so cut later ones to the room they find.
        The forecast goes by `ignore_eos`, and by the `written_tokens` of output that end a retracted request's prompt.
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
        if self._has_window:
            reserved = first_decode if self._decode_reserve else 0
            window_tokens = self._prefill_peak(prompt, held, chunk_end, reserved) - (paid - self._window_start(held))
            if self._outlook:
                end = chunk_end + reserved if chunk_end == prompt else chunk_end
                window_tokens = min(window_tokens, self._whole_pages(end) - paid)
            prefill_peak = self._prefill_peak(prompt, held, chunk_end, first_decode)
            peak_window_tokens = max(prefill_peak, self._sliding_peak(prompt, output))
        row = None if row is None else check_count("row", row)
        state_slots = self._counts.slots_per_request if row is None or not self._states else self._states.needs([row])
        shared = state_slots * self._shared_slot_tokens
        reserved_output, request = math.ceil(output * self._output_ratio) + drafts, None
        if self._outlook:
            written = check_count("written_tokens", written_tokens)
            reserved_output, request = first_decode, self._outlook.starting(prompt, held, output, written, ignore_eos)
        return Quote(
            total_tokens=self._whole_pages(prompt + reserved_output) - paid + shared,
            current_tokens=self._whole_pages(chunk_end) - paid + shared,
            window_tokens=window_tokens,
            window_rings=int(self._free_rings is not None and held == 0),
            peak_tokens=self._whole_pages(prompt + output + drafts),
            peak_window_tokens=peak_window_tokens,
            state_slots=state_slots,
            shared_tokens=shared,
            row=row,
            request=request,
        )

    def admit(self, quote: Quote) -> bool:
        """Debit `quote` if it fits beside all that is set aside already. A refusal debits nothing."""
        if self.short_of(quote):
            return False
        self.debit(quote)
        return True

    def debit(self, quote: Quote) -> None:
        """Count in a request that starts, whether or not it fits."""
        self._claim(quote)
        if self._outlook and quote.request:
            self._outlook.note_start(quote.request)

    def reserve(self, quote: Quote) -> bool:
        """`admit`, for a request that starts only in a later pass. Those that this pass admits leave it its memory."""
        if self.short_of(quote):
            return False
        self._claim(quote)
        return True

    def short_of(self, quote: Quote) -> str | None:
        """What `admit` would lack, so that a cache knows what to evict: full, window, state, unified or rings."""
        refusal = self.refusal(quote)
        return refusal.pool if refusal else None

    def refusal(self, quote: Quote) -> Refusal | None:
        """`short_of`, with how much is lacking and what for."""
        if self._free_rings is not None and quote.window_rings > self._free_rings:
            return Refusal("rings", 1, for_growth=False)
        balances = list(self._balances(quote))
        for name, spare, needed, _ in balances:
            if needed > spare:
                return Refusal(name, needed - spare, for_growth=False)
        return self._outlook.refusal(quote.request, balances) if self._outlook and quote.request else None

    def tightest(self, quote: Quote = _NOTHING) -> Refusal:
        """What a refusal by the server's own check is put down to: the pool that this pass leaves the least of."""
        pools = self._counts.pools
        least = min(self._balances(quote), key=lambda each: (each.spare - each.needed) / pools[each.pool].capacity)
        return Refusal(least.pool, 1, for_growth=False)

    def steps_short(self, quote: Quote, pool: str) -> int:
        """For how many steps `pool` is forecast to be too small for `quote`; 0 without a forecaster."""
        if not (self._outlook and quote.request):
            return 0
        return self._outlook.steps_short(pool, quote.request, self._counts.spare(pool, 0))

    def chunk_headroom(self, chunk_tokens: int) -> int:
        """The window tokens that a half-prefilled request's next chunk must leave free; 0 without a forecaster.

        A chunk that fits leaves none. One that is cut short would take the last page, and its request may then wait
        until another ends. It must leave what the others will need until then, or they would be retracted.
        """
        if not (self._outlook and "window" in self._counts.pools):
            return 0
        needed = chunk_tokens + max(self._window_claimed, self._page_size)
        return self._outlook.growth("window") if needed > self._counts.spare("window", needed) else 0

    def never_fits(self, quote: Quote) -> str | None:
        """Why even the empty pool cannot carry this request to its end, or None if it can."""
        counts = self._counts
        return never_fits(counts.pools, quote.peak_tokens, quote.peak_window_tokens, counts.slots_per_request)

    def _claim(self, quote: Quote) -> None:
        if self._outlook and quote.request:
            self._outlook.add(quote.request)
        self._full_claimed += quote.total_tokens - quote.shared_tokens
        self._window_claimed += quote.window_tokens
        self._slots_claimed += quote.state_slots
        if quote.row is not None and quote.state_slots:
            self._slots_by_row[quote.row] = quote.state_slots
        if self._free_rings is not None:
            self._free_rings -= quote.window_rings

    def _balances(self, quote: Quote) -> Iterator[Balance]:
        full = self._full_claimed + quote.total_tokens - quote.shared_tokens
        window = self._window_claimed + quote.window_tokens
        slots = self._slots_claimed + quote.state_slots - self._slots_bound(quote)
        for name, pool in self._counts.pools.items():
            needed = math.ceil(pool.cost(full, window, slots))
            yield Balance(name, self._counts.spare(name, needed), needed, quote.current_tokens - quote.shared_tokens)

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
        return whole_pages(num_tokens, self._page_size)

    def _whole_pages_sum(self, lens: Ints) -> int:
        return int(whole_pages(lens, self._page_size).sum())


def _counts(name: str, values: HostInts) -> Ints:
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
