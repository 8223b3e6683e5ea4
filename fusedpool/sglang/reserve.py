"""The decode reserve: prefill admission leaves the window pages that running requests are about to need."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens
from sglang.srt.mem_cache.prefill_budget import SWAPrefillBudget
from sglang.srt.utils.common import ceil_div


class ReservingBudget(SWAPrefillBudget):  # type: ignore[misc]
    _running: Sequence[tuple[Any, float]] = ()  # each request, and how many more tokens SGLang expects of it
    _reserve = 0
    _free_rows: int | None = None  # when `_reserve` was worked out

    def reserve_running_windows(self, reqs: Sequence[Any], max_new_tokens: Sequence[float]) -> None:
        self._running, self._free_rows = list(zip(reqs, max_new_tokens, strict=True)), None

    @property
    def remaining_window_tokens(self) -> Any:
        # Within a pass, only a preemption frees a row, and its victim needs no reserve.
        if (free_rows := self.tree_cache.req_to_token_pool.available_size()) != self._free_rows:
            self._free_rows, self._reserve = free_rows, self._growth()
        return super().remaining_window_tokens - self._reserve

    def _growth(self) -> int:
        """Tokens, in whole pages, for each request's next decode and on until it ends or can evict as it grows."""
        if not self._running:
            return 0
        cache, page_size, ahead = self.tree_cache, self.page_size, get_decode_ahead()
        name, window = cache.window_lengths()[0] if cache.supports_swa() else ("", 0)
        kept = retained_window_tokens(window, page_size, supports_prefix_sharing=cache.supports_prefix_sharing())
        num_pages = 0
        for req, tokens_left in self._running:
            kv = req.kv
            if kv.req_pool_idx is None or req.finished():
                continue
            first_evictable = max(kv.get_evicted_seqlen(name), kv.window_dead_lo(page_size))
            grows_to = min(kv.kv_committed_len + int(tokens_left) - 1, first_evictable + kept + page_size)
            end = max(grows_to, kv.kv_committed_len) + ahead
            num_pages += max(ceil_div(end, page_size) - ceil_div(kv.kv_allocated_len, page_size), 0)
        return int(num_pages * page_size)
