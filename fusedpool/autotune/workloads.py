"""Calls of a given size on scratch pools.

A size is in the launcher's own items of work, so that what is measured at a size is what a table applies at that size.
Every operation has a few forms, such as page sizes and orders of ids, since one table serves all pools on a device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fusedpool.kernels.layout import cdiv
from fusedpool.kernels.ops import WORDS_PER_ITEM
from fusedpool.pools.base import Pool
from fusedpool.pools.blocks import KVLayout, StateLayout
from fusedpool.pools.kv import MOST_FREED_IN_A_STEP
from fusedpool.pools.pages import PagePool
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.selfcheck import device_state
from fusedpool.pools.state import StatePool
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool
from fusedpool.profiles.timing import Call
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.device import Device
from fusedpool.runtime.markers import count_mismatches, fill_slots

Form = Callable[[Device, BackendChoice], "Workload"]
SetUp = Callable[[WindowPool, torch.Tensor], Call]  # takes an empty pool and request table, and gives the timed call

SIZES, QUICK_SIZES = (64, 512, 4096, 32_768, 262_144), (64, 1024, 16_384)
MAX_SIZE = 1 << 20
_MAX_ROWS = 4096  # of a decode batch
# (page size, scattered). A fresh pool gives consecutive ids, and one that has served for a while gives scattered ones.
_PAGE_FORMS = ((1, False), (1, True), (16, True))
_ROW_VERBS = ("commit", "donate", "release_states", "held")  # One block does the rows, so their work is always 1.
_TAKING_VERBS = ("acquire", "track")  # The same, plus the zeroing of a unified pool's blocks.
_MARKER_VERBS = ("fill_slots", "count_mismatches")


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[], Call]  # puts all state back, and gives the one call that is timed
    state: Callable[[], list[bytes]]  # all that the call may change

    def observe(self) -> list[bytes]:
        """What one call returns, and the state that it leaves."""
        call, was_on = self.prepare(), torch.are_deterministic_algorithms_enabled()
        # This has torch fill new tensors, whose memory would otherwise hold the last candidate's right answers.
        torch.use_deterministic_algorithms(True)
        try:
            result = call()
        finally:
            torch.use_deterministic_algorithms(was_on)
        results = result if isinstance(result, tuple) else (result,)
        return [_bytes(r) if isinstance(r, torch.Tensor) else repr(r).encode() for r in results] + self.state()


def sizes_for(operation: str, *, quick: bool) -> tuple[int, ...]:
    sizes = QUICK_SIZES if quick else SIZES
    if operation in _ROW_VERBS:
        return (1,)
    if operation in _TAKING_VERBS:
        return (1, *sizes[2:])
    largest = {"decode": _MAX_ROWS, "step": MOST_FREED_IN_A_STEP}.get(operation, MAX_SIZE)
    return tuple(size for size in sizes if size <= largest)


def forms_of(operation: str, size: int) -> list[Form]:
    if operation in ("bind", "unbind", "rebind"):
        return [partial(_bands, operation, size)]
    if operation in _MARKER_VERBS:
        return [partial(_markers, operation, size)]
    if operation == "sort_free":
        return [partial(_sorting, size)]
    if operation in _TAKING_VERBS and size > 1:
        return [partial(_zeroing, operation, size)]
    if operation in _ROW_VERBS + _TAKING_VERBS:
        return [partial(_states, operation, num_rows) for num_rows in (8, 256)]
    if operation == "step" and size > _MAX_ROWS:  # It frees long requests, which are this many pages at page size 1.
        return [partial(_long_rows, operation, size, 1, scattered) for scattered in (False, True)]
    build = _decode_batch if operation in ("decode", "step") else _long_rows
    return [partial(build, operation, size, page_size, scattered) for page_size, scattered in _PAGE_FORMS]


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _shuffled(count: int, device: Device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(count).permutation(count)).to(device.torch_device)


def _taken(slots: torch.Tensor | None) -> torch.Tensor:
    if slots is None:
        raise RuntimeError("a scratch pool refused what it was sized for")
    return slots


def _on_table(
    shape: tuple[int, int], page_size: int, scattered: bool, device: Device, backend: BackendChoice, set_up: SetUp
) -> Workload:
    """A window pool that can fill a request table of `shape`."""
    num_pages = shape[0] * (shape[1] // page_size + 2)
    pool = WindowPool(num_pages, num_pages, page_size, device=device, backend=backend)
    table = torch.zeros(shape, dtype=torch.int32, device=pool.device)
    page_ids = _shuffled(num_pages, device) + 1

    def prepare() -> Call:
        pool.clear()
        table.zero_()
        if scattered:
            for ring in pool._core.state.rings:
                ring.ids.copy_(page_ids)
        return set_up(pool, table)

    return Workload(prepare, lambda: [*device_state(pool), _bytes(table)])


def _long_rows(
    operation: str, size: int, page_size: int, scattered: bool, device: Device, backend: BackendChoice
) -> Workload:
    num_tokens = size
    if operation in ("release", "evict") or operation.endswith("_segments"):  # Their work is pages, and unmapping.
        num_tokens = max(size * WORDS_PER_ITEM // (WORDS_PER_ITEM + page_size), 1) * page_size
    num_rows = min(cdiv(num_tokens, 2048), 64)
    width = num_tokens // num_rows
    rows, zeros, ends = np.arange(num_rows), np.zeros(num_rows, np.int64), np.full(num_rows, width)
    order = _shuffled(num_rows * width, device)
    padding = torch.zeros(num_rows, dtype=torch.int64, device=device.torch_device)

    def set_up(pool: WindowPool, table: torch.Tensor) -> Call:
        if operation == "alloc":
            return partial(pool.alloc, num_rows * width)
        if operation == "extend":
            return partial(pool.extend, table, rows, zeros, ends)
        if operation == "append":
            return partial(pool.append, padding, zeros, ends)
        if operation == "step":  # The first row finishes, and the others leave their prompts behind the window.
            pool.extend(table, rows, zeros, ends - 1)
            finished, leaving = (rows[:1], zeros[:1], ends[:1] - 1), (rows[1:], zeros[1:], ends[1:] - 1)
            return partial(pool.step, table, rows[1:], ends[1:], release=finished, evict=leaving)
        slots = _taken(pool.extend(table, rows, zeros, ends))
        if operation in ("release", "evict"):
            return partial(getattr(pool, operation), table, rows, zeros, ends)
        if operation.endswith("_segments"):
            return partial(getattr(pool, operation), list(slots.view(num_rows, width)))
        if scattered:
            slots = slots[order]
        if operation == "remap":
            peers = pool.translate(slots)
            pool.mapping[:-1].zero_()
            return partial(pool.remap, slots, peers)
        return partial(getattr(pool, operation), slots)

    return _on_table((num_rows, width), page_size, scattered, device, backend, set_up)


def _decode_batch(
    operation: str, num_rows: int, page_size: int, scattered: bool, device: Device, backend: BackendChoice
) -> Workload:
    rows, zeros = np.arange(num_rows), np.zeros(num_rows, np.int64)
    lens = page_size + rows % page_size  # One row in `page_size` needs a fresh page.

    def set_up(pool: WindowPool, table: torch.Tensor) -> Call:
        pool.extend(table, rows, zeros, lens)
        if operation == "decode":
            return partial(pool.decode, table, rows, lens + 1)
        few = num_rows // 16 + 1
        finished = rows[:few], zeros[:few], lens[:few]
        leaving = rows[few : 2 * few], zeros[few : 2 * few], zeros[few : 2 * few] + page_size
        return partial(pool.step, table, rows[few:], lens[few:] + 1, release=finished, evict=leaving)

    return _on_table((num_rows, 2 * page_size + 1), page_size, scattered, device, backend, set_up)


def _state_call(operation: str, states: StatePool, rows: list[int]) -> Call:
    if operation != "acquire":
        states.acquire(rows)
    if operation == "commit":
        states.track(rows)
    return partial(getattr(states, operation.removesuffix("_states")), rows)


def _on_pool(pool: Pool, call_after_clear: Callable[[], Call]) -> Workload:
    def prepare() -> Call:
        pool.clear()
        return call_after_clear()

    return Workload(prepare, partial(device_state, pool))


def _states(operation: str, num_rows: int, device: Device, backend: BackendChoice) -> Workload:
    pool = StatePool(3 * num_rows, num_rows, policy="lazy", device=device, backend=backend)
    return _on_pool(pool, partial(_state_call, operation, pool, list(range(num_rows))))


def _sorting(size: int, device: Device, backend: BackendChoice) -> Workload:
    pool, freed = PagePool(size, 1, device=device, backend=backend, ordered=True), _shuffled(size, device)[::2] + 1

    def after_clear() -> Call:
        pool.alloc(size)
        pool.free(freed)
        return pool.sort_free

    return _on_pool(pool, after_clear)


def _zeroing(operation: str, size: int, device: Device, backend: BackendChoice) -> Workload:
    rows = [0, 1]
    taken = len(rows) * (2 if operation == "acquire" else 1)
    block_bytes = max(size // taken, 1) * WORDS_PER_ITEM * 8
    pool = UnifiedPool(
        block_bytes * (3 * len(rows) + 1),
        full=KVLayout(layers=1, heads=1, head_dim=block_bytes // 8, dtype=torch.float32),
        state=StateLayout(layers=1, parts={"ssm": ((block_bytes // 4,), torch.float32)}),
        max_requests=len(rows),
        policy="lazy",
        page_size=1,
        device=device,
        backend=backend,
    )

    def after_clear() -> Call:
        # Only a block that changes kind is zeroed, so every one serves as a page first.
        pool.pages.free_segments([_taken(pool.pages.alloc(pool.num_blocks))])
        pool.buffer.fill_(1)
        return _state_call(operation, pool.states, rows)

    return _on_pool(pool, after_clear)


def _bands(operation: str, size: int, device: Device, backend: BackendChoice) -> Workload:
    num_pages = {"bind": 16, "unbind": size // 2, "rebind": size * 2 // 3}[operation] or 1
    page_words = size * WORDS_PER_ITEM // (2 * num_pages) if operation == "bind" else 0  # A bind's work is zeroing.
    bands = ScratchBands(num_pages, 1, page_words, device, backend)

    def prepare() -> Call:
        bands.reset()
        if operation == "bind":
            return bands.bind
        slots = _taken(bands.bind())
        return partial(bands.unbind, slots.split(64)) if operation == "unbind" else partial(bands.rebind, num_pages)

    return Workload(prepare, lambda: [*device_state(bands.pool), *map(_bytes, bands.tensors())])


def _markers(operation: str, size: int, device: Device, backend: BackendChoice) -> Workload:
    num_buffers, line = 4, min(max(size // 16, 1), 256)
    count = max(size // (num_buffers * line), 1)
    memory = torch.zeros(num_buffers, 2 * count, line, dtype=torch.float16, device=device.torch_device)
    buffers, slots = list(memory), _shuffled(2 * count, device)[:count]
    function = fill_slots if operation == "fill_slots" else count_mismatches
    function([], slots, 7, backend=backend)  # Opens the back end now, as building a pool does.

    def prepare() -> Call:
        memory.zero_()
        memory[:, :, ::3].fill_(7)
        return partial(function, buffers, slots, 7, backend=backend)

    return Workload(prepare, lambda: [_bytes(memory)])
