"""Runs every kernel of a back end on scratch pools beside the reference, and reports the first difference."""

import random
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

from fusedpool.kernels import layout
from fusedpool.kernels.ops import OPERATIONS, Index, Prefixes
from fusedpool.pools.bands import BAND_OPERATIONS
from fusedpool.pools.base import DeviceChoice, Pool
from fusedpool.pools.blocks import KVLayout, StateLayout
from fusedpool.pools.entries import STATE_OPERATIONS
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.kv import PAGE_OPERATIONS
from fusedpool.pools.pages import PagePool
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.staged_slots import StagingStatePool
from fusedpool.pools.state import StatePool
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WINDOW_OPERATIONS, WindowPool
from fusedpool.runtime import backends
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.device import open_device
from fusedpool.runtime.markers import MARKER_OPERATIONS, count_mismatches, fill_slots

Observation = tuple[Any, ...]  # an operation, all that it left, and then the tensors that held its results
Exercise = Callable[[DeviceChoice, BackendChoice, int], Iterator[Observation]]  # The last is a number of rows.
_PAGE, _STALE = 8, 113
_GPU_ROWS, _CPU_ROWS = 700, 12  # The first is enough to take the spread path; the second suits Triton's interpreter.


def check_backend(
    device: DeviceChoice = "cpu", backend: BackendChoice = "auto", *, only: Collection[str] = OPERATIONS
) -> str | None:
    """None if `backend` on `device` equals the reference in every result and all state; else where it first differs.

    Given `only` the operations of some pools, it compiles no others.
    """
    num_rows = _CPU_ROWS if open_device(device).torch_device.type == "cpu" else _GPU_ROWS
    results: list[torch.Tensor] = []
    try:
        for exercise in _exercises(set(only)):
            runs = exercise(device, backend, num_rows), exercise("cpu", "reference", num_rows)
            for (operation, found, *ours), (_, expected, *theirs) in zip(*runs, strict=True):
                results += [result for result in (*ours, *theirs) if result is not None]
                if found != expected:
                    return f"{operation} differs from the reference"
        return None
    finally:
        # torch reuses this memory, where right answers would let the next check pass a kernel that writes nothing.
        for result in results:
            result.fill_(_STALE)


backends.start_up_check = check_backend


def device_state(pool: Pool) -> list[bytes]:
    """All that lasts on the device between calls."""
    state = pool._core.state
    tensors = [
        state.control[: layout.word_of(layout.Control.start)],
        *(tensor for ring in state.rings for tensor in (ring.ids, ring.status)),
    ]
    tensors += [tensor for tensor in (state.mapping, state.memory, state.entries) if tensor is not None]
    # The alarms come last: only a wait for the device makes them final.
    return [tensor.cpu().numpy().tobytes() for tensor in (*tensors, state.alarms)]


def _exercises(wanted: set[str]) -> list[Exercise]:
    """One for each kind of pool whose operations are all wanted, or every one if that would leave some unchecked."""
    windowed, paged = wanted >= set(WINDOW_OPERATIONS), wanted >= set(PAGE_OPERATIONS)
    kinds: list[tuple[Collection[str], Exercise]] = [
        (WINDOW_OPERATIONS if windowed else PAGE_OPERATIONS, partial(_static, windowed)),
        (STATE_OPERATIONS, partial(_unified, windowed) if paged else _states_alone),
        (MARKER_OPERATIONS, _marking),
        ((*PAGE_OPERATIONS, "sort_free"), _sorting),
        (BAND_OPERATIONS, _binding),
    ]
    kinds = [(operations, exercise) for operations, exercise in kinds if wanted.issuperset(operations)]
    if wanted.difference(*(operations for operations, _ in kinds)) and wanted != set(OPERATIONS):
        return _exercises(set(OPERATIONS))
    return [exercise for _, exercise in kinds]


