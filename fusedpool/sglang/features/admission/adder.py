"""SGLang's `PrefillAdder`, with an `AdmissionBudget` in place of its charge for future output.

SGLang still checks that each prefill and the next decode can be allocated, and still cuts the chunks.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from sglang.srt.managers.scheduler_components.prefill_admission import CLIP_MAX_NEW_TOKENS, AddReqResult, PrefillAdder

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.counts import Refusal
from fusedpool.admission.line import Line
from fusedpool.admission.quote import Quote
from fusedpool.admission.twins import Twins
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.prefix_keys import is_changed_by_a_hit
from fusedpool.sglang.protocols import Allocator, Batch, Cache, Req, Scheduler


class Pass(Protocol):
    """The scheduler's side of an admission pass."""

    scheduler: Scheduler
    counts: ServerCounts
    line: Line
    twins: Twins
    decode_tokens: int

    def open_budget(self, running_batch: Batch, new_token_ratio: float) -> AdmissionBudget: ...
    def takes(self, req: Req) -> bool: ...
    def is_idle(self) -> bool: ...
    def note_start(self, req: Req, *, alone: bool) -> None: ...


class BudgetAdder(PrefillAdder):  # type: ignore[misc]
    admission: Pass  # set on a subclass for each scheduler
    rem_chunk_tokens: int | None

    def __init__(
        self, page_size: int, cache: Cache, allocator: Allocator, running: Batch, *args: Any, **kwargs: Any
    ) -> None:
        # SGLang is not given the running batch, since it would charge each request for its future output.
        super().__init__(page_size, cache, allocator, None, *args, **kwargs)
        self.running_batch = running
        self._budget = self.admission.open_budget(running, self.new_token_ratio)
        self._refusal: Refusal | None = None  # of the last request that the budget judged
        # Keep the running requests' next decode out of SGLang's own check, which already leaves one page spare.
        memory, next_decode = self.memory_budget, max(self._budget.next_decode_tokens - page_size, 0)
        memory.total_offset += next_decode
        if allocator.pools_share_memory:
            for name in memory.window_offsets:
                memory.window_offsets[name] += next_decode
        elif "window" in self.admission.counts.pools:
            memory.swa_offset += next_decode

    def add_one_req(self, req: Req, *args: Any, **kwargs: Any) -> Any:
        admission, cached = self.admission, req.prefix_len + req.host_hit_length
        if not admission.takes(req):
            return AddReqResult.OTHER
        twins, scheduler = admission.twins, admission.scheduler
        if not self.preempt_list and twins.defers(req, cached, scheduler.waiting_queue):
            return self._leave_waiting(req)
        room = self.rem_input_tokens if self.rem_chunk_tokens is None else self.rem_chunk_tokens
        if not twins.lets_pass(len(req.full_untruncated_fill_ids) - cached, room):
            return AddReqResult.OTHER
        result = self._add(req, cached, partial(super().add_one_req, req, *args, **kwargs))
        if self._has(req):
            twins.note_start(req, cached, self._branch(req, cached))
        return result

    def _leave_waiting(self, twin: Req) -> Any:
        """Go on to the next request, unless that may have a lower priority or would take the twin's place."""
        scheduler, quote_from = self.admission.scheduler, partial(self._quote, twin)
        if scheduler.enable_priority_scheduling or not self.admission.twins.keeps_place(twin, self._budget, quote_from):
            return AddReqResult.OTHER
        scheduler._drop_unadmitted_match(twin)  # SGLang takes CONTINUE to mean that it was admitted.
        return AddReqResult.CONTINUE

    def _add(self, req: Req, cached: int, ask_sglang: Callable[[], Any]) -> Any:
        """Judge a request that waits for no leader. `ask_sglang` admits it if it fits."""
        return ask_sglang()

    def add_chunked_req(self, req: Req, *args: Any, **kwargs: Any) -> Any:
        rest = len(req.full_untruncated_fill_ids) - req.prefix_len
        headroom = self._budget.chunk_headroom(min(rest, self.rem_chunk_tokens or rest, self.chunked_req_limit or rest))
        self.memory_budget.swa_offset += headroom
        try:
            return super().add_chunked_req(req, *args, **kwargs)
        finally:
            self.memory_budget.swa_offset -= headroom

    def batch_is_full_after_rejection(self, req: Req) -> bool:
        """Admission's own `Line` says when to look again."""
        if not self.admission.line.refusal:
            self.admission.line.refuse(req, self._budget.tightest())
        return False

    def preempt_to_schedule(self, req: Req, *args: Any) -> bool:
        """Preempt only for what `req` needs now. SGLang also credits a charge that we never made: undo that."""
        if not self.admission.takes(req):
            return False
        memory, offset = self.memory_budget, self.memory_budget.total_offset
        memory.total_offset -= min(req.sampling_params.max_new_tokens, CLIP_MAX_NEW_TOKENS) - self._swa_new_tokens(req)
        try:
            return bool(super().preempt_to_schedule(req, *args))
        finally:
            memory.total_offset = offset

    def _get_running_request_total_token_offset(self, req: Req) -> int:
        """The tokens that preempting `req` gives back."""
        return int(max(req.kv.kv_allocated_len - req.cached_tokens, 0))

    def _swa_new_tokens(self, req: Req) -> int:
        asked = int(super()._swa_new_tokens(req))
        return asked if self._opens_batch else min(asked, self.admission.decode_tokens)

    _admitted_decode_tokens = _swa_new_tokens

    def _exact_length(self, req: Req) -> bool:
        return self._opens_batch and bool(super()._exact_length(req))

    @property
    def _opens_batch(self) -> bool:
        """Whether no request runs or is admitted yet. The first is charged as in stock: it may end up alone."""
        return not (self.can_run_list or self.running_batch.reqs)

    def _update_prefill_budget(self, prefix: int, extend: int, output: int, *args: Any, **kwargs: Any) -> None:
        """Charge a prefill that ends its prompt just its own pages and its first decode's.

        SGLang adds a spare page for each request, so one pass of short prompts could fill only half of the pool.
        Unified memory needs those pages: it makes room for them too, and evicts nothing if that is out of reach.
        """
        memory, decode_tokens = self.memory_budget, self.admission.decode_tokens
        total, current, window = memory.total_offset, memory.current_offset, memory.swa_offset
        super()._update_prefill_budget(prefix, extend, min(output, decode_tokens), *args, **kwargs)
        if not (kwargs["unfinished_input_len"] or self.token_to_kv_pool_allocator.pools_share_memory):
            taken = self.ceil_paged_tokens(extend + decode_tokens)
            memory.total_offset, memory.current_offset = total + taken, current + taken
            if "window" in self.admission.counts.pools:
                memory.swa_offset = window + taken

    def _check_prefill_budget(
        self, req: Req, *, window_host_hit_lengths: Mapping[str, int], **asked: Any
    ) -> tuple[bool, int | None]:
        check = partial(super()._check_prefill_budget, req, window_host_hit_lengths=window_host_hit_lengths)
        fits, limit = check(**asked)
        if asked["chunk_limit"] is not None and asked["chunk_limit"] <= 0:  # SGLang is about to end the pass.
            return fits, limit
        while not fits and (shorter := self._shorter_chunk(asked)):
            asked["chunk_limit"] = shorter
            fits, limit = check(**asked)
        held, counts = len(req.full_untruncated_fill_ids) - asked["extend_input_len"], self.admission.counts
        quote = self._quote(req, held, limit if fits else asked["chunk_limit"])
        # A host hit is loaded as the request is admitted, so the pools count it themselves from then on.
        loaded_window = max(window_host_hit_lengths.values(), default=0) if window_host_hit_lengths else 0
        counts.loading = held - req.prefix_len, loaded_window, self._more_slots(req, asked["state_slots"], quote)
        try:
            return (True, limit) if self._admits(req, quote, fits=fits) else (False, None)
        finally:
            counts.loading = 0, 0, 0

    def _quote(self, req: Req, held_tokens: int, chunk_tokens: int | None = None) -> Quote:
        return self._budget.quote(
            prompt_tokens=len(req.full_untruncated_fill_ids),
            max_new_tokens=max(self._tokens_left(req), 0),
            held_tokens=held_tokens,
            chunk_tokens=chunk_tokens,
            written_tokens=len(req.output_ids),
            ignore_eos=req.sampling_params.ignore_eos,
        )

    def _shorter_chunk(self, asked: Mapping[str, Any]) -> int:
        """Half the chunk of a request that an idle server has refused, or 0 if it should wait.

        SGLang cuts a chunk only if it exceeds the whole window pool. It overlooks the window that the request's own
        cached prefix locks, and would wait for those pages for ever.
        """
        is_alone = not self.can_run_list and self.admission.is_idle()
        if not (is_alone and asked["chunk_limit"] and "window" in self.admission.counts.pools):
            return 0
        unit = math.lcm(self.page_size, asked.get("chunk_align") or 1)
        return int(min(asked["chunk_limit"], asked["extend_input_len"]) // 2 // unit * unit)

    def _more_slots(self, req: Req, asked: int, quote: Quote) -> int:
        """The state slots to count beyond `quote`'s, where SGLang has `asked` for so many."""
        return max(asked - quote.state_slots, 0)

    def _admits(self, req: Req, quote: Quote, *, fits: bool) -> bool:
        # The forecast refuses neither the first request on an idle server, nor one that has preempted others.
        alone = not self.can_run_list and self.admission.is_idle()
        self._refusal = refusal = None if alone or self.preempt_list else self._budget.refusal(quote)
        if refusal or not fits:
            self.admission.line.refuse_quote(req, refusal, self._budget, quote)
            return False
        self._budget.debit(quote)
        self.admission.note_start(req, alone=alone)
        return True

    def _branch(self, req: Req, cached: int) -> int | None:
        """Where the cache will keep a state or a window within this prompt. Marks a window's if SGLang has none."""
        if self.tree_cache.supports_mamba():  # `no_buffer` has no grid, and writes no checkpoint at a branch.
            return req.mamba_branching_seqlen if self.mamba_branch_checkpoint_grid else None
        if self.tree_cache.supports_swa() and req.swa_branching_seqlen is None and can_branch(req):
            queue = self.admission.scheduler.waiting_queue
            req.swa_branching_seqlen = self.admission.twins.branch_point(req, cached, queue)
        return req.swa_branching_seqlen

    def _has(self, req: Req) -> bool:
        return bool(self.can_run_list) and self.can_run_list[-1] is req


def can_branch(req: Req) -> bool:
    return req.bidir_prefix_len < 0 and not (req.skip_radix_cache_insert or is_changed_by_a_hit(req))
