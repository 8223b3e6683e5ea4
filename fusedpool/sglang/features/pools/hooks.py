"""Ends each step on the pools, looks for faults before its tokens are kept, and stages frees by row and range."""

from typing import Any

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.allocators.storage import release_row
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.watch import WRITTEN
from fusedpool.sglang.features import Feature
from fusedpool.sglang.features.pools import coverage, mamba
from fusedpool.sglang.features.pools.recovery import Recovery
from fusedpool.sglang.features.pools.takeover import Takeover, checked_backend, operations_of
from fusedpool.sglang.protocols import Batch, BuiltPools, Cache, HasAllocator, KvInfo, Req, RequestTable, Scheduler
from fusedpool.sglang.startup.catalog import Traits

_RESULT_PROCESSOR = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_CHECKER = "managers.scheduler_components.invariant_checker.SchedulerInvariantChecker"


class PoolsFeature(Feature):
    """In unified memory, the `unified` feature brings the adapters."""

    _takeover: Takeover | None = None

    def __init__(self, configurator: Any, traits: Traits) -> None:
        super().__init__(configurator, traits)
        coverage.check_options(traits)

    def prepare(self, built: BuiltPools) -> None:
        allocator, requests = built.token_to_kv_pool_allocator, built.req_to_token_pool
        coverage.check_device(allocator)
        if "static" in self.traits:
            coverage.check_static_pools(allocator, requests)
            self._takeover = Takeover(allocator, requests, checked_backend(requests, operations_of(allocator)))

    def hooks(self) -> Hooks:
        ends_step = _pp_launch_batch if "pipeline" in self.traits else run_batch
        hooks = {
            **hooks_on("managers.scheduler.Scheduler", get_next_batch_to_run, _get_new_batch_prefill_raw, ends_step),
            **hooks_on(_RESULT_PROCESSOR, _rows_still_in_batch),
            **hooks_on(_CHECKER, _check_all_pools),
        }
        if "static" in self.traits:
            hooks |= hooks_on("mem_cache.base_prefix_cache.BasePrefixCache", free_kv_row)
            hooks |= hooks_on("mem_cache.memory_pool.ReqToTokenPool", write)
        if self.traits >= {"static", "window"}:
            hooks |= hooks_on("mem_cache.unified_cache.components.swa.SWAComponent", free_out_of_window_slots)
        if self.traits >= {"static", "mamba"}:
            hooks |= mamba.HOOKS
        return hooks

    def compare_with_stock(self) -> None:
        from fusedpool.sglang.features.pools.comparison import compare_allocators

        compare_allocators()

    def commit(self, built: BuiltPools) -> None:
        if self._takeover:
            self._takeover.commit()

    def describe(self) -> str | None:
        return self._takeover.describe() if self._takeover else None

    def start(self, scheduler: Scheduler) -> None:
        if recovery_of(scheduler) is None:  # `disaggregation` brings its own.
            scheduler.token_to_kv_pool_allocator.fusedpool_recovery = Recovery(scheduler)

    def figures(self, scheduler: Scheduler) -> dict[str, Any]:
        stats = [watch.pool.stats() for watch in watches_of(scheduler.token_to_kv_pool_allocator)]
        costs = {"launches": sum(pool.launches for pool in stats), "host_syncs": sum(pool.host_syncs for pool in stats)}
        return costs | (recovery.figures() if (recovery := recovery_of(scheduler)) else {})


FEATURE = PoolsFeature


def recovery_of(owner: HasAllocator) -> Recovery | None:
    return getattr(owner.token_to_kv_pool_allocator, "fusedpool_recovery", None)


# A step, in the order in which the scheduler calls these. While it gets the next batch, it also calls
# `check_decode_mem` and `prepare_for_decode`, which `fused_step/hooks.py` has.


def get_next_batch_to_run(original: Method, scheduler: Scheduler, running_batch: Batch, last_batch: Batch) -> Any:
    """Retract the requests that a fault has reached, before the next batch is built on them."""
    if recovery := recovery_of(scheduler):
        recovery.before_scheduling(running_batch, last_batch)
    return original(scheduler, running_batch, last_batch)


def _get_new_batch_prefill_raw(original: Method, scheduler: Scheduler, *, running_batch: Batch, **kwargs: Any) -> Any:
    """Start no prefill during a recovery."""
    if (recovery := recovery_of(scheduler)) and recovery.under_way:
        return None, running_batch
    return original(scheduler, running_batch=running_batch, **kwargs)


def run_batch(original: Method, scheduler: Scheduler, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    """Apply the staged work and end the step, on the scheduler's stream."""
    if recovery := recovery_of(scheduler):
        recovery.tick(batch)
    return original(scheduler, batch, *args, **kwargs)


def _pp_launch_batch(original: Method, scheduler: Scheduler, mb_id: int, batch: Batch, *args: Any) -> Any:
    """The same for a pipeline, which calls `run_batch` on the forward stream."""
    if recovery := recovery_of(scheduler):
        recovery.tick(batch)
    return original(scheduler, mb_id, batch, *args)


def _rows_still_in_batch(original: Method, processor: HasAllocator, batch: Batch) -> Any:
    """Drop the tokens of a step that ran on padding."""
    rows, recovery = original(processor, batch), recovery_of(processor)
    return recovery.rows_to_commit(batch, rows) if recovery else rows


def _check_all_pools(original: Method, checker: Any, stats: Any, *args: Any, **kwargs: Any) -> Any:
    """The host counts a faulty free until the device is asked, so ask the device before SGLang reports a leak."""
    leaks, messages = original(checker, stats, *args, **kwargs)
    recovery = recovery_of(checker)
    may_ask = recovery and checker.token_to_kv_pool_allocator.watch.on_scheduler_thread()
    if recovery and may_ask and recovery.look_when_idle(leaks=leaks):
        return original(checker, checker.pool_stats_observer.get_pool_stats(), *args, **kwargs)
    return leaks, messages


# Frees


def free_kv_row(original: Method, cache: Cache, kv: KvInfo, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
    """Stage a row and its ranges, where SGLang would copy their slots."""
    watch = getattr(cache.req_to_token_pool, "fusedpool_watch", None)
    if not (watch and watch.requests is cache.req_to_token_pool and release_row(watch, kv, ranges)):
        original(cache, kv, ranges, **kwargs)


def write(original: Method, requests: RequestTable, indices: Any, values: Any) -> None:
    """A staged free reads its row when it is launched, so it must be launched before the row changes."""
    if values is WRITTEN:
        return
    if (watch := getattr(requests, "fusedpool_watch", None)) is not None:
        watch.before_write(indices)
    original(requests, indices, values)


def free_out_of_window_slots(original: Method, component: Any, req: Req, pre_len: int, insert_params: Any) -> None:
    """A prefill's eviction can stay staged while its row is rewritten, by reading the prefix cache's copy."""
    original(component, req, pre_len, insert_params)
    if isinstance(allocator := component.cache.token_to_kv_pool_allocator, WindowAdapter):
        allocator.watch.expect_insert(req.kv.req_pool_idx, insert_params)
