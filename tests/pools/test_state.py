import pytest
import torch

from fusedpool import PoolFault, StatePool
from tests.rig.twins import settle_fault, snapshot


def counts(pool):
    """Free and held, as the host knew them before an audit."""
    available = pool.available()
    pool.audit()
    assert pool.available() == available
    return available, pool.held(range(pool.max_requests)).item()


@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("flipped", [False, True])
def test_lazy_release_skips_the_unallocated_checkpoint(rig, flipped, count):
    pool, rows = rig.states(8 * count, count, policy="lazy"), list(range(count))
    assert pool.acquire(rows)
    if flipped:
        pool.track(rows)
        pool.commit(rows)
    assert (pool.slots < 0).tolist() == [[False, flipped, not flipped]] * count
    assert counts(pool) == (6 * count, 2 * count)
    for _ in range(2):
        pool.release(rows)
        assert counts(pool) == (8 * count, 0)


@pytest.mark.parametrize(
    ("policy", "history"),
    [("lazy", [[1, 2, -1], [1, 2, 3], [1, -1, 3], [1, 4, 3], [1, 4, -1]]), ("eager", [[1, 2, 3]] * 5)],
)
def test_checkpoints_ping_pong(rig, policy, history):
    pool, seen, tracked = rig.states(5, 2, policy=policy), [], []
    for verb in (pool.acquire, pool.track, pool.commit, pool.track, pool.commit):
        result = verb([1])
        tracked += result.tolist() if verb == pool.track else []
        seen.append(pool.slots[1].tolist())
        assert sum(counts(pool)) == 5
    assert (seen, tracked) == (history, [3, history[-1][1]])


def test_a_row_that_acquires_again_never_reuses_its_stale_pair(rig):
    pool = rig.states(6, 2, policy="eager")
    pool.acquire([0])
    pool.release([0])
    pool.acquire([1])
    pool.acquire([0])
    assert sorted(pool.slots.flatten().tolist()) == [1, 2, 3, 4, 5, 6]


def test_an_acquire_that_does_not_fit_takes_nothing(rig):
    pool = rig.states(5, 2, policy="eager")
    pool.acquire([0])
    before = snapshot(pool)
    assert (pool.needs([0, 1]), pool.acquire([0, 1])) == (3, False)
    assert (snapshot(pool), pool.available()) == (before, 2)


def test_a_boundary_with_no_slot_leaves_the_old_checkpoint_whole(rig):
    pool = rig.states(2, 1, policy="lazy")
    pool.acquire([0])
    assert pool.track([0]) is None
    with pytest.raises(ValueError, match="row 0 has no tracked checkpoint"):
        pool.commit([0])
    assert (pool.slots.tolist(), counts(pool)) == ([[1, 2, -1]], (0, 2))


def test_a_donated_checkpoint_outlives_its_row(rig):
    pool = rig.states(6, 3, policy="lazy")
    pool.acquire([0, 1])
    pool.track([1])
    pool.commit([1])
    donated = pool.donate([1, 2, 0])
    assert (donated.tolist(), pool.slots.tolist()) == ([5, -1, 2], [[1, -1, -1], [3, -1, -1], [-1] * 3])
    assert pool.acquire([0]) and pool.slots[0].tolist() == [1, 6, -1]
    pool.release([0, 1, 0])
    assert counts(pool) == (4, 0)
    pool.free(donated)
    assert (settle_fault(pool), counts(pool)) == (None, (6, 0))


def test_freeing_a_slot_that_a_row_holds_is_a_fault_and_the_row_keeps_it(rig):
    pool = rig.states(4, 1, policy="lazy")
    pool.acquire([0])
    pool.free(pool.slots[0])
    assert (settle_fault(pool), counts(pool)) == (("double_free", 1, "free"), (2, 2))


def test_a_device_that_finds_itself_short_leaves_the_entries_empty(rig):
    pool = rig.states(3, 2, policy="lazy")
    pool.acquire([0])
    pool.free(pool.alloc(1).repeat(2), counted=True)
    pool.tick()
    assert pool.acquire([1]) and pool.slots[1].tolist() == [-1] * 3
    with pytest.raises(PoolFault, match=r"freed twice \(free,"):
        pool.settle()
    with pytest.raises(PoolFault, match="disagree on which entries row 1 holds"):
        pool.audit()
    pool.release([0, 1])
    assert (settle_fault(pool), counts(pool)) == (None, (3, 0))


def test_a_counted_free_needs_no_read():
    pool = StatePool(4, 1, policy="lazy")
    pool.free(pool.alloc(3), counted=True)
    assert (pool.available(), pool.alloc(5), pool.stats().host_syncs) == (4, None, 0)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([1, 3, -1], "names state slot 3, which is not held"),
        ([1, 1, 2], "slot 1 is held twice"),
        ([1, -1, -1], "by no row"),
    ],
)
def test_audit_holds_the_entries_against_the_marks(entries, problem):
    pool = StatePool(4, 1, policy="lazy")
    pool.acquire([0])
    pool.slots[0] = torch.tensor(entries)
    with pytest.raises(PoolFault, match=problem):
        pool.audit()


def test_clear_empties_the_rows_in_place_inside_or_outside_inference_mode():
    with torch.inference_mode():
        pool = StatePool(4, 1, policy="eager")
    slots = pool.slots
    pool.acquire([0])
    pool.track([0])
    pool.clear()
    assert (slots.tolist(), pool.needs([0]), counts(pool)) == ([[-1] * 3], 3, (4, 0))


def test_wrong_state_arguments_are_named():
    with pytest.raises(TypeError, match="policy"):
        StatePool(4, 1)
    with pytest.raises(ValueError, match="policy must be 'lazy' or 'eager', not 'Lazy'"):
        StatePool(4, 1, policy="Lazy")
    pool = StatePool(9, 2, policy="lazy")
    for verb in (pool.acquire, pool.track, pool.commit, pool.donate):
        with pytest.raises(ValueError, match="row 1 is named twice"):
            verb([1, 0, 1])
    with pytest.raises(ValueError, match=r"rows\[1\] is 2, but there are 2 rows"):
        pool.release([0, 2])
    assert (pool.acquire([]), pool.track([]).tolist(), pool.held([]), pool.stats().launches) == (True, [], 0, 0)
