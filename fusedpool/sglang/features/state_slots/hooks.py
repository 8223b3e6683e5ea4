"""The hooks that let a request run with no checkpoint. Each does nothing unless slots are taken on demand."""

from itertools import compress
from typing import Any

from sglang.srt.managers.schedule_batch import _MambaRadixCacheV2TrackEntry

from fusedpool.sglang import Method
from fusedpool.sglang.allocators import NO_SLOT
from fusedpool.sglang.features.state_slots.slots import StateSlots

_UNTRACKED = _MambaRadixCacheV2TrackEntry(track_mask=False, track_position=-1, track_seqlen=-1)


def slots_of(owner: Any) -> StateSlots | None:
    return getattr(owner.token_to_kv_pool_allocator, "on_demand", None)


def alloc_for_extend(original: Method, batch: Any) -> Any:
    if (slots := slots_of(batch)) is None:
        return original(batch)
    writing = slots.before_prefill(batch.reqs)
    allocated = original(batch)
    if writing:
        candidates = [(req, req.kv.mamba_next_track_idx) for req in writing]
        for req in writing[batch.tree_cache.kv_storage().take_tracking_slots(candidates, batch.tree_cache) :]:
            slots.note_skip(req)
    return allocated


def _mamba_radix_cache_v2_req_prepare_for_extend(original: Method, batch: Any, req: Any) -> Any:
    return _UNTRACKED if req.kv.mamba_ping_pong_empty[req.kv.mamba_next_track_idx] else original(batch, req)


def _alloc_tracking_slots(original: Method, batch: Any, candidates: list[tuple[Any, int]]) -> Any:
    if not candidates or (slots := slots_of(batch)) is None:
        return original(batch, candidates)
    chosen = slots.at_boundary([req for req, _ in candidates])
    served = iter(original(batch, list(compress(candidates, chosen))))
    return [is_chosen and next(served) for is_chosen in chosen]


def _try_alloc_mamba_slot(original: Method, component: Any, req: Any = None) -> Any:
    """Where a running request donates its checkpoint, SGLang would give it a slot for the next one at once."""
    cache = component.cache
    if req is not None and cache.enable_mamba_extra_buffer and slots_of(cache):
        return NO_SLOT
    return original(component, req)


def prepare_for_caching_req(
    original: Method, component: Any, req: Any, insert_params: Any, token_ids_len: int, is_finished: bool
) -> Any:
    kv = req.kv
    if kv.mamba_ping_pong_empty and kv.mamba_ping_pong_empty[kv.mamba_last_track_idx] and slots_of(component.cache):
        kv.mamba_last_track_seqlen = None  # A verify that was in flight may have named a slot that was given up.
        insert_params.mamba_checkpoint_dropped = not is_finished
    return original(component, req, insert_params, token_ids_len, is_finished)


def cleanup_after_caching_req(
    original: Method, component: Any, req: Any, is_finished: bool, insert_result: Any = None, insert_params: Any = None
) -> None:
    original(component, req, is_finished, insert_result, insert_params)
    if slots := slots_of(component.cache):
        if is_finished and req.finished():
            slots.prefixes.note_finish(req, 0 if insert_result is None else req.kv.cache_protected_len)
        elif insert_result is not None:
            slots.prefixes.note_cached(req)


_BATCH, _COMPONENT = "managers.schedule_batch.ScheduleBatch", "mem_cache.unified_cache.components.mamba.MambaComponent"
HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        # Take a checkpoint's slot just before it is written, or skip the checkpoint.
        ("mem_cache.allocation", alloc_for_extend),
        (_BATCH, _mamba_radix_cache_v2_req_prepare_for_extend),
        (_BATCH, _alloc_tracking_slots),
        (_COMPONENT, _try_alloc_mamba_slot),
        # Cache no empty entry, and learn which states are left.
        (_COMPONENT, prepare_for_caching_req),
        (_COMPONENT, cleanup_after_caching_req),
    )
}
