"""Takes over the chain allocator, and spares the copies that SGLang makes as it frees."""

from typing import Any

from fusedpool.pools.bands import BAND_OPERATIONS
from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators.mamba.handles import never_copied
from fusedpool.sglang.allocators.unified.chain import ChainAdapter
from fusedpool.sglang.features import Feature
from fusedpool.sglang.features.pools.takeover import checked_backend
from fusedpool.sglang.features.unified.takeover import ChainTakeover, check_chain
from fusedpool.sglang.protocols import BuiltPools, Cache, KvInfo, Req


class UnifiedFeature(Feature):
    def prepare(self, built: BuiltPools) -> None:
        chain, requests = built.token_to_kv_pool_allocator, built.req_to_token_pool
        check_chain(chain, requests)
        self._takeover = ChainTakeover(chain, requests, checked_backend(requests, set(BAND_OPERATIONS)))

    def hooks(self) -> Hooks:
        hooks = hooks_on("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row)
        if "mamba" in self.traits:
            hooks |= hooks_on("mem_cache.unified_cache.components.mamba.MambaComponent", prepare_for_caching_req)
        if "window" in self.traits:
            hooks |= hooks_on("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots)
        return hooks

    def commit(self, built: BuiltPools) -> None:
        self._takeover.commit()

    def describe(self) -> str:
        return self._takeover.describe()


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
