"""python -m tests.sglang.conversation_grid: conversations that do not all fit in memory, stock beside fusedpool."""

import random
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

from fusedpool.admission.counts import whole_pages
from fusedpool.admission.outlook import TOKENS_PER_PASS
from tests.sglang import grid
from tests.sglang.traffic import ENDINGS, Traffic

_COUNTS = ("work", "latency", "wait", "worst_wait")
_MODELS = ("dense", "window", "mamba", "dense", "unified window", "dense", "unified mamba")
_SHAPES = ("clients", "arrivals", "clients", "shift", "arrivals", "documents")


def draw(seed):
    """One kind of traffic. The pool holds from a third of the clients' conversations to all of them.

    A client sends its next request a while after each answer. With "arrivals", conversations instead begin at random
    times, at from 0.8 to 2.4 times the rate that could be served with no hits. In a "shift" they give way to single
    turns. "Documents" are single turns, on long prefixes that several share.
    """
    rng, model, shape = random.Random(seed), _MODELS[seed % len(_MODELS)], _SHAPES[seed % len(_SHAPES)]
    clients, turns = rng.choice([16, 32, 64]), rng.choice([2, 3, 5, 8])
    prompt, new = rng.choice([300, 1000, 3000, 6000]), rng.choice([16, 40, 100, 250])
    server = {"chunked_prefill_size": rng.choice([1024, 8192, 8192]), "enable_unified_memory": "unified" in model}
    drawn = Traffic(clients * max(turns, 6), 256, prompt, new, rng.choice(ENDINGS), clients=clients, turns=turns)
    drawn = replace(drawn, sigma=rng.choice([0, 0.4, 0.8]), shared=rng.choice([0, 0, 96, 2048]), server=server)
    drawn = replace(drawn, turns_vary=rng.random() < 0.6, pause=rng.choice([0, 4, new, 4 * new]), by_work=True)
    drawn = replace(drawn, page_size=rng.choice([1, 16, 64]), states="mamba" in model, seed=seed)
    if shape == "arrivals":
        drawn = replace(drawn, count=80 * min(turns, 5), clients=80, turns=min(turns, 5), turns_vary=False)
    elif shape == "shift":
        drawn = replace(drawn, count=10 * clients, turns_end=True)
    elif shape == "documents":
        drawn = replace(drawn, prompt=prompt // 10, turns=1, shared=prompt, num_shared=clients)

    lengths = [len(ids) + new for ids in drawn.requests()[0]["input_ids"]]
    shared = 0 if shape == "documents" else drawn.shared
    own = sum(lengths) / len(lengths) - shared
    tokens = max(int(rng.choice([0.35, 0.5, 0.7, 0.9, 1.2]) * clients * own) + shared, max(lengths) + 4096)
    if "window" in model:
        window = rng.choice([128, 1024])
        least = min(max(lengths), server["chunked_prefill_size"]) + 3 * window + 256  # With less, stock can stall.
        window_tokens = max(int(rng.choice([0.7, 1.5, 3]) * clients * min(own, window + new)), least)
        drawn, tokens = replace(drawn, window=window, window_tokens=window_tokens), max(tokens, window_tokens)
    if shape == "arrivals":
        work = drawn.turns * (own * (1 / TOKENS_PER_PASS + new / tokens) + 1)
        drawn = replace(drawn, steps_between=work / rng.choice([0.8, 1.2, 1.6, 2.4]))
    slots = rng.choice([2, 3, 6]) * clients if model == "mamba" else 0
    return replace(drawn, full_tokens=whole_pages(tokens, drawn.page_size), slots=slots)


def shortfalls(stock, ours):
    """As in `make grid`, but for the waits, which grow where a request yields. `main` reports those."""
    return [broken for broken in grid.shortfalls(stock, ours) if "wait" not in broken]


def compare_with_lpm(traffic):
    """The counts of stock, of stock with the longest cached prefix first, and of fusedpool."""
    stock, ours = grid.compare(traffic)
    lpm = replace(traffic, server=traffic.server | {"schedule_policy": "lpm"})
    return stock, grid.counts_of(lpm, FUSEDPOOL_DISABLE="1"), ours


def describe(traffic):
    """Its shape, and a line's label."""
    shape, sizes = _SHAPES[traffic.seed % len(_SHAPES)], (traffic.clients, traffic.turns, traffic.prompt, traffic.new)
    label = f"{'x'.join(map(str, sizes))}+{traffic.shared}, {traffic.pause}"
    return shape, f"{_MODELS[traffic.seed % len(_MODELS)]:14} {shape:9} {label}"


def print_ratios(title, pairs):
    """Of each count over stock's: the least, the geometric mean and the most."""
    ratios = ([other[name] / stock[name] for stock, other in pairs] for name in _COUNTS)
    columns = (f"{min(each):6.2f} {geometric_mean(each):6.2f} {max(each):6.2f}" for each in ratios)
    print(f"{f'{title}, {len(pairs)} kinds':58}{'  '.join(columns)}")


def main(description, draw, describe, sizes):
    seeds, jobs = grid.asked_for(description)
    kinds, pairs, lpm_pairs, by_shape = list(map(draw, seeds)), [], [], defaultdict(list)
    print(f"Each triple is stock, stock with lpm and fusedpool. Sizes are {sizes}.")
    print(f"{' seed model          traffic   sizes':57}" + "".join(f"{name:>22}" for name in _COUNTS))
    with ThreadPoolExecutor(jobs) as pool:
        for traffic, (stock, lpm, ours) in zip(kinds, pool.map(compare_with_lpm, kinds), strict=True):
            shape, label = describe(traffic)
            counts = "  ".join(" ".join(f"{side[name]:6.0f}" for side in (stock, lpm, ours)) for name in _COUNTS)
            failures = "".join(f"  FAILS: {broken}" for broken in shortfalls(stock, ours))
            print(f"{traffic.seed:5} {label:51} {counts}{failures}", flush=True)
            pairs.append((stock, ours))
            lpm_pairs.append((stock, lpm))
            by_shape[shape].append((stock, ours))
    print("Over stock, each triple is the least, the geometric mean and the most.")
    for shape, of_shape in by_shape.items():
        print_ratios(f"fusedpool, {shape}", of_shape)
    print_ratios("fusedpool", pairs)
    print_ratios("stock with lpm", lpm_pairs)
    for wait in ("wait", "worst wait"):
        print(f"{sum(wait in grid.shortfalls(*pair) for pair in pairs)} would fail `make grid` by their {wait}")
    sys.exit(not grid.summarise(pairs, shortfalls))


if __name__ == "__main__":
    main(__doc__, draw, describe, "clients x turns x prompt x new + shared, pause")
