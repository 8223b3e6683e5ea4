"""`python -m tests.soak`: random operations on every kind of pool beside the reference, with faults.

The serial path is the `cpu` back end. The parallel path is the GPU's C++ on fibers, with another number of blocks at
each call, and blocks and lanes in a shuffled order.

Exits with 1 if a result differs, an injected fault goes unreported, a page is lost or shared, or memory grows.
"""

import argparse
import itertools
import random
import resource
import sys
import time
from collections import Counter
from operator import attrgetter

import torch

from fusedpool import Holding, PagePool, PoolFault, Sessions, StatePool, WindowPool
from fusedpool.pools.selfcheck import device_state
from tests.rig.targets import CPU, FIBERS, Rig, small_unified

ROWS, WIDTH, CAPACITY = 6, 24, 40  # at scale 1
# Each path's target, its operations in a full run, and the scales of its pools: only wide calls keep many blocks busy.
PATHS = {"serial": (CPU, 10_000_000, (1, 1)), "parallel": (FIBERS, 1_000_000, (2, 40))}
KINDS = ("pages", "window", "pair", "triple")
COUNTER_STARTS = (0, 2**31 - 100, 2**32 - 100)
CHECK_EVERY = 500
MOST_GROWTH_KB = 8192
TABLE = object()


class World:
    """Page and state pools on one back end."""

    def __init__(self, kind, size, policy, start, scale, backend):
        rows, capacity = ROWS * scale, CAPACITY * scale
        if kind in ("pair", "triple"):
            options = {"windowed": kind == "triple", "max_requests": rows, "policy": policy, "backend": backend}
            unified = small_unified(2 * capacity, size, **options)
            self.pages, self.states, self.wholes = unified.pages, unified.states, [unified]
        else:
            sizes = (capacity,) if kind == "pages" else (capacity, capacity - 9 * scale)
            self.pages = (PagePool if kind == "pages" else WindowPool)(*sizes, size, backend=backend)
            self.states = StatePool(15 * scale, rows, policy=policy, backend=backend)
            self.wholes = [self.pages, self.states]
        for pool in self.wholes:  # A full ring may begin anywhere.
            pool._core.state.control[: 2 * len(pool.stats().rings)] += start
        self.table = torch.zeros(rows, WIDTH, dtype=torch.int32)


