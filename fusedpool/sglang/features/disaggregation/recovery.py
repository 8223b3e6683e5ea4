"""Recovery on a prefill or a decode worker, where KV that has crossed between them cannot be computed again.

A request goes on where all that it needs is still good. Any other is aborted with a 503, for its client to retry.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVReceiver
from sglang.srt.disaggregation.utils import is_aborted
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome

from fusedpool.sglang.features.pools.recovery import Recovery, Step, logger
from fusedpool.sglang.protocols import Batch, Req

LOST = "A fault in the server's memory pool may have corrupted this request's KV cache. Send the request again."


class _BesideTransfers(Recovery):
    def _in_flight(self) -> bool:
        """A peer may still read or write the pages of a request that has not let go of them."""
        holders = self._scheduler.invariant_checker._requests_owning_rows() if self._reset_due else self._tainted
        return super()._in_flight() or any(req.kv.holds_kv for req in holders)

    def _log(self, num_resumed: int, num_aborted: int) -> None:
        self.num_recomputed += num_resumed
        if num_resumed or num_aborted:
            logger.warning(
                "fusedpool retracted %d requests after a fault, and aborted %d whose KV cannot be had again",
                num_resumed,
                num_aborted,
            )


class PrefillRecovery(_BesideTransfers):
    """A decode worker starts on a request only after its last chunk, which is sent as its result is processed."""

    def keeps_result(self, batch: Batch) -> bool:
        """SGLang cannot pass over one row of this result, so it is kept or dropped whole."""
        self._look(batch.forward_iter)
        if self._reset_due or not self._tainted.isdisjoint(batch.reqs):
            self._tainted.update(batch.reqs)
            return False
        return True

    def _retract(self, batches: list[Batch]) -> None:
        scheduler = self._scheduler
        scheduler.process_pending_chunked_abort()  # SGLang would forget it once the request had no row.
        move([req for req in scheduler.chunked_reqs if req in self._tainted], scheduler.prefill_launched_reqs)
        reqs = [req for req in scheduler.prefill_launched_reqs if req in self._tainted and not req.inflight_steps]
        # What has been sent may be padding, or may still be read from the pages that are about to be freed.
        lost = [req for req in reqs if is_aborted(req) or req.start_send_idx > req.disagg_decode_prefix_len]
        again = [req for req in reqs if req not in lost]
        parked = []
        if self._reset_due:
            for req in scheduler.disagg_prefill_bootstrap_queue.queue:  # Only admission would end its prefetch.
                scheduler.tree_cache.finish(req.cache_request_handle, CacheRequestOutcome.ABORT)
            # These wait for a decode worker, which may itself be waiting for this one.
            waiting = [req for req in scheduler.disagg_prefill_transfer_queue if req.pending_bootstrap]
            lost += [req for req in waiting if req.kv_sent_on_transfer_info]
            parked = [req for req in waiting if not req.kv_sent_on_transfer_info]
        for req in lost:
            scheduler.release_prefill_sender(req, abort_sender=True)
            scheduler._abort_unavailable(req, message=LOST)
        for req in parked:
            scheduler.optimistic_release_and_requeue(req)
        for req in again:  # Each keeps its sender, so its decode worker sees only a delay.
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
            req.end_send_idx, req.early_send_prefix_end = -1, None
        move(again, scheduler.waiting_queue, at=0)
        self._log(len(again) + len(parked), len(lost))


class DecodeRecovery(_BesideTransfers):
    """A preallocation is a step too, which is looked at no later than the first forward pass after it."""

    _lost: frozenset[Req] = frozenset()  # of the tainted requests, those whose own KV or state is bad

    def note_taken(self, reqs: Sequence[Req]) -> None:
        stamps, wait = [watch.tick() for watch in self._watches], self._watches[0].device.record_event()
        # Like a chunk, what arrives can be cached before it has been looked at.
        self._steps.append(Step(self._scheduler.forward_ct + 1, stamps, wait, reqs, chunked=True))

    def before_scheduling(self, *batches: Batch | None) -> None:
        # A request may end with no forward pass. So look at preallocations too, unless one in flight may precede them.
        scheduler = self._scheduler
        self._look(scheduler.forward_ct + (1 if scheduler.last_batch is None else -1))
        super().before_scheduling(*batches)

    def _unadmitted(self) -> list[Any]:
        return [*super()._unadmitted(), *self._scheduler.disagg_decode_prealloc_queue.queue]

    def _taint(self, step: Step) -> None:
        self._tainted.update(step.reqs)
        # A padded forward pass leaves the KV before its token as it was, but not a recurrent state.
        if step.chunked or len(self._watches) > 1:
            self._lost = self._lost.union(step.reqs)
        if not self._scheduler.tree_cache.disable:
            super()._taint(step)

    def _recover(self, batches: list[Batch]) -> None:
        super()._recover(batches)
        if self.under_way:
            self._diagnose()  # A padded row's release is counted as a free, and the other requests decode meanwhile.
        else:
            self._lost = frozenset()

    def _retract(self, batches: list[Batch]) -> None:
        scheduler, tainted = self._scheduler, self._tainted
        retirer, receiving = scheduler.request_retirer, scheduler.disagg_decode_transfer_queue.queue
        queued = [*scheduler.waiting_queue, *scheduler.disagg_decode_prealloc_queue.retracted_queue]
        if self._reset_due:
            tainted.update(scheduler.running_reqs, receiving, queued)
            self._lost = frozenset(tainted)
        for batch in batches:
            if not tainted.isdisjoint(batch.reqs):
                batch.filter_batch(keep_indices=[i for i, req in enumerate(batch.reqs) if req not in tainted])
        num_resumed = num_aborted = 0
        for req in [req for req in scheduler.running_reqs if req in tainted]:
            backs_up = req not in self._lost
            if retirer.retract(req, evict_for_req_count=0, offload_kv=backs_up) and backs_up:
                scheduler._add_request_to_queue(req, is_retracted=True)
                num_resumed += 1
            else:
                retirer.abort_retracted(req, reason=FINISH_ABORT(LOST, HTTPStatus.SERVICE_UNAVAILABLE))
                num_aborted += 1
        for req in queued:
            if req in self._lost:
                scheduler._abort_unavailable(req, message=LOST)
                num_aborted += 1
        for decode_req in receiving.items():  # SGLang frees their pages once the prefill worker has stopped writing.
            receiver = decode_req.kv_receiver
            if decode_req.req in self._lost and receiver.conclude_state != KVPoll.Failed:
                if isinstance(receiver, CommonKVReceiver):
                    receiver.kv_mgr.record_failure(receiver.bootstrap_room, LOST)
                receiver.abort()
                num_aborted += 1
        self._log(num_resumed, num_aborted)
