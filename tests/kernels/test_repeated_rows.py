"""Rows that only the device has seen may name one twice. That is reported, and the call touches no row."""

import random
from array import array

import pytest
import torch

from fusedpool import PagePool, StatePool, WindowPool
from fusedpool.kernels.ops import Index, Prefixes
from fusedpool.pools.bands import Decode
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.staged_slots import StagingStatePool
from fusedpool.tuning.settings import Setting
from tests.rig.targets import CPU, DEVICE, FIBERS, REFERENCE, Rig, Target, params
from tests.rig.twins import TABLE, Twins, settle_fault

PTX = [Target("ptx", 3, build=Setting(variant)) for variant in ("triton", "cuda")]


@pytest.fixture(params=params([REFERENCE, CPU, Target("fibers", 1, 4), FIBERS, *DEVICE[1:], *PTX]))
def rig(request):
    rig = Rig(request.param, repeats=request.param == FIBERS)
    yield rig
    rig.check_guards()


def rows_and_repeat(rig):
    """More rows than a block has lanes, and the same with the first in the last one's place too."""
    count = 260 if rig.target.build or rig.device.type != "cpu" else 18
    rows = random.Random(0).sample(range(count), count)
    return rows, [*rows[:-1], rows[0]]


def num_free(pool):
    return [ring.counters.diff().item() for ring in pool._core.state.rings]


@pytest.mark.parametrize(("verb", "bounds"), [("decode", [3]), ("extend", [2, 4])])
def test_a_row_that_would_grow_twice_is_reported_and_nothing_is_taken(rig, verb, bounds):
    rows, repeat = rows_and_repeat(rig)
    twins = Twins(rig, WindowPool, 3 * len(rows), 3 * len(rows), 2, table_shape=(len(rows), 4))
    twins.call("extend", TABLE, rows, [0] * len(rows), [2] * len(rows))
    table, columns = twins.table.clone(), [[bound] * len(rows) for bound in bounds]

    assert not any(twins.call(verb, TABLE, None, *columns, rows_device=torch.tensor(repeat)))
    assert twins.call("settle") == ("bad_copy", 0, verb)
    assert torch.equal(twins.table, table) and num_free(twins.pool) == [2 * len(rows)] * 2

    assert all(twins.call(verb, TABLE, None, *columns, rows_device=torch.tensor(rows[::-1])))
    assert twins.call("audit") is None


def test_a_servers_step_that_names_a_row_twice_still_frees(rig):
    pool, table = rig.pages(9, 2), rig.table()
    pool.extend(table, [0, 1, 2], [0] * 3, [2, 2, 4])
    pool.serve(table)
    lens = rig.tensor([2, 2])
    pool.stage_release(2, 0, 4)
    assert pool.advance(rig.tensor([1, 1]), [3, 3], lens, lens)[0].tolist() == [0, 0]
    assert (settle_fault(pool), num_free(pool)) == (("bad_copy", 0, "decode"), [7])
    assert pool.advance(rig.tensor([0, 1]), [3, 3], lens, lens)[0].tolist() == [10, 12]
    assert settle_fault(pool) is None


def test_a_row_named_twice_gets_neither_cached_prefix(rig):
    pool, table = rig.pages(9, 2), rig.table()
    cached = pool.alloc(4)
    addresses = pool.link.upload(array("q", [cached.data_ptr(), cached[2:].data_ptr()]).tobytes())
    pool.serve(table)
    copies = map(rig.tensor, ([1, 1], [2, 2], [3, 3]))
    pool.extend_rows((None, [2, 2], [3, 3]), *copies, prefixes=Prefixes(Index(addresses, 8 | 1), 4))
    assert (settle_fault(pool), table.any()) == (("bad_copy", 0, "extend"), False)


def test_a_state_verb_goes_by_its_host_rows_whatever_the_device_copy_says():
    pool = StatePool(9, 2, policy="lazy")
    assert pool.acquire([0, 1], rows_device=torch.tensor([1, 1]))
    assert (settle_fault(pool), pool.slots.tolist()) == (None, [[1, 2, -1], [3, 4, -1]])


def test_a_track_that_names_an_entry_twice_is_reported_and_changes_no_row(rig):
    rows, repeat = rows_and_repeat(rig)
    pool = rig.build(StagingStatePool, len(rows), rig.tensor([0] * len(rows), torch.int32))
    columns, empty = rig.tensor([1] * len(rows), torch.int32), [(k, row, 1) for k, row in enumerate(rows)]
    out, _ = pool.track(rig.tensor(repeat), columns, empty)
    assert settle_fault(pool) == ("bad_copy", 0, "track")
    assert (out.any(), pool.slots.any(), num_free(pool)) == (False, False, [len(rows)])


def test_a_row_may_come_once_for_each_of_its_entries(rig):
    pool = rig.build(StagingStatePool, 4, rig.tensor([0, 0], torch.int32))
    out, _ = pool.track(rig.tensor([1, 1]), rig.tensor([1, 2], torch.int32), [(0, 1, 1), (1, 1, 2)])
    assert (out.tolist(), settle_fault(pool)) == ([1, 2], None)


def test_a_bind_that_names_a_row_twice_grows_none(rig):
    bands = rig.build(ScratchBands, 8, 4, 2)
    bands.bind()
    table, decode = bands.table.clone(), Decode(bands.bands[0], bands.table, *map(bands.vector, ([2, 5, 2], [1] * 3)))
    assert bands.pool.bind(bands.ids[:0], (), bands.memory, decode=decode).tolist() == [0] * 3
    assert settle_fault(bands.pool) == ("bad_copy", 0, "bind") and torch.equal(bands.table, table)


def test_a_taller_table_than_the_last_is_checked_to_its_last_row():
    rig = Rig(CPU)
    pool = rig.build(PagePool, 9, 2)
    for height in (2, 3, 500):
        pool.decode(rig.table(height, 2), None, [1, 1], rows_device=torch.tensor([height - 1] * 2))
        assert settle_fault(pool) == ("bad_copy", 0, "decode")
    rig.check_guards()
