"""What `make gpu-check` makes of an engine's figures. `tests/sglang/test_gpu_check_engine.py` runs the engines."""

import pytest

from tests.gpu_check.engines import device_time, host_time, race, tokens
from tests.gpu_check.engines.clients import Traffic, scripts
from tests.gpu_check.engines.set_ups import CHECKS, RACES

SERVED = {"shortfalls": [0.0, 0.4], "variety": 60, "replays": 5, "overlap": True, "fusedpool": {"faults": {}}}
ROUND = {"seconds": 2, "seconds_waited": 1, "passes": 12, "prefills": 2, "decoded": 80, "retractions": 3}
ROUND |= {"prefilled": 920, "tokens": 600, "tokens_wanted": 600, "pool_tokens": 131072, "fusedpool": None}


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("dense", {"shortfalls": [0.0, 0.6]}, "1 of 2 answers have a wrong token"),
        ("dense", {"shortfalls": [0.0, float("nan")]}, "1 of 2 answers have a wrong token"),
        ("dense", {"variety": 3}, "too few to show a wrong page"),
        ("dense", {"fusedpool": None}, "stock SGLang served"),
        ("dense", {"fusedpool": {"faults": {"not_held": 1}}}, "{'not_held': 1}, where none was planted"),
        ("double-free", {}, "{}, where {'double_free': 1} was planted"),
        ("dense", {"overlap": False}, "did not overlap"),
        ("dense", {"replays": 0}, "no CUDA graph was replayed"),
    ],
)
def test_a_token_step_fails_on_a_wrong_token_and_on_a_run_that_shows_nothing(name, change, problem):
    (found,) = tokens.problems("cuda", CHECKS[name], SERVED | change)
    assert found.endswith(problem)


@pytest.mark.parametrize(
    ("stock", "ours", "problem"),
    [
        ({}, {"tokens": 599}, "fewer tokens than the traffic has"),
        ({"pool_tokens": 9000}, {}, "only 9000 of its 131072 tokens"),
        ({}, {"fusedpool": None}, "did not load the plugin"),
        ({"fusedpool": {"faults": {}}}, {}, "on stock's side too"),
        ({}, {"fusedpool": {"faults": {"not_held": 1}}}, "{'not_held': 1}"),
    ],
)
def test_a_race_fails_if_it_was_not_fair(stock, ours, problem):
    rounds = {"stock": [ROUND | stock], "ours": [ROUND | {"fusedpool": {"faults": {}}} | ours]}
    (found,) = race.problems(RACES["race-small"], rounds)
    assert found.endswith(problem)


def test_a_race_compares_the_median_rounds_and_the_work_that_they_count():
    stock_rounds = [ROUND | {"seconds": seconds, "prefilled": 1920} for seconds in (3, 9, 2.5)]
    title, stock, ours = race.table(Traffic("short", 4, 50, 150), {"stock": stock_rounds, "ours": [ROUND]}).splitlines()
    assert title.startswith("1.50x, and 1.25x by work: short") and "200 tokens/s (2.50 to 9.00 s)" in stock
    assert "300 tokens/s" in ours
    assert ours.endswith("12 passes, 2 prefills of 920 tokens, 8 running, 3 retracted, the host waits 50%")


def test_samples_share_their_prompt_and_nothing_else():
    drawn = scripts(Traffic("", 5, 50, 1000, samples=2, turns=3), seed=1)
    prompts = [tuple(script[0].says) for script in drawn]
    assert [prompts.index(prompt) for prompt in prompts] == [0, 0, 2, 2, 4]
    assert len({tuple(turn.says) for script in drawn for turn in script[1:]}) == 10


def test_host_time_goes_to_the_most_particular_part_on_the_stack():
    assert (
        host_time.part_of(["alloc_for_extend", "get_new_batch_prefill", "get_next_batch_to_run"]) == "memory: prefill"
    )
    assert host_time.part_of(["synchronize", "process_batch_result"]) == "waiting for the GPU"
    assert host_time.part_of(["event_loop_overlap"]) == "other"


def test_the_trace_summary_times_our_kernels_counts_overlap_once_and_lists_nothing_from_a_graph():
    def event(kind, name, start, duration, correlation):
        return {
            "ph": "X",
            "cat": kind,
            "name": name,
            "ts": start,
            "dur": duration,
            "args": {"correlation": correlation},
        }

    events = [
        {"ph": "M", "name": "process_name"},
        event("cuda_runtime", "cudaGraphLaunch", 0, 5, 1),
        event("kernel", "matmul", 1000, 100, 1),
        event("cuda_driver", "cuLaunchKernelEx", 5, 5, 2),
        event("kernel", "fusedpool_step", 1096, 8, 2),
        event("cuda_driver", "cuLaunchKernelEx", 10, 5, 3),
        event("kernel", "fusedpool_step", 1196, 4, 3),
        event("gpu_memcpy", "Memcpy HtoD", 1150, 2, 4),
    ]
    assert device_time.summary("ours", {"traceEvents": events}, passes=2).splitlines() == [
        "device, ours: a pass takes 100 µs, and the GPU works 55",
        "    1.00 a pass,     6.0 µs each  fusedpool_step",
        "    0.50 a pass,     2.0 µs each  Memcpy HtoD",
        "  calls a pass: cuLaunchKernelEx 1.00, cudaGraphLaunch 0.50",
    ]
