import random

import pytest
import torch

from fusedpool import PagePool, Sessions, WindowPool
from fusedpool.pools.staged_pages import Target

NUM_ROWS, ROW_PAGES = 12, 4


def filled(windowed, page_size):
    """A pool whose pages are all in a table, and differ from their peers in id."""
    pages = NUM_ROWS * ROW_PAGES + 2
    pool = WindowPool(pages, pages, page_size) if windowed else PagePool(pages, page_size)
    if windowed:
        pool.window.free_segments([pool.window.alloc(3 * page_size)])
    table = torch.zeros(NUM_ROWS + 1, ROW_PAGES * page_size, dtype=torch.int32)
    pool.extend(table, range(NUM_ROWS), [0] * NUM_ROWS, [table.shape[1]] * NUM_ROWS)
    pool.serve(table)
    return pool


class AtOnce:
    """The staging calls, each launched as it comes."""

    def __init__(self, pool):
        self.pool, self.table, self.sides = pool, pool.table, pool.sides

    def stage_slots(self, target, slots):
        owner = self.pool if target is Target.BOTH else self.sides[target is Target.WINDOW]
        (self.pool.free_window if target is Target.PEERS else owner.free)(slots)

    stage_run = stage_slots

    def stage_release(self, row, start, end, evicted):
        self.pool.release(self.table, [row], [start], [end])

    def stage_evictions(self, ranges):
        for row, start, end in ranges:
            self.pool.evict(self.table, [row], [start], [end])


def frees_of_row(rng, pool, row, *, ranges_only):
    """Calls that give back some or all of a row, in an order that a scheduler might use."""
    size, table, windowed = pool.page_size, pool.table, isinstance(pool, WindowPool)
    end = table.shape[1] - rng.randrange(size)
    evicted = rng.randrange(ROW_PAGES) * size * windowed

    def of_slots(target, slots):
        if size == 1 or rng.random() < 0.8:
            return rng.choice(["stage_run", "stage_slots"]) if size == 1 else "stage_run", target, slots
        return "stage_slots", target, slots.flip(0)

    calls = []
    if evicted:
        by_range = ranges_only or rng.random() < 0.5
        calls.append(
            ("stage_evictions", [(row, 0, evicted)]) if by_range else of_slots(Target.PEERS, table[row, :evicted])
        )
    way = rng.choice(["keep", "release"] + ["together", "apart"] * (not ranges_only))
    if way == "release":
        calls.append(("stage_release", row, rng.randrange(ROW_PAGES) * size, end, evicted))
    elif way == "together" and windowed:
        calls += [of_slots(Target.FULL, table[row, :evicted]), of_slots(Target.BOTH, table[row, evicted:end])]
    elif way != "keep":
        calls.append(of_slots(Target.FULL, table[row, :end]))
        calls += [of_slots(Target.WINDOW, pool.translate(table[row, evicted:end]))] if windowed else []
    return calls


@pytest.mark.parametrize("page_size", [1, 3, 4])
@pytest.mark.parametrize("windowed", [False, True], ids=["pages", "window"])
def test_staged_frees_count_at_once_and_end_as_the_same_frees_made_at_once(windowed, page_size):
    for seed in range(60):
        rng, pool, direct = random.Random(seed), filled(windowed, page_size), AtOnce(filled(windowed, page_size))
        for row in rng.sample(range(NUM_ROWS), rng.randint(1, NUM_ROWS)):
            for verb, *args in frees_of_row(rng, direct.pool, row, ranges_only=seed % 3 == 0):
                if verb in ("stage_run", "stage_slots"):
                    getattr(pool, verb)(args[0], lent := args[1].long().clone())
                    lent.zero_()
                else:
                    getattr(pool, verb)(*args)
                getattr(direct, verb)(*args)
                direct.pool.settle()
                for ours, exact in zip(free_tokens(pool), free_tokens(direct), strict=True):
                    assert ours <= exact if pool.uncounted else ours == exact, seed
        counts = free_tokens(pool)
        if seed % 2:
            pool.apply_staged()
        else:  # The ids at the head of each ring were never taken, so the order of the frees cannot show.
            slots, peers = pool.step_rows([NUM_ROWS], [1])
            assert torch.equal(slots, direct.pool.decode(direct.table, [NUM_ROWS], [1])), seed
            assert torch.equal(peers, direct.pool.translate(slots) if windowed else slots), seed
            counts = [count - page_size for count in counts]
        assert pool.uncounted or free_tokens(pool) == counts, seed
        pool.audit()
        for ours, theirs in zip(pool.sides, direct.sides, strict=True):
            assert sorted(ours.free_pages().tolist()) == sorted(theirs.free_pages().tolist()), seed
        assert not windowed or torch.equal(pool.mapping, direct.pool.mapping), seed


