"""The start-up check: runs kernels on scratch pools beside the reference, and reports the first difference.

The public pools call it when their tuned table is out of date. So its own pools are built on the classes below those.
"""

import random
from array import array
from collections.abc import Collection, Iterator
from typing import Any

import torch

from fusedpool.kernels import layout, ops
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.ops import OPERATIONS, Index, Prefixes
from fusedpool.pools.bands import BAND_OPERATIONS
from fusedpool.pools.base import Core, DeviceChoice, Pool
from fusedpool.pools.entries import STATE_OPERATIONS, EntryPool
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.kv import PAGE_OPERATIONS, WINDOW_OPERATIONS
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.staged_pages import StagingPool
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.device import open_device
from fusedpool.runtime.markers import MARKER_OPERATIONS, check_markers

Observation = tuple[Any, ...]  # an operation, all that it left, and then the tensors that held its results
_PAGE, _STALE = 8, 113
_GPU_ROWS, _CPU_ROWS = 700, 12  # The first is enough to take the spread path; the second suits Triton's interpreter.
_SORTED_OPERATIONS = (*PAGE_OPERATIONS, "sort_free")
_KINDS = PAGE_OPERATIONS, WINDOW_OPERATIONS, _SORTED_OPERATIONS, STATE_OPERATIONS, BAND_OPERATIONS, MARKER_OPERATIONS


def check_backend(
    device: DeviceChoice = "cpu", backend: BackendChoice = "auto", *, only: Collection[str] = OPERATIONS
) -> str | None:
    """None if `backend` on `device` equals the reference in every result and all state; else where it first differs.

    Given `only` the operations of some pools, it compiles no others.
    """
    kinds = [operations for operations in _KINDS if set(operations).issubset(only)]
    if set(only).difference(*kinds):  # They make no whole pool.
        kinds = list(_KINDS)
    if MARKER_OPERATIONS in kinds and (difference := check_markers(open_device(device), backend)):
        return difference
    num_rows = _CPU_ROWS if open_device(device).torch_device.type == "cpu" else _GPU_ROWS
    runs = _observe(kinds, device, backend, num_rows), _observe(kinds, "cpu", "reference", num_rows)
    results: list[torch.Tensor] = []
    try:
        for (operation, found, *ours), (_, expected, *theirs) in zip(*runs, strict=True):
            results += [result for result in (*ours, *theirs) if result is not None]
            if found != expected:
                return f"{operation} differs from the reference"
        return None
    finally:
        # torch reuses this memory, where right answers would let the next check pass a kernel that writes nothing.
        for result in results:
            result.fill_(_STALE)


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


def _seen(operation: str, pool: Pool, *results: torch.Tensor | None) -> Observation:
    values = [None if result is None else result.tolist() for result in results]
    return operation, (device_state(pool), values), *results


def _observe(
    kinds: Collection[tuple[str, ...]], device: DeviceChoice, backend: BackendChoice, num_rows: int
) -> Iterator[Observation]:
    windowed = WINDOW_OPERATIONS in kinds
    pages = (WINDOW_OPERATIONS if windowed else PAGE_OPERATIONS) if PAGE_OPERATIONS in kinds else ()

    def core(sizes: dict[str, int], operations: Collection[str], **options: Any) -> Core:
        mapped_slots = (max(sizes.values()) + 1) * _PAGE if "remap" in operations else 0
        return Core(sizes, operations, device, backend, check_backend, mapped_slots=mapped_slots, **options)

    if pages:
        sizes = {"full": 8 * num_rows, "window": 8 * num_rows - 1} if windowed else {"full": 8 * num_rows}
        yield from _Pages(core(sizes, pages)).exercise(num_rows)
    if STATE_OPERATIONS in kinds:  # as in a unified pool, whose kernels also zero blocks
        unified = core({"unified": 14 * num_rows}, {*pages, *STATE_OPERATIONS}, block_bytes=32 * _PAGE)
        assert unified.state.memory is not None
        unified.state.memory.fill_(1)
        working = unified.state.allocate(num_rows, torch.int32).zero_()
        yield from _States(unified, num_rows, working).exercise()
        if pages:
            yield from _Pages(unified).exercise(num_rows)
    if _SORTED_OPERATIONS in kinds:
        yield _Pages(core({"full": 8 * num_rows}, PAGE_OPERATIONS, ordered=True)).sort(7 * num_rows)
    if BAND_OPERATIONS in kinds:
        bands = ScratchBands(4 * num_rows, 3, 5, device, backend, check_backend)
        yield from (_seen(operation, bands.pool, *results) for operation, results in bands.exercise())
        bands.pool.zeroer(bands.memory.fill_(1).view(-1, 5))(bands.ids)
        yield _seen("fill_slots", bands.pool, bands.memory)


