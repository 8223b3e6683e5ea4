"""The rows that time SGLang's own calls through the plugin's adapters. They run only where SGLang does."""

from collections.abc import Mapping
from functools import partial

from fusedpool.bench import workloads
from fusedpool.bench.cases import PAGE_1, PAGE_64, WINDOW_1, WINDOW_64, Case, Rig
from fusedpool.bench.side import LIVE_REQUESTS, LIVE_TOKENS, Shape
from fusedpool.bench.trial import Trial
from fusedpool.bench.workloads import BATCH_REQUESTS, EVICT_TOKENS, EXTEND_TOKENS, NUM_SLOTS

OPERATION = "sglang"


def _kv_trials(workload: str, shape: Shape, rig: Rig) -> tuple[Trial, Trial]:
    from fusedpool.bench import adapted

    calls = getattr(workloads, workload, None) or getattr(adapted, workload)
    ours, stock = (adapted.SchedulerSide(shape, rig.device, backend) for backend in (rig.backend, None))
    return workloads.start(calls, ours), workloads.start(calls, stock)


def _state_trials(verb: str, rig: Rig) -> tuple[Trial, Trial]:
    from fusedpool.bench.adapted import state_trial

    return state_trial(verb, rig.device, rig.backend), state_trial(verb, rig.device, None)


def _kv_cases(call: str, workload: str, work: str, targets: Mapping[Shape, float | None]) -> list[Case]:
    return [
        Case(
            operation=f"{OPERATION}.{call}",
            work=work,
            setting=shape.label,
            build=partial(_kv_trials, workload, shape),
            shape=shape,
            target=target,
        )
        for shape, target in targets.items()
    ]


def _state_case(verb: str) -> Case:
    work = f"two slots each for {BATCH_REQUESTS} requests"
    return Case(operation=f"{OPERATION}.mamba_{verb}", work=work, setting="lazy", build=partial(_state_trials, verb))


_PAGED = dict.fromkeys((PAGE_64, WINDOW_64))
_ALL = {PAGE_1: None, **_PAGED}

PLUGIN_CASES = (
    *_kv_cases(
        "maybe_evict_swa",
        "evict",
        f"{EVICT_TOKENS} tokens from each of {LIVE_REQUESTS} requests",
        {WINDOW_1: 5, WINDOW_64: 5},
    ),
    *_kv_cases("maybe_evict_swa", "evict_none", f"{LIVE_REQUESTS} requests, none due", {WINDOW_64: None}),
    *_kv_cases("free_kv_row", "release_one", "one whole request in a free group", _ALL),
    *_kv_cases("free_kv_row", "release", f"{BATCH_REQUESTS} whole requests in a free group", _ALL),
    *_kv_cases("free_token_rows", "free_segments", f"{BATCH_REQUESTS} tree nodes of {LIVE_TOKENS:,} slots", _ALL),
    *_kv_cases("free", "free", f"{NUM_SLOTS:,} shuffled slots, then available_size", _ALL),
    *_kv_cases("alloc", "alloc", f"{NUM_SLOTS:,} tokens", dict.fromkeys((PAGE_1, WINDOW_1))),
    *_kv_cases("alloc_extend", "extend", f"{BATCH_REQUESTS} requests by {EXTEND_TOKENS}, and the table write", _PAGED),
    *_kv_cases("alloc_decode", "decode", f"{LIVE_REQUESTS} requests, and the table write", _ALL),
    *_kv_cases("available_size", "available_size", "one call", _PAGED),
    _state_case("alloc"),
    _state_case("release"),
)