def _static(windowed: bool, device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    pool: PagePool | WindowPool
    if windowed:
        pool = WindowPool(8 * num_rows, 8 * num_rows - 1, _PAGE, device=device, backend=backend)
    else:
        pool = PagePool(8 * num_rows, _PAGE, device=device, backend=backend)
    yield from _pages(pool, pool, num_rows)


def _unified(windowed: bool, device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    kv = KVLayout(layers=1, heads=1, head_dim=4, dtype=torch.float32)
    state = StateLayout(layers=1, parts={"ssm": ((8 * _PAGE,), torch.float32)})
    pool = UnifiedPool(
        15 * num_rows * 32 * _PAGE, full=kv, window=kv if windowed else None, state=state, max_requests=num_rows,
        policy="lazy", device=device, backend=backend,
    )  # fmt: skip
    pool.buffer.fill_(1)
    yield from _states(pool, pool.states, num_rows)
    # Send the ring round, so that pages come to lie on blocks that states have used.
    if (spare := pool.states.alloc(pool.num_blocks - 2 * num_rows)) is not None:
        pool.states.free(spare)
    yield from _pages(pool, pool.pages, num_rows)
    yield from _served_states(device, backend, num_rows)


def _states_alone(device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    pool = StatePool(8 * num_rows, num_rows, policy="lazy", device=device, backend=backend)
    yield from _states(pool, pool, num_rows)
    yield from _served_states(device, backend, num_rows)


def _marking(device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    place = open_device(device).torch_device
    buffer = torch.ones(2, 3 * num_rows, 9 * _PAGE, device=place)[:, :, _PAGE:]  # with gaps, as a unified pool's views
    slots = torch.arange(-1, 3 * num_rows + 1, device=place)  # The first and the last lie outside it.
    fill_slots(buffer, slots[::3], 2.5, dim=1, backend=backend)
    yield "fill_slots", buffer.cpu().numpy().tobytes()
    yield "count_mismatches", count_mismatches(buffer, slots, 2.5, dim=1, backend=backend).item()


def _binding(device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    bands = ScratchBands(4 * num_rows, 3, 5, device, backend)
    yield from (_seen(operation, bands.pool, *results) for operation, results in bands.exercise())
    bands.pool.zeroer(bands.memory.fill_(1).view(-1, 5))(bands.ids)
    yield _seen("fill_slots", bands.pool, bands.memory)


def _sorting(device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    pool = PagePool(8 * num_rows, 1, device=device, backend=backend, ordered=True)
    slots = pool.alloc(7 * num_rows)
    assert slots is not None
    pool.free(slots[::3].flip(0))
    pool.sort_free()
    yield _seen("sort_free", pool)


def _seen(operation: str, pool: Pool, *results: torch.Tensor | None) -> Observation:
    values = [None if result is None else result.tolist() for result in results]
    return operation, (device_state(pool), values), *results


def _pages(whole: Pool, pool: PagePool | WindowPool, num_rows: int) -> Iterator[Observation]:
    rng = random.Random(0)
    table = torch.zeros(num_rows, 5 * _PAGE, dtype=torch.int32, device=pool.device)
    rows, zeros = rng.sample(range(num_rows), num_rows), [0] * num_rows
    lens = [rng.randrange(_PAGE, 4 * _PAGE) for _ in rows]
    spare = pool.alloc(num_rows * _PAGE)
    assert spare is not None
    yield _seen("alloc", whole, spare)
    yield _seen("extend", whole, pool.extend(table, rows, zeros, lens), table)
    yield _seen("decode", whole, pool.decode(table, rows, [n + 1 for n in lens]), table)
    pool.serve(table)
    if isinstance(pool, WindowPool):
        pool.evict(table, rows[::2], zeros[::2], [_PAGE] * len(rows[::2]))
        yield _seen("evict", whole)
        yield _seen("translate", whole, pool.translate(table))
        pool.stage_evictions([(rows[3], 0, _PAGE)])
    for row, length in zip(rows[:2], lens, strict=False):
        pool.stage_release(row, 0, length + 1)
    running, old = torch.tensor([rows[2:], [n + 1 for n in lens[2:]]], device=pool.device)
    yield _seen("step", whole, *pool.advance(running, [n + 2 for n in lens[2:]], old, old.int()) or ())
    addresses = torch.tensor([spare.data_ptr(), 0], device=pool.device)
    prefixes = Prefixes(Index(addresses.data_ptr(), 8 | 1), 2 * _PAGE)
    pool.extend_rows((rows[:2], [2 * _PAGE, 0], [2 * _PAGE + 1, 0]), prefixes=prefixes)
    yield _seen("extend, behind a cached prefix", whole, table)
    pool.release(table, rows[:1], [2 * _PAGE], [2 * _PAGE + 1])
    pool.release(table, rows[2:], zeros[2:], [n + 2 for n in lens[2:]])
    yield _seen("release", whole)
    yield _seen("append", whole, pool.append(spare[2::_PAGE], [3] * num_rows, [_PAGE + 1] * num_rows))
    if isinstance(pool, WindowPool):
        pool.free_window(spare[: 2 * _PAGE].flip(0))
        yield _seen("free_window", whole)
        pool.evict_segments([spare[3 * _PAGE : 4 * _PAGE + 1].int(), spare[6 * _PAGE :]])
        yield _seen("evict_segments", whole)
        peers = pool.window.alloc(_PAGE)
        pool.remap(spare[:_PAGE], spare[:_PAGE] * 0 if peers is None else peers)
        yield _seen("remap", whole)
    pool.free_segments([spare[: _PAGE + 1], spare[2 * _PAGE : 3 * _PAGE].int()])
    yield _seen("free_segments", whole)
    pool.free(spare.flip(0))  # Its last pages are free already.
    yield _seen("free", whole)
    try:
        pool.settle()
    except PoolFault as fault:
        yield "the fault record", fault.args
    else:
        yield "the fault record", None


def _states(pool: Pool, states: StatePool, num_rows: int) -> Iterator[Observation]:
    rows = list(reversed(range(num_rows)))
    states.acquire(rows)
    yield _seen("acquire", pool)
    yield _seen("track", pool, states.track(rows[::2]))
    states.commit(rows[::4])
    yield _seen("commit", pool)
    donated = states.donate(rows[::3])
    yield _seen("donate", pool, donated)
    yield _seen("held", pool, states.held(rows[1:]))
    states.release(rows)
    yield _seen("release_states", pool)
    states.free(donated)
    yield _seen("free", pool)
    spare = states.alloc(num_rows)
    assert spare is not None
    yield _seen("alloc", pool, spare)
    states.free(spare, counted=True)
    yield _seen("free_segments", pool)


def _served_states(device: DeviceChoice, backend: BackendChoice, num_rows: int) -> Iterator[Observation]:
    """Under a server, the kernels also write its copy of the working slots, and leave 0 in an empty entry."""
    working = open_device(device).empty(num_rows, dtype=torch.int32).zero_()
    pool = StagingStatePool(4 * num_rows, working, device=device, backend=backend)
    refs = pool.stage_fill([(row, column) for row in range(num_rows) for column in (0, 1 + row % 2)])
    pool.acquire_staged()
    yield _seen("acquire, for a server", pool, refs[0].ids[: len(refs)], working)
    for k, ref in enumerate(refs):
        pool.stage_free(ref) if k % 3 else pool.stage_donation(ref)
    pool.apply_staged()
    yield _seen("commit or donate, for a server", pool)
