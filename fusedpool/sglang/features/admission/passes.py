"""Admission for one scheduler.

A *pass* is one look at the waiting queue by SGLang, with our adder. After a pass that refuses a request, the `Line`
holds the queue until enough memory should be back. A second pass may let short requests go ahead of the refused one.
At the limit on running requests, it holds the queue until enough rows are free to be worth a prefill.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT, FINISH_LENGTH
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.runtime_context import get_parallel, get_schedule

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.conversations import Conversations
from fusedpool.admission.flat import DP_ATTENTION_SCALE, LEAST_SHARE
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.line import Line, Waiter
from fusedpool.admission.twins import Twins, longest_leader
from fusedpool.runtime.checks import HostInts
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.features.admission.adder import BudgetAdder
from fusedpool.sglang.features.admission.running import Running
from fusedpool.sglang.prefix_keys import is_changed_by_a_hit
from fusedpool.sglang.protocols import Batch, Req, Scheduler

logger = logging.getLogger("fusedpool")

_CUT_SHORT = FINISH_LENGTH, FINISH_ABORT
Plan = tuple[Any, Any]  # a prefill batch or None, and the running batch


class Admission:
    """Decides at each step whether SGLang looks at its queue, and gives each such pass an `AdmissionBudget`."""

    adder_base: type[BudgetAdder] = BudgetAdder

    def __init__(self, scheduler: Scheduler, counts: ServerCounts) -> None:
        self.scheduler, self.counts = scheduler, counts
        self._running = running = Running(scheduler, counts)
        conservativeness = get_schedule().schedule_conservativeness
        self.forecaster = Forecaster(
            conservativeness=conservativeness / (DP_ATTENTION_SCALE if get_parallel().attn_dp_enabled else 1),
            kept_tokens=running.kept_tokens,
            locks_prompts=running.shares,
            unlocks_prompts=running.unlocks_prompts,
        )
        gathered_tokens = chunk_tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        if get_schedule().enable_mixed_chunk or get_schedule().prefill_max_requests:
            gathered_tokens = 0  # Gathering may then save no pass.
        allocator = scheduler.token_to_kv_pool_allocator
        self._conversations: Conversations | None = getattr(allocator, "fusedpool_conversations", None)
        self.line = Line(
            self.forecaster, counts, _describe, gathered_tokens=gathered_tokens, conversations=self._conversations
        )
        self._pipelined = get_parallel().pp_size > 1
        self._has_twins = not (self._pipelined or get_parallel().attn_dp_enabled)
        self.twins = Twins(
            self._twin_keys,
            running.block_tokens,
            needs_branch=scheduler.tree_cache.supports_mamba() or scheduler.tree_cache.supports_swa(),
            longest_leader=longest_leader(counts, running.window or 0, chunk_tokens),
        )
        # Such a request could be held up behind twins, and then hit their prefix. So no twin waits while one is queued.
        self._changed_by_hits: deque[Req] = deque()
        self._places: dict[Req, int] = {}  # in the queue, while a pass takes it in another order
        self.decode_tokens: int = get_decode_ahead()
        self._adder = type(self.adder_base.__name__, (self.adder_base,), {"admission": self})
        delayer = scheduler.min_free_slots_delayer or scheduler.prefill_delayer
        has_own_rule = delayer or get_schedule().min_free_slots_delay is not None
        self._gathers_rows = not (has_own_rule or self._pipelined or scheduler.enable_priority_scheduling)
        self._skipped_last_pass = False
        self._has_unresumable = False  # While a request could not be resumed after a retraction, SGLang admits.
        self._lone: Req | None = None  # a request that started on an idle server, until another one starts

    def adder_class(self, stock: type) -> type:
        return self._adder if stock is PrefillAdder and not self._has_unresumable else stock

    def figures(self) -> dict[str, Any]:
        reserves = self.forecaster.reserves if self.scheduler.running_reqs else {}
        reserve_tokens = reserves.get("window", max(reserves.values(), default=0))
        figures: dict[str, Any] = {"decode_reserve": True, "reserve_tokens": reserve_tokens}
        refusal, num_waiting = self.line.refusal, len(self.scheduler.waiting_queue)
        if num_waiting and self.line.head_yields:
            figures["waiting"] = {"conversations": num_waiting}
        elif num_waiting and refusal:
            figures["waiting"] = {f"{refusal.pool}_{'growth' if refusal.for_growth else 'prompt'}": num_waiting}
        elif num_waiting and self._skipped_last_pass:
            figures["waiting"] = {"running_limit": num_waiting}
        return figures

    def note_finish(self, req: Req) -> None:
        if req.finished():
            self.forecaster.note_finish(
                started=getattr(req, "fusedpool_started", self.scheduler.forward_ct),
                written=len(req.output_ids),
                stopped=not isinstance(req.finished_reason, _CUT_SHORT),
                ignores_eos=req.sampling_params.ignore_eos,
            )
            if self._conversations and hasattr(req, "fusedpool_turn"):
                self._conversations.note_finish(req, len(req.output_ids), self.scheduler.forward_ct)

    def note_queued(self, req: Req, *, retracted: bool) -> None:
        if retracted:
            self.forecaster.note_retraction()
        if is_changed_by_a_hit(req):
            self._changed_by_hits.append(req)
        self.line.note_queued(req)

    def reprieve(self, doomed: list[Req], ending: list[Req]) -> list[Any]:
        """Take from `doomed` the requests that can be retracted instead of aborted. Those `ending` anyway stay.

        SGLang aborts a batch's last request if its decode does not fit. But other micro-batches, a half-prefilled
        request or sessions may hold the memory. A request is lost only if it has had the server to itself.
        """
        saved = [req for req in doomed if not (req is self._lone or req in ending or _is_unresumable(req))]
        for req in saved:
            doomed.remove(req)
            req.to_finish = None
            logger.warning("fusedpool queues request %s again instead of aborting it", req.rid)
        return saved

    def plan_prefill(self, ask_sglang: Callable[[], Plan], running_batch: Batch) -> Plan:
        """`ask_sglang` runs a pass."""
        scheduler, queue = self.scheduler, self.scheduler.waiting_queue
        if self._has_unresumable:
            self._has_unresumable = any(map(_is_unresumable, chain(queue, self._running.reqs())))
        while self._changed_by_hits and self._changed_by_hits[0] not in queue:
            self._changed_by_hits.popleft()
        if not queue and self.is_idle():
            self.forecaster.note_idle()
            if self._conversations:
                self._conversations.note_idle()
        self._skipped_last_pass = self._skips_pass(queue, running_batch)
        if self._skipped_last_pass:
            if scheduler.grammar_manager.has_waiting_grammars():  # SGLang asks at every step, full or not.
                for req in scheduler.grammar_manager.get_ready_grammar_requests():
                    scheduler._add_request_to_queue(req)
            return None, running_batch
        self.line.release()
        self.twins.open_pass(self._is_in_flight, self._num_free_rows(running_batch))
        plan = self._run_pass(ask_sglang, running_batch)
        self.line.hold(scheduler.forward_ct + (plan[0] is not None))
        return plan

    def _skips_pass(self, queue: Any, running_batch: Batch) -> bool:
        scheduler, num_running = self.scheduler, len(running_batch.reqs)
        may_outrank = scheduler.enable_priority_scheduling and self.line.arrivals
        if scheduler.chunked_reqs or self._has_unresumable or may_outrank:
            return False
        if self.line.refusal:
            return self.line.is_held(scheduler.forward_ct, num_running, queue)
        if not queue or running_batch.batch_is_full or not self._gathers_rows:
            return False
        return self.line.gathering.waits(self._num_free_rows(running_batch), num_running, len(queue))

    def _num_free_rows(self, running_batch: Batch) -> int:
        num_free: int = self.scheduler.get_num_allocatable_reqs(len(running_batch.reqs), running_batch=running_batch)
        return max(num_free, 0)

    def _run_pass(self, ask_sglang: Callable[[], Plan], running_batch: Batch) -> Plan:
        """A pass that admits nobody may be followed by a second, for the requests that pass the head."""
        scheduler, queue, plan = self.scheduler, self.scheduler.waiting_queue, ask_sglang()
        if self.twins.waiting:
            self.line.release()  # A refusal behind them must not hold them back.
        if plan[0] is None and not scheduler.prefill_delayer and self.line.let_pass(scheduler.forward_ct, queue):
            plan = ask_sglang()
        if places := self._places:
            queue.reorder(sorted(queue, key=lambda req: places.get(req, len(places))))
            self._places = {}
        return plan

    def _twin_keys(self, req: Req) -> Sequence[int]:
        has_keys = self._has_twins and not (self._changed_by_hits or req.skip_radix_cache_insert)
        return self._running.keys(req) if has_keys else ()

    def _is_in_flight(self, req: Req, length: int) -> bool:
        """Whether a prefill that is under way has yet to cache the first `length` tokens of `req`."""
        return req.prefix_len < length and (req.inflight_steps > 0 or req in self.scheduler.chunked_reqs)

    def _is_crowded(self) -> bool:
        """Whether a decode goes between the prefills of a stream of arrivals, however much memory is free."""
        return False

    # For the adder

    def open_budget(self, running_batch: Batch, new_token_ratio: float) -> AdmissionBudget:
        scheduler, queue = self.scheduler, self.scheduler.waiting_queue
        if order := self.line.order(scheduler.forward_ct, queue, is_idle=self.is_idle()):
            self._places = {req: place for place, req in enumerate(queue)}
            queue.reorder(order)
        self.decode_tokens = get_decode_ahead()
        # A pipeline has other micro-batches, and drafts can leave the lengths on the device.
        lens: HostInts = running_batch.seq_lens_cpu
        if self._pipelined or not running_batch.reqs or lens is None:
            lens = [req.kv.kv_committed_len for req in scheduler.running_reqs]
        return AdmissionBudget(
            self.counts,
            forecaster=self.forecaster,
            list_running=self._running.table,
            step=scheduler.forward_ct,
            num_waiting=len(queue),
            crowded=self._is_crowded(),
            running_lens=lens,
            decode_tokens=self.decode_tokens,
            output_ratio=max(new_token_ratio, LEAST_SHARE),
            sliding_window=self._running.window,
        )

    def takes(self, req: Req) -> bool:
        """Whether `req` is for this pass to judge. While any request could not be resumed, SGLang judges them all."""
        if _is_unresumable(req):
            self._has_unresumable = True
            return False
        return self.line.takes(req)

    def is_idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running_reqs or scheduler.prefill_launched_reqs or scheduler.chunked_reqs)

    def note_start(self, req: Req, *, alone: bool) -> None:
        if self._conversations:
            self._conversations.note_start(req, req.seqlen - req.prefix_len)
        req.fusedpool_started, self._lone = self.scheduler.forward_ct, req if alone else None


def _describe(req: Req) -> Waiter:
    written, sampling = len(req.output_ids), req.sampling_params
    return Waiter(written, sampling.max_new_tokens - written, sampling.ignore_eos, req.priority)


def _is_unresumable(req: Req) -> bool:
    """SGLang aborts a beam search that is retracted, and a request with `input_embeds` once it has sent a token."""
    return req.beam_group is not None or req.input_embeds is not None
