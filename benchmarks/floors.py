"""How far each CPU kernel is from a plain copy of the bytes that it must touch, on large calls with contiguous ids."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedpool.bench.harness import Harness, Spread
from fusedpool.cli._bench_output import gain_cell, pair_cell
from fusedpool.pools.pages import PagePool
from fusedpool.pools.scratch_bands import ScratchBands
from fusedpool.pools.state import StatePool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.backends import load_kernel
from fusedpool.runtime.device import Device, Kernel
from fusedpool.runtime.launcher import Launcher
from fusedpool.runtime.markers import count_mismatches, fill_slots
from fusedpool.tuning.settings import Setting, default_buckets

TARGET = 4  # times a copy
ROUNDS = 20
NUM_ROWS, ROW_TOKENS = 256, 1024
NUM_TOKENS = NUM_ROWS * ROW_TOKENS
PER_ROW_ROWS = 4096  # for the kernels that do one item a row
CACHE_LINE = 64

# What a script yields straight after each call: the kernel that it launched, and the bytes that it had to touch.
Script = Iterator[tuple[str, int]]


class _Call(NamedTuple):
    operation: str
    setting: str
    num_bytes: int


@dataclass(frozen=True, kw_only=True)
class Floor:
    operation: str
    setting: str
    num_bytes: int
    kernel_us: Spread
    copy_us: Spread
    times_copy: Spread
    verdict: str | None


def _touched() -> Device:
    """A device whose fresh tensors have been written once, like the copy's target, so no kernel pays a page fault."""
    device = Device(torch.device("cpu"))
    device.empty = lambda count, dtype=torch.int64: torch.zeros(count, dtype=dtype)
    return device


class _Stopwatch:
    """A back end choice that notes how long the last kernel itself took."""

    def __init__(self) -> None:
        self.last_ns = 0

    def __call__(self, device: Device, operations: Iterable[str]) -> Launcher:
        return Launcher("cpu", device, {op: default_buckets("cpu", op) for op in operations}, self._load)

    def _load(self, device: Device, operation: str, setting: Setting) -> Kernel:
        launch = load_kernel(device, operation, setting)

        def timed(blocks: int, args: tuple[Any, ...]) -> None:
            began = perf_counter_ns()
            launch(blocks, args)
            self.last_ns = perf_counter_ns() - began

        return timed


def _pages(pool: PagePool | WindowPool, table: torch.Tensor) -> Script:
    size, windowed = pool.page_size, isinstance(pool, WindowPool)
    num_pages = NUM_TOKENS // size
    ring = 8 * num_pages  # a ring entry and a status for each page
    own = 2 * ring + 8 * NUM_TOKENS if windowed else ring  # with the window's ring and the mapping
    table_heads, slot_heads = (num_pages * min(width * size, CACHE_LINE) for width in (4, 8))
    rows, zeros, ends = np.arange(NUM_ROWS), np.zeros(NUM_ROWS, int), np.full(NUM_ROWS, ROW_TOKENS)

    slots = pool.alloc(NUM_TOKENS)
    assert slots is not None
    yield "alloc", 8 * NUM_TOKENS + own
    if isinstance(pool, WindowPool):
        peers = pool.translate(slots)
        yield "translate", 24 * NUM_TOKENS
        pool.remap(slots, peers)
        yield "remap", 24 * NUM_TOKENS + ring
    pool.free(slots)
    yield "free", 8 * NUM_TOKENS + own
    slots = pool.append(torch.zeros(NUM_ROWS, dtype=torch.int64), zeros, ends)
    assert slots is not None
    yield "append", 8 * NUM_TOKENS + own
    pool.free_segments([slots])
    yield "free_segments", slot_heads + own
    pool.extend(table, rows, zeros, ends)
    yield "extend", 12 * NUM_TOKENS + own
    pool.release(table, rows, zeros, ends)
    yield "release", table_heads + own
    if isinstance(pool, WindowPool):
        pool.extend(table, rows, zeros, ends)
        pool.evict(table, rows, zeros, ends)
        yield "evict", table_heads + own - ring // 2
        pool.release(table, rows, zeros, ends)
        slots = pool.alloc(NUM_TOKENS)
        assert slots is not None
        pool.free_window(slots)
        yield "free_window", 8 * NUM_TOKENS + own - ring // 2
        pool.free(slots)
        slots = pool.alloc(NUM_TOKENS)
        assert slots is not None
        pool.evict_segments([slots])
        yield "evict_segments", slot_heads + own - ring // 2
        pool.free(slots)


def _sorting(pool: PagePool) -> Script:
    pool.sort_free()
    yield "sort_free", 8 * pool.num_pages  # a status and a ring entry for each page


def _markers(buffers: list[torch.Tensor], watch: _Stopwatch) -> Script:
    slots, num_bytes = torch.arange(len(buffers[0])), sum(buffer.nbytes for buffer in buffers)
    fill_slots(buffers, slots, 1, backend=watch)
    yield "fill_slots", num_bytes
    count_mismatches(buffers, slots, 1, backend=watch)
    yield "count_mismatches", num_bytes


