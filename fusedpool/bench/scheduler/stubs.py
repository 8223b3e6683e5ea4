"""Stands in for the model, and lets requests in at the steps that they name. Needs SGLang."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from fusedpool.bench.scheduler.clock import ASIDE, Clock

STOP, _TOKEN = 2, 5


def request_id(place: int, arrival: int, new_tokens: int) -> str:
    """The id tells the scheduler's process when a request arrives, and where the model stops it."""
    return f"{place}-{arrival}-{new_tokens}"


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` run in place of a method."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


class Stage:
    """Patches SGLang for a run of `num_requests`, before its scheduler is built, and counts what the scheduler does."""

    def __init__(self, num_requests: int, clock: Clock, on_start: Callable[[Any], None] = lambda _: None) -> None:
        self.passes = self.prefills = self.decoded = self.prefilled_tokens = 0
        self.waits: dict[str, int] = {}  # passes from each request's arrival to its first token
        self._now = 0  # in passes, but it skips ahead when nothing runs
        self._missing, self._on_start = num_requests, on_start
        self._held: deque[Any] = deque()
        self._started = False
        self._reqs: list[Any] = []
        note_batch = clock.billed(ASIDE, self._note_batch)

        def run_batch(original: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            note_batch(batch)
            return original(scheduler, batch, *args, **kwargs)

        ModelRunner.forward = clock.billed(ASIDE, _forward)
        ModelRunner.sample = clock.billed(ASIDE, lambda runner, logits, batch, **_: self._sample(batch))
        ModelRunner.support_pp = property(lambda runner: True, lambda runner, value: None)
        EAGLEWorkerV2.forward_batch_generation = clock.billed(ASIDE, _draft_and_verify)
        around(Scheduler, "run_batch", run_batch)
        around(Scheduler, "_add_request_to_queue", self._hold)
        around(Scheduler, "ingest_requests", self._let_in)

    def _note_batch(self, batch: Any) -> None:
        self._reqs = list(batch.reqs)
        self.passes += 1
        self._now += 1
        if batch.forward_mode.is_extend():
            self.prefills += 1
            self.prefilled_tokens += batch.extend_num_tokens
            fresh = (req for req in batch.reqs if not req.output_ids and not req.decode_batch_idx)
            self.waits.update((req.rid, self._now - _arrival(req)) for req in fresh)
        else:
            self.decoded += len(batch.reqs)

    def _sample(self, batch: Any) -> torch.Tensor:
        # By position, since under overlap a request's `output_ids` are a token behind.
        ends = [len(req.origin_input_ids) + int(req.rid.rpartition("-")[2]) for req in self._reqs]
        return torch.where(batch.seq_lens >= batch.seq_lens.new_tensor(ends), STOP, _TOKEN)

    def _hold(self, add_to_queue: Any, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
        """Until all have come, so that no step depends on how fast they were sent."""
        if self._missing:
            self._missing -= 1
            self._held.append(req)
        else:
            add_to_queue(scheduler, req, *args, **kwargs)

    def _let_in(self, ingest: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        received, held = ingest(scheduler, *args, **kwargs), self._held
        if held and not self._missing:
            if scheduler.is_fully_idle():
                self._now = max(self._now, _arrival(held[0]))
            while held and _arrival(held[0]) <= self._now:
                scheduler._add_request_to_queue(held.popleft())
            if not self._started:
                self._started = True
                self._on_start(scheduler)
        return received


def _arrival(req: Any) -> int:
    return int(req.rid.split("-")[1])


def _forward(runner: Any, batch: Any, *_: Any, **__: Any) -> Any:
    logits = batch.seq_lens.new_zeros(batch.batch_size, 4, dtype=torch.float32)
    if get_parallel().pp_rank < get_parallel().pp_size - 1:
        return ModelRunnerOutput(PPProxyTensors({"hidden_states": logits}), False)
    return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=logits), False)


def _draft_and_verify(worker: Any, batch: Any, on_publish: Any = None, **_: Any) -> Any:
    """Accepts from none of a request's drafts to a whole chain, by its length alone."""
    lens, width = batch.seq_lens, worker.speculative_num_draft_tokens
    tokens = lens.new_full((len(lens),), _TOKEN)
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
        accepted = 1 + (lens * 2654435761 >> 16) % (worker.speculative_num_steps + 1)
        result.next_token_ids, result.speculative_num_draft_tokens = tokens.int().repeat(width), width
        result.accept_lens, result.new_seq_lens = accepted.int(), lens + accepted
    if on_publish is not None:
        on_publish(result.new_seq_lens)
    return result