class Soak:
    def __init__(self, kind, start, seed, target=CPU, scale=1):
        self.rng, self.scale = random.Random(seed), scale
        backend = Rig(target, seed, repeats=seed % 3 == 0).backend
        self.size, policy = self.rng.choice([1, 2, 3, 8]), self.rng.choice(["lazy", "eager"])
        self.worlds = [World(kind, self.size, policy, start, scale, name) for name in (backend, "reference")]
        self.windowed = kind in ("window", "triple")
        self.lens, self.evicted = [0] * ROWS * scale, [0] * ROWS * scale
        self.loose, self.donated, self.tracked = [], [], set()
        self.counts = Counter()

    def call(self, verb, *args, **kwargs):
        outcomes = []
        for world in self.worlds:
            try:
                result = attrgetter(verb)(world)(*[world.table if arg is TABLE else arg for arg in args], **kwargs)
            except PoolFault as fault:
                result = fault
            outcomes.append(_plain(result))
        assert outcomes[0] == outcomes[1], (verb, args, outcomes)
        self.counts["operations"] += 1
        self.counts["refusals"] += outcomes[0] is False or (outcomes[0] is None and verb.endswith(_ALLOCATIONS))
        return outcomes[0]

    def run(self, num_operations):
        actions = [self.grow] * 4 + [self.give_back] * 2 + [self.hold_loosely, self.use_states] * 2 + [self.tick]
        checked = 0
        while self.counts["operations"] < num_operations:
            (self.inject if self.rng.random() < 0.01 else self.rng.choice(actions))()
            if self.counts["operations"] - checked >= CHECK_EVERY:
                checked = self.counts["operations"]
                self.check()
        self.check()
        return self.counts

    def some_rows(self):
        return self.rng.sample(range(len(self.lens)), self.rng.randint(1, 3 * self.scale))

    def grow(self):
        rows = [row for row in self.some_rows() if self.lens[row] < WIDTH]
        old, verb = [self.lens[row] for row in rows], self.rng.choice(["extend", "decode", "step"])
        new = [self.rng.randint(n, min(n + 6, WIDTH)) if verb == "extend" else n + 1 for n in old]
        if self.call(f"pages.{verb}", TABLE, rows, *([old, new] if verb == "extend" else [new])) is not None:
            for row, length in zip(rows, new, strict=True):
                self.lens[row] = length

    def give_back(self):
        rows = self.some_rows()
        lens, points = [self.lens[row] for row in rows], [self.evicted[row] for row in rows]
        if self.windowed and self.rng.random() < 0.5:
            ends = [self.rng.randint(point, length) for point, length in zip(points, lens, strict=True)]
            if self.rng.random() < 0.5:
                self.call("pages.evict", TABLE, rows, points, ends)
            else:
                self.call("pages.evict_segments", list(map(self.whole_pages, rows, points, ends)))
        else:
            ends = [0] * len(rows)
            counted = {"evicted": points} if self.windowed and self.rng.random() < 0.5 else {}
            self.call("pages.release", TABLE, rows, ends, lens, **counted)
            for row in rows:
                self.lens[row] = 0
        for row, end in zip(rows, ends, strict=True):
            self.evicted[row] = end

    def whole_pages(self, row, start, end):
        return self.worlds[1].table[row, start - start % self.size : end - end % self.size]

    def hold_loosely(self):
        if len(self.loose) < 3:
            slots = self.call("pages.alloc", self.rng.randint(1, 12 * self.scale))
            self.loose += [slots] if slots else []
            return
        run, verb = self.loose.pop(0), self.rng.choice(["free", "free_segments"])
        if self.windowed:
            self.call("pages.free_window", torch.tensor(run[::3]))
        self.call(f"pages.{verb}", torch.tensor([-1, *run[::-1], 0, run[0]]) if verb == "free" else [torch.tensor(run)])

    def use_states(self):
        verb = self.rng.choice(["acquire", "acquire", "track", "commit", "donate", "release", "held"])
        rows = [row for row in self.some_rows() if verb != "commit" or row in self.tracked]
        result = self.call(f"states.{verb}", rows)
        if verb == "track" and result is not None:
            self.tracked.update(rows)
        elif verb in ("commit", "release"):
            self.tracked.difference_update(rows)
        elif verb == "donate":
            self.call("states.free", torch.tensor(self.donated, dtype=torch.int64))
            self.donated = result

    def tick(self):
        assert (self.call("pages.tick"), self.call("states.tick")) == (None, None)

    def inject(self):
        """Make a faulty call, and see that its first fault is reported, once."""
        pages = self.worlds[1].pages
        free = (pages.full if self.windowed else pages).free_pages().tolist()
        kind = self.rng.choice(["double_free", "out_of_range", "exhausted"]) if free else "out_of_range"
        page = self.rng.randrange(10**6, 2**40) if kind == "out_of_range" else self.rng.choice(free)
        if kind == "exhausted":
            page = self.overdraw()
            if page is None:
                return
        elif kind == "double_free" and self.loose and self.rng.random() < 0.5:  # Two items claim each page.
            run = torch.tensor(self.loose.pop(0))
            page = run[0].item() // self.size
            self.call("pages.free_segments", [run, run])
        else:
            padding, later = [0] * self.rng.randrange(20 * self.scale), free[: self.rng.randrange(4 * self.scale)]
            self.call("pages.free", torch.tensor([*padding, page, *later]) * self.size)
        verbs = self.rng.choice([["pages.settle"], ["pages.tick"] * 3]) if kind != "exhausted" else ["pages.settle"]
        reports = [report for verb in [*verbs, "pages.settle"] if (report := self.call(verb))]
        assert reports == [(kind, page)], (kind, page, reports)
        self.counts[kind] += 1

    def overdraw(self):
        """Have the host count a free of padding, and allocate all that it counts. Page 0, or None if refused."""
        self.call("pages.settle")
        available = self.worlds[1].pages.available()
        self.call("pages.free_segments", [torch.tensor([0])] * 2, **({"peers_live": True} if self.windowed else {}))
        slots = self.call("pages.alloc", available + 1)
        assert slots is None or not any(slots)
        return 0 if slots else self.call("pages.settle")

    def check(self):
        ours, reference = self.worlds
        assert torch.equal(ours.table, reference.table)
        for pool, other in zip(ours.wholes, reference.wholes, strict=True):
            assert (device_state(pool), pool.stats().rings) == (device_state(other), other.stats().rings)
            pool.audit()
            other.audit()
        Sessions(ours.table, ours.pages, ours.states).check_leaks(
            running=[Holding(row=row, length=length) for row, length in enumerate(self.lens)],
            cached_slots=[torch.tensor(run) for run in self.loose],
            cached_states=[torch.tensor(self.donated, dtype=torch.int64)],
        )


_ALLOCATIONS = (".alloc", ".extend", ".decode", ".step", ".track")


def _plain(result):
    if isinstance(result, PoolFault):
        return result.kind, result.page
    if isinstance(result, tuple):
        return [part.tolist() for part in result]
    return result.tolist() if isinstance(result, torch.Tensor) else result


def soak_path(path, num_operations, first_seed):
    target, default, scales = PATHS[path]
    cases, num_operations = itertools.product(scales, KINDS, COUNTER_STARTS), num_operations or default
    soaks = [Soak(kind, start, seed, target, scale) for seed, (scale, kind, start) in enumerate(cases, first_seed)]
    began, peaks = time.monotonic(), []
    for tenth in range(1, 11):  # The same pools all through, so that anything they keep would pile up.
        counts = sum((soak.run(-(-num_operations * tenth // (10 * len(soaks)))) for soak in soaks), Counter())
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(f"{path} {time.monotonic() - began:6.0f} s, peak memory {peaks[-1]:,} kB: {dict(counts)}", flush=True)
    if peaks[-1] - peaks[0] > MOST_GROWTH_KB:
        sys.exit(f"memory grew by {peaks[-1] - peaks[0]:,} kB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", type=int, nargs="?", help="on each path (10 million serial, 1 million parallel)")
    parser.add_argument("--path", choices=PATHS, help="only this one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for path in [options.path] if options.path else PATHS:
        soak_path(path, options.operations, options.seed)


if __name__ == "__main__":
    main()