class _Pages(StagingPool):
    def __init__(self, core: Core) -> None:
        rings, mapped = core.state.rings, core.state.mapping is not None
        super().__init__(
            core, core.state.view(_PAGE, rings[0], Kind.FULL, rings[-1] if mapped else None, mapped=mapped)
        )

    def sort(self, num_pages: int) -> Observation:
        slots = self.alloc(num_pages * _PAGE)
        assert slots is not None
        self.free(slots[:: 3 * _PAGE].flip(0))
        self.sort_free()
        return _seen("sort_free", self)

    def exercise(self, num_rows: int) -> Iterator[Observation]:
        rng = random.Random(0)
        table = torch.zeros(num_rows, 5 * _PAGE, dtype=torch.int32, device=self.device)
        rows, zeros = rng.sample(range(num_rows), num_rows), [0] * num_rows
        lens = [rng.randrange(_PAGE, 4 * _PAGE) for _ in rows]
        spare = self.alloc(num_rows * _PAGE)
        assert spare is not None
        yield _seen("alloc", self, spare)
        yield _seen("extend", self, self.extend(table, rows, zeros, lens), table)
        yield _seen("decode", self, self.decode(table, rows, [n + 1 for n in lens]), table)
        self.serve(table)
        if self._windowed:
            self._evict(table, rows[::2], zeros[::2], [_PAGE] * len(rows[::2]))
            yield _seen("evict", self)
            yield _seen("translate", self, self._peers_of(table))
            self.stage_evictions([(rows[3], 0, _PAGE)])
        for row, length in zip(rows[:2], lens, strict=False):
            self.stage_release(row, 0, length + 1)
        running, old = torch.tensor([rows[2:], [n + 1 for n in lens[2:]]], device=self.device)
        yield _seen("step", self, *self.advance(running, [n + 2 for n in lens[2:]], old, old.int()) or ())
        addresses = torch.tensor([spare.data_ptr(), 0], device=self.device)
        prefixes = Prefixes(Index(addresses.data_ptr(), 8 | 1), 2 * _PAGE)
        self.extend_rows((rows[:2], [2 * _PAGE, 0], [2 * _PAGE + 1, 0]), prefixes=prefixes)
        yield _seen("extend, behind a cached prefix", self, table)
        self.release(table, rows[:1], [2 * _PAGE], [2 * _PAGE + 1])
        self.release(table, rows[2:], zeros[2:], [n + 2 for n in lens[2:]])
        yield _seen("release", self)
        yield _seen("append", self, self.append(spare[2::_PAGE], [3] * num_rows, [_PAGE + 1] * num_rows))
        if self._windowed:
            self._free_slots(ops.free_window, spare[: 2 * _PAGE].flip(0))
            yield _seen("free_window", self)
            self._free_runs(ops.evict_segments, [spare[3 * _PAGE : 4 * _PAGE + 1].int(), spare[6 * _PAGE :]])
            yield _seen("evict_segments", self)
            moved = spare[5 * _PAGE : 6 * _PAGE]  # Its peer goes to the first page.
            self._remap(torch.cat([spare[:_PAGE], moved]), torch.cat([self._peers_of(moved), moved * 0]))
            yield _seen("remap", self)
        self.free_segments([spare[: _PAGE + 1], spare[2 * _PAGE : 3 * _PAGE].int()])
        yield _seen("free_segments", self)
        self.free(spare.flip(0))  # Its last pages are free already.
        yield _seen("free", self)
        try:
            self.settle()
        except PoolFault as fault:
            yield "the fault record", fault.args
        else:
            yield "the fault record", None


class _States(EntryPool):
    def exercise(self) -> Iterator[Observation]:
        rows = range(self.max_requests - 1, -1, -1)
        yield self._on(ops.acquire, rows, (0, 1), 2 * len(rows))
        yield self._on(ops.track, rows[::2], (1, 2), len(rows[::2]))
        yield self._on(ops.commit, rows[::4], (1,))
        _, _, donated, _ = seen = self._on(ops.donate, rows[::3], (1,))
        yield seen
        yield self._on(ops.held, rows[1:], (0, 1, 2))
        yield self._on(ops.release_states, rows, (0, 1, 2))
        self.free(donated)
        yield _seen("free", self)
        # Send the ring round, so that pages come to lie on blocks that states have used.
        spare = self.alloc(self.num_slots - 2 * len(rows))
        assert spare is not None
        yield _seen("alloc", self, spare)
        self.free(spare, counted=True)
        yield _seen("free_segments", self)

    def _on(self, op: ops.Operation, rows: range, columns: tuple[int, ...], *num_taken: int) -> Observation:
        pairs = array("i", [word for row in rows for column in columns for word in (row, column)])
        out = self._empty(len(pairs) // 2).fill_(_STALE)
        outs = (out.data_ptr(),) if "out" in op.parameters else ()
        self._launch_on(op, pairs.tobytes(), *num_taken, *outs)
        return _seen(op.name, self, out, self._working.clone() if self._working is not None else None)
