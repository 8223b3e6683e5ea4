import mmap

import pytest
import torch

from tests.pools.marks import on_quick_rigs
from tests.rig.targets import CPU, DEVICE, REFERENCE, params, small_unified
from tests.rig.twins import snapshot


def test_alloc_hands_out_pages_from_one_in_order(rig):
    pool = rig.pages(4, 3)
    assert pool.alloc(4).tolist() == [3, 4, 5, 6]
    assert pool.alloc(1).tolist() == [9]
    assert (pool.available(), pool.fits(3), pool.fits(4), pool.alloc(4)) == (3, True, False, None)


def test_extend_fills_the_partial_page_first(rig):
    pool, table = rig.pages(8, 4), rig.table()
    assert pool.extend(table, [2, 0], [0, 0], [3, 1]).tolist() == [4, 5, 6, 8]
    slots = pool.extend(table, [0, 1, 2], [1, 0, 3], [2, 0, 9])
    assert (slots.dtype, slots.tolist()) == (torch.int64, [9, 7, 12, 13, 14, 15, 16])
    assert table[2, :10].tolist() == [4, 5, 6, 7, 12, 13, 14, 15, 16, 0]
    assert pool.available() == 16


def test_decode_takes_a_page_only_at_a_boundary(rig):
    pool, table = rig.pages(8, 4), rig.table()
    pool.extend(table, [0, 1], [0, 0], [4, 2])
    assert pool.decode(table, [1, 3, 0], [3, 1, 5]).tolist() == [10, 12, 16]
    assert [table[1, 2], table[3, 0], table[0, 4]] == [10, 12, 16]
    assert pool.available() == 16


def test_freed_pages_return_in_input_order_first_occurrence_first(rig):
    pool = rig.pages(5, 2)
    pool.alloc(10)
    pool.free(rig.tensor([9, -1, 2, 8, 1, 0, 5, 3]))
    pool.free_segments([rig.tensor([10]), rig.tensor([], torch.int32), rig.tensor([6, 7], torch.int32)])
    assert pool.alloc(10).tolist()[::2] == [8, 2, 4, 10, 6]


def test_a_returned_tensor_survives_two_laps_of_the_ring(rig):
    pool = rig.pages(4, 2)
    kept = pool.alloc(4)
    pool.free(kept)
    for _ in range(3):
        pool.free(pool.alloc(6).flip(0))
    assert kept.tolist() == [2, 3, 4, 5]
    pool.audit()


def test_an_input_may_be_overwritten_once_the_call_returns(rig):
    pool, table, rows = rig.pages(4, 2), rig.table(), [0]
    pool.extend(table, [0, 1], [0, 0], [4, 4])
    pool.release(table, rows, [0], [4])
    rows[0], table[0] = 1, table[1]
    assert pool.alloc(4).tolist() == [2, 3, 4, 5]


def test_an_allocation_that_does_not_fit_changes_nothing(rig):
    pool, table = rig.pages(3, 4), rig.table()
    pool.extend(table, [0, 1], [0, 0], [4, 4])
    before = snapshot(pool), table.tolist(), pool.stats().launches
    assert pool.extend(table, [0], [4], [16]) is None
    assert pool.decode(table, [0, 1], [5, 5]) is None
    assert (snapshot(pool), table.tolist(), pool.stats().launches) == before
    assert pool.available() == 4


@on_quick_rigs
def test_rolling_back_a_draft_leaks_no_page(rig):
    pool, table = rig.pages(8, 4), rig.table()
    for accepted in range(9):
        pool.extend(table, [0], [0], [5])
        pool.extend(table, [0], [5], [13])
        pool.release(table, [0], [5 + accepted], [13])
        pool.release(table, [0], [0], [5 + accepted])
        assert pool.available() == 32
        pool.audit()
        assert pool.available() == 32


def test_a_draft_that_outgrows_its_row_takes_no_page(rig):
    pool, table = rig.pages(8, 4), rig.table(width=16)
    pool.extend(table, [0], [0], [12])
    before = snapshot(pool)
    with pytest.raises(ValueError, match=r"new_lens\[0\] is 24, past the table's width of 16"):
        pool.extend(table, [0], [12], [24])
    assert snapshot(pool) == before


def test_a_strided_table_is_written_in_place(rig):
    pool, backing = rig.pages(8, 2), rig.table(12, 3)
    table = backing.T[:, ::2]
    pool.extend(table, [1], [0], [3])
    pool.decode(table, [1], [4])
    assert backing[:8, 1].tolist() == [2, 0, 3, 0, 4, 0, 5, 0]
    pool.release(table, [1], [0], [4])
    pool.audit()
    assert pool.available() == 16


def test_empty_calls_launch_nothing(rig):
    pool, table = rig.pages(2, 4), rig.table()
    assert pool.alloc(0).tolist() == pool.decode(table, [], []).tolist() == []
    assert pool.extend(table, [1], [3], [3]).tolist() == []
    pool.release(table, [0, 1], [0, 5], [0, 7])
    pool.free(rig.tensor([], torch.float32))
    pool.free_segments([])
    assert (pool.stats().launches, pool.available()) == (0, 8)


def test_a_pool_built_or_cleared_in_inference_mode_works_outside_it(rig):
    with torch.inference_mode():
        pool = rig.windows(4, 4, 2)
        pool.alloc(2)
    pool.clear()
    pool.alloc(2)
    with torch.inference_mode():
        pool.clear()
    assert pool.translate(pool.alloc(3)).tolist() == [2, 3, 4]
    pool.clear()
    pool.audit()


def test_clear_frees_everything_at_the_same_addresses(rig):
    pool = rig.windows(4, 3, 2)
    fresh, address = snapshot(pool), pool.mapping.data_ptr()
    pool.free(pool.alloc(6)[2:])
    pool.free(rig.tensor([99]))
    pool.tick()
    pool.clear()
    assert (snapshot(pool), pool.mapping.data_ptr()) == (fresh, address)
    for _ in range(3):
        pool.tick()
    assert (pool.full.available(), pool.window.available()) == (8, 6)
    pool.audit()


def test_torchs_default_device_does_not_matter():
    with torch.device("meta"):
        pool = small_unified(8)
        pool.clear()
        slots = pool.pages.alloc(3)
        assert pool.states.acquire([0])
        pool.audit()
    assert slots.tolist() == [2, 3, 4]


@pytest.mark.parametrize("rig", params([REFERENCE, CPU, *DEVICE]), indirect=True)
def test_table_offsets_past_32_bits_land(rig):
    rows, width = 4200, 1 << 18
    if rig.device.type == "cpu":  # Untouched pages of a mapping cost nothing.
        table = torch.frombuffer(mmap.mmap(-1, rows * width * 4), dtype=torch.int32).view(rows, width)
    else:
        table = torch.zeros(rows, width, dtype=torch.int32, device=rig.device)
    pool = rig.pages(4, 2)
    pool.extend(table, [4199], [0], [3])
    assert table[4199, :4].tolist() == [2, 3, 4, 0]
    pool.release(table, [4199], [0], [3])
    assert pool.free_pages().tolist() == [3, 4, 1, 2]
