import random

import pytest
import torch

from fusedpool import PagePool, WindowPool
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.selfcheck import check_backend, device_state
from fusedpool.runtime import markers
from tests.rig.targets import CPU, DEVICE, params, small_unified
from tests.rig.twins import settle_fault

BUILDERS = {
    "pages": lambda: PagePool(14, 2),
    "window": lambda: WindowPool(30, 9, 2),
    "unified": lambda: small_unified(26).pages,
}


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_fused_step_equals_the_separate_calls(kind, counted):
    fused, separate = BUILDERS[kind](), BUILDERS[kind]()
    tables = [torch.zeros(4, 400, dtype=torch.int32) for _ in range(2)]
    rng, lens, evicted, refusals = random.Random(1), [0] * 4, [0] * 4, 0
    windowed = kind != "pages"
    for _ in range(300):
        done = [row for row in range(4) if rng.random() < 0.08]
        rows = [row for row in range(4) if row not in done]
        release = [done, [0] * len(done), [lens[row] for row in done]]
        points = {"evicted": [evicted[row] for row in done]} if windowed and counted else {}
        evict = [rows, [evicted[row] for row in rows], [max(lens[row] - 3, 0) for row in rows]]
        new_lens = [lens[row] + 1 for row in rows]
        frees = {"release": [*release, *points.values()]} | ({"evict": evict} if windowed else {})
        result = fused.step(tables[0], rows, new_lens, **frees)

        separate.release(tables[1], *release, **points)
        if windowed:
            separate.evict(tables[1], *evict)
        slots = separate.decode(tables[1], rows, new_lens)
        expected = slots if slots is None or not windowed else (slots, separate.translate(slots))
        assert repr(result) == repr(expected)
        assert torch.equal(*tables) and device_state(fused) == device_state(separate)
        assert (fused.stats().rings, fused.stats().host_syncs) == (separate.stats().rings, separate.stats().host_syncs)
        refusals += slots is None
        for row in range(4):
            evicted[row] = 0 if row in done else max(lens[row] - 3, 0)
            lens[row] = 0 if row in done else lens[row] + (slots is not None)
        fused.tick()
        separate.tick()
    assert 0 < refusals < 250


def test_a_step_reuses_what_it_frees_in_one_launch(rig):
    pool, table = rig.windows(4, 3, 2), rig.table()
    pool.extend(table, [0, 1], [0, 0], [2, 4])
    before = pool.stats().launches
    slots, window_slots = pool.step(table, [1, 2], [5, 1], release=([0], [0], [2], [0]), evict=([1], [0], [2]))
    assert (slots.tolist(), window_slots.tolist(), pool.stats().launches) == ([8, 2], [2, 4], before + 1)
    assert (settle_fault(pool), table[1, 4], table[2, 0]) == (None, 8, 2)


def test_a_fault_in_a_step_names_its_part(rig):
    pool, table = rig.windows(4, 4, 2), rig.table()
    pool.extend(table, [0], [0], [3])
    assert pool.step(table, [0], [4], evict=([0, 0], [0, 0], [2, 2]))[0].tolist() == [5]
    assert settle_fault(pool) == ("double_free", 1, "evict")


def test_a_wrong_part_stops_the_whole_step():
    pool, table = WindowPool(4, 4, 2), torch.zeros(2, 4, dtype=torch.int32)
    pool.extend(table, [0], [0], [4])
    with pytest.raises(ValueError, match="past the table's width"):
        pool.step(table, [1], [1], release=([0], [0], [4]), evict=([1], [0], [5]))
    with pytest.raises(TypeError, match=r"release must be \(rows, starts, ends, and perhaps evicted\)"):
        pool.step(table, [1], [1], release=([0], [4]))
    assert (pool.available(), pool.stats().launches) == (4, 1)


def test_append_grows_rows_from_their_last_slots(rig):
    pool = rig.windows(8, 8, 4)
    pool.alloc(2)
    slots = pool.append(rig.tensor([-1, 5]), [0, 2], [1, 5], new_lens_device=rig.tensor([1, 5], torch.int32))
    assert slots.tolist() == pool.translate(slots).tolist() == [8, 6, 7, 12]
    assert pool.append(rig.tensor([2**40]), [1], [2]).tolist() == [0]
    assert settle_fault(pool) == ("not_held", 2**38, "append")


def test_free_pages_lists_the_ring_in_order_and_credits_nothing(rig):
    pool = rig.pages(4, 1)
    pool.free(pool.alloc(3).flip(0)[:2])
    assert (pool.free_pages().tolist(), pool.available()) == ([4, 3, 2], 1)


@pytest.mark.parametrize("rig", params([CPU, *DEVICE]), indirect=True)
def test_the_self_check_passes_a_sound_back_end(rig):
    assert check_backend(rig.device, rig.backend) is None


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_self_check_names_a_kernel_that_does_nothing(operation, monkeypatch):
    monkeypatch.setattr(markers, "_launcher", markers._launcher.__wrapped__)  # or it would keep the broken kernel
    monkeypatch.setattr(f"fusedpool.runtime._native.launch_{operation}", lambda *args: None)
    assert check_backend("cpu", "cpu") == f"{operation} differs from the reference"
