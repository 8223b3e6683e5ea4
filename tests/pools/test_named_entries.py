"""The state kernels with named entries, as a scheduler's queue launches them, beside the reference."""

import random

import pytest
import torch

from fusedpool.kernels import ops
from fusedpool.pools.selfcheck import device_state
from fusedpool.pools.state_queue import StateQueue
from tests.rig.targets import COMPILED, REFERENCE, Rig, params


def history(rig, num_rows, rounds):
    rng, pool = random.Random(0), rig.states(2 * num_rows, num_rows, policy="eager")
    queue, working = StateQueue(pool), pool._core.state.allocate(num_rows, torch.int32).zero_()
    pool._rows.working = working.data_ptr()
    pool.slots.zero_()  # as SGLang leaves its table
    places, loose = {}, []
    for _ in range(rounds):
        taken = []
        for row, entry in rng.sample([(row, entry) for row in range(num_rows) for entry in range(3)], 2 * num_rows):
            if (row, entry) in places:
                place, slot = places.pop((row, entry))
                if rng.random() < 0.3:
                    queue.donate(place)
                    loose.append(slot)
                else:
                    assert queue.free(place)
            elif queue.available():
                place = queue.take()
                taken.append(place.view())
                if rng.random() < 0.1:
                    loose.append(taken[-1])
                else:
                    queue.bind(place, row, entry)
                    places[row, entry] = place, taken[-1]
        queue.flush(rng.choice([ops.acquire, ops.track]))
        assert all(pool.slots[key] == slot for key, (_, slot) in places.items())
        assert all(working[row] == slot for (row, entry), (_, slot) in places.items() if entry == 0)
        yield device_state(pool), working.tolist(), [slot.item() for slot in taken]
        while loose:
            queue.free_loose(loose.pop())
    queue.flush()
    pool.audit()
    assert pool.available() == 2 * num_rows - len(places)


@pytest.mark.parametrize("target", params(COMPILED))
def test_named_entries_are_taken_freed_and_donated_as_the_reference_does(target):
    rig, size = Rig(target), (12, 2) if target.slow else (200, 6)
    assert list(history(rig, *size)) == list(history(Rig(REFERENCE), *size))
    rig.check_guards()


def test_a_refused_named_entry_gives_padding_and_stays_empty(rig):
    pool = rig.states(1, 1, policy="lazy")
    pool.free(pool.alloc(1) * 0, counted=True)
    queue = StateQueue(pool)
    place = queue.take()
    queue.bind(place, 0, 0)
    queue.flush()
    assert (place.view().item(), pool.slots.tolist()) == (0, [[-1, -1, -1]])
