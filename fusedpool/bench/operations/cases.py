"""The rows of the benchmark, and their targets."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from fusedpool.bench.operations import workloads
from fusedpool.bench.operations.allocator import LIVE_REQUESTS, LIVE_TOKENS, POOL_TOKENS, Shape
from fusedpool.bench.operations.compare import Case, Rig, Trial
from fusedpool.bench.operations.ours import OurAllocator
from fusedpool.bench.operations.workloads import BATCH_REQUESTS, EVICT_TOKENS, EXTEND_TOKENS, NUM_SLOTS, Workload


def _cases(workload: Workload, work: str, targets: Mapping[Shape, float | None]) -> list[Case]:
    """A row for each shape of pool in `targets`."""

    def build(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
        ours, baseline = OurAllocator(shape, rig.device, rig.backend), rig.open_baseline(shape, rig.device)
        return workloads.start(workload, ours), workloads.start(workload, baseline)

    return [Case(workload.__name__, work, shape.label, partial(build, shape), goal) for shape, goal in targets.items()]


PAGE_1, PAGE_64, WINDOW_1, WINDOW_64 = Shape(1), Shape(64), Shape(1, windowed=True), Shape(64, windowed=True)
_NO_TARGETS = dict.fromkeys((PAGE_1, PAGE_64, WINDOW_64))
_LARGE_POOLS = dict.fromkeys(replace(shape, num_tokens=10 * POOL_TOKENS) for shape in _NO_TARGETS)

CASES = (
    *_cases(workloads.alloc, f"{NUM_SLOTS:,} tokens", _NO_TARGETS),
    *_cases(workloads.extend, f"{BATCH_REQUESTS} requests by {EXTEND_TOKENS} tokens", _NO_TARGETS),
    *_cases(workloads.decode, f"{LIVE_REQUESTS} requests at a page boundary", {PAGE_1: 1, PAGE_64: 5, WINDOW_64: 5}),
    *_cases(workloads.release, f"{BATCH_REQUESTS} whole requests", {PAGE_1: 5, PAGE_64: 15, WINDOW_64: 40}),
    *_cases(workloads.free_segments, f"{BATCH_REQUESTS} runs of {LIVE_TOKENS:,} slots", _NO_TARGETS),
    *_cases(workloads.free, f"{NUM_SLOTS:,} shuffled slots", {PAGE_1: 5, PAGE_64: 8, WINDOW_64: 100, **_LARGE_POOLS}),
    *_cases(
        workloads.evict, f"{EVICT_TOKENS} tokens from each of {LIVE_REQUESTS} requests", {WINDOW_1: 15, WINDOW_64: 100}
    ),
    *_cases(workloads.free_window, f"{NUM_SLOTS:,} shuffled slots", {WINDOW_64: None}),
    *_cases(workloads.translate, f"{NUM_SLOTS:,} slots", {WINDOW_64: None}),
)
OPERATIONS = tuple(dict.fromkeys(case.operation for case in CASES))
