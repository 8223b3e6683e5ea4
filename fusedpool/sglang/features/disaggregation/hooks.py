"""The hooks for SGLang's prefill and decode workers, whose event loops and queues are their own."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.runtime_context import get_disagg, get_serving
from torch.overrides import TorchFunctionMode

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators.watch import WRITTEN
from fusedpool.sglang.features import Feature, Uncovered
from fusedpool.sglang.features.disaggregation.arrivals import Arrivals
from fusedpool.sglang.features.disaggregation.recovery import DecodeRecovery, PrefillRecovery
from fusedpool.sglang.features.disaggregation.sends import PageIds, Sends
from fusedpool.sglang.features.pools.hooks import recovery_of
from fusedpool.sglang.protocols import Allocator, Batch, BuiltPools, Cache, Req, RequestTable, Scheduler
from fusedpool.sglang.startup.catalog import Traits

_TESTED_TRANSFERS = ("mooncake", "nixl", "mori", "fake")


class DisaggregationFeature(Feature):
    def __init__(self, configurator: Any, traits: Traits) -> None:
        super().__init__(configurator, traits)
        disagg = get_disagg()
        self._prefills: bool = disagg.disaggregation_mode == "prefill"
        if disagg.disaggregation_transfer_backend not in _TESTED_TRANSFERS:
            raise Uncovered(f"the {disagg.disaggregation_transfer_backend} transfer back end is not covered")
        # Each of these sends, stores or keeps KV at a point where recovery has not yet looked for faults.
        for used, what in (
            ("pipeline" in traits, "pipeline parallelism"),
            (get_serving().enable_streaming_session, "streaming sessions"),
            (disagg.disaggregation_decode_enable_offload_kvcache, "KV offload from the decode worker"),
            (disagg.disaggregation_decode_host_receive_threshold < 1, "receiving into host memory"),
        ):
            if used:
                raise Uncovered(f"disaggregation with {what} is not covered")

    def prepare(self, built: BuiltPools) -> None:
        allocator = built.token_to_kv_pool_allocator
        if allocator.has_window_pool and (type(allocator) is not SWATokenToKVPoolAllocator or allocator.swa_req_ring):
            raise Uncovered("all-window models and window rings are not covered on a prefill or decode worker")
        if hasattr(DecodeReqToTokenPool.write, "__wrapped__"):
            raise Uncovered("another plugin hooks DecodeReqToTokenPool.write")

    def hooks(self) -> Hooks:
        return _PREFILL_HOOKS if self._prefills else _DECODE_HOOKS

    def start(self, scheduler: Scheduler) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        if self._prefills:
            allocator.fusedpool_recovery, allocator.fusedpool_sends = PrefillRecovery(scheduler), Sends(scheduler)
        else:
            allocator.fusedpool_recovery = recovery = DecodeRecovery(scheduler)
            scheduler.req_to_token_pool.fusedpool_arrivals = Arrivals(scheduler, recovery.note_taken)


FEATURE = DisaggregationFeature


# A prefill worker


def _sends_of(owner: Any) -> Sends | None:
    """`owner` is the allocator, or the transfer's arguments."""
    return getattr(owner, "fusedpool_sends", None)


