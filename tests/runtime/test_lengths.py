"""The native loops over a server's batch."""

from array import array

import pytest
import torch

from fusedpool.runtime._native import add_one, find_multiples, find_reached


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
