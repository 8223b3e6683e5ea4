"""`rows=None`: rows that only the device knows."""

import pytest
import torch

from fusedpool import PagePool, StatePool, WindowPool
from tests.rig.twins import settle_fault, snapshot


@pytest.mark.parametrize("kind", [PagePool, WindowPool])
def test_rows_on_the_device_alone_do_what_host_rows_do(rig, kind):
    calls = [("extend", [0, 0], [5, 2]), ("decode", [6, 3]), ("evict", [0, 0], [4, 2]), ("release", [2, 0], [6, 3])]

    def history(rows, **copy):
        pool, table = rig.build(kind, *[8] * (1 + (kind is WindowPool)), 2), rig.table()
        return [
            (repr(getattr(pool, verb)(table, rows, *bounds, **copy)), table.tolist(), snapshot(pool))
            for verb, *bounds in calls
            if hasattr(pool, verb)
        ]

    assert history(None, rows_device=rig.tensor([3, 1], torch.int32)) == history([3, 1])


@pytest.mark.parametrize("row", [-1, 4, 2**32])
def test_a_device_row_outside_the_table_is_a_fault_and_nothing_is_taken(rig, row):
    pool, table = rig.pages(4, 2), rig.table()
    assert pool.extend(table, None, [0, 0], [2, 1], rows_device=rig.tensor([0, row])).tolist() == [0] * 3
    assert (settle_fault(pool), pool.available(), table.any()) == (("bad_copy", 0, "extend"), 8, False)


def test_device_rows_must_be_as_many_as_the_lengths():
    with pytest.raises(ValueError, match=r"rows_device must have shape \[2\]"):
        PagePool(4).decode(torch.zeros(4, 8, dtype=torch.int32), None, [1, 1], rows_device=torch.tensor([0]))


def test_a_state_pool_needs_its_rows_on_the_host():
    with pytest.raises(TypeError, match="rows must be a list"):
        StatePool(4, 2, policy="lazy").acquire(None, rows_device=torch.tensor([0]))
