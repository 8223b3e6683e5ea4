"""python -m tests.sglang.flag_grid: the other grids' traffic under SGLang's other flags, stock beside fusedpool."""

import random
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.sglang import conversation_grid, grid, state_grid, twin_grid
from tests.sglang.conversation_grid import print_ratios, shortfalls
from tests.sglang.runs import HOST_CACHE
from tests.sglang.state_grid import EAGER, LAZY

_COUNTS = ("work", "latency", "wait", "retractions")
_GRIDS = {"grid": grid, "twin": twin_grid, "conversation": conversation_grid, "state": state_grid}
_MOST_PROMPT_TOKENS = 600_000  # which keeps a run to a few seconds
_FLAGS = {
    "lpm": {"schedule_policy": "lpm"},
    "dfs-weight": {"schedule_policy": "dfs-weight"},
    "lof": {"schedule_policy": "lof"},
    "hrrn": {"schedule_policy": "hrrn"},
    "shortest-prefill-first": {"schedule_policy": "shortest-prefill-first"},
    "mixed chunks": {"enable_mixed_chunk": True},
    "small chunks": {"chunked_prefill_size": 256},
    "no chunks": {"chunked_prefill_size": -1},
    "no overlap": {"disable_overlap_schedule": True},
    "4 to a prefill": {"prefill_max_requests": 4},
    "decode interval": {"prefill_decode_interval": 8},
    "free slots delay": {"min_free_slots_delay": 8},
    "bold": {"schedule_conservativeness": 0.3},
    "careful": {"schedule_conservativeness": 2.0},
    "lfu": {"radix_eviction_policy": "lfu"},
    "host cache": HOST_CACHE | {"hicache_mem_layout": "page_first_direct"},
    "no prefix cache": {"disable_radix_cache": True},
    "pipeline": {"pp_size": 2},
}
_FIELDS = {"priorities": {"priorities": True}, "3 drafts": {"drafts": 3}, "7 drafts": {"drafts": 7}}  # of `Traffic`
_NAMES = *_FLAGS, *_FIELDS


def draw(seed):
    """The names of a grid and of some flags, and a kind of that grid's traffic under them."""
    rng, flags = random.Random(seed), _NAMES[seed % len(_NAMES)]
    model = rng.choice(["dense", "window"] if flags == "pipeline" else ["dense", "window", "mamba"])
    while True:
        source = rng.choice(list(_GRIDS))
        traffic = _GRIDS[source].draw(rng.randrange(10**5, 10**6))
        server = (EAGER if traffic.states else {}) | traffic.server | _FLAGS.get(flags, {})
        traffic = replace(traffic, server=server, by_work=True, **{"priorities": False, **_FIELDS.get(flags, {})})
        if _model_of(traffic) == model and _is_served(traffic) and _is_quick(traffic):
            return source, flags, traffic


def _model_of(traffic):
    return "window" if traffic.window else "mamba" if traffic.states else "dense"


def _is_served(traffic):
    """False for what SGLang refuses, and for what the plugin leaves to stock."""
    given = {name for name, value in traffic.server.items() if value}
    has_host_cache = "enable_hierarchical_cache" in given
    if "enable_unified_memory" in given and (
        has_host_cache or "pp_size" in given or traffic.priorities or traffic.drafts
    ):
        return False
    if "disable_overlap_schedule" in given and LAZY.items() <= traffic.server.items():
        return False
    return not (has_host_cache and "disable_radix_cache" in given)


def _is_quick(traffic):
    return sum(map(len, traffic.requests()[0]["input_ids"])) <= _MOST_PROMPT_TOKENS


def main():
    seeds, jobs = grid.asked_for(__doc__)
    kinds, by_flags = list(map(draw, seeds)), defaultdict(list)
    print("Each pair is stock, then fusedpool.")
    print(f"{' seed flags                  grid         model':56}" + "".join(f"{name:>15}" for name in _COUNTS))
    with ThreadPoolExecutor(jobs) as pool:
        pairs = pool.map(grid.compare, [traffic for _, _, traffic in kinds])
        for seed, (source, flags, traffic), pair in zip(seeds, kinds, pairs, strict=True):
            counts = "  ".join(" ".join(f"{side[name]:6.0f}" for side in pair) for name in _COUNTS)
            failures = "".join(f"  FAILS: {broken}" for broken in shortfalls(*pair))
            print(f"{seed:5} {flags:22} {source:12} {_model_of(traffic):14} {counts}{failures}", flush=True)
            by_flags[flags].append(pair)
    print("Over stock, the least, the geometric mean and the most: of work, latency, wait and worst wait.")
    for flags, pairs in by_flags.items():
        print_ratios(flags, pairs)
    sys.exit(not grid.summarise([pair for pairs in by_flags.values() for pair in pairs], shortfalls))


if __name__ == "__main__":
    main()
