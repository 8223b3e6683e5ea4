"""Calls that look right, and that must not go quietly wrong."""

import numpy as np
import pytest
import torch

from fusedpool import KVLayout, PagePool, Sessions, StateLayout, StatePool, UnifiedPool, WindowPool
from tests.rig.targets import small_unified


@pytest.mark.parametrize("policy", ["lazy", "eager"])
def test_only_a_committed_checkpoint_is_donated_when_asked(rig, policy):
    pool = rig.states(12, 3, policy=policy)
    pool.acquire([0, 1, 2])
    assert pool.donate([0, 1], committed_only=True).tolist() == [-1, -1]
    (written,) = pool.track([1]).tolist()
    pool.commit([1])
    assert pool.donate([2, 1, 0], committed_only=True, rows_device=rig.tensor([2, 1, 0])).tolist() == [-1, written, -1]
    pool.acquire([1])  # That refills the entry with a slot that nothing has written.
    assert pool.donate([1], committed_only=True).tolist() == [-1]
    assert pool.donate([0]).tolist() == [2]
    pool.audit()


@pytest.mark.parametrize("zero_blocks", [True, False])
@pytest.mark.parametrize("kind", ["state", "page"])
def test_a_block_that_keeps_its_kind_is_zeroed_unless_that_is_turned_off(rig, kind, zero_blocks):
    pool = rig.build(small_unified, 2, zero_blocks=zero_blocks)
    for _ in range(2):
        pool.buffer.fill_(255)
        if kind == "state":
            pool.states.release([0])
            pool.states.acquire([0])
        else:
            pool.pages.free_segments([pool.pages.alloc(2)])
        assert pool.buffer[pool.block_bytes :].unique().tolist() == [0 if zero_blocks else 255]


def test_kernels_follow_a_mapping_that_moves_to_shared_memory():
    pool = WindowPool(4, 4, 2)
    pool.mapping.share_memory_()
    slots = pool.alloc(4)
    assert pool.mapping[slots].tolist() == pool.translate(slots).tolist() == [2, 3, 4, 5]
    pool.audit()


def test_kernels_follow_a_buffer_that_moves_to_shared_memory():
    pool = small_unified(2)
    pool.buffer.share_memory_().fill_(1)
    pool.states.acquire([0])
    assert not pool.buffer[pool.block_bytes :].any()


def test_kernels_follow_state_entries_that_move_to_shared_memory():
    pool = StatePool(4, 2, policy="lazy")
    pool.slots.share_memory_()
    pool.acquire([1])
    assert pool.slots[1].tolist() == [1, 2, -1]


def test_a_lone_tensor_of_cached_slots_is_one_run():
    pages, states = PagePool(8, 4), StatePool(4, 1, policy="lazy")
    sessions = Sessions(torch.zeros(1, 8, dtype=torch.int32), pages, states)
    balances = sessions.check_leaks(cached_slots=pages.alloc(12), cached_states=states.alloc(2))
    assert (balances["full"].cached, balances["state"].cached) == (3, 2)
    pages.clear()
    rows = torch.stack([pages.alloc(5), pages.alloc(5)])
    assert Sessions(torch.zeros(1, 8, dtype=torch.int32), pages).check_leaks(cached_slots=rows)["full"].cached == 4


@pytest.mark.parametrize("integer", [np.int16, np.uint8, np.uint32, np.int64])
def test_layouts_take_numpy_integers_of_any_width(integer):
    def build(number):
        full = KVLayout(
            layers=number(4), heads=number(64), head_dim=number(128), value_dim=number(200), dtype=torch.half
        )
        state = StateLayout(layers=number(3), parts={"ssm": ((number(200), number(250)), torch.float32)})
        pool = UnifiedPool(1 << 22, full=full, state=state, max_requests=number(2), policy="lazy")
        return pool.page_size, pool.block_bytes, pool.num_blocks, pool.state("ssm").shape, pool.values(3).shape

    assert build(integer) == build(int)
