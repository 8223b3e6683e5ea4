"""What a test can have a prefill or decode worker do before it starts: count, take another path, or meet a bug."""

import pkgutil
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from tests.sglang import plants
from tests.sglang.engines import around
from tests.sglang.workers import ROLES, seen, serve

EVENTS = {
    "prefill": {
        "allocate": "managers.schedule_batch.alloc_for_extend",
        "send": "managers.scheduler.Scheduler.process_batch_result_disagg_prefill",
        "release": "managers.scheduler.Scheduler.process_disagg_prefill_transfer_queue",
    },
    "decode": {
        "preallocate": "disaggregation.decode.DecodePreallocQueue.move_preallocated",
        "step": "managers.schedule_batch.ScheduleBatch.prepare_for_decode",
        "finish": "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
        ".process_batch_result_decode",
    },
}


def costs(model, batch_sizes, *, active=True):
    """Each event's [launches, syncs] at each batch size, with the model stubbed out."""
    run = serve(
        model,
        *[script for size in batch_sizes for script in (("report",), ("alike", size, 40, 10))],
        prepare={role: [partial(_count_costs, role)] for role in ROLES},
        env={"SGLANG_SWA_EVICTION_INTERVAL": "4"},
        active=active,
        stubbed=True,
        prefill={"disable_radix_cache": True},  # whose inserts are SGLang's own work, request by request
        decode={"disaggregation_decode_extra_slots": 0, "num_reserved_decode_tokens": 4},
        page_size=4,
        max_running_requests=256,
        max_mamba_cache_size=1024,
        max_total_tokens=1 << 15,
        swa_full_tokens_ratio=1.0,
        chunked_prefill_size=1 << 14,
    )
    return {event: [report[role][0][event] for report in run.reports[1:]] for role in ROLES for event in EVENTS[role]}


def _count_costs(role):
    """Note the launches and the syncs of the dearest call of each event, with whatever it leaves queued.

    Each wave goes through every event as one batch, so both workers must have room for all of it.
    """
    import torch
    from sglang.srt.disaggregation.base.conn import KVPoll
    from sglang.srt.managers.scheduler import Scheduler

    from fusedpool.pools.order import Order
    from fusedpool.sglang.allocators import watches_of
    from tests.rig.costs import Counts, OperatorCounter, watch_pools

    def watch(queues, event, target):
        def counted(method, owner, *args, **kwargs):
            on_host = [
                value
                for name, value in ({"seq_lens_cpu": getattr(owner, "seq_lens_cpu", None)} | kwargs).items()
                if name.endswith("_cpu")
            ]
            on_host += [getattr(getattr(owner, "req_to_token_pool", None), "req_generation", None)]
            on_host += vars(getattr(owner, "disagg_metadata_buffers", Counts)).values()
            counts, sorts = Counts(), len(seen["sorts"])

            def read(tensor):  # On a CPU it is no operator.
                counts.host_syncs += 1
                return tensor

            with (
                patch.object(torch.Tensor, "cpu", read),
                watch_pools(counts, [watch.pool for watch in queues]),
                OperatorCounter(counts, filter(torch.is_tensor, on_host)),
            ):
                result = method(owner, *args, **kwargs)
                for watch in queues:
                    watch.pool.apply_staged()
            counts.launches -= len(seen["sorts"]) - sorts  # One comes each time round the pool, whatever the batch.
            if event != "step" or len(seen["sorts"]) == sorts:  # A sort also splits the fused step.
                seen[event] = max(seen[event], [counts.launches, counts.host_syncs])
            return result

        owner, _, name = f"sglang.srt.{target}".rpartition(".")
        around(pkgutil.resolve_name(owner), name, counted)

    def start(run_event_loop, scheduler):  # By now the plugin's hooks are in, so these go around them.
        for event, target in EVENTS[role].items():
            watch(watches_of(scheduler.token_to_kv_pool_allocator), event, target)
        run_event_loop(scheduler)

    def release_together(release, scheduler):
        sent = all(req.disagg_kv_sender.poll() == KVPoll.Success for req in scheduler.disagg_prefill_transfer_queue)
        return release(scheduler) if sent else []

    around(Order, "sort", lambda sort, order, ring: (seen["sorts"].append(ring), sort(order, ring)))
    around(Scheduler, "run_event_loop", start)
    around(Scheduler, "process_disagg_prefill_transfer_queue", release_together)
    keep_waves_whole()


def keep_waves_whole():
    """A prefill worker starts on a wave only when it has all of it, however the handshakes are timed.

    What a planted bug hits depends on the batches. The decode worker must have room for the whole wave, or both wait.
    """
    from sglang.srt.managers.scheduler import Scheduler

    def prefill_together(get_batch, scheduler, running_batch):
        if scheduler.disagg_prefill_bootstrap_queue.queue:
            return SimpleNamespace(batch_to_run=None, running_batch=running_batch)
        return get_batch(scheduler, running_batch)

    around(Scheduler, "get_new_batch_prefill", prefill_together)


def publish_later():
    """SGLang's default on a GPU: it publishes a pass later, on a stream that waits only for each request's event."""
    import torch
    from sglang.srt.disaggregation.decode import DecodePreallocQueue

    queues = []

    class Event:
        def record(self):
            self.table = queues[0].req_to_token_pool.req_to_token.clone()

    def wait_event(event):
        rows = [pending.req.kv.req_pool_idx for pending in queues[0].transfer_queue.queue.items()]
        seen["rows_written"].append(bool(event.table[rows, 0].all()))

    def defer(build, queue, *args, **kwargs):
        build(queue, *args, **kwargs)
        stream = SimpleNamespace(wait_event=wait_event, wait_stream=lambda other: None)
        queue._defer_publish, queue._publish_stream = True, stream
        torch.cuda.Event, torch.cuda.current_stream, torch.cuda.stream = Event, lambda: stream, nullcontext
        queues.append(queue)

    around(DecodePreallocQueue, "__init__", defer)


def land_late():
    """As on a GPU, the ids of a batch's sends reach the host only when a sender waits for its event."""
    import torch

    from fusedpool.sglang.features.disaggregation import pages

    copies = []

    def async_d2h(ids):
        copies.append((torch.zeros_like(ids), ids))
        seen["late_copies"].append(len(ids))
        return copies[-1][0]

    def land(event):
        if threading.current_thread() is not threading.main_thread():
            for landing, ids in list(copies):
                landing.copy_(ids)

    pages.async_d2h, torch.cpu.Event.synchronize = async_d2h, land


def read_at_once():
    """As the senders that take no event do."""
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False


def pad_a_prefill(nth):
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    _run_dry_before(nth, ScheduleBatch, "prepare_for_extend", lambda batch: batch.token_to_kv_pool_allocator.watch)


def pad_arrivals(nth):
    from fusedpool.pools.staged_pages import StagingPool
    from fusedpool.sglang.features.disaggregation.arrivals import Arrivals

    due, watches = plants._at(nth), []
    around(Arrivals, "_launch", lambda launch, self: (watches.append(self._allocator.watch), launch(self))[1])
    around(StagingPool, "_grow", lambda grow, *args: (due() and plants._run_dry(watches[-1]), grow(*args))[1])


def _run_dry_before(nth, owner, name, queue_of):
    due = plants._at(nth)
    around(owner, name, lambda method, self: (due() and plants._run_dry(queue_of(self)), method(self))[1])
