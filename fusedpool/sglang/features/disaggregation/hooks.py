"""The hooks for SGLang's prefill and decode workers, whose event loops and queues are their own."""

from functools import partial
from typing import Any

import torch
from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel, get_serving

from fusedpool.sglang import Method
from fusedpool.sglang.allocators.watch import WRITTEN
from fusedpool.sglang.features.disaggregation.sends import PageIds
from fusedpool.sglang.startup.hooks import rank_of

_TESTED_TRANSFERS = ("mooncake", "nixl", "mori", "fake")


def uncovered_options() -> str | None:
    disagg = get_disagg()
    if disagg.disaggregation_mode == "null":
        return None
    if disagg.disaggregation_transfer_backend not in _TESTED_TRANSFERS:
        return f"the {disagg.disaggregation_transfer_backend} transfer back end is not covered"
    # Each of these sends, stores or keeps KV at a point where recovery has not yet looked for faults.
    uncovered = {
        "pipeline parallelism": get_parallel().pp_size > 1,
        "unified memory": get_memory().enable_unified_memory,
        "streaming sessions": get_serving().enable_streaming_session,
        "KV offload from the decode worker": disagg.disaggregation_decode_enable_offload_kvcache,
        "receiving into host memory": disagg.disaggregation_decode_host_receive_threshold < 1,
    }
    return next((f"disaggregation with {name} is not covered" for name, asked in uncovered.items() if asked), None)


def uncovered_pools(allocator: Any) -> str | None:
    if not allocator.need_sort:
        return None
    if allocator.has_window_pool and (type(allocator) is not SWATokenToKVPoolAllocator or allocator.swa_req_ring):
        return "all-window models and window rings are not covered on a prefill or decode worker"
    if hasattr(DecodeReqToTokenPool.write, "__wrapped__"):
        return "another plugin hooks DecodeReqToTokenPool.write"
    return None


