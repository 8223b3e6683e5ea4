"""Trims the prefix cache when a decode step lacks pages.

SGLang trims at every step, to keep a page free for each row. Here the cache is trimmed as far, but only once the pool
has run short, which makes many small evictions one.
"""

from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

from fusedpool.sglang.allocators.pages import PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.counts import WINDOW
from fusedpool.sglang.protocols import Batch, Cache

# At page size 1, a pool that has run short takes up to 16 steps' tokens from the prefix cache, but at most a 64th of
# what is evictable. That makes a window model's whole step about 2% faster, on a CPU.
_STEPS_AHEAD, _CACHE_PARTS = 16, 64


class Trimmer:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._allocator = cache, (allocator := cache.token_to_kv_pool_allocator)
        shares = cache.supports_prefix_sharing()
        self._has_one_pool = shares and isinstance(allocator, TokenAdapter | PagedAdapter)
        self._has_two_pools = shares and isinstance(allocator, WindowAdapter)
        self.is_due = False  # whether the next allocation must first `trim` to a spare page for each row

    def makes_room(self, batch: Batch, num_tokens: int) -> bool:
        """Evict enough for the tokens that a decode needs. True if they then fit."""
        self.is_due = self._allocator.page_size > 1  # At page size 1, this makes all the room that SGLang would.
        if self._allocator.page_size == 1 and (self._has_one_pool or self._has_two_pools):
            self._evict_ahead(num_tokens)
            if self._allocator.available_size() >= num_tokens:
                return True
        if self._has_one_pool:
            self._cache.evict_for_alloc(KVDemand(full_tokens=num_tokens))
            return self._allocator.available_size() >= num_tokens
        asking = {"num_tokens": num_tokens, "requests": batch.reqs, "spec_algorithm": batch.spec_algorithm}
        return bool(check_decode_capacity(self._cache, self._allocator, **asking))

    def trim(self, num_tokens: int) -> None:
        """Evict until so many tokens are free, as SGLang does before it allocates."""
        self.is_due = False
        evict_from_tree_cache(self._cache, num_tokens)

    def _evict_ahead(self, num_tokens: int) -> None:
        """Evict for several steps at once, from each pool that is short."""

        def ahead(num_evictable: int) -> int:
            return max(num_tokens, min(_STEPS_AHEAD * num_tokens, num_evictable // _CACHE_PARTS))

        cache, allocator, full, windows = self._cache, self._allocator, num_tokens, {}
        if allocator.pool.sides[0].available() < num_tokens:
            full = ahead(cache.full_evictable_size())
        if self._has_two_pools and allocator.swa_available_size() < num_tokens:
            windows[WINDOW] = ahead(cache.window_evictable_size(WINDOW))
        cache.evict_for_alloc(KVDemand(full, windows))


def spare_tokens(num_reqs: int, page_size: int) -> int:
    """What SGLang keeps free beyond an extend's own tokens: a page for each request, unless pages are single tokens."""
    return num_reqs * page_size if page_size > 1 else 0


def no_room(work: str, cache: Cache) -> RuntimeError:
    return RuntimeError(f"there is no room to {work}: {available_and_evictable_str(cache)}")
