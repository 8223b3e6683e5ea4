"""What `extend` and `step` do only for a server: write cached prefixes, and grow its lengths."""

import random
from array import array

import pytest
import torch

from fusedpool.kernels.ops import Index, Prefixes
from tests.kernels.test_wide_batches import rows_for
from tests.rig.targets import COMPILED, params

pytestmark = pytest.mark.parametrize("rig", params(COMPILED), indirect=True)


def test_prefixes_are_written_ahead_of_the_new_slots(rig):
    rng, count = random.Random(0), rows_for(rig)
    pool, table = rig.pages(2 * count, 2), rig.table(count, 2 * count + 4)
    cached = rig.tensor([1000 + k for k in range(2 * count + 1)])
    rows, starts = rng.sample(range(count), count), [2 * count, *(2 * rng.randrange(4) for _ in range(count - 1))]
    shifts = [place % 2 if place % 5 < 4 else None for place in range(count)]  # None: the row has its prefix.
    addresses = [0 if shift is None else cached.data_ptr() + 8 * shift for shift in shifts]
    pool.serve(table)
    ends = [start + 3 for start in starts]
    pool.link.share([cached])
    uploaded = pool.link.to_tensor(array("q", addresses).tobytes(), torch.int64)
    columns, prefixes = (rows, starts, ends), Prefixes(Index(uploaded.data_ptr(), 8 | 1), sum(starts))
    slots = pool.extend_rows(columns, *map(rig.tensor, columns), prefixes=prefixes)
    for row, start, shift, new in zip(rows, starts, shifts, slots.view(-1, 3).tolist(), strict=True):
        prefix = [0] * start if shift is None else cached[shift : shift + start].tolist()
        assert table[row, : start + 4].tolist() == [*prefix, *new, 0]
    pool.audit()
    rig.check_guards()


@pytest.mark.parametrize("spare_pages", [0, -1])
def test_a_step_grows_both_lengths_and_releases_even_if_its_decode_is_refused(rig, spare_pages):
    count = rows_for(rig)
    pool, table = rig.windows(2 * count + spare_pages, 3 * count, 2), rig.table(count + 1, 4)
    pool.extend(table, range(count + 1), [0] * (count + 1), [2] * (count + 1))
    pool.serve(table)
    pool.stage_release(count, 0, 2)
    rows, lens, original = rig.tensor(range(count)), rig.tensor([2] * count), rig.tensor(range(count), torch.int32)
    before = pool.stats()
    results = pool.advance(rows, [3] * count, lens, original)
    assert pool.stats().launches == before.launches + 1
    if spare_pages < 0:
        assert results is None and pool.full.available() == 2 * (count - 1)
    else:
        slots, window_slots, grown, grown_original = results
        assert slots.tolist() == table[:count, 2].tolist() and window_slots.equal(pool.translate(slots))
        assert (grown.tolist(), grown_original.tolist()) == ([3] * count, list(range(1, count + 1)))
        assert (grown.dtype, grown_original.dtype, lens.tolist()) == (torch.int64, torch.int32, [2] * count)
    pool.audit()
    rig.check_guards()