def get_next_disagg_prefill_batch_to_run(original: Method, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.recovery.before_scheduling()
        rank.publish(idle=False)
    return original(scheduler, *args, **kwargs)


def process_batch_result_disagg_prefill(original: Method, scheduler: Any, batch: Any, result: Any) -> None:
    rank: Any = rank_of(scheduler)
    if not rank:
        original(scheduler, batch, result)
    elif rank.recovery.keeps_result(batch):
        rank.sends.after(partial(original, scheduler, batch, result))
    elif result.copy_done is not None:
        result.copy_done.synchronize()  # Its pages are about to be freed.


def send_kv(original: Method, scheduler: Any, req: Any, end_idx: int | None = None) -> None:
    if not (end_idx is None and (rank := rank_of(scheduler)) and rank.sends.hold(req)):
        original(scheduler, req, end_idx)


def translate_kv_indices_for_transfer(original: Method, allocator: Any, kv_indices: Any) -> Any:
    sends = getattr(allocator, "fusedpool_sends", None)
    return PageIds(sends.sending.page_ids) if sends and sends.sending else original(allocator, kv_indices)


def state_indices_per_entry(original: Method, kv_args: Any, *args: Any) -> Any:
    sends = getattr(kv_args, "fusedpool_sends", None)
    return sends.sending.states if sends and sends.sending else original(kv_args, *args)


def get_next_disagg_decode_batch_to_run(original: Method, scheduler: Any, running_batch: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.recovery.before_scheduling(running_batch)
        rank.publish(idle=False)
    return original(scheduler, running_batch=running_batch)


def move_preallocated(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    if not (rank := rank_of(queue)):
        return original(queue, *args, **kwargs)
    if rank.recovery.under_way:
        return [], []
    return rank.arrivals.admit(queue, partial(original, queue, *args, **kwargs))


def move_resumed(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    return [] if (rank := rank_of(queue)) and rank.recovery.under_way else original(queue, *args, **kwargs)


def _retraction_device_transfers(original: Method, cache: Any, req: Any) -> Any:
    """SGLang asserts on the device that a request has window pages, as it copies them to the host pool or back.

    A request that was given padding has none, and a failed assertion ends the process. Recovery aborts that request.
    """
    if not rank_of(cache):
        return original(cache, req)
    assert_async, torch._assert_async = torch._assert_async, lambda *_: None
    try:
        return original(cache, req)
    finally:
        torch._assert_async = assert_async


def acquire_rows(original: Method, table: Any, state: Any, reqs: list[Any], **kwargs: Any) -> Any:
    arrivals = getattr(table, "fusedpool_arrivals", None)
    if state is None or not (arrivals and arrivals.in_pass):
        return original(table, state, reqs, **kwargs)
    if (rows := original(table, None, reqs, **kwargs)) is not None:
        arrivals.take_states(reqs)
    return rows


def _alloc_for_decode_prealloc(original: Method, queue: Any, allocator: Any, **kwargs: Any) -> Any:
    if not (rank := rank_of(queue)):
        return original(queue, allocator, **kwargs)
    tails = kwargs["window_tails"] if kwargs["uses_swa_tail"] else {}
    return WRITTEN if rank.arrivals.take(kwargs["req"], kwargs["total_prefix_len"], kwargs["fill_len"], tails) else None


def _publish_destination(original: Method, queue: Any, decode_req: Any, **kwargs: Any) -> None:
    if not (rank := rank_of(queue)):
        original(queue, decode_req, **kwargs)
    elif rank.arrivals.in_pass:
        rank.arrivals.hold(queue, decode_req, kwargs)
    else:
        rank.arrivals.publishing = rank.arrivals.destination_of(queue, decode_req.req)
        try:
            original(queue, decode_req, **kwargs)
        finally:
            rank.arrivals.publishing = None


def _transfer_page_indices(original: Method, queue: Any, *args: Any) -> Any:
    if (rank := rank_of(queue)) and (destination := rank.arrivals.publishing):
        return destination.page_ids
    return original(queue, *args)


def state_transfer_payloads(original: Method, queue: Any, req: Any, **kwargs: Any) -> Any:
    if (rank := rank_of(queue)) and (destination := rank.arrivals.publishing):
        return destination.states
    return original(queue, req, **kwargs)


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        # Retract or abort after a fault, and drop a result that ran on padding before its KV is sent.
        ("disaggregation.prefill.SchedulerDisaggregationPrefillMixin", get_next_disagg_prefill_batch_to_run),
        ("disaggregation.prefill.SchedulerDisaggregationPrefillMixin", process_batch_result_disagg_prefill),
        # Hold a batch's sends, and answer them from one read.
        ("disaggregation.prefill.SchedulerDisaggregationPrefillMixin", send_kv),
        ("mem_cache.allocator.base.BaseTokenToKVPoolAllocator", translate_kv_indices_for_transfer),
        ("disaggregation.utils", state_indices_per_entry),
        # Recover from a fault, then count a pass's pages and state slots, launch them at once, and share one read.
        ("disaggregation.decode.SchedulerDisaggregationDecodeMixin", get_next_disagg_decode_batch_to_run),
        ("disaggregation.decode.DecodePreallocQueue", move_preallocated),
        ("disaggregation.decode.DecodePreallocQueue", move_resumed),
        ("disaggregation.decode.DecodePreallocQueue", _alloc_for_decode_prealloc),
        ("disaggregation.decode.DecodePreallocQueue", _publish_destination),
        ("disaggregation.decode.DecodePreallocQueue", _transfer_page_indices),
        ("disaggregation.decode.DecodePreallocQueue", state_transfer_payloads),
        ("mem_cache.static_kv_storage", acquire_rows),
        # Let a request on padding be backed up or resumed, since its fault may not have been looked at yet.
        ("mem_cache.unified_radix_cache.UnifiedRadixCache", _retraction_device_transfers),
    )
}
