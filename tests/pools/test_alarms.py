from contextlib import suppress

from fusedpool import PoolFault
from fusedpool.kernels.layout import Fault


def test_each_kind_keeps_its_first_and_last_step_and_a_later_step_is_not_seen_early(rig):
    pool = rig.pages(4, 2)
    alarms, end_step = pool.alarms, pool.end_step
    slots = pool.alloc(8)
    pool.free_segments([slots[:2]])
    healthy = end_step()
    pool.free_segments([slots[:2]])
    first = end_step()
    assert pool.alloc(4).tolist() == [0] * 4
    pool.free_segments([slots[2:4], slots[2:4]])
    second = end_step()
    with suppress(PoolFault):
        pool.settle()

    assert [alarms.raised_before(stamp) for stamp in (healthy, first)] == [False, True]
    raised = alarms.take()
    assert raised.keys() == {Fault.DOUBLE_FREE, Fault.EXHAUSTED} and raised[Fault.DOUBLE_FREE].page == 1
    assert healthy <= raised[Fault.DOUBLE_FREE].first_stamp < first <= raised[Fault.DOUBLE_FREE].last_stamp < second
    assert first <= raised[Fault.EXHAUSTED].first_stamp == raised[Fault.EXHAUSTED].last_stamp < second
    assert not alarms.raised_before(second)
