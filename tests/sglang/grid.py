"""python -m tests.sglang.grid: many kinds of traffic on SGLang's real scheduler, stock beside fusedpool."""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.sglang.forked import run_forked
from tests.sglang.traffic import ENDINGS, Traffic, serve

_COUNTS = ("passes", "first_token", "retractions", "prefilled")
CHAT = [
    Traffic(64, 64, 32, 36, "early", 1024, 16, window_tokens=6554, full_tokens=65536),
    Traffic(96, 96, 80, 60, "early", 128, 16, window_tokens=5243, full_tokens=65536),
]


def draw(seed):
    """One kind of traffic. The window pool holds from a quarter of what the running requests want to all of it."""
    rng = random.Random(seed)
    window, page_size = rng.choice([32, 128, 512, 1024, 2048]), rng.choice([1, 4, 16, 64])
    prompt, new, running = rng.choice([32, 80, 200, 600]), rng.choice([16, 40, 100, 250]), rng.choice([32, 64, 96])
    wanted = running * (min(prompt, window) + min(new, window) + page_size)
    least = 2 * (window + page_size) + 6 * prompt  # SGLang must be able to run the longest request.
    window_tokens = max(int(wanted * rng.choice([0.25, 0.4, 0.6, 1.2])), least)
    return Traffic(
        count=running * rng.choice([1, 2, 3]),
        running=running,
        prompt=prompt,
        new=new,
        ending=("early", *ENDINGS)[seed % 5],
        window=window,
        page_size=page_size,
        window_tokens=window_tokens,
        long_tail=rng.random() < 0.4,
        shared=rng.choice([0, 0, 0, 96]),
        priorities=rng.random() < 0.2,
        steps_between=rng.choice([0, 0, 1.5 * new / running]),
        seed=seed,
        server=rng.choice([{}] * 5 + [{"disable_radix_cache": True}, {"chunked_prefill_size": 512}]),
    )


def compare(traffic):
    """The counts of stock, and of fusedpool."""
    settings = {"FUSEDPOOL_DISABLE": "1"}, {"FUSEDPOOL_STRICT": "1"}
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    return [run_forked(serve, traffic, env=env | cores)[0] for env in settings]


def shortfalls(stock, ours):
    """Each way in which fusedpool is not as good as it must be."""
    calm = not stock["retractions"]
    rules = {
        "other outputs": ours["outputs"] == stock["outputs"],
        "over 1.05x the passes": ours["passes"] <= 1.05 * stock["passes"],
        "first token over 5% later": not calm or ours["first_token"] <= 1.05 * stock["first_token"],
        "more retractions": ours["retractions"] <= stock["retractions"],
        "not 40% fewer retractions": stock["window_retractions"] < 10
        or ours["retractions"] <= 0.6 * stock["retractions"],
    }
    return [broken for broken, holds in rules.items() if not holds]


def describe(traffic, stock, ours):
    notes = {
        "long tail": traffic.long_tail,
        "shared prefix": traffic.shared,
        "priorities": traffic.priorities,
        "arrivals": traffic.steps_between,
        **traffic.server,
    }
    sizes = f"{traffic.count}x{traffic.prompt}x{traffic.new}"
    counts = (f"{stock[name]:6.0f} {ours[name]:6.0f}" for name in _COUNTS)
    return (
        f"{traffic.seed:5} {traffic.ending:10} {sizes:12} {traffic.window:6} {traffic.page_size:4} "
        f"{traffic.window_tokens:6}  {'  '.join(counts)}  {', '.join(name for name, on in notes.items() if on)}"
        + "".join(f"  FAILS: {broken}" for broken in shortfalls(stock, ours))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--count", type=int, default=19, help="how many kinds of traffic to draw")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    grid = CHAT + [draw(seed) for seed in range(options.first, options.first + options.count)]
    print("Each pair is stock, then fusedpool.")
    print(" seed ending     requests     window page   pool" + "".join(f"{name:>15}" for name in _COUNTS))
    failed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for traffic, (stock, ours) in zip(grid, pool.map(compare, grid), strict=True):
            print(describe(traffic, stock, ours), flush=True)
            failed += bool(shortfalls(stock, ours))
    print(f"{len(grid) - failed} of {len(grid)} hold")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
