"""The hooks for SGLang's prefill and decode workers, whose event loops and queues are their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

from fusedpool.sglang.frees import WRITTEN

Method = Callable[..., Any]


def uncovered_options(args: Any) -> str | None:
    """Each of these sends, stores or keeps KV at a point where recovery has not yet looked for faults."""
    if args.disaggregation_mode == "null":
        return None
    uncovered = {
        "pipeline parallelism": args.pp_size > 1,
        "unified memory": args.enable_unified_memory,
        "streaming sessions": args.enable_streaming_session,
        "KV offload from the decode worker": args.disaggregation_decode_enable_offload_kvcache,
        "receiving into host memory": args.disaggregation_decode_host_receive_threshold < 1,
    }
    return next((f"disaggregation with {name} is not covered" for name, asked in uncovered.items() if asked), None)


def uncovered_pools(allocator: Any) -> str | None:
    if not allocator.need_sort:
        return None
    if allocator.has_window_pool and (type(allocator) is not SWATokenToKVPoolAllocator or allocator.swa_req_ring):
        return "disaggregation with an all-window model or a window ring per request is not covered"
    if hasattr(DecodeReqToTokenPool.write, "__wrapped__"):
        return "another plugin hooks DecodeReqToTokenPool.write"
    return None


def _rank_of(owner: Any) -> Any:
    return getattr(owner.token_to_kv_pool_allocator, "rank", None)


def get_next_disagg_prefill_batch_to_run(original: Method, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if rank := _rank_of(scheduler):
        rank.recovery.before_scheduling()
        rank.publish(idle=False)
    return original(scheduler, *args, **kwargs)


def process_batch_result_disagg_prefill(original: Method, scheduler: Any, batch: Any, result: Any) -> None:
    if not (rank := _rank_of(scheduler)) or rank.recovery.keeps_result(batch):
        original(scheduler, batch, result)
    elif result.copy_done is not None:
        result.copy_done.synchronize()  # Its pages are about to be freed.


def get_next_disagg_decode_batch_to_run(original: Method, scheduler: Any, running_batch: Any) -> Any:
    if rank := _rank_of(scheduler):
        rank.recovery.before_scheduling(running_batch)
        rank.publish(idle=False)
    return original(scheduler, running_batch=running_batch)


def move_preallocated(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    if not (rank := _rank_of(queue)):
        return original(queue, *args, **kwargs)
    if rank.recovery.under_way:
        return [], []
    return rank.arrivals.admit(queue, partial(original, queue, *args, **kwargs))


def move_resumed(original: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    return [] if (rank := _rank_of(queue)) and rank.recovery.under_way else original(queue, *args, **kwargs)


def acquire_rows(original: Method, table: Any, state: Any, reqs: list[Any], **kwargs: Any) -> Any:
    arrivals = getattr(table, "fusedpool_arrivals", None)
    if state is None or not (arrivals and arrivals.in_pass):
        return original(table, state, reqs, **kwargs)
    if (rows := original(table, None, reqs, **kwargs)) is not None:
        arrivals.take_states(reqs)
    return rows


def _alloc_for_decode_prealloc(original: Method, queue: Any, allocator: Any, **kwargs: Any) -> Any:
    if not (rank := _rank_of(queue)):
        return original(queue, allocator, **kwargs)
    tails = kwargs["window_tails"] if kwargs["uses_swa_tail"] else {}
    return WRITTEN if rank.arrivals.take(kwargs["req"], kwargs["total_prefix_len"], kwargs["fill_len"], tails) else None


def _publish_destination(original: Method, queue: Any, decode_req: Any, **kwargs: Any) -> None:
    if not (rank := _rank_of(queue)):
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
    if (rank := _rank_of(queue)) and (destination := rank.arrivals.publishing):
        return destination.page_ids
    return original(queue, *args)


def state_transfer_payloads(original: Method, queue: Any, req: Any, **kwargs: Any) -> Any:
    if (rank := _rank_of(queue)) and (destination := rank.arrivals.publishing):
        return destination.states
    return original(queue, req, **kwargs)


HOOKS: dict[str, Method] = {
    f"sglang.srt.{owner}.{hook.__name__}": hook
    for owner, hook in (
        ("disaggregation.prefill.SchedulerDisaggregationPrefillMixin", get_next_disagg_prefill_batch_to_run),
        ("disaggregation.prefill.SchedulerDisaggregationPrefillMixin", process_batch_result_disagg_prefill),
        ("disaggregation.decode.SchedulerDisaggregationDecodeMixin", get_next_disagg_decode_batch_to_run),
        ("disaggregation.decode.DecodePreallocQueue", move_preallocated),
        ("disaggregation.decode.DecodePreallocQueue", move_resumed),
        ("disaggregation.decode.DecodePreallocQueue", _alloc_for_decode_prealloc),
        ("disaggregation.decode.DecodePreallocQueue", _publish_destination),
        ("disaggregation.decode.DecodePreallocQueue", _transfer_page_indices),
        ("disaggregation.decode.DecodePreallocQueue", state_transfer_payloads),
        ("mem_cache.static_kv_storage", acquire_rows),
    )
}
