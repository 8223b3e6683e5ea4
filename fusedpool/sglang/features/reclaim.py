"""Before anyone is retracted, takes back the pages that are outside their windows but not yet due for eviction.

Admission's forecast counts on this, and it is done wherever any feature serves. It uses only SGLang's own calls, so it
works on any window allocator.
"""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.counts import WINDOW, counts_of
from fusedpool.sglang.protocols import Batch, Cache, Req, Scheduler
from fusedpool.sglang.startup.catalog import Traits


def hooks(traits: Traits) -> Hooks:
    if not traits >= {"window", "static"}:
        return {}
    return {
        **hooks_on("managers.schedule_batch.ScheduleBatch", check_decode_mem),
        **hooks_on("mem_cache.pure_swa_radix_cache.PureSWARadixCache", checkpoint),
    }


def start(scheduler: Scheduler) -> None:
    allocator, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    allocator.fusedpool_reclaims = "window" in counts_of(allocator, cache).pools and cache.supports_swa()


def check_decode_mem(original: Method, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    fits = original(batch, *args, **kwargs)
    if fits or not getattr(batch.token_to_kv_pool_allocator, "fusedpool_reclaims", False):
        return fits
    if evict_windows(batch) and original(batch, *args, **kwargs):
        return True
    return unlock_prompts(batch.tree_cache, batch.reqs) and original(batch, *args, **kwargs)


def checkpoint(original: Method, cache: Cache, req: Req, **kwargs: Any) -> None:
    """Cache no all-window row that has lost slots. SGLang would cache the freed slots too, and give them two owners.

    SGLang stops short of those slots only for a model that keeps its prompts out of the window's reach.
    """
    has_lost_slots = not req.kv.window_evict_floor and req.kv.get_evicted_seqlen(WINDOW) > req.kv.cache_protected_len
    if not (has_lost_slots and getattr(cache.token_to_kv_pool_allocator, "fusedpool_reclaims", False)):
        original(cache, req, **kwargs)


def evict_windows(batch: Batch) -> bool:
    """Evict every page that has left its request's window. True if there were any."""
    allocator = batch.token_to_kv_pool_allocator
    before = allocator.swa_available_size()
    allocator.free_group_begin()
    for req in batch.reqs:
        if req.decode_batch_idx >= 1 and req.kv.holds_kv:  # Until its first decode, its prefill may still be running.
            batch._evict_swa(req, req.seqlen - 1)
    allocator.free_group_end()
    return allocator.swa_available_size() > before


def unlock_prompts(cache: Cache, reqs: Sequence[Req]) -> bool:
    """Let the prefix cache evict the window pages of the prompts that decoding has left behind. True if there were any.

    SGLang otherwise keeps them locked until the request ends, which can double what it holds.
    """
    if not keeps_only_window(cache):
        return False
    before, window = cache.window_protected_size(WINDOW), cache.swa_retain_window
    for req in reqs:
        if req.kv.holds_kv and num_decoded(req) >= window:
            cache.release_swa_prefix_lock(req)
    return cache.window_protected_size(WINDOW) < before


def num_decoded(req: Req) -> int:
    """Tokens since the request's prefill. With drafts they are more than its steps, which is all that SGLang counts."""
    kv = req.kv
    prefilled = max(req.extend_end or kv.kv_committed_len, kv.cache_protected_len)  # A mixed batch moves this on.
    return max(req.decode_batch_idx, kv.kv_committed_len - prefilled)


def keeps_only_window(cache: Cache) -> bool:
    """Whether a request keeps just its window. State checkpoints and replayed tails hold back more than that."""
    is_usual = type(cache) is UnifiedRadixCache
    return is_usual and not cache.is_mamba_enabled and not cache.window_reprefill_tail_tokens(None)
