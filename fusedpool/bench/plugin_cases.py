"""The rows that time SGLang's own calls through the plugin's adapters. They run only where SGLang does."""

from functools import partial
from typing import Any

from fusedpool.bench import workloads
from fusedpool.bench.allocator import LIVE_REQUESTS, LIVE_TOKENS, Allocator, Ranges, Shape
from fusedpool.bench.cases import PAGE_1, PAGE_64, WINDOW_1, WINDOW_64, Case, Rig, Targets, cases_by_shape
from fusedpool.bench.trial import Trial
from fusedpool.bench.workloads import BATCH_REQUESTS, EVICT_TOKENS, EXTEND_TOKENS, NUM_SLOTS, Workload
from fusedpool.profiles.timing import Calls

OPERATION = "sglang"


def _kv_cases(call: str, workload: Workload, work: str, targets: Targets) -> list[Case]:
    def build(shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
        from fusedpool.bench.adapted import ScheduledAllocator

        ours, stock = ScheduledAllocator(shape, rig.device, rig.backend), ScheduledAllocator(shape, rig.device, None)
        return workloads.start(workload, ours), workloads.start(workload, stock)

    return cases_by_shape(f"{OPERATION}.{call}", work, build, targets)


def _state_case(verb: str) -> Case:
    def build(rig: Rig) -> tuple[Trial, Trial]:
        from fusedpool.bench.adapted import state_trial

        return state_trial(verb, rig.device, rig.backend), state_trial(verb, rig.device, None)

    work = f"two slots each for {BATCH_REQUESTS} requests"
    return Case(operation=f"{OPERATION}.mamba_{verb}", work=work, setting="lazy", build=build)


def _evict_none(allocator: Allocator) -> Calls:
    call = allocator.evict(Ranges([], [], []))
    call()  # Now nobody is due, as at most steps.
    while True:
        yield call


def _available_size(allocator: Any) -> Calls:
    while True:
        yield allocator.available_size


_PAGED = dict.fromkeys((PAGE_64, WINDOW_64))
_ALL = {PAGE_1: None, **_PAGED}

PLUGIN_CASES = (
    *_kv_cases(
        "maybe_evict_swa",
        workloads.evict,
        f"{EVICT_TOKENS} tokens from each of {LIVE_REQUESTS} requests",
        {WINDOW_1: 5, WINDOW_64: 5},
    ),
    *_kv_cases("maybe_evict_swa", _evict_none, f"{LIVE_REQUESTS} requests, none due", {WINDOW_64: None}),
    *_kv_cases("free_kv_row", partial(workloads.release, num_rows=1), "one whole request in a free group", _ALL),
    *_kv_cases("free_kv_row", workloads.release, f"{BATCH_REQUESTS} whole requests in a free group", _ALL),
    *_kv_cases(
        "free_token_rows", workloads.free_segments, f"{BATCH_REQUESTS} tree nodes of {LIVE_TOKENS:,} slots", _ALL
    ),
    *_kv_cases("free", workloads.free, f"{NUM_SLOTS:,} shuffled slots, then available_size", _ALL),
    *_kv_cases("alloc", workloads.alloc, f"{NUM_SLOTS:,} tokens", dict.fromkeys((PAGE_1, WINDOW_1))),
    *_kv_cases(
        "alloc_extend", workloads.extend, f"{BATCH_REQUESTS} requests by {EXTEND_TOKENS}, and the table write", _PAGED
    ),
    *_kv_cases("alloc_decode", workloads.decode, f"{LIVE_REQUESTS} requests, and the table write", _ALL),
    *_kv_cases("available_size", _available_size, "one call", _PAGED),
    _state_case("alloc"),
    _state_case("release"),
)