def free_tokens(pool):
    return [side.available() for side in pool.sides]


SEES_STAGED = {
    "alloc": lambda pool: pool.alloc(2),
    "one side's alloc": lambda pool: pool.window.alloc(2),
    "fits": lambda pool: pool.fits(2),
    "decode": lambda pool: pool.decode(pool.table, [NUM_ROWS], [1]),
    "extend_rows": lambda pool: pool.extend_rows(([NUM_ROWS], [0], [1])),
    "translate": lambda pool: pool.translate(pool.table[1]),
    "free_pages": lambda pool: pool.full.free_pages(),
    "settle": lambda pool: pool.settle(),
    "end_step": lambda pool: pool.end_step(),
    "check_leaks": lambda pool: Sessions(pool.table, pool).check_leaks(cached_slots=pool.table[1:NUM_ROWS].clone()),
}


@pytest.mark.parametrize("call", SEES_STAGED)
def test_a_call_that_could_see_staged_work_applies_it_first(call):
    pool = filled(True, 2)
    pool.stage_release(0, 0, 8)
    SEES_STAGED[call](pool)
    assert not pool.has_staged and not pool.table[0].any()


def test_a_tick_leaves_staged_work_counted_and_a_clear_drops_it():
    pool = filled(True, 2)
    pool.stage_release(0, 0, 8)
    before = pool.stats().launches
    for _ in range(40):
        pool.tick()
    assert (pool.has_staged, pool.available()) == (True, 12)
    pool.clear()
    assert (pool.has_staged, pool.available(), pool.stats().launches) == (False, 100, before)


def test_launches_follow_the_kinds_of_free_and_not_their_number():
    pool = filled(True, 2)
    before = pool.stats().launches
    for row in range(0, NUM_ROWS, 2):
        pool.stage_run(Target.BOTH, pool.table[row])
        pool.stage_release(row + 1, 0, 8)
    assert pool.stats().launches == before
    pool.apply_staged()
    assert pool.stats().launches == before + 2


def test_staged_ranges_share_the_launch_of_the_next_decode():
    pool = filled(True, 2)
    before = pool.stats().launches
    pool.stage_release(0, 0, 8)
    pool.stage_evictions([(1, 0, 4), (2, 0, 2)])
    pool.step_rows([NUM_ROWS], [1])
    assert (pool.stats().launches, free_tokens(pool)) == (before + 1, [10, 16])


@pytest.mark.parametrize(("row", "launches"), [(2, 2), (1, 3)], ids=["evicted last", "evicted first"])
def test_an_eviction_waits_for_the_decode_unless_slots_were_freed_after_it(row, launches):
    pool = filled(True, 2)
    before = pool.stats().launches
    if row == 2:
        pool.stage_run(Target.BOTH, pool.table[row, :4])
    pool.stage_evictions([(1, 0, 4)])
    if row == 1:
        pool.stage_run(Target.FULL, pool.table[row, :4])
    pool.step_rows([NUM_ROWS], [1])
    assert pool.stats().launches == before + launches
    pool.audit()


def test_growths_count_at_once_and_share_one_launch_with_peers_only_for_their_tails():
    pool = WindowPool(9, 4, 4)
    pool.serve(torch.zeros(4, 32, dtype=torch.int32))
    assert pool.stage_growth(0, 0, 14, 8) and pool.stage_growth(1, 0, 5)
    assert not pool.stage_growth(2, 0, 4)  # for want of a window page
    assert (free_tokens(pool), pool.stats().launches) == ([12, 0], 0)
    pool.apply_staged()
    assert (free_tokens(pool), pool.stats().launches) == ([12, 0], 1)
    assert (pool.translate(pool.table[:2, :16:4]) // 4).tolist() == [[0, 0, 1, 2], [3, 4, 0, 0]]
    pool.audit()


def test_a_growth_takes_the_pages_of_a_staged_free_and_no_later_call_can():
    pool = PagePool(3, 4)
    pool.serve(torch.zeros(4, 32, dtype=torch.int32))
    pool.extend(pool.table, [0], [0], [12])
    pool.stage_release(0, 0, 12)
    assert pool.stage_growth(1, 0, 8) and not pool.stage_growth(2, 0, 5)
    assert pool.alloc(5) is None
    assert pool.table[1, :8].tolist() == list(range(4, 12))
