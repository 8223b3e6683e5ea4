"""Slots that wait for a launch. One may leave its row meanwhile, as a prefill worker's last checkpoint slot does."""

import pytest

from fusedpool import StatePool
from fusedpool.pools.state_queue import PING, StateQueue


@pytest.mark.parametrize(("verb", "available"), [("free", 4), ("donate", 3)])
def test_a_slot_that_still_waits_can_leave_its_row(verb, available):
    queue = StateQueue(pool := StatePool(4, 2, policy="lazy"))
    place = queue.take()
    queue.bind(place, 0, PING)
    getattr(queue, verb)(place)
    queue.flush()
    assert (queue.available(), pool.held([0]).item()) == (available, 0)
    pool.audit()


def test_a_batch_of_slots_lies_side_by_side_even_when_the_buffer_runs_out():
    queue = StateQueue(pool := StatePool(64, 2, policy="eager"))
    loose = [queue.take() for _ in range(13)]  # of the 16 that one buffer holds
    places = queue.take_into([(row, entry) for row in range(2) for entry in range(3)])
    queue.flush()
    ids = places[0].ids[places[0].index : places[-1].index + 1]
    assert ids.tolist() == pool.slots.flatten().tolist() == list(range(14, 20))
    assert [place.view().item() for place in loose] == list(range(1, 14))
