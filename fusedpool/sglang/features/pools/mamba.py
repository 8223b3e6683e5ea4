"""The hooks that a Mamba model adds."""

from typing import Any

from fusedpool.sglang import Method
from fusedpool.sglang.allocators.mamba.slots import SlotAdapter


def _slots_of(cache: Any) -> SlotAdapter | None:
    slots = cache.token_to_kv_pool_allocator.state_slots
    return slots if isinstance(slots, SlotAdapter) else None


def _deferring(original: Method, component: Any, *args: Any, **kwargs: Any) -> Any:
    if (slots := _slots_of(component.cache)) is None:
        return original(component, *args, **kwargs)
    slots.defers = True
    try:
        return original(component, *args, **kwargs)
    finally:
        slots.defers = False


def _before_a_load(original: Method, component: Any, *args: Any, **kwargs: Any) -> Any:
    if slots := _slots_of(component.cache):
        slots.pool.apply_staged()
    return original(component, *args, **kwargs)


def _after_a_boundary(original: Method, batch: Any, candidates: Any) -> Any:
    took = original(batch, candidates)
    if slots := _slots_of(batch):
        slots.pool.apply_staged()
    return took


_COMPONENT = "sglang.srt.mem_cache.unified_cache.components.mamba.MambaComponent"
_BATCH = "sglang.srt.managers.schedule_batch.ScheduleBatch"
HOOKS: dict[str, Method] = {
    # The slots that these take wait for the batch's launch.
    f"{_COMPONENT}.finalize_match_result_in_cache": _deferring,
    f"{_COMPONENT}.prepare_for_caching_req": _deferring,
    # These read slots or the ping-pong table, so the queue is launched for them.
    f"{_COMPONENT}.prepare_load_back": _before_a_load,
    f"{_COMPONENT}.prepare_buffer_load_back": _before_a_load,
    f"{_BATCH}._alloc_tracking_slots": _after_a_boundary,
}
