"""Rows that grow in one launch, and count at once."""

import pytest
import torch

from fusedpool import PagePool, WindowPool
from fusedpool.pools.free_queue import FreeQueue
from fusedpool.pools.growth_queue import GrowthQueue


def queues(pool):
    frees = FreeQueue(pool, torch.zeros(4, 32, dtype=torch.int32))
    return frees, GrowthQueue(frees)


def test_rows_count_at_once_and_share_one_launch_with_peers_only_for_their_tails():
    frees, growths = queues(pool := WindowPool(9, 4, 4))
    assert growths.add(0, 0, 14, 8) and growths.add(1, 0, 5)
    assert not growths.add(2, 0, 4)  # for want of a window page
    assert (frees.available(0), frees.available(1), pool.stats().launches) == (12, 0, 0)
    growths.flush()
    assert (frees.available(0), frees.available(1), pool.stats().launches) == (12, 0, 1)
    assert (pool.translate(frees.table[:2, :16:4]) // 4).tolist() == [[0, 0, 1, 2], [3, 4, 0, 0]]
    pool.audit()


def test_pages_stay_set_aside_across_a_flush_of_the_frees_that_they_rest_on():
    frees, growths = queues(pool := PagePool(3, 4))
    pool.extend(frees.table, [0], [0], [12])
    frees.release(0, 0, 12)
    assert growths.add(1, 0, 8)
    frees.flush()
    assert frees.available() == 4 and not growths.add(2, 0, 5)
    growths.flush()
    assert frees.table[1, :8].tolist() == list(range(4, 12))


def test_pages_that_were_taken_behind_the_queues_back_are_an_error():
    _, growths = queues(pool := PagePool(2, 4))
    assert growths.add(0, 0, 8) and pool.alloc(1) is not None
    with pytest.raises(RuntimeError, match="set aside"):
        growths.flush()
