"""python -m tests.sglang.grid: many kinds of traffic on SGLang's real scheduler, stock beside fusedpool."""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

from fusedpool.admission.counts import whole_pages
from tests.sglang.forked import run_forked
from tests.sglang.traffic import ENDINGS, Traffic, serve

_COUNTS = ("work", "latency", "wait", "worst_wait", "retractions")
_MODELS = ("dense", "window", "mamba", "dense", "window", "unified")
_SHAPES = ("burst", "arrivals", "clients", "conversations", "long prompts", "shift", "arrivals")
_FAR_WORSE = 1.1


def draw(seed):
    """One kind of traffic. A pool holds from a quarter of what the running requests want to more than all of it."""
    rng, model, shape = random.Random(seed), _MODELS[seed % len(_MODELS)], _SHAPES[seed % len(_SHAPES)]
    prompt, new, running = rng.choice([32, 80, 200, 600]), rng.choice([16, 40, 100, 250]), rng.choice([32, 64, 96])
    page_size, ask = rng.choice([1, 4, 16, 64]), rng.choice([20 * new, 2048, 4096])
    traffic = {
        "arrivals": {"steps_between": rng.choice([1, 1.5, 3]) * new / running},
        "clients": {"clients": running},
        "conversations": {"clients": running, "turns": 3},
        "long prompts": {"long_prompts": 0.06, "steps_between": rng.choice([0, 2 * new / running])},
        "shift": {"shift": rng.choice([0.25, 0.5, 2, 3]), "clients": rng.choice([0, running])},
    }.get(shape, {})
    if model == "unified":
        model, server = rng.choice(["window", "mamba"]), {"enable_unified_memory": True}
    else:
        server = rng.choice([{}] * 5 + [{"disable_radix_cache": model != "mamba"}, {"chunked_prefill_size": 512}])
    sigma = rng.choice([0, 0, 0.4, 0.8])
    ending = ("early", *ENDINGS)[seed % 5]
    waves = 3 if shape == "conversations" else rng.choice([1, 2, 3, 4] if shape == "burst" else [2, 3, 4])
    drawn = Traffic(running * waves, running, prompt, new, ending, ask=ask, sigma=sigma, seed=seed, **traffic)
    drawn = replace(
        drawn, shared=rng.choice([0, 0, 0, 96]), page_size=page_size, states=model == "mamba", server=server
    )

    requests, _ = drawn.requests()
    lengths = [
        (len(ids), int(rid.split("-")[2])) for ids, rid in zip(requests["input_ids"], requests["rid"], strict=True)
    ]
    longest = max(map(sum, lengths)) + 4 * page_size  # SGLang must be able to run it.
    share, tight_window = rng.choice([0.25, 0.4, 0.6, 1.2]), model == "window" and rng.random() < 0.7
    asks_more = ending in ("early", "mixed")
    wanted = running * (sum(map(sum, lengths)) / len(lengths) + page_size)
    full = max(
        int(wanted * (rng.choice([share, 4]) if tight_window else share)), 2 * longest, longest + ask * asks_more
    )
    if model == "window":
        window = rng.choice([32, 128, 512, 1024, 2048])
        wanted = running * (min(prompt, window) + min(new, window) + page_size)
        window_tokens = max(int(wanted * (share if tight_window else 1.5)), 3 * window + 4 * page_size + 512)
        drawn, full = replace(drawn, window=window, window_tokens=window_tokens), max(full, window_tokens)
    priorities = rng.random() < 0.15 and not server.get("enable_unified_memory")  # SGLang cannot preempt there.
    return replace(drawn, full_tokens=whole_pages(full, page_size), priorities=priorities)


def counts_of(traffic, **env):
    ranks = traffic.server.get("tp_size", 1) * traffic.server.get("pp_size", 1)
    return run_forked(serve, traffic, env={**env, "SGLANG_CPU_OMP_THREADS_BIND": "0|1" if ranks > 1 else "0,1"})[0]


def compare(traffic):
    """The counts of stock, and of fusedpool."""
    return [counts_of(traffic, FUSEDPOOL_DISABLE="1"), counts_of(traffic, FUSEDPOOL_STRICT="1")]


def shortfalls(stock, ours):
    """Each way in which fusedpool is not as good as it must be."""
    calm = not stock["retractions"]
    rules = {
        "other outputs": ours["outputs"] == stock["outputs"],
        "work": ours["work"] <= 1.03 * stock["work"],
        "latency": ours["latency"] <= 1.03 * stock["latency"] + 2,
        "retractions": ours["retractions"] <= max(stock["retractions"], 0.05 * len(ours["outputs"])),
        "wait": not calm or ours["wait"] <= 1.05 * stock["wait"] + 1,
        "worst wait": not calm or ours["worst_wait"] <= 1.25 * stock["worst_wait"] + 8,
    }
    return [broken for broken, holds in rules.items() if not holds]


def describe(traffic, stock, ours):
    model = "window" if traffic.window else "mamba" if traffic.states else "dense"
    notes = {"shared prefix": traffic.shared, "priorities": traffic.priorities, **traffic.server}
    sizes = f"{traffic.count}x{traffic.prompt}x{traffic.new}"
    counts = (f"{stock[name]:6.0f} {ours[name]:6.0f}" for name in _COUNTS)
    return (
        f"{traffic.seed:5} {model:6} {_SHAPES[traffic.seed % len(_SHAPES)]:13} {traffic.ending:10} {sizes:12}"
        f"{'  '.join(counts)}  {', '.join(name for name, on in notes.items() if on)}"
        + "".join(f"  FAILS: {broken}" for broken in shortfalls(stock, ours))
    )


def summarise(pairs, shortfalls=shortfalls):
    """Prints the totals. True if at most one kind in thirty fails, and none is far worse."""
    worst = 0
    for name in ("work", "latency"):
        ratios = sorted(ours[name] / stock[name] for stock, ours in pairs)
        worst = max(worst, ratios[-1])
        print(f"{name} over stock's: {ratios[0]:.2f} to {ratios[-1]:.3f}, geometric mean {geometric_mean(ratios):.3f}")
    print("retractions: {:,} and {:,}".format(*(sum(pair[side]["retractions"] for pair in pairs) for side in (0, 1))))
    failed = sum(bool(shortfalls(*pair)) for pair in pairs)
    print(f"{len(pairs) - failed} of {len(pairs)} hold")
    return failed <= len(pairs) // 30 and worst <= _FAR_WORSE


def asked_for(description):
    """The seeds that the command line names, and how many to serve at once."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--count", type=int, default=30, help="how many kinds of traffic to draw")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    return range(options.first, options.first + options.count), options.jobs


def main():
    seeds, jobs = asked_for(__doc__)
    grid = list(map(draw, seeds))
    print("Each pair is stock, then fusedpool.")
    print(f"{' seed model  traffic       ending     requests':48}" + "".join(f"{name:>15}" for name in _COUNTS))
    pairs = []
    with ThreadPoolExecutor(jobs) as pool:
        for traffic, pair in zip(grid, pool.map(compare, grid), strict=True):
            print(describe(traffic, *pair), flush=True)
            pairs.append(pair)
    sys.exit(not summarise(pairs))


if __name__ == "__main__":
    main()
