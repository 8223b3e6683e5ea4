"""The state pool that a server uses: slots that are counted at once, and taken or freed by a later launch."""

import random

import pytest
import torch

from fusedpool.pools.entries import PING
from fusedpool.pools.selfcheck import device_state
from fusedpool.pools.staged_slots import StagingStatePool
from tests.rig.targets import COMPILED, CPU, REFERENCE, Rig, params


def served(rig, num_slots, num_rows):
    working = rig.share(rig.tensor([0] * num_rows, torch.int32))
    return rig.build(StagingStatePool, num_slots, working), working


def history(rig, num_rows, rounds):
    rng, (pool, working) = random.Random(0), served(rig, 2 * num_rows, num_rows)
    refs, cached = {}, []
    for _ in range(rounds):
        taken = []
        for entry in rng.sample([(row, column) for row in range(num_rows) for column in range(3)], 2 * num_rows):
            if entry in refs:
                ref = refs.pop(entry)
                if rng.random() < 0.3:
                    pool.stage_donation(ref)
                    cached.append(ref)
                else:
                    pool.stage_free(ref)
            elif pool.available():
                taken.append(ref := pool.stage_take())
                if rng.random() < 0.1:
                    cached.append(ref)
                else:
                    pool.bind(ref, *entry)
                    refs[entry] = ref
        rng.choice([pool.acquire_staged, pool.apply_staged])()
        assert all(pool.slots[entry] == ref.view() for entry, ref in refs.items())
        assert all(working[row] == ref.view() for (row, column), ref in refs.items() if column == 0)
        yield device_state(pool), working.tolist(), [ref.view().item() for ref in taken]
        while cached:
            pool.stage_free(cached.pop())
    pool.audit()
    assert pool.available() == 2 * num_rows - len(refs)


@pytest.mark.parametrize("target", params(COMPILED))
def test_entries_are_taken_freed_and_donated_as_the_reference_does(target):
    rig, size = Rig(target), (12, 2) if target.slow else (200, 6)
    assert list(history(rig, *size)) == list(history(Rig(REFERENCE), *size))
    rig.check_guards()


def test_a_refused_entry_gives_padding_and_stays_empty(rig):
    pool, _ = served(rig, 1, 1)
    pool.free(pool.alloc(1) * 0, counted=True)
    (ref,) = pool.stage_fill([(0, 0)])
    pool.apply_staged()
    assert (ref.view().item(), pool.slots.tolist()) == (0, [[0, 0, 0]])


@pytest.mark.parametrize(("verb", "available"), [("stage_free", 4), ("stage_donation", 3)])
def test_a_slot_that_is_still_staged_can_leave_its_row(verb, available):
    """As a prefill worker's last checkpoint slot does."""
    pool, _ = served(Rig(CPU), 4, 2)
    pool.bind(ref := pool.stage_take(), 0, PING)
    getattr(pool, verb)(ref)
    pool.audit()
    assert (pool.available(), pool.slots.any()) == (available, False)


def test_a_batch_of_slots_lies_side_by_side_even_when_the_buffer_runs_out():
    pool, _ = served(Rig(CPU), 64, 2)
    cached = [pool.stage_take() for _ in range(13)]  # of the 16 that one buffer holds
    refs = pool.stage_fill([(row, column) for row in range(2) for column in range(3)])
    pool.apply_staged()
    ids = refs[0].ids[refs[0].index : refs[-1].index + 1]
    assert ids.tolist() == pool.slots.flatten().tolist() == list(range(14, 20))
    assert [ref.view().item() for ref in cached] == list(range(1, 14))
