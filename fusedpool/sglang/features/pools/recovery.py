"""Keeps a fault from reaching a client: work that was done on padding is thrown away, and done again.

The host counts a free before the device has checked it. After a double free it may therefore spend pages that do not
exist, and that step runs on padding. Each step's alarms are looked at as its result is processed, before any of its
tokens is committed. The requests of a padded step are *tainted*, and are retracted. If the padding may have spread
further, or the books do not balance afterwards, every request is retracted, and the pools and the prefix cache are
emptied.
"""

import logging
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sglang.srt.managers.schedule_batch import retract_all
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.runtime_context import get_parallel

from fusedpool.kernels.layout import OPERATION_BITS, Fault
from fusedpool.pools.alarms import Alarm
from fusedpool.pools.faults import fault_of
from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.protocols import Batch, Req, Scheduler
from fusedpool.sglang.startup.status import STOP_ON_FAULT, switched_on

logger = logging.getLogger("fusedpool")


class Step(NamedTuple):
    """A forward pass whose alarms have not been looked at."""

    number: int  # SGLang's `forward_iter`
    stamps: list[int]  # for each pool, one above those of the calls that prepared this step
    wait: Callable[[], None]  # waits for those calls to finish
    reqs: Sequence[Req]
    chunked: bool  # whether it prefills a chunk, which SGLang caches before the result is in


class Recovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self.faults: Counter[str] = Counter()
        self.num_recomputed = self.num_resets = 0
        self.under_way = False  # No prefill starts meanwhile.
        self._scheduler, self._watches = scheduler, watches_of(scheduler.token_to_kv_pool_allocator)
        self._stop_on_fault = switched_on(STOP_ON_FAULT)
        self._pipelined = get_parallel().pp_size > 1
        self._steps: deque[Step] = deque()
        self._tainted: set[Req] = set()  # Their results are thrown away.
        self._reset_due = False
        self._idle_since = 0  # the step after which the server last fell idle
        self._logged: set[tuple[str, str]] = set()

    def figures(self) -> dict[str, Any]:
        return {"faults": dict(self.faults), "recomputed_requests": self.num_recomputed, "resets": self.num_resets}

    def tick(self, batch: Batch) -> None:
        """Apply the staged work, and close the step that is about to run. Call it on the scheduler's stream."""
        stamps = [watch.tick() for watch in self._watches]
        if batch.reqs:
            chunked = batch.chunked_req is not None and batch.forward_mode.is_extend()
            wait = self._watches[0].device.record_event()
            number = self._scheduler.forward_ct + 1  # SGLang counts the pass only as it launches it.
            self._steps.append(Step(number, stamps, wait, batch.reqs, chunked))

    def rows_to_commit(self, batch: Batch, rows: list[bool]) -> list[bool]:
        """Which `rows` of a step's result may be kept. The caller is about to wait for that forward pass."""
        self._look(batch.forward_iter)
        if not self.under_way:
            return rows
        return [
            row and not self._reset_due and req not in self._tainted for row, req in zip(rows, batch.reqs, strict=True)
        ]

    def before_scheduling(self, *batches: Batch | None) -> None:
        """`batches` are those that the scheduler is about to build on."""
        if self._scheduler.enable_hicache_storage:  # It is about to be given the pages of the steps in flight.
            self._look(self._scheduler.forward_ct)
        if self.under_way:
            self._recover([batch for batch in batches if batch is not None])

    def look_when_idle(self, *, leaks: bool) -> bool:
        """Deal with a fault in the last frees, or with the `leaks` that SGLang has found. True if there was either."""
        if self._idle_since != self._scheduler.forward_ct:
            self._idle_since = self._scheduler.forward_ct
            for watch in self._watches:
                watch.pool.apply_staged()
                watch.device.record_event()()
                leaks |= watch.alarms.raised_before(sys.maxsize)
        if leaks:
            self._diagnose()
            self.before_scheduling()
        return leaks

    def _look(self, number: int) -> None:
        """Look at the alarms of the steps up to `number`."""
        steps = self._steps
        if self._scheduler.enable_hicache_storage and steps:
            number = steps[-1].number  # What has gone to storage cannot be taken back, so look before it is cached.
        while steps and steps[0].number <= number:
            steps[0].wait()
            if any(
                watch.alarms.raised_before(stamp) for watch, stamp in zip(self._watches, steps[0].stamps, strict=True)
            ):
                self._diagnose()
            steps.popleft()

    def _diagnose(self) -> None:
        """Wait for the device, report each fault, and decide how far the damage may have spread."""
        for index, watch in enumerate(self._watches):
            watch.settle()
            alarms = watch.alarms.take()
            for kind, alarm in alarms.items():
                if not self._follows_padding(kind, alarm, alarms.get(Fault.EXHAUSTED)):
                    self._report(index, kind, alarm)
            self.under_way |= bool(alarms)
            harmful = alarms.keys() - {Fault.DOUBLE_FREE, Fault.OUT_OF_RANGE}
            if index == 0 and Fault.EXHAUSTED in harmful:
                self._taint_steps(alarms[Fault.EXHAUSTED])
                harmful -= {Fault.EXHAUSTED, Fault.NOT_HELD}  # A row that grows on padding is not held.
            # State slots are taken between steps too, and pass from request to cache to request.
            self._reset_due |= bool(harmful)
            # Unified memory's counts are the lengths of its free lists, where a faulty free has left padding.
            self._reset_due |= bool(alarms) and self._scheduler.token_to_kv_pool_allocator.pools_share_memory

    def _follows_padding(self, kind: Fault, alarm: Alarm, exhausted: Alarm | None) -> bool:
        """A row that was given padding faults again as it grows and as it is released. That is no new cause."""
        if alarm.page or kind not in (Fault.DOUBLE_FREE, Fault.NOT_HELD):
            return False
        step = alarm.first_stamp >> OPERATION_BITS
        return self.under_way or (exhausted is not None and exhausted.first_stamp >> OPERATION_BITS < step)

    def _taint_steps(self, alarm: Alarm) -> None:
        """Taint the requests of the steps that were prepared while the pool was exhausted."""
        for step in self._steps:
            if alarm.first_stamp < step.stamps[0]:
                self._taint(step)
            if alarm.last_stamp < step.stamps[0]:
                break
        else:
            self._reset_due = True
        # A load-back puts its pages straight into the cache, and a retracted turn stays in its session.
        self._reset_due |= self._scheduler.enable_hierarchical_cache or any(
            req.session is not None and req.session.streaming for req in self._tainted
        )

    def _taint(self, step: Step) -> None:
        self._tainted.update(step.reqs)
        # SGLang caches a chunk, or a request that ends, without waiting for the step that writes its last slot.
        self._reset_due |= step.chunked or any(req.finished() for req in step.reqs)

    def _report(self, pool_index: int, kind: Fault, alarm: Alarm) -> None:
        later = (step.number for step in self._steps if alarm.first_stamp < step.stamps[pool_index])
        fault = fault_of(kind, alarm.page, alarm.first_stamp, next(later, self._scheduler.forward_ct + 1))
        if self._stop_on_fault:
            fault.args = (f"{fault}\nFUSEDPOOL_STOP_ON_FAULT is set, so the server stops", *fault.args[1:])
            raise fault
        self.faults[fault.kind] += 1
        # A bug that strikes at every step would otherwise bury the log.
        if (cause := (fault.kind, fault.operation)) not in self._logged:
            self._logged.add(cause)
            logger.error("fusedpool met a fault in the %s pool: %s", "state" if pool_index else "KV", fault)

    def _recover(self, batches: list[Batch]) -> None:
        """Take a recovery as far as the steps in flight allow. It is called before each step until it is over."""
        scheduler = self._scheduler
        if not self._reset_due:
            self._retract(batches)
            if not any(req.kv.holds_kv for req in self._tainted):
                self._diagnose()  # Retracting a padded row is counted as a free, too.
                self._reset_due |= not _books_balance(scheduler, self._unadmitted())
        if self._reset_due:
            self._tainted.update(scheduler.running_reqs, scheduler.prefill_launched_reqs, scheduler.chunked_reqs)
            self._retract(batches)
        if self._in_flight():
            return
        if self._reset_due:
            for req in scheduler.waiting_queue:  # Only admission would end a prefetch, and admission waits for us.
                scheduler.tree_cache.finish(req.cache_request_handle, CacheRequestOutcome.ABORT)
            if scheduler.tree_cache.transfers_in_flight():
                return
            self._reset()
        self._tainted.clear()
        self.under_way = self._reset_due = False

    def _in_flight(self) -> bool:
        # The other micro-batches of a pipeline drop their requests when their own turn comes.
        others = [*self._scheduler.running_mbs, *self._scheduler.last_mbs] if self._pipelined else []
        return any(req.inflight_steps for req in self._tainted) or any(
            req in self._tainted for batch in others if batch is not None for req in batch.reqs
        )

    def _retract(self, batches: list[Batch]) -> None:
        scheduler, tainted = self._scheduler, self._tainted
        for batch in batches:
            if not tainted.isdisjoint(batch.reqs):
                batch.filter_batch(keep_indices=[i for i, req in enumerate(batch.reqs) if req not in tainted])
                batch.batch_is_full = False
        move([req for req in scheduler.chunked_reqs if req in tainted], scheduler.prefill_launched_reqs)
        # A pipeline's later stages still need the rows of a step in flight.
        reqs = [
            req
            for req in (*scheduler.running_reqs, *scheduler.prefill_launched_reqs)
            if req in tainted and not (self._pipelined and req.inflight_steps)
        ]
        if not reqs:
            return
        lost = retract_all(reqs=reqs, request_retirer=scheduler.request_retirer)
        limit, scheduler.max_queued_requests = scheduler.max_queued_requests, None  # They were let in already.
        for req in reqs:
            if req in lost:
                scheduler.request_retirer.abort_retracted(req, reason=req.to_finish)
            else:
                scheduler._add_request_to_queue(req, is_retracted=True)
        scheduler.max_queued_requests = limit
        scheduler.waiting_queue.reorder(sorted(scheduler.waiting_queue, key=lambda req: req not in tainted))
        self.num_recomputed += len(reqs) - len(lost)
        aborted = f", and aborted {len(lost)} that SGLang cannot resume" if lost else ""
        logger.warning(
            "fusedpool retracted %d requests after a fault, to compute them again%s", len(reqs) - len(lost), aborted
        )

    def _unadmitted(self) -> list[Any]:
        return list(self._scheduler.waiting_queue)

    def _reset(self) -> None:
        scheduler = self._scheduler
        self._diagnose()
        for req in self._unadmitted():
            if req.kv.holds_kv:  # A session's turn borrows its row while it waits.
                req.detach_kv()
            req.kv.mamba_pool_idx = req.kv.mamba_cow_src_index = None  # One that was refused may have kept a slot.
        scheduler.tree_cache.reset()
        scheduler.req_to_token_pool.clear()
        scheduler.token_to_kv_pool_allocator.clear()
        scheduler.req_to_token_pool.reset_aux_cache_allocator()
        if scheduler.draft_worker:
            scheduler.draft_worker.clear_cache_pool()
        self.num_resets += 1
        logger.warning("fusedpool emptied the pools and the prefix cache, which a fault may have reached")


def _books_balance(scheduler: Scheduler, unadmitted: Sequence[Req]) -> bool:
    """Whether what is free, cached and held by requests adds up to each pool, by SGLang's own sums."""
    checker, stats = scheduler.invariant_checker, scheduler.pool_stats_observer.get_pool_stats()
    full, windows = checker._get_total_uncached_sizes([window.sub_pool for window in stats.windows])
    leaks = [checker._check_full_pool(stats, full)[0]]
    leaks += [checker._check_window_pool(window, windows[window.sub_pool])[0] for window in stats.windows]
    if stats.is_hybrid_ssm:
        cache, held = scheduler.tree_cache, scheduler.pool_stats_observer.session_held_mamba_slots()
        if scheduler.token_to_kv_pool_allocator.state.ckpt_pool is None:
            held += stats.mamba_evictable_size + cache.mamba_protected_size()
        for req in checker._requests_owning_rows():
            held += req.kv.holds_mamba + sum(not empty for empty in req.kv.mamba_ping_pong_empty or ())
        held += sum(req.kv.holds_mamba and not req.kv.holds_kv for req in unadmitted)
        leaks.append(stats.mamba_available_size + held != stats.mamba_capacity)
    return not any(leaks)
