"""Pools of each kind under random traffic. Each scenario takes a rig, a `Random` and the items that a block takes.

Batches are a little wider than a block, so that a lone block's loops go round and end on a ragged tile.
"""

from functools import partial

import torch

from fusedpool import PagePool, StatePool, WindowPool, count_mismatches, fill_slots
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.selfcheck import device_state
from fusedpool.pools.staged_slots import StagingStatePool
from tests.rig.ptx.traffic import Pages, States
from tests.rig.targets import REFERENCE, Rig, small_unified
from tests.rig.twins import TABLE, Twins, settle_fault


def _sound_then_faulty(twins, *traffics, before_each=lambda: None):
    for faulty in (False, True):
        for traffic in traffics:
            traffic.faulty = faulty
            before_each()
            traffic.round()
            assert bool(traffic.num_faults) == faulty
        assert faulty or twins.call("audit") is None


def pages(rig, rng, block, *, windowed, size, width, tiles=1.1):
    num_rows = int(tiles * block)
    capacity = num_rows * (width // size + 2) * 2 // 3
    pool = (WindowPool, capacity, capacity - 3) if windowed else (PagePool, capacity)
    twins = Twins(rig, *pool, size, table_shape=(num_rows, width), strided_table=not windowed)
    _sound_then_faulty(twins, Pages(twins, rng, num_rows))


def states(rig, rng, block, *, policy, tiles):
    num_rows = int(tiles * block)
    twins = Twins(rig, StatePool, 4 * num_rows, num_rows, policy=policy)
    _sound_then_faulty(twins, States(twins, rng, num_rows))


def unified(rig, rng, block, *, windowed, size, policy, num_rows):
    """Each kind gets blocks that the other has left dirty, and must zero them."""
    kinds = {"windowed": windowed, "max_requests": num_rows, "policy": policy}
    twins = Twins(rig, small_unified, 10 * num_rows, size, table_shape=(num_rows, 4 * size), **kinds)

    def soil():
        for pool in twins.pools:
            pool.buffer.fill_(7)

    traffics = Pages(twins, rng, num_rows, "pages"), States(twins, rng, num_rows, "states")
    _sound_then_faulty(twins, *traffics, before_each=soil)


def repeated_rows(rig, rng, block):
    """Each verb with work for every row, and a device copy that names one twice: in one tile, or in two."""
    rows = list(range(count := block + 9))
    page_calls = {"decode": [5], "extend": [4, 6], "evict": [0, 2], "release": [0, 4]}

    def with_a_repeat():
        copy, (kept, lost) = torch.tensor(rows), rng.choice([rng.sample(rows, 2), (rng.randrange(9), count - 1)])
        copy[lost] = kept
        return copy

    def refuse(twins, verb, *args):
        result = twins.call(verb, *args, rows_device=with_a_repeat())
        slots = [slot for slot in result if slot > 0] if isinstance(result, list) else []
        assert len(slots) == len(set(slots)), verb
        assert twins.call("settle")[0] in ("bad_copy", "double_free"), verb

    for verb, bounds in page_calls.items():
        twins = Twins(rig, WindowPool, 3 * count, 3 * count, 2, table_shape=(count, 6))
        twins.call("extend", TABLE, rows, [0] * count, [4] * count)
        refuse(twins, verb, TABLE, rows, *([bound] * count for bound in bounds))
    states = rig.build(StagingStatePool, count, rig.tensor([0] * count, torch.int32))
    columns, empty = rig.tensor([1] * count, torch.int32), [(row, row, 1) for row in rows]
    slots, _ = states.track(rig.place(with_a_repeat()), columns, empty)
    assert (slots.any(), settle_fault(states)) == (False, ("bad_copy", 0, "track"))


def long_frees(rig, rng, block):
    """Frees of several of the widest tiles, in which a page comes again both soon and tiles later."""
    count = 2100
    twins = Twins(rig, WindowPool, count + 9, count, 1)
    for verb in ("free_window", "free", "free_segments"):
        if verb != "free":
            slots = twins.call("alloc", count)
        named = rng.sample(slots + rng.sample(slots, 200), count + 200)
        twins.call(verb, torch.tensor(named) if verb != "free_segments" else torch.tensor(named).split(1500))
        assert bool(twins.call("audit")) == (verb == "free_segments")


def ordered(rig, rng, block):
    """Sorts of rings that are full, empty and ragged, and whose free part wraps round."""
    capacity = 4 * block + 9
    twins = Twins(rig, WindowPool, capacity, capacity - 7, 1, ordered=True)
    twins.call("sort_free")
    held = twins.call("alloc", capacity - 7)
    for share in (2, 3):
        twins.call("sort_free")
        rng.shuffle(held)
        freed, held = held[: capacity // share], held[capacity // share :]
        twins.call("free", torch.tensor(freed))
        twins.call("sort_free")
        held += twins.call("alloc", len(freed) - 3)
    assert twins.call("audit") is None


def bands(rig, rng, block):
    def results(scratch):
        yield from scratch.exercise()
        scratch.reset()
        scratch.bind()
        yield "unbind, a run for each page", [*scratch.unbind(scratch.table[:, 0].split(1)), *scratch.tensors()]

    # Many pages with nothing to zero; a few small ones; and pages that take several blocks to zero.
    for shape in (2 * block + 20, 3, 0), (9, 3, 5), (4, 1, 17 * block):
        both = [each.build(ScratchBands, *shape) for each in (rig, Rig(REFERENCE))]
        for (operation, found), (_, expected) in zip(*map(results, both), strict=True):
            assert all(map(torch.equal, found, expected)), operation
            assert device_state(both[0].pool) == device_state(both[1].pool), operation
            assert settle_fault(both[0].pool) == settle_fault(both[1].pool), operation


def markers(rig, rng, block):
    """Strided buffers of four widths at once with one marker, and then one of them with a marker for each slot."""
    dtypes = torch.uint8, torch.bfloat16, torch.float32, torch.int64
    for k, (count, shape) in enumerate([(3, (2,)), (30, (2, 9)), (4, (block + 44,)), (9, (3, 1))]):
        dim, slots = rng.randrange(2), torch.tensor([*rng.sample(range(40), count), -1, 41])
        theirs = [torch.zeros(40, *shape, 2, dtype=dtype).movedim(0, dim).contiguous() for dtype in dtypes]
        ours = [rig.place(buffer) for buffer in theirs]
        for which, marker in (slice(None), 3), (slice(k, k + 1), slots.roll(1).abs().to(dtypes[k])):
            for verb, chosen in (fill_slots, slots), (count_mismatches, slots + 1):
                found = verb([b[..., 0] for b in ours[which]], chosen, marker, dim, backend=rig.backend)
                expected = verb([b[..., 0] for b in theirs[which]], chosen, marker, dim, backend="reference")
                assert found == expected and all(map(torch.equal, ours, theirs)), verb.__name__


SCENARIOS = {
    "window-16": partial(pages, windowed=True, size=16, width=48),
    "window-1": partial(pages, windowed=True, size=1, width=10),
    "long-rows": partial(pages, windowed=True, size=2, width=1200, tiles=0.04),
    "page-3": partial(pages, windowed=False, size=3, width=12, tiles=2.2),
    "lazy": partial(states, policy="lazy", tiles=2.3),
    "eager": partial(states, policy="eager", tiles=0.8),
    "unified-window": partial(unified, windowed=True, size=4, policy="lazy", num_rows=100),
    "unified-large": partial(unified, windowed=False, size=272, policy="eager", num_rows=6),
    "repeated-rows": repeated_rows,
    "long-frees": long_frees,
    "ordered": ordered,
    "bands": bands,
    "markers": markers,
}
