"""Admission for one scheduler: what its `AdmissionBudget`s are told, and when its queue is looked at."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np
from sglang.srt.managers.req_types import FINISH_ABORT, FINISH_LENGTH
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens, window_retire_interval
from sglang.srt.runtime_context import get_parallel, get_schedule

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.counts import Ints, Refusal, as_table, column
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.line import NUM_PASSING, Line
from fusedpool.sglang.adder import BudgetAdder, Refused
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.eviction import keeps_only_window

_CUT_SHORT = FINISH_LENGTH, FINISH_ABORT
_DP_ATTENTION_SCALE = 0.3  # SGLang has multiplied --schedule-conservativeness by this.
_LEAST_RATIO = 1e-6
Plan = tuple[Any, Any]  # a prefill batch or None, and the running batch


class Admission:
    def __init__(self, scheduler: Any, counts: ServerCounts) -> None:
        self._scheduler, self.counts, cache = scheduler, counts, scheduler.tree_cache
        self._shares = cache.supports_prefix_sharing()
        self._window_name, self._window, self._retained, kept = "", None, 0, None
        reclaims = "unified" not in counts.pools
        if cache.supports_swa() and any(pool.window for pool in counts.pools.values()):
            self._window_name, self._window = max(cache.window_lengths(), key=lambda named: named[1])
            self._retained = retained_window_tokens(self._window, cache.page_size, supports_prefix_sharing=self._shares)
            # With overlap, eviction goes by a length that is a step old. In unified memory it waits until it is due.
            kept = (
                self._retained + get_schedule().launches_before_result + (0 if reclaims else window_retire_interval())
            )
            kept += cache.window_checkpoint_interval()
        conservativeness = get_schedule().schedule_conservativeness
        self.forecaster = Forecaster(
            conservativeness=conservativeness / (_DP_ATTENTION_SCALE if get_parallel().attn_dp_enabled else 1),
            kept_tokens=kept,
            locks_prompts=self._shares,
            unlocks_prompts=reclaims and keeps_only_window(cache),
        )
        self.line = Line(self.forecaster, counts)
        self.decode_tokens: int = get_decode_ahead()
        self._adder = type(BudgetAdder.__name__, (BudgetAdder,), {"admission": self})
        self._has_unresumable = False
        self._refusal: Refusal | None = None  # in this pass
        self._refused: Refused | None = None  # if it was the budget's
        self._passing: list[Any] = []
        self._head: Any = None  # that the line is held for
        self._num_waiting = 0  # at the last look

    def adder_class(self, stock: type) -> type:
        return self._adder if stock is PrefillAdder and not self._has_unresumable else stock

    def note_finish(self, req: Any) -> None:
        if req.finished():
            self.forecaster.note_finish(
                started=getattr(req, "fusedpool_started", self._scheduler.forward_ct),
                written=len(req.output_ids),
                stopped=not isinstance(req.finished_reason, _CUT_SHORT),
                ignores_eos=req.sampling_params.ignore_eos,
            )

    def plan_prefill(self, ask_sglang: Callable[[], Plan], running_batch: Any) -> Plan:
        scheduler, queue = self._scheduler, self._scheduler.waiting_queue
        if self._has_unresumable:
            self._has_unresumable = any(map(_is_unresumable, chain(queue, self._started())))
        if not (scheduler.running_reqs or scheduler.prefill_launched_reqs or scheduler.chunked_reqs):
            self.forecaster.note_idle()
        elif self.line.refusal and self._is_held(queue, running_batch):
            return None, running_batch
        self.line.release()
        self._refusal = self._refused = None
        plan = ask_sglang()
        if self._refused and len(queue) > 1 and plan[0] is None and not scheduler.prefill_delayer:
            plan = self._let_pass(ask_sglang, self._refused) or plan
        if self._refusal:
            self.line.hold(scheduler.forward_ct + (plan[0] is not None), self._refusal)
        self._num_waiting = len(queue)
        return plan

    # For the adder

    def open_budget(self, running_batch: Any, new_token_ratio: float) -> AdmissionBudget:
        scheduler, queue = self._scheduler, self._scheduler.waiting_queue
        if self._passing:
            queue.reorder([*self._passing, *(req for req in queue if req not in self._passing)])
        self.decode_tokens = get_decode_ahead()
        # Drafts can leave the lengths on the device.
        if not running_batch.reqs or (lens := running_batch.seq_lens_cpu) is None:
            lens = [req.kv.kv_committed_len for req in running_batch.reqs]
        return AdmissionBudget(
            self.counts,
            forecaster=self.forecaster,
            list_running=self._list_running,
            step=scheduler.forward_ct,
            num_waiting=len(queue),
            running_lens=lens,
            decode_tokens=self.decode_tokens,
            output_ratio=max(new_token_ratio, _LEAST_RATIO),
            sliding_window=self._window,
        )

    def takes(self, req: Any) -> bool:
        """Whether `req` is for this pass to judge. While any request could not be resumed, SGLang judges them all."""
        if _is_unresumable(req):
            self._has_unresumable = True
            return False
        return not self._passing or req in self._passing

    def note_refusal(self, req: Any, refused: Refused | None = None) -> None:
        """If the budget has not `refused`, SGLang has, for want of a page or a state slot."""
        if self._passing or self._refusal:
            return
        self._head = req
        if refused:
            self._refusal, self._refused = refused.refusal, refused if refused.refusal.lacking else None
        else:
            pools = self.counts.pools
            tightest = min(pools, key=lambda name: self.counts.spare(name) / pools[name].capacity)
            self._refusal = Refusal(tightest, 1, for_growth=False)

    def _is_held(self, queue: Any, running_batch: Any) -> bool:
        scheduler = self._scheduler
        if scheduler.chunked_reqs or self._head not in queue or self._has_unresumable:
            return False
        if (num_arrived := len(queue) - self._num_waiting) > 0:
            self._num_waiting = len(queue)
            arrivals = islice(queue, len(queue) - num_arrived, NUM_PASSING)
            unknown = not self.line.knows(self._head.rid)
            if scheduler.enable_priority_scheduling or any(unknown or self._may_pass(req) for req in arrivals):
                return False
        return self.line.is_held(scheduler.forward_ct, len(running_batch.reqs), len(queue))

    def _let_pass(self, ask_sglang: Callable[[], Plan], refused: Refused) -> Plan | None:
        """A second pass, for the requests that will be gone before the refused one could start."""
        queue, head = self._scheduler.waiting_queue, self._head
        self.line.note_head(head.rid, self._scheduler.forward_ct, refused.budget, refused.quote)
        self._passing = [req for req in islice(queue, NUM_PASSING) if req is not head and self._may_pass(req)]
        if not self._passing:
            return None
        order = list(queue)
        try:
            return ask_sglang()
        finally:
            self._passing = []
            places = {id(req): place for place, req in enumerate(order)}
            queue.reorder(sorted(queue, key=lambda req: places.get(id(req), len(order))))

    def _may_pass(self, req: Any) -> bool:
        written, sampling = len(req.output_ids), req.sampling_params
        return req.priority == self._head.priority and self.line.may_pass(
            self._head.rid,
            self._scheduler.forward_ct,
            written=written,
            left=sampling.max_new_tokens - written,
            ignores_eos=sampling.ignore_eos,
        )

    def _started(self) -> list[Any]:
        scheduler = self._scheduler
        return [*scheduler.running_reqs, *scheduler.prefill_launched_reqs, *scheduler.chunked_reqs]

    def _list_running(self) -> Ints:
        """A row of `Request`'s fields for each."""
        reqs = [req for req in self._started() if req.kv.holds_kv]
        fields: list[int] = []
        for req in reqs:
            kv, written, sampling = req.kv, len(req.output_ids), req.sampling_params
            prompt = len(req.origin_input_ids)
            length = max(kv.kv_committed_len, prompt + written - 1, prompt)
            left, started = prompt + sampling.max_new_tokens - 1 - length, getattr(req, "fusedpool_started", 0)
            fields += length, left, kv.kv_allocated_len, written, sampling.ignore_eos, started, kv.cache_protected_len
            fields += self._window_of(req, length) if self._window else (0, 0)
        table = as_table(np.array(fields, np.int64))
        # The prefix cache counts a shared prefix once. What the requests count beyond that is spread over them.
        cached = column(table, "shared")
        total = int(cached.sum())
        repeated = max(total - self._scheduler.tree_cache.protected_size(), 0) if self._shares else 0
        cached[:] = cached * repeated // max(total, 1)
        return table

    def _window_of(self, req: Any, length: int) -> tuple[int, int]:
        """Where its window pages begin, and where the window ends that the prefix cache has locked for it."""
        kv = req.kv
        start = max(kv.get_evicted_seqlen(self._window_name), kv.cache_protected_len)
        if not self._shares or (req.lock and req.lock.swa_released):
            return start, 0
        own_locked = min(max(kv.cache_protected_len - req.cached_tokens, 0), self._retained)
        return start - own_locked, length - req.decode_batch_idx


def _is_unresumable(req: Any) -> bool:
    """SGLang aborts a beam search that is retracted, and a request with `input_embeds` once it has sent a token."""
    return req.beam_group is not None or req.input_embeds is not None
