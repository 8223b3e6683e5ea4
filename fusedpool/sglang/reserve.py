"""SGLang's prefill admission under the decode reserve."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT, FINISH_LENGTH
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens
from sglang.srt.mem_cache.prefill_budget import SWAPrefillBudget
from sglang.srt.runtime_context import get_schedule

from fusedpool.pools.reserve import DecodeReserve, Forecast, Growing
from fusedpool.sglang.storage import WINDOW

Verdict = tuple[bool, int | None]  # whether a request is admitted, and its chunk limit
_STEPS_BETWEEN_LOOKS = 8
_TWIN_TOKENS = 32
_CUT_SHORT = FINISH_LENGTH, FINISH_ABORT


class ReservingBudget(SWAPrefillBudget):  # type: ignore[misc]
    """Charges an admitted request only for the window pages that it is about to take.

    SGLang adds a whole window of growth, and forgets it once the pass is over. It thus admits the same requests in the
    end, but a few to a forward pass. Here growth is the reserve's to cover.
    """

    swa_offset: int
    forecast: Forecast | None = None
    num_forecast = 0  # of the requests that this pass has admitted

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._waived = 0
        self._beginnings: dict[bytes, Any] = {}

    def reserve(self, extend_input_len: int, max_new_tokens: int, **options: Any) -> None:
        needed = self.swa_offset + self.ceil_paged_tokens(extend_input_len)
        super().reserve(extend_input_len, max_new_tokens, **options)
        if not options.get("commit_unfinished"):
            self._waived += self.swa_offset - needed
            self.swa_offset = needed

    def look_for_twin(self, req: Any) -> None:
        """Charge as SGLang does if `req` begins like an earlier request of this pass: in the next it hits the cache."""
        beginning = bytes(req.full_untruncated_fill_ids[req.prefix_len : req.prefix_len + _TWIN_TOKENS])
        if self._beginnings.setdefault(beginning, req) is not req:
            self.swa_offset, self._waived = self.swa_offset + self._waived, 0


class Admission:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, cache = scheduler, scheduler.tree_cache
        self._shares = cache.supports_prefix_sharing()
        ((_, window),) = cache.window_lengths()
        self._retained = retained_window_tokens(window, cache.page_size, supports_prefix_sharing=self._shares)
        # With overlap, eviction goes by a length that is a step old.
        kept = self._retained + get_schedule().launches_before_result
        self._reserve = DecodeReserve(cache.page_size, kept, get_decode_ahead())
        self.reserve_tokens = 0  # for the running requests, at the last look
        self._refused: tuple[str, int, int] | None = None

    def note_finish(self, req: Any) -> None:
        if req.output_ids and not req.sampling_params.ignore_eos:
            stopped = not isinstance(req.finished_reason, _CUT_SHORT)
            self._reserve.note_finish(len(req.output_ids), stopped=stopped)

    def judge(self, adder: Any, req: Any, ask_sglang: Callable[[], Verdict]) -> Verdict:
        """SGLang's verdict on `req`, unless it would take the others' reserve."""
        if self._shares:
            adder.memory_budget.look_for_twin(req)
        verdict = ask_sglang()
        return verdict if not verdict[0] or self._leaves_reserve(adder, req) else (False, None)

    def _leaves_reserve(self, adder: Any, req: Any) -> bool:
        scheduler, budget, admitted = self._scheduler, adder.memory_budget, adder.can_run_list
        # A preemption must not be for nothing, and with nothing running, somebody must start.
        if adder.preempt_list or not (scheduler.running_reqs or admitted):
            return True
        # A refusal stands until the batch changes or is a few steps older, so that waiting costs no work per request.
        asked = req.rid, len(scheduler.running_reqs), scheduler.forward_ct // _STEPS_BETWEEN_LOOKS
        if asked == self._refused:
            return False
        if budget.forecast is None:
            started = [other for other in scheduler.prefill_launched_reqs if other not in admitted]
            running = [self._running(other) for other in (*scheduler.running_reqs, *started) if other.kv.holds_kv]
            budget.forecast = self._reserve.forecast(running)
            self.reserve_tokens = budget.forecast.tokens_with()
        for other in admitted[budget.num_forecast :]:
            budget.forecast.add(self._starting(other))
        budget.num_forecast = len(admitted)
        if budget.forecast.tokens_with(self._starting(req)) <= budget.remaining_window_tokens:
            return True
        self._refused = asked
        return False

    def _running(self, req: Any) -> Growing:
        kv, written, sampling = req.kv, len(req.output_ids), req.sampling_params
        start, length, locked = max(kv.get_evicted_seqlen(WINDOW), kv.cache_protected_len), kv.kv_committed_len, 0
        if self._shares and not (req.lock and req.lock.swa_released):
            locked = length - req.decode_batch_idx
            start -= min(max(kv.cache_protected_len - req.cached_tokens, 0), self._retained)
        left = len(req.origin_input_ids) + sampling.max_new_tokens - 1 - length
        return Growing(start, kv.kv_allocated_len, length, locked, written, left, sampling.ignore_eos)

    def _starting(self, req: Any) -> Growing:
        written, sampling = len(req.output_ids), req.sampling_params
        length = len(req.origin_input_ids) + written
        held = req.prefix_len
        if chunk := self._scheduler.chunked_prefill_size:
            held = max(held, length - chunk - self._reserve.kept_tokens)
        left = sampling.max_new_tokens - 1 - written
        return Growing(held, held, length, length * self._shares, written, left, sampling.ignore_eos)
