"""The hooks that unified memory adds to the plugin's, or puts in their place. Each does nothing without an adapter."""

from typing import Any

from sglang.srt.beam_search.batch_tail import num_beam_member_rows
from sglang.srt.environ import envs
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand, window_retire_interval, windows_retire_by_forward

from fusedpool.pools.state_queue import Place
from fusedpool.sglang.eviction import Evictor
from fusedpool.sglang.hooks import Method
from fusedpool.sglang.mamba import Slot
from fusedpool.sglang.rank import Rank
from fusedpool.sglang.unified.chain import ChainAdapter


def run_event_loop(original: Method, scheduler: Any) -> None:
    if isinstance(chain := scheduler.token_to_kv_pool_allocator, ChainAdapter):
        chain.rank = Rank(scheduler)
    original(scheduler)


def check_decode_mem(original: Method, batch: Any, selected_indices: list[int] | None = None) -> Any:
    chain = batch.token_to_kv_pool_allocator
    if isinstance(chain, ChainAdapter):
        count = len(batch.reqs) + (num_beam_member_rows(batch.reqs) if chain.page_size == 1 else 0)
        if chain.pages_fit(chain.token_bands, count):
            return True
    return original(batch, selected_indices)


def alloc_for_decode(original: Method, batch: Any, token_per_req: int) -> Any:
    chain, cache = batch.token_to_kv_pool_allocator, batch.tree_cache
    if not isinstance(chain, ChainAdapter) or token_per_req != 1 or batch.model_config.is_encoder_decoder:
        return original(batch, token_per_req)
    rows, lens = batch.req_pool_indices_cpu.numpy(), batch.seq_lens_cpu.numpy()
    if _evicts_by_length(batch):
        Evictor(chain.frees, cache, window_retire_interval()).evict_due(batch.reqs, rows, lens)  # type: ignore[arg-type]
    elif cache.supports_swa():
        batch.maybe_evict_swa()
    if not chain.pages_fit(chain.token_bands, len(lens)):  # SGLang makes room for a page each.
        evict_from_tree_cache(cache, len(lens) * chain.page_size)
    if (slots := chain.decode(batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu)) is None:
        raise RuntimeError(f"unified memory has no room for a decode: {available_and_evictable_str(cache)}")
    for req in batch.reqs:
        kv = req.kv
        kv.kv_allocated_len += 1
        kv.kv_committed_len += 1
    return slots


def maybe_evict_swa(original: Method, batch: Any) -> None:
    if batch.forward_mode.is_decode() and _evicts_by_length(batch):
        frees = batch.token_to_kv_pool_allocator.frees
        Evictor(frees, batch.tree_cache, window_retire_interval()).evict(batch.reqs)
        frees.book()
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


def prepare_for_caching_req(original: Method, component: Any, *, req: Any, is_finished: bool, **kwargs: Any) -> Any:
    """A request that has finished drops its slots, so the prefix cache can have a view where SGLang makes a copy."""
    kv = req.kv
    if not (is_finished and isinstance(component.cache.token_to_kv_pool_allocator, ChainAdapter)):
        return original(component, req=req, is_finished=is_finished, **kwargs)
    name = "mamba_ping_pong_track_buffer" if component.cache.enable_mamba_extra_buffer else "mamba_pool_idx"
    if (slots := getattr(kv, name)) is not None:
        setattr(kv, name, Slot.of(slots[...], Place(slots, 0, waits=False)))
    try:
        return original(component, req=req, is_finished=True, **kwargs)
    finally:
        setattr(kv, name, slots)


def free_out_of_window_slots(original: Method, component: Any, req: Any, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(chain := component.cache.token_to_kv_pool_allocator, ChainAdapter):
        chain.frees.expect_insert(req.kv.req_pool_idx, insert_params)


def _evicts_by_length(batch: Any) -> bool:
    chain = batch.token_to_kv_pool_allocator
    return (
        isinstance(chain, ChainAdapter)
        and len(chain.window_allocators) == 1
        and batch.tree_cache.supports_swa()
        and not envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get()
        and not windows_retire_by_forward()
    )


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        ("managers.scheduler.Scheduler", run_event_loop),
        ("managers.schedule_batch.ScheduleBatch", maybe_evict_swa),
        ("managers.schedule_batch.ScheduleBatch", _alloc_tracking_slots),
        ("managers.schedule_batch.ScheduleBatch", check_decode_mem),
        ("mem_cache.allocation", alloc_for_decode),
        ("mem_cache.unified_cache.components.mamba.MambaComponent", prepare_for_caching_req),
        ("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots),
    )
}