def get_next_disagg_prefill_batch_to_run(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    """Retract or abort the requests that a fault has reached."""
    if recovery := recovery_of(scheduler):
        recovery.before_scheduling()
    return original(scheduler, *args, **kwargs)


def process_batch_result_disagg_prefill(original: Method, scheduler: Scheduler, batch: Batch, result: Any) -> None:
    """Drop a result that ran on padding before its KV is sent. Hold any other's sends, to answer them from one read."""
    recovery, sends = recovery_of(scheduler), _sends_of(scheduler.token_to_kv_pool_allocator)
    if not (sends and isinstance(recovery, PrefillRecovery)):
        original(scheduler, batch, result)
    elif recovery.keeps_result(batch):
        sends.after(partial(original, scheduler, batch, result))
    elif result.copy_done is not None:
        result.copy_done.synchronize()  # Its pages are about to be freed.


def send_kv(original: Method, scheduler: Scheduler, req: Req, end_idx: int | None = None) -> None:
    if not (end_idx is None and (sends := _sends_of(scheduler.token_to_kv_pool_allocator)) and sends.hold(req)):
        original(scheduler, req, end_idx)


def translate_kv_indices_for_transfer(original: Method, allocator: Allocator, kv_indices: Any) -> Any:
    sends = _sends_of(allocator)
    return PageIds(sends.sending.page_ids) if sends and sends.sending else original(allocator, kv_indices)


def state_indices_per_entry(original: Method, kv_args: Any, *args: Any) -> Any:
    sends = _sends_of(kv_args)
    return sends.sending.states if sends and sends.sending else original(kv_args, *args)


_PREFILL_HOOKS = {
    **hooks_on(
        "disaggregation.prefill.SchedulerDisaggregationPrefillMixin",
        get_next_disagg_prefill_batch_to_run,
        process_batch_result_disagg_prefill,
        send_kv,
    ),
    **hooks_on("mem_cache.allocator.base.BaseTokenToKVPoolAllocator", translate_kv_indices_for_transfer),
    **hooks_on("disaggregation.utils", state_indices_per_entry),
}


# A decode worker


def _arrivals_of(table: RequestTable) -> Arrivals | None:
    return getattr(table, "fusedpool_arrivals", None)


def get_next_disagg_decode_batch_to_run(original: Method, scheduler: Scheduler, running_batch: Batch) -> Any:
    """Retract or abort the requests that a fault has reached."""
    if recovery := recovery_of(scheduler):
        recovery.before_scheduling(running_batch)
    return original(scheduler, running_batch=running_batch)


def move_preallocated(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a pass's pages and state slots, and take them all in one launch. No pass runs during a recovery."""
    if (recovery := recovery_of(queue)) and recovery.under_way:
        return [], []
    run_pass = partial(original, queue, *args, **kwargs)
    return arrivals.admit(queue, run_pass) if (arrivals := _arrivals_of(queue.req_to_token_pool)) else run_pass()


def move_resumed(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    return [] if (recovery := recovery_of(queue)) and recovery.under_way else original(queue, *args, **kwargs)


class _WithoutDeviceAssertions(TorchFunctionMode):
    """Holds for the calling thread alone."""

    def __torch_function__(self, function: Method, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if function is torch._assert_async else function(*args, **(kwargs or {}))


def _retraction_device_transfers(original: Method, cache: Cache, req: Req) -> Any:
    """SGLang asserts on the device that a request has window pages, as it copies them to the host pool or back.

    A request that was given padding has none, and a failed assertion ends the process. Recovery aborts that request.
    """
    with _WithoutDeviceAssertions() if recovery_of(cache) else nullcontext():
        return original(cache, req)


def acquire_rows(original: Method, table: RequestTable, state: Any, reqs: list[Req], **kwargs: Any) -> Any:
    arrivals = _arrivals_of(table)
    if state is None or not (arrivals and arrivals.in_pass):
        return original(table, state, reqs, **kwargs)
    if (rows := original(table, None, reqs, **kwargs)) is not None:
        arrivals.take_states(reqs)
    return rows


def _alloc_for_decode_prealloc(original: Method, queue: Any, allocator: Allocator, **kwargs: Any) -> Any:
    if not (arrivals := _arrivals_of(queue.req_to_token_pool)):
        return original(queue, allocator, **kwargs)
    tails = kwargs["window_tails"] if kwargs["uses_swa_tail"] else {}
    return WRITTEN if arrivals.take(kwargs["req"], kwargs["total_prefix_len"], kwargs["fill_len"], tails) else None


def _publish_destination(original: Method, queue: Any, decode_req: Any, **kwargs: Any) -> None:
    """Hold a pass's destinations until its launch, and then answer SGLang's questions about them from one read."""
    if not (arrivals := _arrivals_of(queue.req_to_token_pool)):
        original(queue, decode_req, **kwargs)
    elif arrivals.in_pass:
        arrivals.hold(queue, decode_req, kwargs)
    else:
        arrivals.publishing = arrivals.destination_of(queue, decode_req.req)
        try:
            original(queue, decode_req, **kwargs)
        finally:
            arrivals.publishing = None


def _transfer_page_indices(original: Method, queue: Any, *args: Any) -> Any:
    arrivals = _arrivals_of(queue.req_to_token_pool)
    return arrivals.publishing.page_ids.numpy() if arrivals and arrivals.publishing else original(queue, *args)


def state_transfer_payloads(original: Method, queue: Any, req: Req, **kwargs: Any) -> Any:
    arrivals = _arrivals_of(queue.req_to_token_pool)
    return arrivals.publishing.states if arrivals and arrivals.publishing else original(queue, req, **kwargs)


_DECODE_HOOKS = {
    **hooks_on("disaggregation.decode.SchedulerDisaggregationDecodeMixin", get_next_disagg_decode_batch_to_run),
    **hooks_on(
        "disaggregation.decode.DecodePreallocQueue",
        move_preallocated,
        move_resumed,
        _alloc_for_decode_prealloc,
        _publish_destination,
        _transfer_page_indices,
        state_transfer_payloads,
    ),
    **hooks_on("mem_cache.static_kv_storage", acquire_rows),
    **hooks_on("mem_cache.unified_radix_cache.UnifiedRadixCache", _retraction_device_transfers),
}
