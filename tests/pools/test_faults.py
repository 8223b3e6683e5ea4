import pickle

import pytest
import torch

from fusedpool import PagePool, PoolFault
from tests.rig.twins import settle_fault


@pytest.mark.parametrize("size", [1, 4])
def test_a_repeat_is_harmless_in_one_free_and_a_fault_in_the_next(rig, size):
    pool = rig.pages(4, size)
    pool.alloc(3 * size)
    pool.free(rig.tensor([2 * size, 3 * size - 1]))
    assert (settle_fault(pool), pool.available()) == (None, 2 * size)
    pool.free(rig.tensor([2 * size, size]))
    assert (settle_fault(pool), pool.available()) == (("double_free", 2, "free"), 3 * size)
    pool.audit()


@pytest.mark.parametrize("verb", ["release", "evict", "free_segments"])
def test_a_counted_free_of_one_page_twice_is_a_fault_and_the_ledger_is_corrected(rig, verb):
    pool, table = rig.windows(6, 6, 2), rig.table()
    pool.extend(table, [0, 1, 2], [0] * 3, [2, 4, 6])
    if verb == "free_segments":
        pool.free_segments([table[1, :4], table[1, 2:4], table[0, :2]])
    else:
        getattr(pool, verb)(table, [1, 1, 0], [0, 2, 0], [4, 4, 2])
    assert settle_fault(pool) == ("double_free", 3, verb)
    assert (pool.full.available(), pool.window.available()) == (0 if verb == "evict" else 6, 6)
    pool.audit()


def test_the_first_fault_is_recorded_and_the_rest_of_the_call_is_done(rig):
    pool = rig.pages(4, 2)
    pool.alloc(4)
    pool.free(rig.tensor([2, 2**45 + 7, 6, 10, 4]))
    pool.free(rig.tensor([2]))
    assert settle_fault(pool) == ("out_of_range", 2**44 + 3, "free")
    assert (settle_fault(pool), pool.available()) == (None, 8)


def test_a_device_that_finds_itself_short_gives_padding(rig):
    pool, table = rig.pages(3, 2), rig.table()
    pool.extend(table, [0, 1], [0, 0], [2, 4])
    pool.release(table, [0, 0], [0, 0], [2, 2])  # The host counts two pages, and the device frees one.
    pool.tick()
    table[2] = table[1]
    assert pool.extend(table, [2], [0], [4]).tolist() == table[2, :4].tolist() == [0] * 4
    with pytest.raises(PoolFault, match="page 1 was freed twice") as raised:
        pool.settle()
    assert "fewer free pages than the host had counted (extend, step 1)" in raised.value.__notes__[0]
    assert pool.alloc(2).tolist() == [2, 3]
    pool.audit()


def test_growing_on_a_page_that_was_freed_gives_padding(rig):
    pool, table = rig.pages(1, 4), rig.table()
    pool.free_segments([pool.extend(table, [0], [0], [2])])
    # Row 1 is given that very page in the same launch.
    assert pool.decode(table, [1, 0], [1, 3]).tolist() == [4, 0]
    assert settle_fault(pool) == ("not_held", 1, "decode")


def test_two_pages_with_one_peer_free_it_once(rig):
    pool = rig.windows(2, 2, 1)
    slots = pool.alloc(2)
    pool.remap(slots[1:], pool.translate(slots[:1]))
    pool.free(slots)
    assert settle_fault(pool) == ("bad_peer", 2, "free")
    assert (pool.full.available(), pool.window.available()) == (2, 1)


def test_a_device_copy_that_differs_takes_nothing(rig):
    pool, table = rig.pages(8, 2), rig.table()
    assert pool.extend(table, [0], [0], [3], new_lens_device=rig.tensor([9])).tolist() == [0] * 3
    assert pool.decode(table, [0], [1], rows_device=rig.tensor([2**33])).tolist() == [0]
    assert (settle_fault(pool), pool.available(), table.any().item()) == (("bad_copy", 0, "extend"), 16, False)


def test_the_tick_that_reads_a_fault_raises_it_once():
    pool = PagePool(20, 1)
    slots = pool.alloc(20)
    pool.tick()
    pool.free(slots[16:17])
    pool.free(slots[16:17])
    pool.tick()
    pool.free(slots[:1])
    pool.tick()
    with pytest.raises(PoolFault) as raised:
        pool.tick()
    message = "page 17 was freed twice (free, step 1); the second free was ignored"
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.kind, copy.page, copy.operation) == (message, "double_free", 17, "free")
    pool.tick()
    pool.settle()
    assert (pool.available(), pool.stats().faults) == (2, 1)


def test_a_fault_while_another_is_in_flight_is_not_lost():
    pool = PagePool(4, 1)
    pages = []
    for page in [2, 3, 0, 0]:
        pool.free(torch.tensor([page]))
        try:
            pool.tick()
        except PoolFault as fault:
            pages.append(fault.page)
    assert pages == [2, 3]


def test_fits_keeps_a_fault_that_it_reads_for_the_next_tick():
    pool = PagePool(2, 1)
    slots = pool.alloc(2)
    pool.free(slots)
    pool.free(slots)
    assert pool.fits(2)
    with pytest.raises(PoolFault, match="page 1 was freed twice"):
        pool.tick()
