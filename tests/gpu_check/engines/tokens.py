"""`python -m tests.gpu_check.engines.tokens DEVICE STEP`: a tiny model in tight pools, each token checked.

The engine overlaps scheduling with the forward pass, and on a GPU it decodes in CUDA graphs. Then transformers reads
each answer in float32. Batches round differently, so a token is wrong only if it is well below transformers' best.
"""

import json
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from fusedpool.sglang.startup.status import STRICT
from tests.gpu_check.engines.models import TOKENS, for_device
from tests.gpu_check.engines.set_ups import CHECKS, server_arguments
from tests.gpu_check.report import tell
from tests.sglang import forked
from tests.sglang.engines import around, figures_of

# In standard deviations of the logits. On an H100, these models' answers in bfloat16 came within 0.27. On an H200, a
# window that was one token short put over half of them beyond 0.5.
MARGINS = {"cuda": 0.5, "cpu": 0.01}
WAVES = {"cuda": [64, 64], "cpu": [32]}  # of requests, each with two turns
_FAULTY_EVICTION = 5
_LEAST_VARIETY = 50


def _model_of(config):
    import transformers

    from tests.sglang.rig.make_models import random_model

    return random_model(transformers.AutoConfig.for_model(**config))


def _narrow_the_prefill_window():
    """Have Triton attention's prefill read the same window as its decode, which is one token short of the model's.

    SGLang stores a window of W as W - 1. A prefill attends to that many earlier tokens and to the token itself, but a
    decode attends to W - 1 in all. A token's logits would thus depend on whether its request had been retracted.
    """
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    def narrowed(forward_extend, backend, q, k, v, layer, *args, **kwargs):
        if (size := layer.sliding_window_size) <= 0:
            return forward_extend(backend, q, k, v, layer, *args, **kwargs)
        layer.sliding_window_size = size - 1
        try:
            return forward_extend(backend, q, k, v, layer, *args, **kwargs)
        finally:
            layer.sliding_window_size = size

    around(TritonAttnBackend, "forward_extend", narrowed)


def _run_scheduler(path, double_free, narrow, *args, **kwargs):
    """SGLang's own, which audits the pools and writes what it has done to `path` when its cache is flushed."""
    import torch
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.runtime_context import get_schedule

    from fusedpool.sglang.allocators import watches_of
    from tests.sglang.plants import evict_twice

    seen = {"replays": 0}

    def counting(replay, graph):
        seen["replays"] += 1
        return replay(graph)

    def reporting(flush_cache, scheduler, *args, **kwargs):
        if scheduler.is_fully_idle():
            allocator = scheduler.token_to_kv_pool_allocator
            seen["fusedpool"] = figures_of(scheduler)
            for watch in watches_of(allocator):
                watch.settle()
                watch.pool.audit()
            path.write_text(json.dumps({**seen, "overlap": get_schedule().launches_before_result}))
        return flush_cache(scheduler, *args, **kwargs)

    around(torch.cuda.CUDAGraph, "replay", counting)
    around(Scheduler, "flush_cache", reporting)
    if double_free:
        evict_twice(_FAULTY_EVICTION)
    if narrow:
        _narrow_the_prefill_window()
    run_scheduler_process(*args, **kwargs)


