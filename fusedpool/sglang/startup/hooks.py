"""The hooks above the allocator. Each wraps one SGLang method, and does nothing unless it finds an adapter."""

import pkgutil
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from fusedpool.sglang import Method
from fusedpool.sglang.allocators.pages import Adapter
from fusedpool.sglang.allocators.storage import release_row
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.unpaired import AllWindowAdapter, would_cache_freed_slots
from fusedpool.sglang.allocators.watch import WRITTEN
from fusedpool.sglang.features.fused_step import decode, prefill
from fusedpool.sglang.features.pools import mamba
from fusedpool.sglang.startup.rank import Rank
from fusedpool.sglang.startup.status import NAME


def rank_of(owner: Any) -> Rank | None:
    """The plugin's state for the scheduler that `owner` works for, or None where stock serves."""
    return getattr(owner.token_to_kv_pool_allocator, "rank", None)


def run_event_loop(original: Method, scheduler: Any) -> None:
    if isinstance(allocator := scheduler.token_to_kv_pool_allocator, Adapter):
        allocator.rank, allocator.decoder = Rank(scheduler), decode.decoder_for(scheduler)
    original(scheduler)


def get_next_batch_to_run(original: Method, scheduler: Any, running_batch: Any, last_batch: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.recovery.before_scheduling(running_batch, last_batch)
        rank.publish(idle=False)
    return original(scheduler, running_batch, last_batch)


def _get_new_batch_prefill_raw(original: Method, scheduler: Any, *, running_batch: Any, **kwargs: Any) -> Any:
    if (rank := rank_of(scheduler)) and rank.recovery.under_way:
        return None, running_batch
    if rank and rank.admission and (scheduler.waiting_queue or not running_batch.reqs):
        return rank.admission.plan_prefill(
            partial(original, scheduler, running_batch=running_batch, **kwargs), running_batch
        )
    return original(scheduler, running_batch=running_batch, **kwargs)


def get_prefill_adder_class(original: Method, scheduler: Any) -> Any:
    stock, rank = original(scheduler), rank_of(scheduler)
    return rank.admission.adder_class(stock) if rank and rank.admission else stock


def _add_request_to_queue(original: Method, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    if (rank := rank_of(scheduler)) and rank.admission:
        rank.admission.note_queued(req, retracted=kwargs.get("is_retracted", False))
    return original(scheduler, req, *args, **kwargs)


def retract_decode(original: Method, *, batch: Any, **kwargs: Any) -> Any:
    ending = [req for req in batch.reqs if req.to_finish is not None]  # such as by their clients' aborts
    retracted, ratio, doomed = original(batch=batch, **kwargs)
    if doomed and (rank := rank_of(batch)) and rank.admission:
        retracted += rank.admission.reprieve(doomed, ending)
    return retracted, ratio, doomed


def run_batch(original: Method, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if (rank := rank_of(scheduler)) and not rank.pipelined:
        rank.recovery.tick(batch)
    return original(scheduler, batch, *args, **kwargs)


def _pp_launch_batch(original: Method, scheduler: Any, mb_id: int, batch: Any, *args: Any) -> Any:
    """A pipeline calls `run_batch` on the forward stream, and the queued frees belong on the scheduler's."""
    if rank := rank_of(scheduler):
        rank.recovery.tick(batch)
    return original(scheduler, mb_id, batch, *args)


def _rows_still_in_batch(original: Method, processor: Any, batch: Any) -> Any:
    rows, rank = original(processor, batch), rank_of(processor)
    return rank.recovery.rows_to_commit(batch, rows) if rank else rows


def release(original: Method, retirer: Any, req: Any, **kwargs: Any) -> None:
    if (rank := rank_of(retirer.tree_cache)) is None:
        original(retirer, req, **kwargs)
        return
    if rank.admission:
        rank.admission.note_finish(req)
    rank.leaving = req
    original(retirer, req, **kwargs)
    rank.leaving = None


def _checkpoint_into_tree(original: Method, cache: Any, req: Any, *, up_to: int, **kwargs: Any) -> None:
    rank = rank_of(cache)
    if not (rank and rank.leaving is req and rank.finisher and rank.finisher.insert(req, up_to)):
        original(cache, req, up_to=up_to, **kwargs)


def free_kv_row(original: Method, cache: Any, kv: Any, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
    allocator = cache.token_to_kv_pool_allocator
    ours = isinstance(allocator, Adapter) and allocator.watch.requests is cache.req_to_token_pool
    if not (ours and release_row(allocator.watch, kv, ranges)):
        original(cache, kv, ranges, **kwargs)


def free_out_of_window_slots(original: Method, component: Any, req: Any, pre_len: int, insert_params: Any) -> None:
    original(component, req, pre_len, insert_params)
    if isinstance(allocator := component.cache.token_to_kv_pool_allocator, WindowAdapter):
        allocator.watch.expect_insert(req.kv.req_pool_idx, insert_params)


def checkpoint(original: Method, cache: Any, req: Any, **kwargs: Any) -> None:
    if not (isinstance(cache.token_to_kv_pool_allocator, AllWindowAdapter) and would_cache_freed_slots(req.kv)):
        original(cache, req, **kwargs)


def write(original: Method, requests: Any, indices: Any, values: Any) -> None:
    if values is WRITTEN:
        return
    if (watch := getattr(requests, "fusedpool_watch", None)) is not None:
        watch.before_write(indices)
    original(requests, indices, values)


def _check_all_pools(original: Method, checker: Any, stats: Any, *args: Any, **kwargs: Any) -> Any:
    """The host counts a faulty free until the device is asked, so ask it before a leak alarm is raised."""
    leaks, messages = original(checker, stats, *args, **kwargs)
    rank = rank_of(checker)
    if not (rank and checker.token_to_kv_pool_allocator.watch.on_scheduler_thread()):
        return leaks, messages
    if rank.recovery.look_when_idle(leaks=leaks):
        leaks, messages = original(checker, checker.pool_stats_observer.get_pool_stats(), *args, **kwargs)
    rank.publish(idle=True)
    return leaks, messages


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        # Set up the decoder, admission, recovery and metrics.
        ("managers.scheduler.Scheduler", run_event_loop),
        # Retract after a fault, and start no prefill meanwhile. Otherwise admission says when to look at the queue.
        ("managers.scheduler.Scheduler", get_next_batch_to_run),
        ("managers.scheduler.Scheduler", _get_new_batch_prefill_raw),
        # Launch the queues and close the step, on the scheduler's stream.
        ("managers.scheduler.Scheduler", run_batch),
        ("managers.scheduler.Scheduler", _pp_launch_batch),
        # Drop the tokens of a step that ran on padding.
        ("managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor", _rows_still_in_batch),
        # Admit by a forecast, which learns from where requests end and from retractions.
        ("managers.scheduler.Scheduler", get_prefill_adder_class),
        ("managers.scheduler.Scheduler", _add_request_to_queue),
        # Queue a request again where SGLang would abort it for memory that others hold.
        ("managers.schedule_batch", retract_decode),
        ("managers.scheduler_components.request_retirer.RequestRetirer", release),
        # One launch for a decode step, and one for a prefill.
        ("managers.schedule_batch.ScheduleBatch", decode.maybe_evict_swa),
        ("managers.schedule_batch.ScheduleBatch", decode.check_decode_mem),
        ("managers.schedule_batch.ScheduleBatch", decode.prepare_for_decode),
        ("speculative.eagle_utils", decode.eagle_prepare_for_decode),
        ("mem_cache.allocation", decode.alloc_for_spec_decode),
        ("mem_cache.kv.alloc.iteration_ids.IterationIds", decode._window_in),
        ("mem_cache.allocation", prefill.alloc_for_extend),
        # Ask the device before a leak alarm.
        ("managers.scheduler_components.invariant_checker.SchedulerInvariantChecker", _check_all_pools),
        # Queue a row and a range with no copy, and launch that before the row changes.
        ("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row),
        ("mem_cache.memory_pool.ReqToTokenPool", write),
        # Cache a finished request's tokens without rewriting its row.
        ("mem_cache.unified_radix_cache.UnifiedRadixCache", _checkpoint_into_tree),
        # Keep freed slots out of an all-window model's cache, where stock stores them.
        ("mem_cache.pure_swa_radix_cache.PureSWARadixCache", checkpoint),
        # Let a prefill's eviction wait, by reading the prefix cache's copy of the row.
        ("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots),
    )
} | mamba.HOOKS
_installed: set[str] = set()


def nested(inner: dict[str, Method], outer: dict[str, Method]) -> dict[str, Method]:
    """Both sets of hooks, as one for each target: SGLang warns of a target that has two."""

    def both(first: Method, second: Method) -> Method:
        return lambda original, *args, **kwargs: first(partial(second, original), *args, **kwargs)

    return inner | {target: both(hook, inner[target]) if target in inner else hook for target, hook in outer.items()}


def install(hooks: dict[str, Method]) -> str | None:
    """Apply every hook, once. Names one that did not take: SGLang only logs that, or skips a target already hooked."""
    before = {target: _resolve(target) for target in hooks if target not in _installed}
    for target in before:
        HookRegistry.register(target, hooks[target], HookType.AROUND, source=HookSource(NAME, NAME))
    HookRegistry.apply_hooks()
    _installed.update(target for target, method in before.items() if _resolve(target) is not method)
    return next((f"the hook on {target} did not take" for target in before if target not in _installed), None)


def _resolve(target: str) -> object:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None
