"""Ordered reuse: ascending ids, a sort only when the sorted ones run out, and no cost to other pools."""

import random

import pytest
import torch

from fusedpool import PagePool, WindowPool
from tests.rig.twins import settle_fault


def pages(*ids):
    return torch.tensor(ids)


@pytest.mark.parametrize(("ordered", "reused"), [(False, [7, 8, 5, 2]), (True, [2, 3, 5, 7])])
def test_freed_pages_come_back_by_id_only_in_an_ordered_pool(ordered, reused):
    pool = PagePool(8, 1, ordered=ordered)
    pool.alloc(6)
    pool.free_segments([pages(5, 2, 3)])
    assert pool.alloc(4).tolist() == reused


def test_freed_pages_wait_until_an_allocation_that_fits_needs_them():
    pool = PagePool(8, 1, ordered=True)
    pool.alloc(6)
    pool.free_segments([pages(5, 2)])
    launches = pool.stats().launches
    assert pool.fits(4) and pool.alloc(5) is None
    assert (pool.alloc(2).tolist(), pool.stats().launches) == ([7, 8], launches + 1)
    assert (pool.alloc(1).tolist(), pool.stats().launches) == ([2], launches + 3)
    assert (pool.alloc(1).tolist(), pool.stats().launches) == ([5], launches + 4)
    assert pool.stats().host_syncs == 0


@pytest.mark.parametrize("seed", range(4))
def test_every_verb_takes_the_pages_of_a_list_that_is_sorted_when_it_runs_short(seed):
    rng, size = random.Random(seed), 2
    pool, table = WindowPool(60, 45, size, ordered=True), torch.zeros(6, 24, dtype=torch.int32)
    ready, staged, lens = [list(range(1, 61)), list(range(1, 46))], [[], []], [0] * 6

    def pages_of(row, start, end):
        slots = table[row, -(-start // size) * size : end : size]
        return (slots // size).tolist(), (pool.translate(slots) // size).tolist()

    for _ in range(400):
        row, done = rng.sample(range(6), 2)
        old, new, verb = lens[row], lens[row] + 1, rng.choice(["extend", "decode", "step"])
        if old == 24:
            continue
        if verb == "step":
            for side, freed in zip(staged, pages_of(done, 0, lens[done]), strict=True):
                side += freed
            taken, lens[done] = pool.step(table, [row], [new], release=([done], [0], [lens[done]], [0])), 0
        elif verb == "decode":
            taken = pool.decode(table, [row], [new])
        else:
            taken = pool.extend(table, [row], [old], [new := rng.randint(new, 24)])
        if taken is not None:
            lens[row] = new
            for side, fresh in enumerate(pages_of(row, old, new)):
                if len(fresh) > len(ready[side]):
                    ready[side], staged[side] = sorted(ready[side] + staged[side]), []
                assert fresh == ready[side][: len(fresh)]
                del ready[side][: len(fresh)]
    pool.audit()


def test_a_side_alone_shares_the_order_of_the_whole():
    pool = WindowPool(6, 4, 1, ordered=True)
    pool.window.free_segments([pool.window.alloc(3).flip(0)])
    assert pool.translate(pool.alloc(2)).tolist() == [1, 2]


def test_no_page_is_reused_without_a_sort_once_a_double_free_is_known():
    pool = PagePool(6, 1, ordered=True)
    pool.alloc(6)
    pool.free_segments([pages(4, 4, 4)])
    pool.sort_free()
    pool.free_segments([pages(3, 1)])
    assert settle_fault(pool)[0] == "double_free"
    assert pool.alloc(3).tolist() == [1, 3, 4]


def test_a_resized_pool_sorts_only_the_pages_that_it_uses():
    pool = PagePool(9, 1, ordered=True)
    pool.resize(4)
    pool.free(pool.alloc(3).flip(0))
    pool.sort_free()
    assert pool.free_pages().tolist() == [1, 2, 3, 4]
    pool.audit()


@pytest.mark.parametrize("pool", [PagePool(4), WindowPool(4, 4)], ids=["pages", "window"])
def test_another_pool_neither_loads_the_kernel_nor_sorts(pool):
    assert "sort_free" not in pool._launcher._kernels
    with pytest.raises(ValueError, match="ordered=True"):
        pool.sort_free()
