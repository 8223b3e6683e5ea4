"""The hooks that a Mamba model adds: which of SGLang's calls may leave a slot staged, and which read one."""

from typing import Any

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators.mamba.slots import SlotAdapter
from fusedpool.sglang.protocols import Batch, HasAllocator


def _slots_of(owner: HasAllocator) -> SlotAdapter | None:
    slots = owner.token_to_kv_pool_allocator.state_slots
    return slots if isinstance(slots, SlotAdapter) else None


def _deferring(original: Method, component: Any, *args: Any, **kwargs: Any) -> Any:
    """The slots that this takes are not read before the batch's launch, so they can wait for it."""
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


def prepare_for_decode(original: Method, batch: Batch) -> None:
    """SGLang is about to read the ping-pong table."""
    if slots := _slots_of(batch):
        slots.pool.apply_staged()
    original(batch)


def _alloc_tracking_slots(original: Method, batch: Batch, candidates: Any) -> Any:
    """SGLang reads the table again once the requests at a boundary have their slots."""
    took = original(batch, candidates)
    if slots := _slots_of(batch):
        slots.pool.apply_staged()
    return took


_COMPONENT = "sglang.srt.mem_cache.unified_cache.components.mamba.MambaComponent"
HOOKS: Hooks = {
    f"{_COMPONENT}.finalize_match_result_in_cache": _deferring,
    f"{_COMPONENT}.prepare_for_caching_req": _deferring,
    f"{_COMPONENT}.prepare_load_back": _before_a_load,
    f"{_COMPONENT}.prepare_buffer_load_back": _before_a_load,
    **hooks_on("managers.schedule_batch.ScheduleBatch", prepare_for_decode, _alloc_tracking_slots),
}
