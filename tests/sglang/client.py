"""A client of a real `sglang.Engine` on a CPU, whose greedy tokens are held against transformers'."""

import asyncio
import random
import time
from dataclasses import asdict
from functools import partial

from tests.sglang import stand_ins
from tests.sglang.engines import around, figures_of, model_path, running_engine


def count_matches(model, answers):
    """How many (prompt, output) pairs are what transformers would have generated."""
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(model_path(model))
    with torch.no_grad():
        return sum(
            oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == output
            for prompt, output in answers
        )


class Client:
    def __init__(self, engine, count, new, seed):
        self.engine, self.count, self.new = engine, count, new
        self.sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        self.random = random.Random(seed)
        self.answers, self.details = [], []

    def tokens(self, count):
        return [self.random.randrange(3, 512) for _ in range(count)]

    def generate(self, prompts, sampling=None):
        rids = [f"{len(self.answers) + place}/{len(prompts)}" for place in range(len(prompts))]
        results = self.engine.generate(input_ids=prompts, rid=rids, sampling_params=sampling or self.sampling)
        return [self.keep(prompt, result) for prompt, result in zip(prompts, results, strict=True)]

    def keep(self, prompt, result):
        self.answers.append((prompt, result["output_ids"]))
        self.details.append(result["meta_info"])
        return prompt + result["output_ids"]

    def turns(self):
        """Half the requests share a prefix, and a second turn hits the prefix cache."""
        shared = self.tokens(70)
        prompts = [shared[: 70 * (n % 2)] + self.tokens(self.random.randrange(5, 40)) for n in range(self.count)]
        self.generate([[*history, 7, 8, 9] for history in self.generate(prompts)])

    def rollouts(self):
        """Conversations take each turn together, in the same order, so the last ones' histories are the newest."""
        prompts = [self.tokens(200) for _ in range(self.count)]
        for _ in range(3):
            prompts = [[*history, 7, 8, 9] for history in self.generate(prompts)]

    def samples(self):
        """Groups that bring a new prefix together: a prompt of whole blocks, one that is not, and a document."""
        document = self.tokens(300)
        questions = [document + self.tokens(self.random.randrange(5, 90)) for _ in range(self.count)]
        self.generate([self.tokens(320)] * self.count + [self.tokens(290)] * self.count + questions)

    def repeats(self):
        """The same prompts twice, so that drafts from the first answers are accepted."""
        prompts = [self.tokens(35) for _ in range(self.count)]
        self.generate(prompts)
        self.generate(prompts)

    def revisits(self):
        """Prompts come back after others have pushed them off the device."""
        prompts = [self.tokens(128) for _ in range(self.count)]
        self.generate(prompts)
        self.burst()
        self.generate(prompts)

    def waves(self):
        """Prompts fill the prefix cache, others push them out, and then those go on from what they left there."""
        for _ in range(2):
            prompts = [self.tokens(self.random.randrange(48, 80)) for _ in range(self.count)]
            lengths = [self.random.randrange(self.new // 2, self.new) for _ in prompts]
            sampling = [{**self.sampling, "max_new_tokens": length} for length in lengths]
            histories = self.generate(prompts, sampling)
        self.generate([[*history, 7] for history in histories], {**self.sampling, "max_new_tokens": 4})

    def chat(self):
        """Requests ask for 300 tokens, and stop at any of so many that they write about `new`."""
        sampling = {"temperature": 0, "max_new_tokens": 300, "stop_token_ids": list(range(3, 512, self.new))}
        self.generate([self.tokens(self.random.randrange(20, 100)) for _ in range(self.count)], sampling)

    def crowd(self):
        """Prompts on both sides of a checkpoint's 64 tokens, whose outputs cross the next."""
        self.generate([self.tokens(self.random.randrange(30, 130)) for _ in range(self.count)])

    def near_a_boundary(self):
        """The same prompts twice, so that accepted drafts cross a checkpoint's boundary. Then a turn resumes there."""
        prompts = [self.tokens(58 + n) for n in range(self.count)]
        self.generate(prompts)
        self.generate(
            [[*history, 7] for history in self.generate(prompts)[::-1]], {**self.sampling, "max_new_tokens": 3}
        )

    def overtaking(self):
        """A request of a high priority resumes a cached prefix, while others hold every slot and most pages."""
        engine, history, begun = self.engine, self.tokens(330), set()
        self.keep(history, engine.generate(None, {**self.sampling, "max_new_tokens": 2}, history, priority=0))

        async def low(place, prompt):
            async for chunk in await engine.async_generate(None, self.sampling, prompt, stream=True, priority=0):
                begun.add(place)
                last = chunk
            self.keep(prompt, last)

        async def high(prompt):
            while len(begun) < self.count:
                await asyncio.sleep(0.002)
            self.keep(prompt, await engine.async_generate(None, self.sampling, prompt, priority=100))

        async def all_of_them():
            await asyncio.gather(high(history + self.tokens(10)), *(low(n, self.tokens(20)) for n in range(self.count)))

        engine.loop.run_until_complete(all_of_them())

    def crowded_sessions(self):
        """Two streaming sessions take each turn among a crowd, and keep their slots in between."""
        engine = self.engine
        histories = {engine.open_session(4096, streaming=True): [] for _ in range(2)}

        async def ask(added, session=None):
            params = {"session_params": {"id": session}} if session else {}
            result = await engine.async_generate(None, self.sampling, added, **params)
            histories[session] = self.keep(histories[session] + added if session else added, result)

        async def turn(sessions):
            await asyncio.gather(*(ask(self.tokens(50), each) for each in [None] * self.count + sessions))

        sessions = list(histories)
        for _ in range(3):
            engine.loop.run_until_complete(turn(sessions))
        for session in sessions:
            engine.close_session(session)

    def burst(self):
        self.generate([self.tokens(128) for _ in range(self.count)])

    def sessions(self):
        """Three streaming sessions take three turns each. One has a turn aborted, and goes on."""
        histories = {self.engine.open_session(4096, streaming=True): [] for _ in range(3)}
        for turn in range(3):
            for session, history in histories.items():
                added = self.tokens(40)
                result = self.engine.generate(
                    input_ids=added, sampling_params=self.sampling, session_params={"id": session}
                )
                histories[session] = self.keep(history + added, result)
            if turn == 1:
                self.abort(self.tokens(20), 200, session_params={"id": session})
        for session in histories:
            self.engine.close_session(session)

    def waiting_turn(self):
        """A session's second turn finds the pool taken by a long request."""
        engine, short = self.engine, {**self.sampling, "max_new_tokens": self.new // 2}
        session = {"id": engine.open_session(4096, streaming=True)}
        first, other, second = self.tokens(60), self.tokens(40), self.tokens(150)
        history = self.keep(
            first, engine.generate(None, {**short, "max_new_tokens": 10}, first, session_params=session)
        )

        async def turn():
            await asyncio.sleep(0.2)
            self.keep(history + second, await engine.async_generate(None, short, second, session_params=session))

        async def both():
            long, _ = await asyncio.gather(engine.async_generate(None, self.sampling, other), turn())
            self.keep(other, long)

        engine.loop.run_until_complete(both())
        engine.close_session(session["id"])

    def stored(self):
        """A prompt that is only in storage comes back, behind another request."""
        prompt = self.tokens(300)
        self.generate([prompt], {**self.sampling, "max_new_tokens": 5})
        self.flush()
        self.generate([self.tokens(30), prompt])

    def aborts(self):
        self.abort([self.tokens(60) for _ in range(self.count + 4)], 400)  # more than can run, so some are queued

    def abort(self, prompts, new, **options):
        """Abort everything, once a few tokens have come."""
        sampling = {**self.sampling, "max_new_tokens": new}
        asked = False
        for chunk in self.engine.generate(input_ids=prompts, sampling_params=sampling, stream=True, **options):
            if not asked and chunk["meta_info"]["completion_tokens"] >= 5:
                self.engine.tokenizer_manager.abort_request(abort_all=True)
                asked = True
            if chunk["meta_info"]["finish_reason"]:
                self.details.append(chunk["meta_info"])

    def flush(self):
        while not self.engine.flush_cache().success:
            time.sleep(0.05)


def serve(model, scripts, count, new, server, seed=0, prepare=None):
    """Call in a forked process. Runs the `Client` methods named in `scripts`, after `prepare()`."""
    from sglang.srt.managers.scheduler import Scheduler

    stand_ins.install_for(server)
    if prepare:
        prepare()
    decode_sizes, steps, arrived, occupancy, slots_used = [], [], [], [0], [0]

    def counting(run_batch, scheduler, batch, *args, **kwargs):
        steps.append(batch.forward_mode)
        decode_sizes.extend([batch.batch_size()] * batch.forward_mode.is_decode())
        occupancy.append(sum(req.kv.kv_committed_len for req in batch.reqs) / scheduler.max_total_num_tokens)
        if (slots := scheduler.token_to_kv_pool_allocator.state_slots) is not None:
            slots_used.append(slots.size - slots.available_size() - scheduler.tree_cache.mamba_evictable_size())
        return run_batch(scheduler, batch, *args, **kwargs)

    def report(scheduler):
        peaks = {"peak_batch": max(decode_sizes, default=0), "peak_occupancy": max(occupancy)}
        rows = {"peak_slots": max(slots_used), "free_rows": scheduler.req_to_token_pool.available_size()}
        return {**_audit(scheduler), "steps": len(steps), **peaks, **rows}

    def together(add_to_queue, req, *args, **kwargs):
        """The requests of one `generate` join the queue at once, so that a run repeats exactly."""
        if "/" not in req.rid or req.retraction_count:
            return add_to_queue(req, *args, **kwargs)
        arrived.append(req)
        if len(arrived) == int(req.rid.split("/")[1]):
            while arrived:
                add_to_queue(arrived.pop(0))

    def looping(run_event_loop, scheduler):
        # This must stand outside the plugin's hooks, which would learn of each request before it is queued.
        scheduler._add_request_to_queue = partial(together, scheduler._add_request_to_queue)
        return run_event_loop(scheduler)

    around(Scheduler, "run_batch", counting)
    around(Scheduler, "run_event_loop", looping)
    with running_engine(model, server, report) as (engine, reports):
        client = Client(engine, count, new, seed)
        for script in scripts:
            getattr(client, script)()
        ranks = reports()
    return {
        "ranks": ranks,
        "outputs": [output for _, output in client.answers],
        "matched": count_matches(model, client.answers),
        "cached": sum(detail.get("cached_tokens", 0) for detail in client.details),
        "loaded_back": sum((detail.get("cached_tokens_details") or {}).get("host", 0) for detail in client.details),
        "retractions": sum(detail.get("num_retractions", 0) for detail in client.details),
        "aborted": sum(detail["finish_reason"]["type"] == "abort" for detail in client.details),
        "drafts_accepted": sum(map(_accepted_a_draft, client.details)),
    }


def _accepted_a_draft(detail):
    """Each prefill and each verify gives one token without any draft."""
    return 0 < detail.get("spec_verify_ct", 0) < detail["completion_tokens"] - 1 - detail.get("num_retractions", 0)


def _audit(scheduler):
    """Inside an idle scheduler: check the pools, and say what they have done."""
    from sglang.srt.runtime_context import get_schedule

    from fusedpool.sglang.allocators import watches_of

    allocator = scheduler.token_to_kv_pool_allocator
    scheduler.invariant_checker._check_idle_pools()
    seen = {
        "allocators": [type(part).__name__ for part in (allocator, allocator.state_slots) if part is not None],
        "pools": [asdict(watch.pool.stats()) for watch in watches_of(allocator)],
        "overlap": get_schedule().launches_before_result,
        "padding_cached": bool((scheduler.tree_cache.all_values_flatten() < allocator.page_size).any()),
        **figures_of(scheduler),
    }
    for watch in watches_of(allocator):
        watch.settle()
        watch.pool.audit()
    return seen
