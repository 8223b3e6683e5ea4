"""The rows of the benchmark, and their targets. A new row is an entry in `CASES` that builds two trials."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from fusedpool.bench import host_lists, markers, sessions, workloads
from fusedpool.bench.allocator import LIVE_REQUESTS, LIVE_TOKENS, POOL_TOKENS, Allocator, Shape
from fusedpool.bench.ours import OurAllocator
from fusedpool.bench.trial import Trial
from fusedpool.bench.workloads import BATCH_REQUESTS, EVICT_TOKENS, EXTEND_TOKENS, NUM_SLOTS, Workload

MAX_BYTES_PER_PAGE = 16

Targets = Mapping[Shape, float | None]  # a row for each shape


@dataclass(frozen=True)
class Rig:
    """Where a run happens, and against what."""

    device: torch.device
    backend: str
    baseline: str  # "sglang" or "plain"
    open_baseline: Callable[[Shape, torch.device], Allocator]


@dataclass(frozen=True, kw_only=True)
class Case:
    operation: str
    work: str
    setting: str  # tells the rows of one operation apart
    build: Callable[[Rig], tuple[Trial, Trial]]  # ours, then the baseline
    baseline: str | None = None  # where it is not the rig's
    shape: Shape | None = None
    target: float | None = None  # the least ratio to stock SGLang or to a loop, on CPU


def cases_by_shape(
    operation: str, work: str, build: Callable[[Shape, Rig], tuple[Trial, Trial]], targets: Targets
) -> list[Case]:
    return [
        Case(operation=operation, work=work, setting=shape.label, build=partial(build, shape), shape=shape, target=goal)
        for shape, goal in targets.items()
    ]


def _pool_cases(workload: Workload, work: str, targets: Targets) -> list[Case]:
    def build(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
        ours, baseline = OurAllocator(shape, rig.device, rig.backend), rig.open_baseline(shape, rig.device)
        return workloads.start(workload, ours), workloads.start(workload, baseline)

    return cases_by_shape(workload.__name__, work, build, targets)


def _session_trials(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
    ours = sessions.ours(OurAllocator(shape, rig.device, rig.backend), rig.backend)
    return ours, sessions.baseline(rig.open_baseline(shape, rig.device))


def _marker_case(
    build: Callable[[torch.device, str], tuple[Trial, Trial]], loop: str, target: float | None = None
) -> Case:
    return Case(
        operation=build.__name__,
        work=f"{markers.NUM_SLOTS} slots, beside a loop of {loop}",
        setting=f"{markers.NUM_BUFFERS} buffers",
        build=lambda rig: build(rig.device, rig.backend),
        baseline="loop",
        target=target,
    )


def _list_cases(step: host_lists.Step, work: str) -> list[Case]:
    def build(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
        ours = host_lists.ours(step, OurAllocator(shape, rig.device, rig.backend))
        return ours, host_lists.rival(step, shape, rig.device)

    shapes = dict.fromkeys((Shape(1), Shape(16), Shape(16, windowed=True)))
    cases = cases_by_shape(host_lists.OPERATION, f"{work}, beside page ids in host lists", build, shapes)
    return [replace(case, baseline="lists") for case in cases]


PAGE_1, PAGE_64, WINDOW_1, WINDOW_64 = Shape(1), Shape(64), Shape(1, windowed=True), Shape(64, windowed=True)
_NO_TARGETS = dict.fromkeys((PAGE_1, PAGE_64, WINDOW_64))
_TEN_TIMES = dict.fromkeys(replace(shape, num_tokens=10 * POOL_TOKENS) for shape in _NO_TARGETS)

CASES = (
    *_pool_cases(workloads.alloc, f"{NUM_SLOTS:,} tokens", _NO_TARGETS),
    *_pool_cases(workloads.extend, f"{BATCH_REQUESTS} requests by {EXTEND_TOKENS} tokens", _NO_TARGETS),
    *_pool_cases(
        workloads.decode, f"{LIVE_REQUESTS} requests at a page boundary", {PAGE_1: 1, PAGE_64: 5, WINDOW_64: 5}
    ),
    *_pool_cases(workloads.release, f"{BATCH_REQUESTS} whole requests", {PAGE_1: 5, PAGE_64: 15, WINDOW_64: 40}),
    *_pool_cases(workloads.free_segments, f"{BATCH_REQUESTS} runs of {LIVE_TOKENS:,} slots", _NO_TARGETS),
    *_pool_cases(
        workloads.free, f"{NUM_SLOTS:,} shuffled slots", {PAGE_1: 5, PAGE_64: 8, WINDOW_64: 100, **_TEN_TIMES}
    ),
    *_pool_cases(
        workloads.evict, f"{EVICT_TOKENS} tokens from each of {LIVE_REQUESTS} requests", {WINDOW_1: 15, WINDOW_64: 100}
    ),
    *_pool_cases(workloads.free_window, f"{NUM_SLOTS:,} shuffled slots", {WINDOW_64: None}),
    *_pool_cases(workloads.translate, f"{NUM_SLOTS:,} slots", {WINDOW_64: None}),
    *cases_by_shape(
        "close_sessions",
        f"{LIVE_REQUESTS} lazy sessions, with their pages and state slots",
        _session_trials,
        dict.fromkeys(_NO_TARGETS, 50),
    ),
    _marker_case(markers.fill_slots, "index_put_", target=5),
    _marker_case(markers.count_mismatches, "indexed compares"),
    *_list_cases(host_lists.SMALL_DECODE, f"a decode of {host_lists.FEW}"),
    *_list_cases(host_lists.DECODE, f"a decode of {LIVE_REQUESTS}"),
    *_list_cases(host_lists.BUSY_DECODE, f"a decode after {host_lists.FINISHED} finishes"),
    *_list_cases(host_lists.PREFILL, f"a prefill of {host_lists.PREFILLS} by {host_lists.PREFILL_TOKENS}"),
)

OPERATIONS = tuple(dict.fromkeys(case.operation for case in CASES))
