"""python -m tests.sglang.twin_grid: requests that bring one prefix together, stock beside fusedpool."""

import random
from dataclasses import replace

from fusedpool.admission.counts import whole_pages
from fusedpool.admission.outlook import TOKENS_PER_PASS
from tests.sglang.conversation_grid import main
from tests.sglang.state_grid import EAGER, NO_BUFFER
from tests.sglang.traffic import ENDINGS, Traffic

_MODELS = ("dense", "window", "mamba", "dense", "unified window", "mamba", "unified mamba")
_SHAPES = ("samples", "questions", "arrivals", "clients", "scoring")
_SERVERS = (*[{}] * 5, {"chunked_prefill_size": 1024}, {"disable_overlap_schedule": True}, {"enable_mixed_chunk": True})


def draw(seed):
    """One kind of traffic. The pool holds from a third of what the running requests want to four times that.

    "Samples" of one prompt are all queued at the start, as in reinforcement learning, and so are "questions" on one
    document. "Arrivals" are groups of either that come at random times, and "clients" send them one by one. "Scoring"
    is questions whose answers are a few tokens.
    """
    rng, model, shape = random.Random(seed), _MODELS[seed % len(_MODELS)], _SHAPES[seed % len(_SHAPES)]
    running, samples = rng.choice([32, 64, 128]), rng.choice([2, 4, 8, 16])
    prompt, new = rng.choice([150, 500, 2000, 6000]), 3 if shape == "scoring" else rng.choice([40, 150, 500])
    question = 0 if shape == "samples" else rng.choice([20, 200] + [0, 0] * (shape in ("arrivals", "clients")))
    server, page_size = {"chunked_prefill_size": 8192}, rng.choice([1, 16, 64])
    if "unified" in model:
        server["enable_unified_memory"] = True
    elif model == "mamba" and seed % 4 == 0:
        server, page_size = server | NO_BUFFER, 1
    else:
        server |= rng.choice(_SERVERS) | (EAGER if model == "mamba" else {})
    drawn = Traffic(2 * running, running, prompt, new, rng.choice(ENDINGS), page_size=page_size, server=server)
    drawn = replace(drawn, samples=samples, question=question, shared=rng.choice([0, 0, 96, 1024]), seed=seed)
    drawn = replace(drawn, sigma=rng.choice([0, 0.4, 0.8]), states="mamba" in model, by_work=True)
    if shape == "clients":
        drawn = replace(drawn, clients=running)
    elif shape == "arrivals":
        work = 1 + (prompt + samples * (question + new)) / TOKENS_PER_PASS + samples * new / running
        drawn = replace(drawn, steps_between=work * rng.choice([0.7, 1.2, 3]))

    longest = max(map(len, drawn.requests()[0]["input_ids"])) + 6 * new
    share, own = rng.choice([0.35, 0.6, 1, 2, 4]), prompt / samples + question + new + page_size
    tokens = max(int(share * running * own) + drawn.shared, longest + 4096)
    if "window" in model:
        window = rng.choice([128, 1024])
        least = min(longest, server["chunked_prefill_size"]) + 3 * window + 256  # With less, stock can stall.
        window_tokens = max(int(share * running * min(own, window + page_size)), least)
        drawn, tokens = replace(drawn, window=window, window_tokens=window_tokens), max(tokens, window_tokens)
    slots = rng.choice([1, 2, 5]) * running if model == "mamba" else 0
    return replace(drawn, full_tokens=whole_pages(tokens, page_size), slots=slots)


def describe(traffic):
    shape = _SHAPES[traffic.seed % len(_SHAPES)]
    sizes = f"{traffic.samples}x{traffic.prompt}x{traffic.question}x{traffic.new}+{traffic.shared}"
    return shape, f"{_MODELS[traffic.seed % len(_MODELS)]:14} {shape:9} {sizes}"


if __name__ == "__main__":
    main(__doc__, draw, describe, "requests x prefix x question x new + shared by all")
