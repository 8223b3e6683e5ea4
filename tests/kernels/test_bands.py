"""The kernels for SGLang's unified memory: equal to the reference, and what they do about a fault."""

import random

import pytest
import torch

from fusedpool.pools.bands import Decode, FreeIds, PhysicalPages
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.selfcheck import device_state
from tests.rig.targets import COMPILED, CPU, REFERENCE, Rig, params
from tests.rig.twins import settle_fault


def exercise_bands(rig, num_pages=150, page_size=3, page_words=5):
    both = [each.build(ScratchBands, num_pages, page_size, page_words) for each in (rig, Rig(REFERENCE))]
    for (operation, found), (_, expected) in zip(*(bands.exercise() for bands in both), strict=True):
        assert [tensor.tolist() for tensor in found] == [tensor.tolist() for tensor in expected], operation
        assert device_state(both[0].pool) == device_state(both[1].pool), operation
        assert settle_fault(both[0].pool) == settle_fault(both[1].pool), operation


@pytest.mark.parametrize("rig", params(COMPILED), indirect=True)
def test_every_band_kernel_matches_the_reference(rig):
    exercise_bands(rig, num_pages=40 if rig.target.variant == "triton" else 150)
    exercise_bands(rig, num_pages=4, page_size=1, page_words=1100)  # A page takes several blocks to zero.


@pytest.fixture(params=params([REFERENCE, CPU]))
def bands(request):
    """Eight rows of one token each, on pages of 4."""
    bands = Rig(request.param).build(ScratchBands, 8, 4, 2)
    bands.bind()
    assert settle_fault(bands.pool) is None
    return bands


def test_a_bind_pairs_the_tables_and_zeroes_only_its_own_pages(bands):
    assert bands.table[bands.rows, 0].tolist() == (bands.ids * 4).tolist()
    assert bands.maps[0][bands.ids].tolist() == [2, 1, 8, 7, 6, 5, 4, 3]
    assert bands.maps[3][9:].tolist() == bands.ids.tolist()
    assert bands.memory.tolist() == [1, 1] + [0] * 32


def test_a_page_freed_twice_is_listed_once_and_then_as_padding(bands):
    slot = bands.table[:1, 0]
    virtual = int(slot) // 4
    page = int(bands.maps[0][virtual])
    ids, holes, *_ = bands.unbind([slot, slot], bands.vector([77]))
    assert (ids.tolist(), holes.tolist()) == ([77, virtual, 0], [77, page, 0])
    assert settle_fault(bands.pool) == ("double_free", virtual, "unbind")
    assert bands.unbind([slot])[0].tolist() == [0]
    assert settle_fault(bands.pool) == ("double_free", virtual, "unbind")


def test_padding_from_a_free_list_is_reported_and_leaves_the_padding_page_alone(bands):
    owner, before = bands.bands[0], bands.memory.fill_(1).clone()
    bands.pool.bind(bands.vector([0]), [PhysicalPages(owner, bands.vector([0]), range(0))], bands.memory)
    assert settle_fault(bands.pool) == ("exhausted", 0, "bind")
    assert torch.equal(bands.memory, before) and bands.maps[0][0] == bands.maps[1][0] == -1


@pytest.mark.parametrize(
    ("row", "length", "kind"), [(0, 1, "not_held"), (8, 1, "bad_copy"), (1, 8, "bad_copy"), (1, 0, "bad_copy")]
)
def test_a_row_that_cannot_grow_gets_padding(bands, row, length, kind):
    bands.unbind([bands.table[:1, 0]])
    decode = Decode(bands.bands[0], bands.table, bands.vector([row, 2]), bands.vector([length, 1]))
    assert bands.pool.bind(bands.ids[:0], (), bands.memory, decode=decode).tolist() == [0, bands.table[2, 0] + 1]
    assert settle_fault(bands.pool)[0] == kind


def test_a_decode_that_begins_a_page_on_a_released_row_is_a_fault(bands):
    bands.table[0] = 0
    decode = Decode(bands.bands[0], bands.table, bands.vector([0]), bands.vector([4]))
    bands.pool.bind(bands.ids[:1], (), bands.memory, decode=decode)
    assert settle_fault(bands.pool) == ("not_held", 0, "bind")


def test_a_move_keeps_the_pages_that_lie_in_both_spans(bands):
    bands.unbind([bands.ids[5:6] * 4])  # on page 14
    sources, targets, holes = (tensor.tolist() for tensor in bands.rebind(7))
    assert (sources, targets, holes) == ([13, 15, 16, 0], [5, 6, 7, 0], [8])
    assert bands.maps[2][bands.ids].tolist() == [9, 10, 11, 12, 5, -1, 6, 7]
    assert settle_fault(bands.pool) is None


def test_a_free_list_keeps_its_order_and_its_old_views_as_it_grows_even_past_its_limit():
    rng, ids, expected, views = random.Random(0), FreeIds(torch.arange(6), 8), list(range(6)), []
    for step in range(1, 200):
        freed = []
        for _ in range(rng.randrange(1, 4)):
            del expected[: rng.randrange(len(expected) + 1)]
            more = [step * 100 + len(freed) + k for k in range(rng.randrange(1, 12))]
            ids.book(len(more), len(expected))
            expected, freed = expected + more, freed + more
        old, new = ids.unwritten()
        new.copy_(torch.tensor(([] if old is None else old.tolist()) + freed))  # as `unbind` does
        views.append((ids.last(len(expected)), list(expected)))
        assert all(view.tolist() == values for view, values in views)


@pytest.mark.parametrize("width", [5, 2048, 4100])
def test_a_zeroer_clears_whole_rows_of_any_width(bands, width):
    buffer = torch.ones(4, width, dtype=torch.int32)
    bands.pool.zeroer(buffer)(torch.tensor([3, -1, 1], dtype=torch.int32))
    assert buffer.sum(1).tolist() == [width, 0, width, 0]
