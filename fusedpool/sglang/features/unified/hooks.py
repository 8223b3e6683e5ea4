"""Takes over SGLang's chain allocator, and spares the copies that SGLang makes as it frees."""

from typing import Any

from sglang.srt.mem_cache.kv.alloc.band import FloatBand

from fusedpool.pools.bands import BAND_OPERATIONS
from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators.mamba.handles import never_copied
from fusedpool.sglang.allocators.unified.bands import EndBand, MiddleBand
from fusedpool.sglang.allocators.unified.chain import ChainAdapter
from fusedpool.sglang.allocators.unified.pool import ChainPool
from fusedpool.sglang.allocators.unified.storage import ChainStorage, WatchedTable
from fusedpool.sglang.allocators.watch import TableWatch
from fusedpool.sglang.features import Feature, Uncovered
from fusedpool.sglang.features.pools.coverage import check_classes
from fusedpool.sglang.features.pools.takeover import checked_backend, describe_kernels
from fusedpool.sglang.protocols import BuiltPools, Cache, KvInfo, Req

_COVERED_CLASSES = {"ChainAllocator", "KVStorage", "RequestTable", "Band", "FloatBand"}


class UnifiedFeature(Feature):
    _chain: Any  # SGLang's `ChainAllocator`

    def prepare(self, built: BuiltPools) -> None:
        self._chain = built.token_to_kv_pool_allocator
        chain, requests = self._chain, built.req_to_token_pool
        check_classes((chain,), _COVERED_CLASSES)
        check_classes((chain.storage, requests, *chain.members), _COVERED_CLASSES)
        if chain.request_allocators:
            raise Uncovered("unified memory with speculative decoding is not covered")
        if any(band._zero_pages_on_alloc and band.entry_bytes_per_page % 8 for band in chain.members):
            raise Uncovered("a page of unified memory is not a whole number of 8-byte words")
        self._pool = ChainPool(chain, requests.req_to_token, checked_backend(requests, set(BAND_OPERATIONS)))
        all_zeros = chain.state is not None and not any(part.reset_value for part in chain.state.pool.extra_parts)
        self._clear_states = self._pool.zeroer(chain.state.pool._entry_words) if all_zeros else None

    def hooks(self) -> Hooks:
        hooks = hooks_on("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row)
        if "mamba" in self.traits:
            hooks |= hooks_on("mem_cache.unified_cache.components.mamba.MambaComponent", prepare_for_caching_req)
        if "window" in self.traits:
            hooks |= hooks_on("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots)
        return hooks

    def commit(self, built: BuiltPools) -> None:
        chain, requests = self._chain, built.req_to_token_pool
        chain.pool = self._pool
        chain.watch = requests.watch = TableWatch(self._pool, requests)
        for band, tables in self._pool.tables.items():
            band.tables, band.__class__ = tables, MiddleBand if isinstance(band, FloatBand) else EndBand
            band.adopt_lists()
        chain.token_bands = (chain.full_attn_allocator, *chain.window_allocators.values())
        chain.__class__, chain.storage.__class__, requests.__class__ = ChainAdapter, ChainStorage, WatchedTable
        if chain.state is not None:
            chain.state.slots._take = chain.alloc_state_slots  # It was bound to the stock method.
            chain.state.slots.pool = chain.pool
        if self._clear_states is not None:
            chain.state.pool.clear_slots = self._clear_states

    def describe(self) -> str:
        chain, bands = self._chain, ", ".join(band.sub_pool_name for band in self._chain.members)
        memory = f"unified memory of {chain.arena.total_bytes} bytes ({bands}), pages of {chain.page_size}"
        return f"{memory}; {describe_kernels(self._pool)}"


FEATURE = UnifiedFeature


def prepare_for_caching_req(
    original: Method, component: Any, req: Req, insert_params: Any, token_ids_len: int, is_finished: bool
) -> Any:
    """A request that has finished drops its slots, so the prefix cache can have a view where SGLang makes a copy."""
    kv = req.kv
    if not (is_finished and isinstance(component.cache.token_to_kv_pool_allocator, ChainAdapter)):
        return original(component, req, insert_params, token_ids_len, is_finished)
    name = "mamba_ping_pong_track_buffer" if component.cache.enable_mamba_extra_buffer else "mamba_pool_idx"
    if (slots := getattr(kv, name)) is not None:
        setattr(kv, name, never_copied(slots))
    try:
        return original(component, req, insert_params, token_ids_len, is_finished)
    finally:
        setattr(kv, name, slots)


def free_out_of_window_slots(original: Method, component: Any, req: Req, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(chain := component.cache.token_to_kv_pool_allocator, ChainAdapter):
        chain.watch.expect_insert(req.kv.req_pool_idx, insert_params)


def free_kv_row(original: Method, cache: Cache, kv: KvInfo, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
    original(cache, kv, ranges, **kwargs)
    chain = cache.token_to_kv_pool_allocator
    if isinstance(chain, ChainAdapter) and chain.watch.table is cache.req_to_token_pool.req_to_token:
        for start, end in ranges:
            chain.pool.clear_cells(kv.req_pool_idx, start, end)