def _converse(engine, waves):
    """Each prompt beside its answer. A second turn hits the prefix cache, and later waves push earlier ones out.

    A wave begins with questions on one document, which resume from the first as soon as that is cached.
    """
    rng, served = random.Random(1), []
    for count in waves:
        prompts = [rng.choices(TOKENS, k=rng.randrange(20, 140)) for _ in range(count)]
        document = rng.choices(TOKENS, k=200)
        prompts[: count // 4] = [document + prompt[:30] for prompt in prompts[: count // 4]]
        for _turn in range(2):
            lengths = [rng.randrange(8, 120) for _ in prompts]
            sampling = [{"temperature": 0, "max_new_tokens": length, "stop_token_ids": [2]} for length in lengths]
            turn = list(zip(prompts, engine.generate(input_ids=prompts, sampling_params=sampling), strict=True))
            prompts = [[*prompt, *answer["output_ids"], 7] for prompt, answer in reversed(turn)]
            served += turn
    return served


def _shortfall(oracle, prompt, output):
    """How far the answer's worst token is below the oracle's best, in standard deviations of the logits."""
    import torch

    tokens = torch.tensor(prompt + output, device=oracle.device)
    with torch.no_grad():
        logits = oracle(tokens[None]).logits[0, len(prompt) - 1 : -1]
    chosen = logits.gather(1, tokens[len(prompt) :, None])[:, 0]
    return ((logits.amax(1) - chosen) / logits.std(1)).max().item()


def serve(device, check):
    """What an engine did, and each answer's shortfall. Call in a process of its own."""
    os.environ.update({STRICT: "1", "SGLANG_SWA_EVICTION_INTERVAL": "8"})
    from sglang.srt.entrypoints.engine import Engine

    server, config = server_arguments(device, check.server), for_device(device, check.model)
    narrow = "sliding_window" in config and server["attention_backend"] == "triton"
    with tempfile.TemporaryDirectory() as folder:
        inside = Path(folder, "seen")

        class Watched(Engine):
            run_scheduler_process_func = staticmethod(partial(_run_scheduler, inside, check.double_free, narrow))

        (model := _model_of(config)).save_pretrained(folder)
        draft = {"speculative_draft_model_path": folder} if "speculative_algorithm" in server else {}
        engine = Watched(model_path=folder, **server | draft)
        try:
            served = _converse(engine, WAVES[device])
            time.sleep(0.5)  # for SGLang's check of its pools when idle
            while not engine.flush_cache().success:
                time.sleep(0.05)
        finally:
            engine.shutdown()
        seen = json.loads(inside.read_text())
    oracle = _model_of(config | {"sliding_window": config["sliding_window"] - 1} if narrow else config)
    oracle.load_state_dict(model.state_dict())
    oracle = oracle.float().eval().to(device)
    tokens = [token for _, answer in served for token in answer["output_ids"]]
    return seen | {
        "shortfalls": [_shortfall(oracle, prompt, answer["output_ids"]) for prompt, answer in served],
        "tokens": len(tokens),
        "variety": len(set(tokens)),
        "retractions": sum(answer["meta_info"].get("num_retractions", 0) for _, answer in served),
        "cached_tokens": sum(answer["meta_info"]["cached_tokens"] for _, answer in served),
    }


def problems(device, check, seen):
    """Why this run does not show that fusedpool serves rightly, if it does not."""
    wrong = sum(not shortfall < MARGINS[device] for shortfall in seen["shortfalls"])  # NaN is wrong too.
    ours, planted = seen["fusedpool"], {"double_free": 1} if check.double_free else {}
    faults = ours["faults"] if ours else planted
    checks = {
        f"{wrong} of {len(seen['shortfalls'])} answers have a wrong token": wrong,
        f"only {seen['variety']} different tokens were written, too few to show a wrong page": (
            seen["variety"] < _LEAST_VARIETY
        ),
        "stock SGLang served": not ours,
        f"the pools met the faults {faults}, where {planted or 'none'} was planted": faults.keys() != planted.keys(),
        "scheduling did not overlap": not seen["overlap"],
        "no CUDA graph was replayed": device != "cpu" and not seen["replays"],
    }
    return [problem for problem, is_so in checks.items() if is_so]


def summary(seen):
    return (
        f"{seen['tokens']} tokens in {len(seen['shortfalls'])} answers, the worst {max(seen['shortfalls']):.2f} "
        f"deviations below transformers' best; {seen['retractions']} retractions, {seen['cached_tokens']} cached "
        f"tokens, {seen['replays']} graph replays, faults {seen['fusedpool'] and seen['fusedpool']['faults']}"
    )


def main(device, name):
    if device == "cpu":
        os.environ.update(forked.ENVIRONMENT)
    seen = serve(device, CHECKS[name])
    print("fusedpool:", seen["fusedpool"])
    found = problems(device, CHECKS[name], seen)
    tell("\n".join([summary(seen), *(f"error: {problem}" for problem in found)]))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
