"""The hooks that unified memory adds to the plugin's, or puts in their place. Each does nothing without an adapter."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand, window_retire_interval, windows_retire_by_forward

from fusedpool.sglang.eviction import evict_decoding
from fusedpool.sglang.hooks import Method
from fusedpool.sglang.rank import Rank
from fusedpool.sglang.unified.chain import ChainAdapter


def run_event_loop(original: Method, scheduler: Any) -> None:
    if isinstance(chain := scheduler.token_to_kv_pool_allocator, ChainAdapter):
        chain.rank = Rank(scheduler)
    original(scheduler)


def alloc_for_decode(original: Method, batch: Any, token_per_req: int) -> Any:
    chain = batch.token_to_kv_pool_allocator
    if not isinstance(chain, ChainAdapter) or token_per_req != 1 or batch.model_config.is_encoder_decoder:
        return original(batch, token_per_req)
    batch.maybe_evict_swa()
    evict_from_tree_cache(batch.tree_cache, batch.seq_lens.numel() * chain.page_size)
    slots = chain.decode(batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu)
    if slots is None:
        raise RuntimeError(f"unified memory has no room for a decode: {available_and_evictable_str(batch.tree_cache)}")
    for req in batch.reqs:
        req.kv.allocate_decode(1)
    return slots


def maybe_evict_swa(original: Method, batch: Any) -> None:
    chain: Any = batch.token_to_kv_pool_allocator
    if (
        _has_one_window(batch)
        and batch.forward_mode.is_decode()
        and not envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get()
        and not windows_retire_by_forward()
    ):
        evict_decoding(chain.frees, batch.tree_cache, batch.reqs, window_retire_interval())
        chain.frees.flush()
    else:
        original(batch)  # Its own loop, in a free group.


def _alloc_tracking_slots(original: Method, batch: Any, candidates: list[tuple[Any, int]]) -> Any:
    chain, cache, count = batch.token_to_kv_pool_allocator, batch.tree_cache, len(candidates)
    if not (count and isinstance(chain, ChainAdapter)):
        return original(batch, candidates)
    if not chain.state_slots_fit(count) and cache.supports_mamba():
        cache.evict_for_alloc(KVDemand(state_slots=count))
    served = chain.storage.take_tracking_slots(candidates)
    return [place < served for place in range(count)]


def mamba_lazy_undo_prealloc_at_boundary(original: Method, batch: Any) -> None:
    _in_free_group(batch.token_to_kv_pool_allocator, lambda: original(batch))


def release_kv_cache(original: Method, req: Any, tree_cache: Any, **options: Any) -> None:
    """SGLang retracts and aborts outside any free group, and a request has several ranges and slots."""
    _in_free_group(tree_cache.token_to_kv_pool_allocator, lambda: original(req, tree_cache, **options))


def free_out_of_window_slots(original: Method, component: Any, req: Any, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(chain := component.cache.token_to_kv_pool_allocator, ChainAdapter):
        chain.frees.expect_insert(req.kv.req_pool_idx, insert_params)


def _has_one_window(batch: Any) -> bool:
    chain = batch.token_to_kv_pool_allocator
    return isinstance(chain, ChainAdapter) and len(chain.window_allocators) == 1 and batch.tree_cache.supports_swa()


def _in_free_group(chain: Any, frees: Method) -> None:
    if not isinstance(chain, ChainAdapter) or chain.free_group is not None:
        frees()
        return
    chain.free_group_begin()
    try:
        frees()
    finally:
        chain.free_group_end()


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        ("managers.scheduler.Scheduler", run_event_loop),
        ("managers.schedule_batch.ScheduleBatch", maybe_evict_swa),
        ("managers.schedule_batch.ScheduleBatch", _alloc_tracking_slots),
        ("managers.schedule_batch.ScheduleBatch", mamba_lazy_undo_prealloc_at_boundary),
        ("mem_cache.allocation", alloc_for_decode),
        ("mem_cache.common", release_kv_cache),
        ("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots),
    )
}
