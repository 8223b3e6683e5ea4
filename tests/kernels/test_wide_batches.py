"""Batches wider than a block, on every compiled back end. Under the sanitizers this is the race and bounds check."""

import random

import pytest
import torch

from fusedpool import PagePool, StatePool, WindowPool
from fusedpool.kernels.ops import OPERATIONS, STATELESS
from fusedpool.pools.selfcheck import check_backend
from fusedpool.pools.staged_slots import StagingStatePool
from tests.kernels.test_bands import exercise_bands
from tests.rig.targets import COMPILED, CPU, DEVICE, Rig, Target, params, small_unified
from tests.rig.twins import TABLE, Twins, settle_fault


def rows_for(rig):
    """More rows than a block has lanes, but few more where lanes are slow."""
    return {"triton": 36, "tsan": 150}.get(rig.target.variant, 300) if rig.target.slow else 300


def exercise(rig, page_size):
    """Every window verb over `num_rows` ragged rows, with faults, on rings that wrap round."""
    rng, num_rows = random.Random(page_size), rows_for(rig)
    capacity = 6 * num_rows
    twins = Twins(rig, WindowPool, capacity, capacity - 3, page_size, table_shape=(num_rows, 5 * page_size))
    twins.call("free", torch.tensor(twins.call("alloc", 3 * num_rows * page_size)[::page_size]))
    rows, zeros = rng.sample(range(num_rows), num_rows), [0] * num_rows
    first = [rng.randrange(2 * page_size + 1) for _ in rows]
    lens = [length + rng.randrange(2 * page_size + 1) for length in first]
    assert twins.call("extend", TABLE, rows, zeros, first)
    assert twins.call("extend", TABLE, rows, first, lens, new_lens_device=torch.tensor(lens))
    lens = [length + 1 for length in lens]
    assert twins.call("decode", TABLE, rows, lens)
    twins.call("evict", TABLE, rows[1::4], zeros[1::4], [length // 2 for length in lens[1::4]])
    whole_pages = [length // 2 // page_size * page_size for length in lens]
    twins.call(
        "evict_segments", [twins.table[row, :end] for row, end in zip(rows[3::4], whole_pages[3::4], strict=True)]
    )
    rolled_back = [length - 1 for length in lens]
    leaving = [rows[::2], zeros[::2], [length // 2 for length in rolled_back[::2]]]
    assert twins.call("step", TABLE, rows, lens, release=[rows, rolled_back, lens], evict=leaving)
    appended = twins.call(
        "append", torch.full((num_rows,), -1), zeros, [1] * num_rows, window_starts=[page_size] * num_rows
    )
    twins.call("free", torch.tensor(appended))
    assert twins.call("audit") is None

    def held(chosen):
        return [twins.table[row, :length] for row, length in zip(rows[chosen], lens[chosen], strict=True)]

    def shuffled(chosen):
        slots = [slot for run in held(chosen) for slot in run.tolist()[:: max(page_size // 2, 1)]] * 2 + [-1, 0]
        return torch.tensor(rng.sample(slots, len(slots)))

    twins.call("translate", shuffled(slice(None, None, 2)))
    twins.call("free_window", shuffled(slice(None, None, 4)))
    fresh = torch.tensor(twins.call("window.alloc", 40 * page_size))
    twins.call("remap", shuffled(slice(None, None, 4))[:40], fresh[::page_size])
    twins.call("free", shuffled(slice(None, None, 3)))
    twins.call("free_segments", held(slice(1, None, 3)))
    assert twins.call("audit") is None
    twins.call("evict_segments", held(slice(2, None, 3)) * 2)
    assert twins.call("audit")[::2] == ("double_free", "evict_segments")
    twins.call("release", TABLE, rows, zeros, lens)  # Two thirds of these are free already.
    assert twins.call("audit")[0] == "double_free"
    assert twins.call("audit") is None
    assert twins.pool.full.available() == capacity * page_size


@pytest.mark.parametrize("page_size", [1, 8, 3])
@pytest.mark.parametrize("rig", params(COMPILED), indirect=True)
def test_wide_batches_match_the_reference(rig, page_size):
    exercise(rig, page_size)


def exercise_order(rig):
    """Sorts of rings that are ragged, full and empty, and whose free part wraps round."""
    rng, capacity = random.Random(0), 5 * rows_for(rig) + 1
    twins = Twins(rig, WindowPool, capacity, capacity - 7, 1, ordered=True)
    twins.call("sort_free")
    held = twins.call("alloc", capacity - 7)
    twins.call("sort_free")
    for share in (2, 3):
        rng.shuffle(held)
        freed, held = held[: capacity // share], held[capacity // share :]
        twins.call("free", torch.tensor(freed))
        taken = twins.call("alloc", len(freed) - 3)
        assert taken == sorted(taken)
        held += taken
    assert twins.call("audit") is None


@pytest.mark.parametrize("rig", params(COMPILED), indirect=True)
def test_wide_sorts_match_the_reference(rig):
    exercise_order(rig)


def exercise_states(rig, policy):
    """Every state verb, on blocks that pages have left dirty."""
    num_rows = rows_for(rig)
    twins = Twins(rig, small_unified, 4 * num_rows, max_requests=num_rows, policy=policy)
    rows = random.Random(0).sample(range(num_rows), num_rows)

    def fill_with_pages():
        slots = torch.tensor(twins.call("pages.alloc", 3 * num_rows))
        for pool in twins.pools:
            pool.buffer.fill_(255)
        twins.call("pages.free_window", slots[::5])
        twins.call("pages.free", slots)

    fill_with_pages()
    assert twins.call("states.acquire", rows[::3]) and twins.call("states.acquire", rows)
    assert twins.call("states.track", rows[::2])
    twins.call("states.commit", rows[::4])
    twins.call("states.free", torch.tensor(twins.call("states.donate", rows[::3])))
    assert twins.call("states.held", rows) > num_rows
    assert twins.call("audit") is None
    twins.call("states.release", rows)
    fill_with_pages()
    assert twins.call("audit") is None
    assert twins.pools[0].states.available() == 4 * num_rows


@pytest.mark.parametrize("policy", ["lazy", "eager"])
@pytest.mark.parametrize("rig", params(COMPILED), indirect=True)
def test_wide_state_batches_on_one_buffer_match_the_reference(rig, policy):
    exercise_states(rig, policy)


@pytest.mark.parametrize("target", params([Target("fibers", 7, 4), *(each for each in DEVICE if each.blocks > 1)]))
def test_a_phase_launched_twice_does_no_more_than_once(target):
    rig = Rig(target, repeats=True)
    exercise(rig, page_size=2)
    exercise_states(rig, "lazy")
    exercise_bands(rig, num_pages=40)
    exercise_order(rig)
    spread = [op for op in OPERATIONS.values() if op.phases > STATELESS]
    assert rig.repeated == {(op.name, phase + 1) for op in spread for phase in range(op.phases)}
    rig.check_guards()


@pytest.mark.triton
def test_every_triton_kernel_passes_the_start_up_check():
    """The one run in Triton's interpreter that is among the quick tests."""
    rig = Rig(DEVICE[1])
    assert rig.build(check_backend) is None
    rig.check_guards()


@pytest.mark.parametrize("verb", ["commit", "release"])
@pytest.mark.parametrize("rig", params(), indirect=True)
def test_state_frees_match_the_reference_on_overwritten_entries(rig, verb):
    twins, rows = Twins(rig, StatePool, 9, 6, policy="lazy"), [3, 0, 2]
    twins.call("acquire", rows)
    twins.call("track", rows)
    for pool in twins.pools:
        pool.slots[0, 1], pool.slots[2, 1] = pool.slots[3, 1], 10
    twins.call(verb, rows)
    assert twins.call("settle")[:2] == ("double_free", 2)


@pytest.mark.parametrize(("row", "column"), [(6, 1), (-1, 1), (0, 3), (0, -1)])
@pytest.mark.parametrize("rig", params(), indirect=True)
def test_a_track_passes_over_an_entry_that_the_pool_lacks(rig, row, column):
    pool = rig.build(StagingStatePool, 9, rig.tensor([0] * 6, torch.int32))
    columns, empty = rig.tensor([1, column, 2], torch.int32), [(0, 3, 1), (1, 0, 1), (2, 2, 2)]
    slots, _ = pool.track(rig.tensor([3, row, 2]), columns, empty)
    assert (slots.tolist(), pool.slots.nonzero().tolist()) == ([1, 0, 2], [[2, 2], [3, 1]])
    assert settle_fault(pool) == ("bad_copy", 0, "track")


@pytest.mark.parametrize("wrong", [[3, 2, 5], [4, 2, 5], [3, 2, 9], [3, 0, 5]])
@pytest.mark.parametrize("rig", params(), indirect=True)
def test_a_decode_matches_the_reference_on_a_freed_page_and_on_a_wrong_copy(rig, wrong):
    twins = Twins(rig, WindowPool, 9, 9, 2, table_shape=(3, 8))
    twins.call("extend", TABLE, [0, 1, 2], [0] * 3, [2, 1, 4])
    twins.call("free", twins.table[1, :1])
    slots = twins.call("decode", TABLE, [0, 1, 2], [3, 2, 5], new_lens_device=torch.tensor(wrong))
    assert (slots, twins.call("settle")[0]) == (
        ([10, 0, 12], "not_held") if wrong == [3, 2, 5] else ([0] * 3, "bad_copy")
    )


@pytest.mark.parametrize("page_size", [1, 2])
def test_many_short_ranges_among_long_ones_are_freed_in_order(page_size):
    twins, rng = Twins(Rig(CPU), WindowPool, 5000, 5000, page_size, table_shape=(700, 40)), random.Random(0)
    rows, lens = list(range(700)), [40 if row in (0, 450, 451, 699) else rng.randrange(6) for row in range(700)]
    assert twins.call("extend", TABLE, rows, [0] * 700, lens)
    twins.call("evict", TABLE, rows, [0] * 700, [length // 2 for length in lens])
    repeated = int(twins.table[451, 0]) // page_size
    twins.call("release", TABLE, [*rows, 451], [0] * 701, [*lens, 1])
    assert twins.call("audit")[:2] == ("double_free", repeated)
    assert twins.pools[0].available() == 5000 * page_size


@pytest.mark.parametrize("rig", params(COMPILED), indirect=True)
def test_frees_either_side_of_a_wave_count_exactly(rig):
    twins = Twins(rig, PagePool, 300, 2)
    slots = torch.tensor(twins.call("alloc", 600))
    freed = 0
    for count in (31, 32, 33, 63, 64, 65):
        twins.call("free", slots[2 * freed : 2 * (freed + count) : 2])
        freed += count
        twins.call("audit")
        assert twins.pools[0].available() == 2 * freed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "header", "sound", "broken", "report"),
    [
        ("tsan", "runs.h", "scan.before;\n    barrier();", "scan.before;", "data race"),
        ("asan", "pool.h", "position >= capacity ? position - capacity : position", "position", "heap-buffer-overflow"),
    ],
    ids=["race", "overflow"],
)
def test_sanitizers_catch_a_planted_fault(sanitizer, header, sound, broken, report, plant_in_kernels):
    plant_in_kernels(header, sound, broken)
    with pytest.raises(AssertionError, match=report):
        exercise(Rig(Target(sanitizer, 1, 32)), page_size=1)


@pytest.mark.parametrize("verb", ["free", "free_window", "release", "evict", "remap"])
@pytest.mark.parametrize("flaw", [None, "swap", "freed", "evicted", "remapped"])
def test_long_stretches_of_ids_match_the_reference_whatever_breaks_them(verb, flaw):
    twins = Twins(Rig(CPU), WindowPool, 300, 290, 1, table_shape=(1, 200))
    twins.call("free", torch.tensor(twins.call("alloc", 150)))
    twins.call("extend", TABLE, [0], [0], [200])
    inner = twins.table[0, 40:42].clone()
    if flaw == "swap":
        for table in twins.tables:
            table[0, 40:42] = inner.flip(0)
    elif flaw == "remapped":
        twins.call("remap", inner, twins.pool.translate(inner).flip(0))
    elif flaw:
        twins.call("free" if flaw == "freed" else "free_window", inner)
    if verb == "remap":  # Each page is named twice, with different peers.
        slots = twins.table[0].long()
        peers = twins.pool.translate(slots)
        twins.call("remap", torch.cat([slots[100:], slots]), torch.cat([peers[:100], peers.roll(100)]))
        assert flaw or twins.pools[0].translate(slots).tolist() == peers.roll(100).tolist()
        return
    twins.call(verb, *([twins.table[0].long()] if "free" in verb else [TABLE, [0], [0], [200]]))
    twins.call("audit")
    assert twins.pools[0].window.available() == 290
