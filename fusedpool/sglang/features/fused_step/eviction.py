"""Window eviction for a whole decode batch: SGLang's rule, with what is the same for every request worked out once."""

from collections.abc import Sequence

from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens, window_retire_to

from fusedpool.runtime._native import find_reached
from fusedpool.runtime.checks import HostInts
from fusedpool.sglang.allocators.watch import TableWatch
from fusedpool.sglang.features.reclaim import keeps_only_window
from fusedpool.sglang.protocols import Cache, Req


class Evictor:
    """Stages a request's eviction once `interval` tokens have slid out of its window.

    The watch's `due_lens[row]` is the length at which that can next happen.
    """

    def __init__(self, watch: TableWatch, cache: Cache, interval: int) -> None:
        self._watch, self._cache, self._page_size = watch, cache, watch.pool.page_size
        ((self._name, self._window),) = cache.window_lengths()
        self._shares, self._only_window = cache.supports_prefix_sharing(), keeps_only_window(cache)
        self._kept = retained_window_tokens(self._window, self._page_size, supports_prefix_sharing=self._shares)
        self._due_after: int = self._window + interval

    def evict_due(self, reqs: Sequence[Req], rows: HostInts, lens: HostInts) -> None:
        """`evict`, but visiting only the requests that have reached their due lengths."""
        due_lens, count = self._watch.due_lens, len(reqs)
        # Beam search adds rows after the requests'.
        if due := [reqs[index] for index in find_reached(lens, rows, due_lens) if index < count]:
            self.evict(due)
            for req in due:
                if (kv := req.kv).req_pool_idx is not None:
                    due_lens[kv.req_pool_idx] = kv.window_evicted_seqlens.get(self._name, 0) + self._due_after

    def evict(self, reqs: Sequence[Req]) -> None:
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

    def _end(self, req: Req, start: int) -> int:
        """Where eviction stops for a request that keeps more than its window."""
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
