"""The hooks above the allocator. Each wraps one SGLang method, and does nothing unless it finds an adapter."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv.alloc.demand import window_retire_interval, windows_retire_by_forward
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from fusedpool.sglang.allocators import Adapter
from fusedpool.sglang.eviction import evict_decoding
from fusedpool.sglang.frees import FreeQueue
from fusedpool.sglang.slots import SlotAdapter
from fusedpool.sglang.status import NAME
from fusedpool.sglang.storage import release_row
from fusedpool.sglang.window import WindowAdapter

Method = Callable[..., Any]


def queues_of(allocator: Any) -> list[FreeQueue]:
    """The KV pool's queue and the state pool's, or none where stock serves."""
    if not isinstance(allocator, Adapter):
        return []
    slots = allocator.state_slots
    return [allocator.frees, slots.frees] if isinstance(slots, SlotAdapter) else [allocator.frees]


def tick(allocator: Any) -> None:
    for queue in queues_of(allocator):
        queue.tick()


def run_batch(original: Method, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    tick(scheduler.token_to_kv_pool_allocator)
    return original(scheduler, *args, **kwargs)


def maybe_evict_swa(original: Method, batch: Any) -> None:
    allocator, cache = batch.token_to_kv_pool_allocator, batch.tree_cache
    if (
        isinstance(allocator, WindowAdapter)
        and batch.forward_mode.is_decode()
        and cache.supports_swa()
        and not envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get()
        and not windows_retire_by_forward()
    ):
        evict_decoding(allocator.frees, cache, batch.reqs, window_retire_interval())
        allocator.frees.flush()
    else:
        original(batch)  # Its own loop, which the storage still turns into one launch.


def check_decode_mem(original: Method, batch: Any, selected_indices: list[int] | None = None) -> Any:
    """Before anyone is retracted, take back the pages that are outside their windows but not yet due."""
    if original(batch, selected_indices):
        return True
    allocator, cache = batch.token_to_kv_pool_allocator, batch.tree_cache
    return (
        isinstance(allocator, WindowAdapter)
        and cache.supports_swa()
        and evict_decoding(allocator.frees, cache, batch.reqs, 1)
        and original(batch, selected_indices)
    )


def free_kv_row(original: Method, cache: Any, kv: Any, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
    allocator = cache.token_to_kv_pool_allocator
    ours = isinstance(allocator, Adapter) and allocator.frees.requests is cache.req_to_token_pool
    if not (ours and release_row(allocator.frees, kv, ranges)):
        original(cache, kv, ranges, **kwargs)


def free_out_of_window_slots(original: Method, component: Any, req: Any, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(allocator := component.cache.token_to_kv_pool_allocator, WindowAdapter):
        allocator.frees.expect_insert(req.kv.req_pool_idx, insert_params)


def write(original: Method, requests: Any, indices: Any, values: Any) -> None:
    if (frees := getattr(requests, "fusedpool_frees", None)) is not None:
        frees.before_write(indices)
    original(requests, indices, values)


def _free_slot_mamba(original: Method, sessions: Any, slot: Any) -> None:
    """A session that closes drops its slot tensors, so they can be queued with no copy."""
    slots = sessions.cache.token_to_kv_pool_allocator.state_slots
    if not isinstance(slots, SlotAdapter):
        original(sessions, slot)
        return
    slots.handed_over = True
    try:
        original(sessions, slot)
    finally:
        slots.handed_over = False


def _check_all_pools(original: Method, checker: Any, stats: Any, *args: Any, **kwargs: Any) -> Any:
    """The host counts a faulty free until a read corrects it, so ask the device before a leak alarm is raised."""
    leaks, messages = original(checker, stats, *args, **kwargs)
    queues = queues_of(checker.token_to_kv_pool_allocator) if leaks else []
    if not queues or not queues[0].on_scheduler_thread():
        return leaks, messages
    for queue in queues:
        queue.settle()
    return original(checker, checker.pool_stats_observer.get_pool_stats(), *args, **kwargs)


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        ("managers.scheduler.Scheduler", run_batch),
        ("managers.schedule_batch.ScheduleBatch", maybe_evict_swa),
        ("managers.schedule_batch.ScheduleBatch", check_decode_mem),
        ("managers.scheduler_components.invariant_checker.SchedulerInvariantChecker", _check_all_pools),
        ("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row),
        ("mem_cache.memory_pool.ReqToTokenPool", write),
        ("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots),
        ("session.streaming_session.StreamingSession", _free_slot_mamba),
    )
}
_installed: set[str] = set()


def install() -> str | None:
    """Apply every hook, once. Names one that did not take: SGLang only logs that, or skips a target already hooked."""
    before = {target: _resolve(target) for target in HOOKS if target not in _installed}
    for target in before:
        HookRegistry.register(target, HOOKS[target], HookType.AROUND, source=HookSource(NAME, NAME))
    HookRegistry.apply_hooks()
    _installed.update(target for target, method in before.items() if _resolve(target) is not method)
    return next((f"the hook on {target} did not take" for target in HOOKS if target not in _installed), None)


def _resolve(target: str) -> object:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None
