"""Any sequence of calls, faulty ones too, leaves every back end equal to the reference, id for id."""

import pytest
import torch

from fusedpool import PagePool, StatePool, WindowPool
from tests.rig.targets import CPU, DEVICE, FIBERS, Rig, Target, params, small_unified
from tests.rig.twins import TABLE, Twins

pytest.importorskip("hypothesis")
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

ROWS, WIDTH = 5, 20
some_rows = st.lists(st.integers(0, ROWS - 1), unique=True, min_size=1)
wild_slots = st.lists(st.integers(-3, 70) | st.sampled_from([2**31 - 1, 2**40 + 3, 2**63 - 1, -(2**63)]), max_size=20)
has_window = precondition(lambda self: self.windowed)
is_reckless = precondition(lambda self: self.reckless)


class Machine(RuleBasedStateMachine):
    """A careful run is also held to a model of who owns what. A reckless one misuses the pool."""

    target = CPU

    @initialize(
        windowed=st.booleans(),
        reckless=st.booleans(),
        size=st.sampled_from([1, 2, 3, 4, 8]),
        capacities=st.tuples(st.integers(3, 40), st.integers(3, 40)),
        unified=st.booleans(),
        policy=st.sampled_from(["lazy", "eager"]),
        strided=st.booleans(),
        repeats=st.booleans(),
        ordered=st.booleans(),
    )
    def build(self, windowed, reckless, size, capacities, unified, policy, strided, repeats, ordered):
        self.rig = Rig(self.target, seed=sum(capacities), repeats=repeats and not self.target.slow)
        self.windowed, self.reckless, self.size = windowed, reckless, size
        self.unified, shape = unified, {"table_shape": (ROWS, WIDTH), "strided_table": strided}
        if unified:
            options = {"windowed": windowed, "max_requests": ROWS, "policy": policy}
            self.twins = self.state_twins = Twins(self.rig, small_unified, sum(capacities), size, **shape, **options)
            self.pages, self.states = self.twins.pool.pages, self.twins.pool.states
        else:
            self.twins = Twins(
                self.rig,
                WindowPool if windowed else PagePool,
                *capacities[: 1 + windowed],
                size,
                **shape,
                ordered=ordered,
            )
            self.state_twins = Twins(self.rig, StatePool, capacities[1] // 2, ROWS, policy=policy)
            self.pages, self.states = self.twins.pool, self.state_twins.pool
        self.tracked, self.donated, self.ordered = set(), [], ordered and not unified
        self.lens, self.evicted, self.loose = [0] * ROWS, [0] * ROWS, []

    def call(self, verb, *args, **kwargs):
        return self.checked(self.twins.call("pages." * self.unified + verb, *args, **kwargs))

    def call_states(self, verb, *args, **kwargs):
        return self.checked(self.state_twins.call("states." * self.unified + verb, *args, **kwargs))

    def checked(self, result):
        assert self.reckless or not isinstance(result, tuple)
        return None if isinstance(result, tuple) else result

    def ranged(self, verb, data, names, *columns, **kwargs):
        for name, column in zip(names.split(), columns, strict=True):
            dtype = data.draw(st.sampled_from([None, torch.int32, torch.int64]))
            if dtype:
                kwargs[f"{name}_device"] = torch.tensor(column, dtype=dtype)
        return self.call(verb, TABLE, *columns, **kwargs)

    def pages_of(self, slots):
        return [slot // self.size for slot in slots[:: self.size]]

    def check_ownership(self):
        """Nothing is held twice. Returns what the ledger says of each ring, and what is really free."""
        rows = [self.twins.table[row, :length].tolist() for row, length in enumerate(self.lens)]
        pages = [page for run in rows + self.loose for page in self.pages_of(run)]
        assert len(set(pages)) == len(pages) and all(pages)
        assert all(slot % self.size == k % self.size for run in rows for k, slot in enumerate(run))
        held = [pages]
        if self.windowed:
            held.append([peer for page in pages if (peer := self.pages.mapping[page * self.size].item() // self.size)])
        held.append([slot for slot in self.states.slots.flatten().tolist() + self.donated if slot != -1])
        rings = self.pages.stats().rings + self.states.stats().rings
        if self.unified:
            rings, held = rings[:1], [[block for ids in held for block in ids]]
        assert all(len(set(ids)) == len(ids) for ids in held)
        return [(ring.available, ring.capacity - len(ids)) for ring, ids in zip(rings, held, strict=True)]

    @rule(count=st.integers(0, 24))
    def alloc(self, count):
        if slots := self.call("alloc", count):
            self.loose.append(slots)

    @rule(rows=some_rows, data=st.data())
    def extend(self, rows, data):
        old = [self.lens[row] for row in rows]
        new = [data.draw(st.integers(length, WIDTH)) for length in old]
        tail = {}
        if self.windowed and self.reckless and data.draw(st.booleans()):
            tail["window_starts"] = [data.draw(st.integers(0, WIDTH)) for _ in rows]
        if self.ranged("extend", data, "rows old_lens new_lens", rows, old, new, **tail) is not None:
            for row, length in zip(rows, new, strict=True):
                self.lens[row] = length

    @rule(rows=some_rows, data=st.data())
    def decode(self, rows, data):
        rows = [row for row in rows if self.lens[row] < WIDTH]
        if self.ranged("decode", data, "rows new_lens", rows, [self.lens[row] + 1 for row in rows]) is not None:
            for row in rows:
                self.lens[row] += 1

    @rule(rows=some_rows, data=st.data())
    def release(self, rows, data):
        ends = [self.lens[row] for row in rows]
        starts = [data.draw(st.just(0) | st.integers(0, end)) for end in ends]
        known = self.windowed and None not in self.evicted and data.draw(st.booleans())
        counted = {"evicted": [self.evicted[row] for row in rows]} if known else {}
        self.ranged("release", data, "rows starts ends", rows, starts, ends, **counted)
        for row, start, end in zip(rows, starts, ends, strict=True):
            assert self.reckless or not self.twins.table[row, -(-start // self.size) * self.size : end].any()
            self.lens[row] = start
            if self.evicted[row] is not None:
                self.evicted[row] = min(self.evicted[row], -(-start // self.size) * self.size) if start else 0

    @has_window
    @rule(rows=some_rows, as_segments=st.booleans(), data=st.data())
    def evict(self, rows, as_segments, data):
        rows = [row for row in rows if self.evicted[row] is not None and self.evicted[row] <= self.lens[row]]
        starts = [self.evicted[row] for row in rows]
        ends = [data.draw(st.integers(self.evicted[row], self.lens[row])) for row in rows]
        if as_segments:
            bounds = [[position - position % self.size for position in pair] for pair in zip(starts, ends, strict=True)]
            runs = [self.twins.table[row, start:end] for row, (start, end) in zip(rows, bounds, strict=True)]
            self.call("evict_segments", runs)
        else:
            self.ranged("evict", data, "rows starts ends", rows, starts, ends)
        for row, end in zip(rows, ends, strict=True):
            self.evicted[row] = end

    @has_window
    @rule(row=st.integers(0, ROWS - 1), data=st.data())
    def free_window(self, row, data):
        slots = st.sampled_from([-1, 0, *self.twins.table[row, : self.lens[row]].tolist()])
        self.call("free_window", torch.tensor(data.draw(st.lists(slots)), dtype=torch.int32))
        self.evicted[row] = None

    @rule(count=st.integers(1, 3), as_segments=st.booleans(), order=st.randoms(use_true_random=False))
    def free_loose(self, count, as_segments, order):
        runs, self.loose = self.loose[:count], self.loose[count:]
        if as_segments:
            self.call(
                "free_segments", [torch.tensor(run, dtype=order.choice([torch.int32, torch.int64])) for run in runs]
            )
        else:
            slots = [slot for run in runs for slot in run + run[:2]] + [-1, 0]
            order.shuffle(slots)
            self.call("free", torch.tensor(slots))

    @precondition(lambda self: self.ordered)
    @rule()
    def sort_free(self):
        self.call("sort_free")

    @has_window
    @rule(slots=wild_slots)
    def translate(self, slots):
        self.call("translate", torch.tensor(slots, dtype=torch.int64))

    @rule(data=st.data())
    def append(self, data):
        runs = self.loose[:3]
        old = [len(run) for run in runs]
        new = [length + data.draw(st.integers(0, 9)) for length in old]
        last = torch.tensor([run[-1] for run in runs], dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
        slots = self.call("append", last, old, new)
        for run, length in zip(runs, new, strict=True) if slots else ():
            while len(run) < length:
                run.append(slots.pop(0))

    @rule(finished=st.lists(st.integers(0, ROWS - 1), unique=True, max_size=2))
    def step(self, finished):
        rows = [row for row in range(ROWS) if row not in finished and self.lens[row] < WIDTH]
        frees = {"release": [finished, [0] * len(finished), [self.lens[row] for row in finished]]}
        if self.windowed:
            leaving = [row for row in rows if self.evicted[row] is not None and self.evicted[row] < self.lens[row] - 2]
            frees["evict"] = [leaving, [self.evicted[row] for row in leaving], [self.lens[row] - 2 for row in leaving]]
            for row in leaving:
                self.evicted[row] = self.lens[row] - 2
        for row in finished:
            self.lens[row] = self.evicted[row] = 0
        if self.call("step", TABLE, rows, [self.lens[row] + 1 for row in rows], **frees) is not None:
            for row in rows:
                self.lens[row] += 1

    @rule(
        verb=st.sampled_from(["acquire", "track", "commit", "donate", "release", "held"]),
        rows=some_rows,
    )
    def state_verb(self, verb, rows):
        rows = [row for row in rows if row in self.tracked or verb != "commit"]
        result = self.call_states(verb, rows)
        if verb == "track" and result is not None:
            self.tracked.update(rows)
        elif verb in ("commit", "release"):
            self.tracked.difference_update(rows)
        elif verb == "donate":
            self.donated += result

    @rule(count=st.integers(0, 3), counted=st.booleans())
    def free_donated(self, count, counted):
        self.donated += self.call_states("alloc", count) or []
        slots, self.donated = self.donated[:4], self.donated[4:]
        self.call_states("free", torch.tensor(slots, dtype=torch.int64), counted=counted and -1 not in slots)

    @is_reckless
    @rule(slots=wild_slots)
    def free_any_states(self, slots):
        self.call_states("free", torch.tensor(slots, dtype=torch.int64))

    @precondition(lambda self: self.unified)
    @rule()
    def write_everywhere(self):
        for pool in self.twins.pools:
            pool.buffer.fill_(7)

    @is_reckless
    @rule(slots=wild_slots, data=st.data())
    def free_anything(self, slots, data):
        verbs = ["free", "free_segments"] + [
            "free_window",
            "evict_segments",
            "full.free",
            "window.free",
            "remap",
        ] * self.windowed
        verb, slots = data.draw(st.sampled_from(verbs)), torch.tensor(slots, dtype=torch.int64)
        args = [[slots, slots[:3]]] if "segments" in verb else [slots, slots.flip(0)] if verb == "remap" else [slots]
        self.call(verb, *args)

    @is_reckless
    @rule(entries=st.lists(st.tuples(st.integers(0, ROWS - 1), st.integers(0, WIDTH)), max_size=4), data=st.data())
    def free_any_ranges(self, entries, data):
        verb = data.draw(st.sampled_from(["release"] + ["evict"] * self.windowed))
        self.call(verb, TABLE, [row for row, _ in entries], [0] * len(entries), [end for _, end in entries])

    @is_reckless
    @rule(rows=some_rows, data=st.data())
    def pass_a_wrong_copy(self, rows, data):
        wrong = torch.tensor([data.draw(st.integers(-2, WIDTH + 2) | st.just(2**40)) for _ in rows])
        lens, zeros = [self.lens[row] for row in rows], [0] * len(rows)
        if data.draw(st.booleans()):
            self.call("release", TABLE, rows, zeros, lens, ends_device=wrong)
        else:
            self.call("extend", TABLE, rows, zeros, lens, new_lens_device=wrong)

    @is_reckless
    @rule(rows=some_rows, data=st.data())
    def pass_any_rows(self, rows, data):
        copy = torch.tensor([data.draw(st.integers(-1, ROWS)) for _ in rows])
        self.call("extend", TABLE, rows, [0] * len(rows), [self.lens[row] for row in rows], rows_device=copy)

    @rule()
    def tick(self):
        self.call("tick")
        self.call_states("tick")
        if not self.reckless:
            assert all(available <= free for available, free in self.check_ownership())

    @rule()
    def settle(self):
        self.call("settle")
        self.call_states("settle")
        if not self.reckless:
            assert all(available == free for available, free in self.check_ownership())

    def teardown(self):
        if hasattr(self, "twins"):
            self.settle()
            if self.unified and self.reckless:  # A faulty free of pages can leave an `acquire` exhausted.
                self.call_states("release", list(range(ROWS)))
                self.settle()
            outcome = self.twins.call("audit")
            # Freeing one side alone can leave a mapping that dangles; the rings must be whole regardless.
            assert outcome is None or self.twins.pool._core.sides_apart
            assert self.unified or self.state_twins.call("audit") is None
            self.rig.check_guards()


@pytest.mark.parametrize("target", params([CPU, FIBERS, *DEVICE, Target("tsan", 3, 32), Target("asan", 1, 64)]))
def test_back_ends_equal_the_reference(target):
    Rig(target)  # Skips if a tool is missing.
    options = settings(
        max_examples={"tsan": 6, "triton": 20 if target.slow else 200}.get(target.variant, 200),
        stateful_step_count=25 if target.slow else 40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate] if target.slow else [Phase.generate, Phase.shrink],
    )
    run_state_machine_as_test(type("Machine", (Machine,), {"target": target}), settings=options)
