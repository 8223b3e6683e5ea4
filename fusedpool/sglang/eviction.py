"""Window eviction for a whole decode batch: SGLang's rule, with all that is the same for every request asked once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens, window_retire_to
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from fusedpool.pools.reserve import Ints
from fusedpool.sglang.frees import SchedulerQueue
from fusedpool.sglang.storage import WINDOW


def evict_due(frees: SchedulerQueue, cache: Any, reqs: Sequence[Any], rows: Ints, lens: Ints, interval: int) -> None:
    """`evict_decoding` for the requests that have reached the length at which they were last seen to fall due."""
    count = len(reqs)  # Beam search adds rows after them.
    if places := np.flatnonzero(lens[:count] >= frees.due_lens[rows[:count]]).tolist():
        due, ((name, window),) = [reqs[place] for place in places], cache.window_lengths()
        evict_decoding(frees, cache, due, interval)
        frees.due_lens[rows[places]] = [req.kv.window_evicted_seqlens.get(name, 0) + window + interval for req in due]


def evict_decoding(frees: SchedulerQueue, cache: Any, reqs: Sequence[Any], interval: int) -> bool:
    """Queue the pages behind the window of each request that is `interval` tokens past it. True if there were any."""
    ((name, window),) = cache.window_lengths()
    page_size, shares = frees.page_size, cache.supports_prefix_sharing()
    kept = retained_window_tokens(window, page_size, supports_prefix_sharing=shares)
    only_window, due_after = keeps_only_window(cache), window + interval
    ranges = []
    for req in reqs:
        kv = req.kv
        cursors = kv.window_evicted_seqlens
        start, frontier = cursors.get(name, 0), req.seqlen - 1
        # Until its first decode, a request's prefill may still be running.
        if frontier - start < due_after or req.decode_batch_idx < 1 or kv.req_pool_idx is None:
            continue
        start = max(start, kv.window_dead_lo(page_size))
        if only_window:
            end = (frontier - kept) // page_size * page_size
        else:
            ((_, _, floor),) = cache.window_retention(req)
            end = window_retire_to(
                start,
                frontier,
                window=window,
                page_size=page_size,
                shares_prefixes=shares,
                reprefill_tail_tokens=cache.window_reprefill_tail_tokens(req),
                retain_floor=floor,
            )
        if end > start:
            ranges.append((kv.req_pool_idx, start, end))
            start = end
        cursors[name] = start
    frees.evict(ranges)
    return bool(ranges)


def unlock_prompts(cache: Any, reqs: Sequence[Any]) -> bool:
    """Let the prefix cache evict the window pages of the prompts that decoding has left behind. True if there were any.

    SGLang otherwise keeps them locked until the request ends, which can double what it holds.
    """
    if not keeps_only_window(cache):
        return False
    before, window = cache.window_protected_size(WINDOW), cache.swa_retain_window
    for req in reqs:
        if req.decode_batch_idx >= window and req.kv.holds_kv:
            cache.release_swa_prefix_lock(req)
    return bool(cache.window_protected_size(WINDOW) < before)


def keeps_only_window(cache: Any) -> bool:
    """State checkpoints and replayed tails hold back more than the window, by an amount that depends on the request."""
    return (
        type(cache) is UnifiedRadixCache and not cache.is_mamba_enabled and not cache.window_reprefill_tail_tokens(None)
    )
