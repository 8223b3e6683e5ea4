"""Seeded traffic on SGLang's real scheduler, with the model stubbed out. The counts repeat exactly."""

import json
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.sglang.engines import around, running_engine

STOP = 2  # the tiny models' end of sequence
ENDINGS = ("early", "exact", "ignore_eos", "mixed")


@dataclass(frozen=True)
class Traffic:
    count: int
    running: int  # --max-running-requests
    prompt: int  # tokens, on average
    new: int
    ending: str  # "early" asks for `ask` tokens and stops sooner; "exact" asks for what it writes
    window: int
    page_size: int
    window_tokens: int
    full_tokens: int = 1 << 20
    ask: int = 2048
    long_tail: bool = False  # log-normal lengths, for uniform ones
    spread: bool = field(default=True, repr=False)  # or every length is the average
    shared: int = 0  # tokens that all prompts begin with
    priorities: bool = False
    steps_between: float = 0  # mean forward passes between two arrivals; at 0 all are queued at the start
    seed: int = 0
    server: dict = field(default_factory=dict)

    def requests(self):
        """The arguments of `Engine.generate`. A request's id holds its place, its arrival and where it stops."""
        rng = random.Random(self.seed)
        prompts = [rng.choices(range(3, 512), k=self._length(rng, self.prompt)) for _ in range(self.count)]
        lengths = [self._length(rng, self.new) for _ in prompts]
        shared, arrival, rids, sampling = rng.choices(range(3, 512), k=self.shared), 0, [], []
        for place, length in enumerate(lengths):
            rids.append(f"{place}-{int(arrival)}-{length}")
            arrival += rng.expovariate(1) * self.steps_between
            ending = rng.choice(ENDINGS[:3]) if self.ending == "mixed" else self.ending
            stops = {"ignore_eos": True} if ending == "ignore_eos" else {"stop_token_ids": [STOP]}
            sampling.append({"temperature": 0, "max_new_tokens": self.ask if ending == "early" else length, **stops})
        arguments = {"input_ids": [shared + prompt for prompt in prompts], "rid": rids, "sampling_params": sampling}
        return arguments, [rng.randrange(3) * 20 for _ in prompts]

    def _length(self, rng, mean):
        if not self.spread:
            return mean
        if self.long_tail:
            return min(max(round(rng.lognormvariate(math.log(mean) - 0.32, 0.8)), 2), 6 * mean)
        return rng.randrange(mean // 2, mean * 3 // 2)


def serve(traffic):
    """Call in a forked process. Returns the counts of a run, and its outputs."""
    counts, first_tokens = Counter(), {}
    arguments, priorities = traffic.requests()
    _stub_model(counts, first_tokens)
    _pace_arrivals(traffic, counts, priorities)
    server = {
        "page_size": traffic.page_size,
        "max_total_tokens": traffic.full_tokens,
        "swa_full_tokens_ratio": traffic.window_tokens / traffic.full_tokens,
        "max_running_requests": traffic.running,
        "enable_priority_scheduling": traffic.priorities,
        "context_length": 8192,
        "chunked_prefill_size": 8192,
        "json_model_override_args": json.dumps({"sliding_window": traffic.window}),
        "log_level": "warning",
        **traffic.server,
    }
    with running_engine("swa", server, lambda _: {**counts, "waited": sum(first_tokens.values())}) as (engine, reports):
        results = engine.generate(**arguments)
        seen, *other_ranks = map(Counter, reports())
    assert all(other["passes"] == seen["passes"] for other in other_ranks)
    return {
        "passes": seen["passes"],
        "first_token": seen["waited"] / traffic.count,
        "retractions": sum(result["meta_info"].get("num_retractions", 0) for result in results) - seen["preempted"],
        "window_retractions": seen["window_retractions"],
        "prefilled": seen["prefilled"],
        "outputs": [len(result["output_ids"]) for result in results],
    }


def _stub_model(counts, first_tokens):
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers import scheduler as module
    from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
    from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
    from sglang.srt.runtime_context import get_parallel

    current = []

    def forward(runner, batch, *_, **__):
        if get_parallel().pp_rank < get_parallel().pp_size - 1:
            return ModelRunnerOutput(PPProxyTensors({"hidden_states": torch.zeros(1)}), False)
        return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=torch.zeros(batch.batch_size, 4)), False)

    def sample(runner, logits, batch, **_):
        # By position, since under overlap a request's `output_ids` are a token behind.
        ends = [len(req.origin_input_ids) + int(req.rid.split("-")[2]) for req in current]
        return torch.where(batch.seq_lens >= torch.tensor(ends), STOP, 5)

    def counting(run_batch, scheduler, batch, *args, **kwargs):
        current[:] = batch.reqs
        counts.update(passes=1, clock=1)
        if batch.forward_mode.is_extend():
            counts["prefilled"] += batch.extend_num_tokens
            fresh = (req.rid for req in batch.reqs if not req.output_ids and not req.decode_batch_idx)
            first_tokens.update((rid, counts["clock"] - int(rid.split("-")[1])) for rid in fresh)
        return run_batch(scheduler, batch, *args, **kwargs)

    def retracting(retract_decode, *, batch, **kwargs):
        full_fits = batch.token_to_kv_pool_allocator.full_available_size() >= batch.new_tokens_required_next_decode()
        retracted, *rest = retract_decode(batch=batch, **kwargs)
        counts["window_retractions"] += len(retracted) * full_fits
        return retracted, *rest

    def preempting(preempt_to_schedule, adder, *args):
        before = len(adder.preempt_list)
        done = preempt_to_schedule(adder, *args)
        counts["preempted"] += len(adder.preempt_list) - before
        return done

    ModelRunner.forward, ModelRunner.sample = forward, sample
    ModelRunner.support_pp = property(lambda runner: True, lambda runner, value: None)
    around(module.Scheduler, "run_batch", counting)
    around(module, "retract_decode", retracting)
    around(module.PrefillAdder, "preempt_to_schedule", preempting)


def _pace_arrivals(traffic, counts, priorities):
    """Hold the requests until all have come, and then let each in at its own step."""
    from sglang.srt.managers.scheduler import Scheduler

    held = deque()

    def holding(add_to_queue, scheduler, req, *args, **kwargs):
        if counts["received"] == traffic.count:
            return add_to_queue(scheduler, req, *args, **kwargs)
        counts["received"] += 1
        req.priority = priorities[int(req.rid.split("-")[0])] if traffic.priorities else None
        held.append(req)

    def releasing(ingest, scheduler, *args, **kwargs):
        received = ingest(scheduler, *args, **kwargs)
        if held and counts["received"] == traffic.count:
            if scheduler.is_fully_idle():
                counts["clock"] = max(counts["clock"], int(held[0].rid.split("-")[1]))
            while held and int(held[0].rid.split("-")[1]) <= counts["clock"]:
                scheduler._add_request_to_queue(held.popleft())
        return received

    around(Scheduler, "_add_request_to_queue", holding)
    around(Scheduler, "ingest_requests", releasing)
