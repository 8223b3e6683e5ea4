"""SGLang's pools as the counts that admission reads. Stock's allocators answer all that is asked here."""

from typing import Any

from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator, is_swa_req_ring
from sglang.srt.mem_cache.base_prefix_cache import evictable_by_sub_pool
from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool

from fusedpool.admission.counts import PoolShape
from fusedpool.sglang.protocols import Allocator, Cache

WINDOW: str = BaseSWAKVPool.WINDOW_SUB_POOL


class ServerCounts:
    """Static pools. A state pool counts only if its slots are taken on demand; otherwise SGLang's cap sees to it."""

    def __init__(self, allocator: Allocator, cache: Cache, *, slots_on_demand: bool = False) -> None:
        self._allocator, self._cache, self.page_size = allocator, cache, allocator.page_size
        self.loading: tuple[int, int, int] = 0, 0, 0  # full tokens, window tokens and slots, beyond a candidate's quote
        self.pools, self.slots_per_request = self._shapes(), int(slots_on_demand)
        if slots_on_demand and not allocator.pools_share_memory:
            self.pools["state"] = PoolShape(allocator.state_slots.size, slot=1)

    def spare(self, pool: str, wanted: int = 0) -> int:
        return self.unused(pool) - int(self.pools[pool].cost(*self.loading))

    def occupancy(self) -> dict[str, float]:
        """The share of each pool that is neither free nor evictable."""
        shares = {name: 1 - self.unused(name) / pool.capacity for name, pool in self.pools.items()}
        if (slots := self._allocator.state_slots) is not None and not self._allocator.pools_share_memory:
            shares["state"] = 1 - self.unused("state") / slots.size
        return shares

    def _shapes(self) -> dict[str, PoolShape]:
        allocator = self._allocator
        if not allocator.has_window_pool:
            return {"full": PoolShape(allocator.size, full=1)}
        full, window = PoolShape(allocator.size_full, full=1), PoolShape(allocator.size_swa, window=1)
        if isinstance(allocator, PureSWATokenToKVPoolAllocator):
            return {"window": window}
        return {"full": full} if is_swa_req_ring(allocator) else {"full": full, "window": window}

    def unused(self, pool: str) -> int:
        """What is free or evictable."""
        allocator, cache = self._allocator, self._cache
        if pool == "state":
            evictable = cache.mamba_evictable_size() if cache.supports_mamba() else 0
            return int(allocator.state_slots.available_size() + evictable)
        if pool == "window":
            return int(allocator.swa_available_size() + cache.window_evictable_size(WINDOW))
        if allocator.has_window_pool:
            return int(allocator.full_available_size() + cache.full_evictable_size())
        evictable = cache.full_evictable_size() if cache.supports_mamba() else cache.evictable_size()
        return int(allocator.available_size() + evictable)


class UnifiedCounts(ServerCounts):
    """One buffer, counted in full-attention tokens. SGLang may also cap how many of those it holds."""

    _allocator: Any  # SGLang's `ChainAllocator`

    def __init__(self, allocator: Any, cache: Cache, **options: bool) -> None:
        self._token_bytes = allocator.full_attn_allocator.entry_bytes_per_page / allocator.page_size
        super().__init__(allocator, cache, **options)
        if allocator.mamba_allocator is not None:
            table = cache.req_to_token_pool
            self.slots_per_request = 1 + (table.mamba_initial_tracking_slots if table.enable_mamba_extra_buffer else 0)

    def _shapes(self) -> dict[str, PoolShape]:
        chain = self._allocator
        # Alignment can cost a page of each band.
        room = chain.arena.total_bytes - max(band.min_page_index * band.entry_bytes_per_page for band in chain.bands)
        room -= sum(band.entry_bytes_per_page for band in chain.bands)
        window = sum(map(self._unit_tokens, chain.window_allocators.values()))
        slot = 0 if chain.mamba_allocator is None else self._unit_tokens(chain.mamba_allocator)
        pools = {"unified": PoolShape(max(int(room / self._token_bytes), 1), full=1, window=window, slot=slot)}
        if (cap := chain.full_attn_allocator.max_live_tokens) is not None:
            pools["full"] = PoolShape(cap, full=1)
        return pools

    def unused(self, pool: str) -> int:
        chain, evictable = self._allocator, evictable_by_sub_pool(self._cache, self._allocator)
        bands = chain.bands if pool == "unified" else [chain.full_attn_allocator]
        held = ((chain.held_units(name := band.sub_pool_name) - evictable.get(name, 0), band) for band in bands)
        return int(self.pools[pool].capacity - sum(units * self._unit_tokens(band) for units, band in held))

    def _unit_tokens(self, band: Any) -> float:
        """What a band's token or slot takes, in full-attention tokens."""
        return float(band.entry_bytes_per_page / band.page_size / self._token_bytes)


def counts_of(allocator: Allocator, cache: Cache, *, slots_on_demand: bool = False) -> ServerCounts:
    kind = UnifiedCounts if allocator.pools_share_memory else ServerCounts
    return kind(allocator, cache, slots_on_demand=slots_on_demand)
