"""Admission where state slots are taken on demand, and SGLang's cap on the rows no longer sees to it that they fit."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult
from sglang.srt.runtime_context import get_schedule

from fusedpool.admission.counts import Refusal
from fusedpool.admission.quote import Quote
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.features.admission.adder import BudgetAdder, can_branch
from fusedpool.sglang.features.admission.passes import Admission, Plan
from fusedpool.sglang.features.state_slots.slots import StateSlots
from fusedpool.sglang.protocols import Batch, Req, Scheduler

_MOST_STEPS_OUTRANKING = 16


class SlotsAdder(BudgetAdder):
    admission: "SlotsAdmission"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.slots, self.scheduler = self.admission.slots, self.admission.scheduler
        _count_slots(self.memory_budget, self.slots)
        self._started: list[Req] = []
        self._set_aside = 0  # slots, when the last request was judged
        self._outranking: Any = None  # a request that may have the slots that are set aside

    def add_chunked_req(self, req: Req, *args: Any, **kwargs: Any) -> Any:
        self._aim_at_branch(req, req.prefix_len)
        return super().add_chunked_req(req, *args, **kwargs)

    def _add(self, req: Req, cached: int, ask_sglang: Callable[[], Any]) -> Any:
        """Where slots run short, checkpoints are given up, and then requests of a lower priority."""
        self._refusal = None
        self.slots.policy.note_match(req.fusedpool_prompt, cached)
        self._mark_branch(req, cached)
        if self.can_run_list and self._finds_cut_taken(req, cached):
            return AddReqResult.OTHER
        if not self._aim_at_branch(req, cached) and self.can_run_list:
            return AddReqResult.OTHER
        result = ask_sglang()
        while result is AddReqResult.NO_TOKEN and not self._has(req) and self._makes_room(req):
            self._refusal = None
            self.admission.line.release()
            result = ask_sglang()
        if not self._has(req):
            return result
        self._note_start(req, cached)
        if result is AddReqResult.NO_TOKEN:
            # SGLang ends the pass at the last slot, but the next request may be worth more than a checkpoint.
            self.memory_budget.has_state_slots = False
            result = self.budget_state()
            self.memory_budget.has_state_slots = True
        return result

    def batch_is_full_after_rejection(self, req: Req) -> bool:
        if refusal := self._slot_refusal():
            self.admission.line.refuse(req, refusal)
        return super().batch_is_full_after_rejection(req)

    def _note_start(self, req: Req, cached: int) -> None:
        self._started.append(req)
        self.slots.note_start(req)

    def _more_slots(self, req: Req, asked: int, quote: Quote) -> int:
        # The budget counts a slot for each request that has started. The pool counts those that are bound already.
        bound = sum(started.kv.holds_mamba for started in self._started)
        self._set_aside = 0 if req is self._outranking else self.slots.set_aside(req, len(self._started))
        return asked - quote.state_slots - bound + self._set_aside

    def _makes_room(self, req: Req) -> bool:
        """Whether anything has changed that may let a refused request start."""
        refusal = self._refusal or self._slot_refusal()
        if refusal is None:
            return False
        if self.slots.shed(refusal, even_kept=req is self._outranking):
            return True
        if refusal.pool != "state" or not refusal.lacking or not self._outranks_another(req):
            return False
        if req is not self._outranking and (refusal.lacking <= self._set_aside or self.slots.has_checkpoints()):
            return self._claims_set_aside(req)
        # A preemption trims the prefix cache, and this request has been matched already.
        host_hit = self._lock_node(req.best_match_node, lock_host=True) if req.needs_host_load_back() else nullcontext()
        with self._lock_node(req.last_node), host_hit:
            return self.preempt_to_schedule(req, self.scheduler.request_retirer)

    def _claims_set_aside(self, req: Req) -> bool:
        """A request of a higher priority gives others a few steps to end, before it takes a checkpoint's slot."""
        step = self.scheduler.forward_ct
        req.fusedpool_refused = first_refused = getattr(req, "fusedpool_refused", step)
        self.admission.line.release()
        if step < first_refused + _MOST_STEPS_OUTRANKING:
            self.admission.line.refuse(req, Refusal(self.slots.pool, 0, for_growth=False))
            return False
        self._outranking = req
        return True

    def _outranks_another(self, req: Req) -> bool:
        if not self.scheduler.enable_priority_preemption:
            return False
        sign = -1 if get_schedule().schedule_low_priority_values_first else 1
        threshold = self.priority_scheduling_preemption_threshold
        return any(sign * (req.priority - other.priority) > threshold for other in self.running_batch.reqs)

    def _mark_branch(self, req: Req, cached: int) -> None:
        """SGLang caches the state at a prefill's branch. It finds one only in cached tokens."""
        if req.mamba_branching_seqlen is None and can_branch(req):
            of_earlier = self.slots.branch_point(req.fusedpool_prompt, cached)
            queue = self.scheduler.waiting_queue
            req.mamba_branching_seqlen = of_earlier or self.admission.twins.branch_point(req, cached, queue)

    def _finds_cut_taken(self, req: Req, cached: int) -> bool:
        """Whether its twins need its prefill cut, while SGLang has its one chunked request already."""
        scheduler, length = self.scheduler, len(req.full_untruncated_fill_ids)
        if not req.mamba_branching_seqlen or (self.new_chunked_req is None and not scheduler.chunked_reqs):
            return False
        return self.admission.twins.needs_cut(req, cached, length, scheduler.waiting_queue)

    def _branch(self, req: Req, cached: int) -> int | None:
        """`_mark_branch` leaves one only where a state will be written."""
        return req.mamba_branching_seqlen

    def _aim_at_branch(self, req: Req, cached: int) -> bool:
        """Size this pass's chunk so that a state is written at the request's branch. False if it should wait a pass.

        A prefill can stop at a branch only if each chunk before it is whole blocks.
        """
        block, room = self.slots.prefixes.block_tokens, self.rem_chunk_tokens
        if room is None or (req.mamba_branching_seqlen or 0) <= req.prefix_len + room:
            return True
        if room >= block:
            self.rem_chunk_tokens = room // block * block
        return bool(room >= block)

    def _slot_refusal(self) -> Refusal | None:
        """SGLang's own, if it sees no slot left."""
        return Refusal(self.slots.pool, 1, for_growth=False) if self.memory_budget.state_slots_exhausted() else None


