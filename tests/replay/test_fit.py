from dataclasses import replace

import pytest

from fusedpool.replay.config import Config
from fusedpool.replay.fit import fit_sizes, sglang_flags
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import burst
from tests.replay.replays import replay, trace_of

TRACE = trace_of(*[(0.1 * n, 10 + 7 * n % 23, 3 + 5 * n % 17) for n in range(20)])


@pytest.mark.parametrize("max_wait", [0.06, 0.6])
@pytest.mark.parametrize(
    "options",
    [{}, {"output_ratio": 0.1}, {"model": "swa"}, {"model": "mamba-swa"}, {"model": "mamba", "unified": True}],
    ids=str,
)
def test_the_fitted_sizes_carry_the_trace_and_any_pool_one_smaller_does_not(options, max_wait):
    config = Config(page_size=4, window=8, state_tokens=4, **options)

    def carries(sizes):
        report, _ = run_replay(TRACE, config, sizes=sizes)
        return (report.completed, report.retractions) == (20, 0) and report.wait_seconds["max"] <= max_wait

    sizes = fit_sizes(TRACE, config, max_wait).sizes
    assert carries(sizes)
    for name, size in sizes.capacities.items():
        smaller = size - (1 if name == "state" else 4)
        assert not carries(replace(sizes, capacities=sizes.capacities | {name: smaller})), name


def test_a_fit_grows_past_the_default_sizes():
    fit = fit_sizes(burst("400x4x4"), Config(model="mamba", page_size=8), 0)
    assert 400 * 8 <= fit.sizes.capacities["full"] <= 404 * 8 and 800 <= fit.sizes.capacities["state"] <= 808


def test_the_default_delay_is_a_second_more_than_with_memory_to_spare():
    config = Config(max_running=1, step_ms=1000, token_us=0)
    assert fit_sizes(burst("2x4x4"), config, None).max_wait == 5 + 1


def flags_for(**options):
    words = sglang_flags(replay(burst("3x8x8"), **options), Config(**options)).split()
    return dict(zip(words[::2], words[1::2], strict=False))


@pytest.mark.parametrize(("full", "window"), [(4800, 1600), (100_000, 29_008), (160, 320), (1600, 48), (4096, 2048)])
def test_sglang_gets_pools_at_least_as_large_within_its_own_limits(full, window):
    flags = flags_for(model="swa", full_tokens=full, window_tokens=window, window=64)
    total, ratio = int(flags["--max-total-tokens"]), float(flags["--swa-full-tokens-ratio"])
    theirs = int(total * ratio) // 16 * 16
    assert total == max(full, window) and 0 < ratio <= 1
    assert max(window, 96) <= theirs <= max(window, 96) + 16


@pytest.mark.parametrize(
    ("policy", "slots", "theirs", "strategy"),
    [("lazy", 6, "12", "extra_buffer_lazy"), ("eager", 9, "15", "extra_buffer"), ("eager", 40, "40", "extra_buffer")],
)
def test_sglang_gets_enough_state_slots_to_run_as_many_requests(policy, slots, theirs, strategy):
    flags = flags_for(model="mamba", policy=policy, state_slots=slots)
    assert (flags["--max-mamba-cache-size"], flags["--mamba-radix-cache-strategy"]) == (theirs, strategy)
