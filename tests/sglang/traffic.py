"""Seeded traffic on SGLang's real scheduler, with the model stubbed out. The counts repeat exactly."""

import json
import math
import random
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fusedpool.admission.checkpoints import CheckpointPolicy
from fusedpool.bench.scheduler.clock import Clock
from fusedpool.bench.scheduler.set_ups import STOP, TOKEN, request_id
from tests.sglang import set_ups, stand_ins
from tests.sglang.engines import around, figures_of, running_engine

ENDINGS = ("early", "exact", "ignore_eos", "mixed")
_CONTEXT_TOKENS = 1 << 16


@dataclass(frozen=True)
class Traffic:
    count: int
    running: int  # --max-running-requests
    prompt: int  # tokens, on average
    new: int
    ending: str  # "early" asks for `ask` tokens and stops sooner; "exact" asks for what it writes
    window: int = 0
    page_size: int = 1
    window_tokens: int = 0  # or 0, for a model with no window
    full_tokens: int = 1 << 20
    states: bool = False  # a Mamba model
    slots: int = 0  # its --max-mamba-cache-size, if that is to set the cap on requests
    ask: int = 2048
    sigma: float = 0  # of log-normal lengths; at 0 they are uniform, within half of the mean
    spread: bool = field(default=True, repr=False)  # or every length is the average
    shared: int = 0  # tokens that all prompts begin with
    num_shared: int = 1  # or that each conversation begins with one of so many, such as documents
    samples: int = 1  # So many requests in a row have one prompt, and arrive together.
    question: int = 0  # tokens of its own that each of those adds, on average
    priorities: bool = False
    drafts: int = 0  # EAGLE guesses so many tokens in a chain, of which from none to all are accepted.
    steps_between: float = 0  # mean forward passes between two arrivals; at 0 all are queued at the start
    clients: int = 0  # or else each of so many sends its next request when the last is answered
    turns: int = 1  # of a client's conversations, whose later prompts are the history and a fifth of a prompt
    turns_vary: bool = False  # A conversation then ends after each turn at a chance of one in `turns`.
    turns_end: bool = False  # The second half of the requests have no next turns.
    pause: int = 0  # mean time between an answer and its client's next request; log-normal, like lengths
    by_work: bool = False  # Times are in work, and not in forward passes.
    long_prompts: float = 0  # the share that are eight times as long
    shift: float = 1  # Outputs in the second half are so many times as long.
    groups: tuple = ()  # or else (count, prompt, new, first arrival, passes between) of each run of requests
    seed: int = 0
    server: dict = field(default_factory=dict)

    def requests(self):
        """The arguments of `Engine.generate`. Then each request's priority, by its id."""
        rng = random.Random(self.seed)
        shared = [rng.choices(range(6, 512), k=self.shared) for _ in range(self.num_shared)]
        prompts, outputs, rids, sampling = [], [], [], []
        for place, (prompt, new, arrival) in enumerate(self._means(rng)):
            follows = place - self.clients if 0 < self.clients <= place else None
            goes_on = follows is not None and self._goes_on(rng, place, len(prompts[follows]))
            start = prompts[follows] + outputs[follows] if goes_on else shared[place * place % 1009 % len(shared)]
            if place % self.samples == 0:
                common = start + self._tokens(rng, prompt // 5 if goes_on else prompt)
            prompts.append(common + self._tokens(rng, self.question) if self.question else common)
            length = self._length(rng, new)
            ending = rng.choice(ENDINGS[:3]) if self.ending == "mixed" else self.ending
            outputs.append([TOKEN] * length + [STOP] * (ending == "early"))
            rids.append(request_id(place, int(arrival), length, follows, self.pause and self._length(rng, self.pause)))
            stops = {"ignore_eos": True} if ending == "ignore_eos" else {"stop_token_ids": [STOP]}
            sampling.append({"temperature": 0, "max_new_tokens": self.ask if ending == "early" else length, **stops})
        arguments = {"input_ids": prompts, "rid": rids, "sampling_params": sampling}
        return arguments, {rid: rng.randrange(3) * 20 for rid in rids}

    def _goes_on(self, rng, place, history):
        if history > _CONTEXT_TOKENS // 2 or (self.turns_end and 2 * place > self.count):
            return False
        return rng.randrange(self.turns) if self.turns_vary else place // self.clients % self.turns

    def _means(self, rng):
        """For each request: the mean lengths of its prompt and its output, and its arrival."""
        for count, prompt, new, first, gap in self.groups:
            yield from ((prompt, new, first + gap * place) for place in range(count))
        arrival = 0
        for place in range(0 if self.groups else self.count):
            prompt = self.prompt * (8 if rng.random() < self.long_prompts else 1)
            yield prompt, round(self.new * (self.shift if 2 * place >= self.count else 1)), arrival
            arrival += rng.expovariate(1) * self.steps_between * (place % self.samples == self.samples - 1)

    def _tokens(self, rng, mean):
        return rng.choices(range(6, 512), k=self._length(rng, mean))

    def _length(self, rng, mean):
        if not self.spread:
            return mean
        if self.sigma:
            return min(max(round(rng.lognormvariate(math.log(mean) - self.sigma**2 / 2, self.sigma)), 2), 6 * mean)
        return max(rng.randrange(mean // 2, mean * 3 // 2 + 1), 2)


def serve(traffic):
    """Call in a forked process. Returns the counts of a run, and its outputs."""
    from fusedpool.bench.scheduler import gpu_host
    from fusedpool.bench.scheduler.stubs import Stage

    counts, stage = Counter(), Stage(traffic.count, Clock(), by_work=traffic.by_work)
    arguments, priorities = traffic.requests()
    _count_preemptions(counts)
    around(CheckpointPolicy, "reprice", lambda reprice, *args: counts.update(["weighings"]) or reprice(*args))
    stand_ins.install_for(traffic.server)
    if traffic.priorities:
        _give_priorities(priorities)

    server = {
        "page_size": traffic.page_size,
        "max_total_tokens": traffic.full_tokens,
        "max_running_requests": traffic.running,
        "enable_priority_scheduling": traffic.priorities,
        "context_length": _CONTEXT_TOKENS,
        "chunked_prefill_size": 8192,
        "log_level": "warning",
    }
    if traffic.window:
        server["swa_full_tokens_ratio"] = traffic.window_tokens / traffic.full_tokens
        server["json_model_override_args"] = json.dumps({"sliding_window": traffic.window})
    if traffic.states:
        server |= {"mamba_radix_cache_strategy": "extra_buffer_lazy", "max_mamba_cache_size": 4 * traffic.running}
    if traffic.server.get("enable_unified_memory"):
        server |= {"attention_backend": "triton", "max_mamba_cache_size": None}
        gpu_host.launch_triton_kernels(gpu_host.Driver(Clock()))  # Stand-ins are far quicker than the interpreter.
    if traffic.slots:
        server["max_mamba_cache_size"] = traffic.slots
    server |= traffic.server
    if traffic.drafts:
        folder = tempfile.TemporaryDirectory()  # It goes when this function returns.
        server = _with_drafts(server, traffic.drafts, folder.name)
    model = "swa" if traffic.window else "gdn" if traffic.states else "dense"

    def report(scheduler):
        counts["skipped"] = figures_of(scheduler).get("skipped_checkpoints", 0)
        return {**counts, **asdict(stage.load), "work": stage.load.work}

    with running_engine(model, server, report) as (engine, reports):
        results = engine.generate(**arguments)
        seen, *other_ranks = map(Counter, reports())
    assert all(other["passes"] == seen["passes"] for other in other_ranks)
    queued = max(seen["queued_decodes"], 1)
    return {
        "passes": seen["passes"],
        "work": seen["work"],
        "running": seen["queued_running"] / queued,
        "occupancy": seen["queued_occupancy"] / queued,
        "wait": seen["waited"] / traffic.count,
        "worst_wait": seen["worst_wait"],
        "latency": seen["latency"] / traffic.count,
        "retractions": sum(result["meta_info"].get("num_retractions", 0) for result in results) - seen["preempted"],
        "preempted": seen["preempted"],
        "preemptions": seen["preemptions"],
        "prefilled": seen["prefilled_tokens"],
        "skipped": seen["skipped"],
        "weighings": seen["weighings"],
        "outputs": [len(result["output_ids"]) for result in results],
    }


def _with_drafts(server, num_drafts, folder):
    """The server poses as a GPU's, since SGLang does not overlap drafts on a CPU."""
    from fusedpool.bench.scheduler import cpu_server, gpu_host

    chain = {"speculative_num_steps": num_drafts, "speculative_num_draft_tokens": num_drafts + 1}
    head = set_ups.eagle_head(Path(folder)) | {"speculative_algorithm": "EAGLE", "load_format": "dummy"}
    server = cpu_server.prepare(server | set_ups.DRAFT_MODEL | chain | head, counting=False)
    gpu_host.pose_as_gpu(gpu_host.Driver(Clock()))
    return server


def _count_preemptions(counts):
    from sglang.srt.managers.scheduler import PrefillAdder

    def preempting(preempt_to_schedule, adder, *args):
        before = len(adder.preempt_list)
        done = preempt_to_schedule(adder, *args)
        counts["preempted"] += len(adder.preempt_list) - before
        counts["preemptions"] += done
        return done

    around(PrefillAdder, "preempt_to_schedule", preempting)


def _give_priorities(priorities):
    from sglang.srt.managers.scheduler import Scheduler

    def queueing(add_to_queue, scheduler, req, *args, **kwargs):
        req.priority = priorities[req.rid]
        return add_to_queue(scheduler, req, *args, **kwargs)

    around(Scheduler, "_add_request_to_queue", queueing)
