import pytest
import torch

from fusedpool import PagePool, Sessions, WindowPool
from tests.pools.marks import on_quick_rigs
from tests.rig.targets import small_unified
from tests.rig.twins import settle_fault, snapshot


def two_laps(pool, table):
    """What a pool gives out while its rings go round."""
    seen = []
    for length in (5, 3, 6, 1, 6, 7):
        slots = pool.extend(table, [0], [0], [length])
        seen.append((pool.available(), pool.stats().rings, slots is None or slots.tolist()))
        if slots is not None:
            seen.append(isinstance(pool, WindowPool) and pool.translate(slots).tolist())
            pool.free(slots.flip(0))
        pool.audit()
    return seen


@on_quick_rigs
@pytest.mark.parametrize(("kind", "built", "sizes"), [(PagePool, [9], [3]), (WindowPool, [9, 7], [4, 3])])
def test_a_resized_pool_is_like_a_new_one_of_that_size_and_can_grow_back(rig, kind, built, sizes):
    pool, table = rig.build(kind, *built, 2), rig.table()
    for capacities in (sizes, built):
        pool.free(pool.alloc(6)[:2])
        pool.tick()  # This read must not be credited afterwards.
        pool.resize(*capacities)
        assert two_laps(pool, table) == two_laps(kind(*capacities, 2), torch.zeros(1, 8, dtype=torch.int32))


def test_a_page_past_the_new_size_is_out_of_range(rig):
    pool = rig.windows(4, 4, 2)
    address, slots = pool.mapping.data_ptr(), pool.alloc(8)
    pool.resize(2, 2)
    assert (pool.mapping.data_ptr(), pool.translate(slots).tolist()) == (address, [0] * 8)
    pool.free(slots[4:])
    assert (settle_fault(pool), pool.available()) == (("out_of_range", 3, "free"), 4)


def test_the_leak_check_balances_against_the_new_size():
    pool = PagePool(8, 2)
    pool.resize(3)
    balance = Sessions(torch.zeros(1, 4, dtype=torch.int32), pool).check_leaks(cached_slots=[pool.alloc(2)])["full"]
    assert (pool.num_pages, balance.capacity, balance.free, balance.cached) == (3, 3, 2, 1)


@pytest.mark.parametrize(("side", "sizes"), [("full", (2, 5)), ("window", (6, 2))])
def test_resizing_one_side_clears_both_and_keeps_the_size_of_the_other(side, sizes):
    pool = WindowPool(6, 5, 2)
    pool.alloc(8)
    getattr(pool, side).resize(2)
    assert (len(pool.full.free_pages()), len(pool.window.free_pages())) == sizes
    assert (pool.translate(pool.alloc(4)).tolist(), pool.alloc(1)) == ([2, 3, 4, 5], None)
    pool.audit()


def test_the_pages_of_a_unified_pool_refuse_to_resize_and_nothing_changes():
    plain, windowed = small_unified(8, windowed=False).pages, small_unified(8).pages
    for pages, sizes in [(plain, [4]), (windowed, [4, 2]), (windowed.full, [4]), (windowed.window, [4])]:
        pages.alloc(1)
        before = snapshot(pages)
        with pytest.raises(ValueError, match="UnifiedPool cannot be resized"):
            pages.resize(*sizes)
        assert snapshot(pages) == before