def _rows(pool: PagePool, table: torch.Tensor, states: StatePool) -> Script:
    rows, zeros, ones = np.arange(PER_ROW_ROWS), np.zeros(PER_ROW_ROWS, int), np.ones(PER_ROW_ROWS, int)
    decoding = PER_ROW_ROWS * (CACHE_LINE + 24)  # a line of the table; the arguments, the result, ring and status
    pool.decode(table, rows, ones)
    yield "decode", decoding
    pool.step(table, rows, ones, release=(rows, zeros, ones))
    yield "step", decoding + PER_ROW_ROWS * 20
    pool.release(table, rows, zeros, ones)
    # An entry is 16 bytes with its row and column. A slot that is taken or freed is 8, and so is a result.
    for name, verb, row_bytes in [
        ("acquire", states.acquire, 2 * 32),
        ("track", states.track, 32),
        ("commit", states.commit, 24),
        ("held", states.held, 3 * 16),
        ("donate", states.donate, 28),
        ("release_states", states.release, 24),
    ]:
        verb(rows)
        yield name, PER_ROW_ROWS * row_bytes
    states.clear()


def _bands(bands: ScratchBands) -> Script:
    count = bands.num_pages
    bands.reset()
    slots = bands.bind()
    assert slots is not None
    yield "bind", bands.memory.nbytes + count * (CACHE_LINE + 64)
    bands.rebind(count)
    yield "rebind", count * 32
    bands.unbind([slots])
    yield "unbind", 2 * count * 44  # a slot, a claim, both tables and both lists


def _scripts(watch: _Stopwatch) -> Iterator[tuple[str, Callable[[], Script]]]:
    table = torch.zeros(NUM_ROWS, ROW_TOKENS, dtype=torch.int32)
    for size in (1, 64):
        num_pages = NUM_TOKENS // size
        plain = PagePool(num_pages, size, device=_touched(), backend=watch)
        windowed = WindowPool(num_pages, num_pages, size, device=_touched(), backend=watch)
        yield f"page {size}", partial(_pages, plain, table)
        yield f"page {size} window", partial(_pages, windowed, table)
    yield "page 1 ordered", partial(_sorting, PagePool(NUM_TOKENS, 1, backend=watch, ordered=True))
    buffers = [torch.zeros(256, 1024, dtype=torch.float16) for _ in range(8)]
    yield "2 kB rows", lambda: _markers(buffers, watch)
    narrow = torch.zeros(PER_ROW_ROWS, 48, dtype=torch.int32)
    pool = PagePool(PER_ROW_ROWS, 16, backend=watch)
    states = StatePool(3 * PER_ROW_ROWS, PER_ROW_ROWS, policy="lazy", backend=watch)
    yield f"{PER_ROW_ROWS:,} rows", lambda: _rows(pool, narrow, states)
    yield f"{PER_ROW_ROWS:,} pages of 2 kB", partial(_bands, ScratchBands(PER_ROW_ROWS, 16, 256, _touched(), watch))


def measure(rounds: int, harness: Harness) -> list[Floor]:
    watch, floors = _Stopwatch(), []
    scripts = list(_scripts(watch))
    runs = harness.repeat(lambda first: _time_scripts(scripts, watch, rounds))
    for call in runs[0]:
        times = [run[call] for run in runs]
        floors.append(
            Floor(
                **call._asdict(),
                kernel_us=Spread.of(kernel for kernel, _ in times),
                copy_us=Spread.of(copy for _, copy in times),
                times_copy=Spread.of(kernel / copy for kernel, copy in times),
                verdict=harness.judge(Spread.of(copy / kernel for kernel, copy in times), 1 / TARGET),
            )
        )
    return floors


def table(floors: list[Floor]) -> Iterator[list[str]]:
    yield ["", "kB", "copy/kernel us", "times a copy", f"within {TARGET}x"]
    for row in floors:
        times = pair_cell(row.copy_us, row.kernel_us), gain_cell(row.times_copy)
        yield [f"{row.operation}, {row.setting}", f"{row.num_bytes / 1e3:,.0f}", *times, str(row.verdict)]


def _time_scripts(
    scripts: Iterable[tuple[str, Callable[[], Script]]], watch: _Stopwatch, rounds: int
) -> dict[_Call, tuple[float, float]]:
    """The median microseconds of each kernel, and of its copy. A first round warms the caches, and is left out."""
    samples: dict[_Call, list[int]] = defaultdict(list)
    for setting, script in scripts:
        for _ in range(1 + rounds):
            for operation, num_bytes in script():
                samples[_Call(operation, setting, num_bytes)].append(watch.last_ns)
    return {
        call: (statistics.median(times[1:]) / 1e3, _copy_us(call.num_bytes, rounds)) for call, times in samples.items()
    }


def _copy_us(num_bytes: int, rounds: int) -> float:
    """The best of several offsets, since some CPUs copy slowly between addresses that nearly match."""
    source, room = np.ones(num_bytes, np.uint8), np.ones(num_bytes + 4096, np.uint8)
    medians = []
    for offset in (0, 1024, 2048):
        target, samples = room[offset : offset + num_bytes], []
        for _ in range(rounds):
            began = perf_counter_ns()
            np.copyto(target, source)
            samples.append(perf_counter_ns() - began)
        medians.append(statistics.median(samples) / 1e3)
    return min(medians)
