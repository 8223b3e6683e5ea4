"""Seeded traffic on SGLang's real scheduler, with the model stubbed out. The counts repeat exactly."""

import json
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from fusedpool.bench.scheduler.clock import Clock
from tests.sglang.engines import around, running_engine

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
        """The arguments of `Engine.generate`. Then each request's priority, by its id."""
        from fusedpool.bench.scheduler.stubs import STOP, request_id

        rng = random.Random(self.seed)
        prompts = [rng.choices(range(3, 512), k=self._length(rng, self.prompt)) for _ in range(self.count)]
        lengths = [self._length(rng, self.new) for _ in prompts]
        shared, arrival, rids, sampling = rng.choices(range(3, 512), k=self.shared), 0, [], []
        for place, length in enumerate(lengths):
            rids.append(request_id(place, int(arrival), length))
            arrival += rng.expovariate(1) * self.steps_between
            ending = rng.choice(ENDINGS[:3]) if self.ending == "mixed" else self.ending
            stops = {"ignore_eos": True} if ending == "ignore_eos" else {"stop_token_ids": [STOP]}
            sampling.append({"temperature": 0, "max_new_tokens": self.ask if ending == "early" else length, **stops})
        arguments = {"input_ids": [shared + prompt for prompt in prompts], "rid": rids, "sampling_params": sampling}
        return arguments, {rid: rng.randrange(3) * 20 for rid in rids}

    def _length(self, rng, mean):
        if not self.spread:
            return mean
        if self.long_tail:
            return min(max(round(rng.lognormvariate(math.log(mean) - 0.32, 0.8)), 2), 6 * mean)
        return rng.randrange(mean // 2, mean * 3 // 2)


def serve(traffic):
    """Call in a forked process. Returns the counts of a run, and its outputs."""
    from fusedpool.bench.scheduler.stubs import Stage

    counts, stage = Counter(), Stage(traffic.count, Clock())
    arguments, priorities = traffic.requests()
    _watch_memory_pressure(counts)
    if traffic.priorities:
        _give_priorities(priorities)

    def report(scheduler):
        waited = sum(stage.waits.values())
        return {**counts, "passes": stage.passes, "prefilled": stage.prefilled_tokens, "waited": waited}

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
    with running_engine("swa", server, report) as (engine, reports):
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


def _watch_memory_pressure(counts):
    from sglang.srt.managers import scheduler as module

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

    around(module, "retract_decode", retracting)
    around(module.PrefillAdder, "preempt_to_schedule", preempting)


def _give_priorities(priorities):
    from sglang.srt.managers.scheduler import Scheduler

    def queueing(add_to_queue, scheduler, req, *args, **kwargs):
        req.priority = priorities[req.rid]
        return add_to_queue(scheduler, req, *args, **kwargs)

    around(Scheduler, "_add_request_to_queue", queueing)
