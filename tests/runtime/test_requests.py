"""The native loops over a server's batch."""

import sys
from array import array
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from fusedpool.runtime._native import add_one, count_up, find_multiples, find_reached


@dataclass(slots=True)
class Lens:
    held: int
    written: int


COUNTERS = "steps", "kv", Lens.held, Lens.written


def test_each_counter_goes_up_by_one_however_its_object_is_laid_out():
    large = 1000
    reqs = [
        SimpleNamespace(steps=0, kv=Lens(large, large)),
        SimpleNamespace(other=5, kv=Lens(9, 7), steps=300),
        SimpleNamespace(kv=Lens(0, 0), steps=2, other=5),
    ]
    references = sys.getrefcount(large)
    assert count_up(reqs, *COUNTERS) == [1, 301, 3]
    assert [(req.steps, req.kv) for req in reqs] == [(1, Lens(1001, 1001)), (301, Lens(10, 8)), (3, Lens(1, 1))]
    assert sys.getrefcount(large) == references - 2 and reqs[1].other == reqs[2].other == 5
    assert count_up(reqs, "steps") == [2, 302, 4] and reqs[2].kv == Lens(1, 1)


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (SimpleNamespace(kv=Lens(0, 0)), AttributeError, "no attribute 'steps'"),
        (SimpleNamespace(steps=0, kv=None), TypeError, "is not a slot that this NoneType has set"),
        (SimpleNamespace(steps=None, kv=Lens(0, 0)), TypeError, "NoneType"),
        (Lens(0, 0), AttributeError, "__dict__"),
    ],
)
def test_an_object_of_another_kind_is_refused_before_any_counter_changes(odd, error, message):
    plain = SimpleNamespace(steps=0, kv=Lens(0, 0))
    with pytest.raises(error, match=message):
        count_up([plain, odd], *COUNTERS)
    assert (plain.steps, plain.kv) == (0, Lens(0, 0))


def test_lengths_are_grown_and_searched_as_torch_would():
    lens, rows, limits = torch.arange(0, 90, 3)[::2], torch.arange(15).flip(0), array("q", range(0, 75, 5))
    grown = torch.empty(15, dtype=torch.int64)
    add_one(lens.int(), grown.data_ptr())
    assert grown.equal(lens + 1)
    assert find_multiples(lens, 2, 8) == ((lens + 2) % 8 == 0).nonzero()[:, 0].tolist() == [1, 5, 9, 13]
    assert find_reached(lens, rows, limits) == (lens >= torch.tensor(limits)[rows]).nonzero()[:, 0].tolist()
    assert find_reached([4, 5], [1, 1], limits) == [1]
    with pytest.raises(ValueError, match="a row has no limit"):
        find_reached([1], [15], limits)
