"""Count the barriers, dependent global loads and instructions on the longest thread of each call. Nothing is timed.

A round trip is a global load that waits for an earlier one, through its address, a branch or a barrier. One that would
hit a cache counts too. Stores, and atomics whose result is unused, do not.
"""

import argparse
from typing import NamedTuple

from fusedpool.tuning.settings import Setting
from tests.rig.targets import Rig, Target

VARIANTS = ("triton", "cuda")
BATCH, FINISHED, PROMPT = 256, 32, 1024


class Cost(NamedTuple):
    launches: int
    blocks: int
    barriers: int  # these three are summed over the launches
    round_trips: int
    instructions: int


def page_calls(rig, size):
    """Make each call of a serving loop, and then yield its name, or None if it only prepares for the next."""
    pool = rig.windows(*[(BATCH + 64) * (PROMPT + 64) // size] * 2, size)
    table = rig.table(BATCH + FINISHED, 2 * PROMPT)
    rows, done = list(range(BATCH)), list(range(BATCH, BATCH + FINISHED))
    finished = done, [0] * FINISHED, [PROMPT] * FINISHED
    lens = [2 * size + row % size for row in rows]
    pool.extend(table, rows, [0] * BATCH, lens)
    yield None
    slots = pool.decode(table, rows, [length + 1 for length in lens])
    yield "decode 256 rows"
    pool.decode(table, None, [length + 2 for length in lens], rows_device=rig.tensor(rows))
    yield "decode 256 rows that are checked for repeats"
    pool.translate(slots)
    yield "translate 256 slots"
    pool.evict(table, rows, [0] * BATCH, [size] * BATCH)
    yield "evict 256 rows"
    pool.extend(table, done[:8], [0] * 8, [PROMPT] * 8)
    yield "extend 8 x 1,024 tokens"
    pool.extend(table, done[8:], [0] * 24, [PROMPT] * 24)
    yield None
    pool.release(table, *finished)
    yield "release 32 x 1,024 tokens"
    pool.extend(table, *finished)
    yield None
    leaving = rows, [size] * BATCH, [2 * size] * BATCH
    pool.step(table, rows, [length + 3 for length in lens], release=finished, evict=leaving)
    yield "step with that release, evict and decode"
    loose = pool.alloc(4096)
    yield "alloc 4,096 tokens"
    pool.free_segments([loose[:2048]])
    yield "free_segments 2,048 tokens"
    pool.free(loose[2048:])
    yield "free 2,048 slots"
    pool.audit()


def state_calls(rig):
    states, rows = rig.states(4 * BATCH, BATCH, policy="lazy"), list(range(BATCH))
    states.acquire(rows[FINISHED:])
    yield None
    for verb, count in (("acquire", 32), ("track", 256), ("commit", 256), ("donate", 32), ("release", 32)):
        getattr(states, verb)(rows[:count])
        yield f"state {verb} {count} rows"
    states.audit()


def measure(variant, page_size=16):
    """The `Cost` of each call with the default settings, by its name."""
    rig, costs = Rig(Target("ptx", build=Setting(variant))), {}
    rig.runner.counting, log = True, rig.runner.log
    for calls in page_calls(rig, page_size), state_calls(rig):
        for name in calls:
            if name:
                sums = map(sum, zip(*(launch.outcome[1:] for launch in log), strict=True))
                costs[name] = Cost(len(log), max(launch.blocks for launch in log), *sums)
            log.clear()
    return costs


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.rig.ptx.costs", description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--page-size", type=int, default=16, choices=[1 << bits for bits in range(9)])
    options = parser.parse_args(argv)
    columns = [measure(variant, options.page_size) for variant in options.backend]
    print(f"Barriers / round trips / instructions in PTX for sm_90, at page size {options.page_size}:\n")
    print("| call | launches x blocks |", " | ".join(options.backend), "|")
    print("|---" * (2 + len(columns)) + "|")
    for name, cost in columns[0].items():
        counts = (" / ".join(f"{count:,}" for count in column[name][2:]) for column in columns)
        print(f"| {name} | {cost.launches} x {cost.blocks} |", " | ".join(counts), "|")


if __name__ == "__main__":
    main()