class SlotsAdmission(Admission):
    """Admission that also tells the `StateSlots` of each arrival and each pass."""

    adder_base = SlotsAdder

    def __init__(self, scheduler: Scheduler, counts: ServerCounts, slots: StateSlots) -> None:
        super().__init__(scheduler, counts)
        self.slots = slots

    def adder_class(self, stock: type) -> type:
        adder = super().adder_class(stock)
        return _with_sure_requests(stock, self.slots) if adder is stock else adder

    def note_queued(self, req: Req, *, retracted: bool) -> None:
        self.slots.prefixes.note_arrival(req)
        super().note_queued(req, retracted=retracted)

    def _run_pass(self, ask_sglang: Callable[[], Plan], running_batch: Batch) -> Plan:
        scheduler, queue = self.scheduler, self.scheduler.waiting_queue
        # SGLang looks at no request while its batch is full, unless it clears that flag first.
        clears = scheduler.enable_priority_preemption or scheduler.is_hybrid_swa or not running_batch.reqs
        if clears or not (queue and running_batch.batch_is_full):
            self.slots.open_pass(min(len(scheduler.running_reqs) + len(queue), scheduler.get_max_running_requests()))
        plan = super()._run_pass(ask_sglang, running_batch)
        self.slots.end_pass(self.line.refusal)
        return plan

    def _is_crowded(self) -> bool:
        return self.slots.is_past_stock_cap()


@cache
def _with_sure_requests(stock: type, slots: StateSlots) -> type:
    """An adder that admits as `stock` does, up to the requests that are sure of their slots."""

    class Capped(stock):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _count_slots(self.memory_budget, slots)

        def add_one_req(self, req: Req, *args: Any, **kwargs: Any) -> Any:
            if 0 < slots.sure_requests <= len(self.running_batch.reqs) + len(self.can_run_list):
                return AddReqResult.NO_TOKEN
            return super().add_one_req(req, *args, **kwargs)

    return Capped


def _count_slots(memory: Any, slots: StateSlots) -> None:
    """SGLang then checks that each working slot fits, and takes none before its request has a row."""
    memory.has_state_slots = True
    if slots.chooses_victims:  # It evicts for the whole batch, and not for each request.
        memory.prepare_state_slots = lambda num_slots: True
