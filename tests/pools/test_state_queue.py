"""A slot may leave its row before the launch that takes it, as a prefill worker's last checkpoint slot does."""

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
