import itertools
from dataclasses import replace

import pytest

from fusedpool.replay import fit
from fusedpool.replay.config import Config, least_sizes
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
    for name, least in least_sizes(TRACE, config).items():
        smaller = sizes.capacities[name] - 4
        assert smaller + 4 == least or not carries(replace(sizes, capacities=sizes.capacities | {name: smaller})), name


def test_a_trace_of_many_rushes_is_searched_on_the_worst_and_gets_its_size(monkeypatch):
    rushes = [[(100 * n, 40, 6)] * count for n, count in enumerate([3, 5, 2, 12, 4, 7, 3, 9, 2, 5, 4, 6])]
    config, lengths = Config(page_size=4), []

    def counting(trace, *arguments, **keywords):
        lengths.append(len(trace))
        return run_replay(trace, *arguments, **keywords)

    worst = fit_sizes(trace_of(*[(0, 40, 6)] * 12), config, 0).sizes
    monkeypatch.setattr(fit, "run_replay", counting)
    found = fit_sizes(trace_of(*itertools.chain(*rushes)), config, 0)
    assert (found.sizes, found.replays) == (worst, len(lengths))
    assert lengths.count(62) <= 6 < len(lengths)


def test_a_long_prompt_needs_no_window_pool_of_its_own_length():
    sizes = fit_sizes(burst("1x100000x8"), Config(model="swa"), None).sizes
    assert sizes.capacities == {"full": 100_048, "window": 3 * 1024 + 2 * 16}


def test_a_fit_grows_past_the_default_sizes():
    found = fit_sizes(burst("400x4x4"), Config(model="mamba", page_size=8), 0)
    # Each request takes one page, and SGLang's own check wants one more to spare.
    assert 401 * 8 <= found.sizes.capacities["full"] <= 404 * 8 and 400 <= found.sizes.capacities["state"] <= 404


def test_the_default_delay_is_a_second_more_than_with_memory_to_spare():
    config = Config(max_running=1, step_ms=1000, token_us=0)
    assert fit_sizes(burst("2x4x4"), config, None).max_wait == 4 + 1
