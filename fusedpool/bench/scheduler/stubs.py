"""Stands in for the model, and lets requests in at the steps that they name. Needs SGLang."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.bench.patching import around
from fusedpool.bench.scheduler.clock import UNBILLED, Clock
from fusedpool.bench.scheduler.job import Load
from fusedpool.bench.scheduler.set_ups import STOP, TOKEN


class Stage:
    """Patches SGLang for a run of `num_requests`, before its scheduler is built, and counts what the scheduler does.

    Times are in forward passes, or `by_work` in work, where a long prefill takes longer than a decode.
    """

    def __init__(
        self, num_requests: int, clock: Clock, on_start: Callable[[Any], None] = lambda _: None, by_work: bool = False
    ) -> None:
        self.load, self._by_work = Load(), by_work
        self._waits: dict[str, float] = {}  # from each request's arrival to its first token
        self._now: float = 0  # It skips ahead when nothing runs.
        self._missing, self._on_start = num_requests, on_start
        self._due: list[tuple[float, int, Any]] = []  # a heap of (arrival, index, request)
        self._followers: dict[str, tuple[int, Any]] = {}  # (pause, request), by the index of the one that it follows
        self._arrivals: dict[str, float] = {}
        self._started = False
        self._reqs: list[Any] = []
        note_batch, note_end = clock.billed(UNBILLED, self._note_batch), clock.billed(UNBILLED, self._note_end)

        def run_batch(original: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            note_batch(scheduler, batch)
            return original(scheduler, batch, *args, **kwargs)

        def release(original: Any, retirer: Any, req: Any, **kwargs: Any) -> Any:
            note_end(req)
            return original(retirer, req, **kwargs)

        ModelRunner.forward = clock.billed(UNBILLED, _forward)
        ModelRunner.sample = clock.billed(
            UNBILLED, lambda runner, logits, batch, **_: _next_tokens(self._reqs, batch.seq_lens[:, None])[:, 0]
        )
        ModelRunner.support_pp = property(lambda runner: True, lambda runner, value: None)
        EAGLEWorkerV2.forward_batch_generation = clock.billed(UNBILLED, _draft_and_verify)
        around(Scheduler, "run_batch", run_batch)
        around(RequestRetirer, "release", release)
        around(Scheduler, "ingest_requests", self._let_in)

    def _note_batch(self, scheduler: Any, batch: Any) -> None:
        self._reqs, load = list(batch.reqs), self.load
        load.passes += 1
        is_prefill = batch.forward_mode.is_extend()
        num_tokens = batch.extend_num_tokens if is_prefill else len(batch.reqs)
        self._now += 1 + num_tokens / TOKENS_PER_PASS if self._by_work else 1
        if is_prefill:
            load.prefills += 1
            load.prefilled_tokens += num_tokens
            for req in batch.reqs:
                if not req.output_ids and not req.decode_batch_idx:  # The wait ends at a prompt's last chunk.
                    wait = self._now - self._arrivals[req.rid]
                    load.waited += wait - self._waits.get(req.rid, 0)
                    load.worst_wait, self._waits[req.rid] = max(load.worst_wait, wait), wait
            return
        load.decoded += num_tokens
        if scheduler.waiting_queue:
            load.queued_decodes += 1
            load.queued_running += len(batch.reqs)
            load.queued_occupancy += sum(req.kv.kv_committed_len for req in batch.reqs) / scheduler.max_total_num_tokens

    def _note_end(self, req: Any) -> None:
        if req.finished() and req.rid in self._arrivals:
            self.load.latency += self._now - self._arrivals.pop(req.rid)
            pause, follower = self._followers.pop(req.rid.partition("-")[0], (0, None))
            if follower:
                heapq.heappush(self._due, (self._now + pause, int(follower.rid.partition("-")[0]), follower))

    def _hold(self, add_to_queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
        """Hold requests back until all have come, so that no step depends on how fast they were sent."""
        if not self._missing:
            add_to_queue(req, *args, **kwargs)
            return
        self._missing -= 1
        index, arrival, _ = req.rid.split("-")
        time, _, follows = arrival.partition("after")
        if follows:
            self._followers[follows] = int(time), req
        else:
            heapq.heappush(self._due, (int(time), int(index), req))

    def _let_in(self, ingest: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if "_add_request_to_queue" not in vars(scheduler):
            # The hold must stand outside the plugin's hook, which would learn of each prompt before it arrives.
            scheduler._add_request_to_queue = partial(self._hold, scheduler._add_request_to_queue)
        received, due = ingest(scheduler, *args, **kwargs), self._due
        if due and not self._missing:
            if scheduler.is_fully_idle():
                self._now = max(self._now, due[0][0])
            while due and due[0][0] <= self._now:
                arrival, _, req = heapq.heappop(due)
                self._arrivals[req.rid] = arrival
                scheduler._add_request_to_queue(req)
            if not self._started:
                self._started = True
                self._on_start(scheduler)
        return received


def _next_tokens(reqs: list[Any], lens: torch.Tensor) -> torch.Tensor:
    """The token that follows each length in `lens`, which has a row for each request.

    The stop goes by position, since under overlap a request's `output_ids` are a token behind.
    """
    ends = [[len(req.origin_input_ids) + int(req.rid.rpartition("-")[2])] for req in reqs]
    return torch.where(lens >= lens.new_tensor(ends), STOP, TOKEN)


def _forward(runner: Any, batch: Any, *_: Any, **__: Any) -> Any:
    logits = batch.seq_lens.new_zeros(batch.batch_size, 4, dtype=torch.float32)
    if get_parallel().pp_rank < get_parallel().pp_size - 1:
        return ModelRunnerOutput(PPProxyTensors({"hidden_states": logits}), False)
    return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=logits), False)


def _draft_and_verify(worker: Any, batch: Any, on_publish: Any = None, **_: Any) -> Any:
    """Accepts from none of a request's drafts to a whole chain, by its length alone."""
    lens, width = batch.seq_lens, worker.speculative_num_draft_tokens
    tokens = _next_tokens(batch.reqs, lens[:, None])[:, 0]
    result = GenerationBatchResult(
        logits_output=LogitsProcessorOutput(next_token_logits=None),
        next_token_ids=tokens,
        new_seq_lens=lens,
        next_draft_input=EagleDraftInput(
            bonus_tokens=tokens.int(),
            topk_p=lens.new_ones(len(lens), worker.topk, dtype=torch.float32),
            topk_index=lens.new_zeros(len(lens), worker.topk),
            hidden_states=lens.new_zeros(len(lens), 4, dtype=torch.float32),
        ),
    )
    if not batch.forward_mode.is_extend():
        drafted = _next_tokens(batch.reqs, lens[:, None] + torch.arange(1, width + 1, device=lens.device))
        accepted = 1 + (lens * 2654435761 >> 16) % (worker.speculative_num_steps + 1)
        result.next_token_ids, result.speculative_num_draft_tokens = drafted.int().flatten(), width
        result.accept_lens, result.new_seq_lens = accepted.int(), lens + accepted
    if on_publish is not None:
        on_publish(result.new_seq_lens)
    return result
