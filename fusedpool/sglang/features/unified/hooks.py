"""The hooks that unified memory adds to the plugin's, or puts in their place. Each does nothing without an adapter."""

from typing import Any

from fusedpool.sglang import Method
from fusedpool.sglang.allocators.mamba.handles import never_copied
from fusedpool.sglang.allocators.unified.chain import ChainAdapter
from fusedpool.sglang.features.fused_step.unified import ChainDecoder
from fusedpool.sglang.startup.rank import Rank


def run_event_loop(original: Method, scheduler: Any) -> None:
    if isinstance(chain := scheduler.token_to_kv_pool_allocator, ChainAdapter):
        prepares = not scheduler.model_config.is_encoder_decoder
        chain.rank = Rank(scheduler)
        chain.decoder = ChainDecoder(scheduler.tree_cache, scheduler.beam_coordinator, prepares=prepares)
    original(scheduler)


def prepare_for_caching_req(
    original: Method, component: Any, req: Any, insert_params: Any, token_ids_len: int, is_finished: bool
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


def free_out_of_window_slots(original: Method, component: Any, req: Any, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(chain := component.cache.token_to_kv_pool_allocator, ChainAdapter):
        chain.watch.expect_insert(req.kv.req_pool_idx, insert_params)


def free_kv_row(original: Method, cache: Any, kv: Any, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
    original(cache, kv, ranges, **kwargs)
    chain = cache.token_to_kv_pool_allocator
    if isinstance(chain, ChainAdapter) and chain.watch.table is cache.req_to_token_pool.req_to_token:
        for start, end in ranges:
            chain.pool.clear_cells(kv.req_pool_idx, start, end)


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        ("managers.scheduler.Scheduler", run_event_loop),
        ("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row),
        ("mem_cache.unified_cache.components.mamba.MambaComponent", prepare_for_caching_req),
        ("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots),
    )
}
