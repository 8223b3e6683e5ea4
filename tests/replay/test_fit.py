from dataclasses import replace

import pytest

from fusedpool.replay.config import Config
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import burst
from tests.replay.replays import trace_of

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
