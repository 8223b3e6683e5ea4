"""Window eviction for a whole decode batch: SGLang's rule, with all that is the same for every request asked once."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens, window_retire_to
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from fusedpool.runtime._native import find_reached
from fusedpool.runtime.checks import HostInts
from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.allocators.watch import TableWatch


class Evictor:
    """Queues the pages behind the window of each request that is `interval` tokens past it."""

    def __init__(self, watch: TableWatch, cache: Any, interval: int) -> None:
        self._watch, self._cache, self._page_size = watch, cache, watch.pool.page_size
        ((self._name, self._window),) = cache.window_lengths()
        self._shares, self._only_window = cache.supports_prefix_sharing(), keeps_only_window(cache)
        self._kept = retained_window_tokens(self._window, self._page_size, supports_prefix_sharing=self._shares)
        self._due_after: int = self._window + interval

    def evict_due(self, reqs: Sequence[Any], rows: HostInts, lens: HostInts) -> None:
        """`evict`, for the requests that have reached the length at which they were last seen to fall due."""
        due_lens, count = self._watch.due_lens, len(reqs)
        # Beam search adds rows after the requests'.
        if due := [reqs[place] for place in find_reached(lens, rows, due_lens) if place < count]:
            self.evict(due)
            for req in due:
                if (kv := req.kv).req_pool_idx is not None:
                    due_lens[kv.req_pool_idx] = kv.window_evicted_seqlens.get(self._name, 0) + self._due_after

    def evict(self, reqs: Sequence[Any]) -> bool:
        """True if there were any pages."""
        name, page_size, due_after, spans = self._name, self._page_size, self._due_after, []
        for req in reqs:
            kv = req.kv
            cursors = kv.window_evicted_seqlens
            start, frontier = cursors.get(name, 0), req.seqlen - 1
            # Until its first decode, a request's prefill may still be running.
            if frontier - start < due_after or req.decode_batch_idx < 1 or kv.req_pool_idx is None:
                continue
            start = max(start, kv.window_dead_lo(page_size))
            end = (frontier - self._kept) // page_size * page_size if self._only_window else self._end(req, start)
            if end > start:
                spans.append((kv.req_pool_idx, start, end))
                start = end
            cursors[name] = start
        if spans:
            self._watch.pool.stage_evictions(spans)
        return bool(spans)

    def _end(self, req: Any, start: int) -> int:
        ((_, _, floor),) = self._cache.window_retention(req)
        end: int = window_retire_to(
            start,
            req.seqlen - 1,
            window=self._window,
            page_size=self._page_size,
            shares_prefixes=self._shares,
            reprefill_tail_tokens=self._cache.window_reprefill_tail_tokens(req),
            retain_floor=floor,
        )
        return end


def unlock_prompts(cache: Any, reqs: Sequence[Any]) -> bool:
    """Let the prefix cache evict the window pages of the prompts that decoding has left behind. True if there were any.

    SGLang otherwise keeps them locked until the request ends, which can double what it holds.
    """
    if not keeps_only_window(cache):
        return False
    before, window = cache.window_protected_size(WINDOW), cache.swa_retain_window
    for req in reqs:
        if req.kv.holds_kv and num_decoded(req) >= window:
            cache.release_swa_prefix_lock(req)
    return bool(cache.window_protected_size(WINDOW) < before)


def num_decoded(req: Any) -> int:
    """Tokens since the request's prefill. With drafts they are more than its steps, which is all that SGLang counts."""
    kv = req.kv
    prefilled = max(req.extend_end or kv.kv_committed_len, kv.cache_protected_len)  # A mixed batch moves this on.
    return int(max(req.decode_batch_idx, kv.kv_committed_len - prefilled))


def keeps_only_window(cache: Any) -> bool:
    """State checkpoints and replayed tails hold back more than the window, by an amount that depends on the request."""
    return (
        type(cache) is UnifiedRadixCache and not cache.is_mamba_enabled and not cache.window_reprefill_tail_tokens(None)
    )
