from dataclasses import replace

import numpy as np
import pytest

from fusedpool.replay.config import Config, least_sizes
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import burst
from tests.replay.replays import replay


def parse(flags):
    return {f"--{name}": value for name, _, value in (flag.strip().partition(" ") for flag in flags.split("--")[1:])}


def flags_for(shape="3x8x8", **options):
    trace = burst(shape)
    return parse(sglang_flags(trace, Config(**options), replay(trace, **options)))


def pools_of(flags):
    """What SGLang makes of the flags."""
    full, page = int(flags["--max-total-tokens"]), int(flags["--page-size"])
    return full, int(full * float(flags.get("--swa-full-tokens-ratio", 0))) // page * page


@pytest.mark.parametrize("policy", ["lazy", "eager"])
@pytest.mark.parametrize("shape", ["12x200x30", "1x5x1", "3x3000x9"])
def test_a_fit_reports_on_just_the_pools_and_rows_that_its_flags_give(shape, policy):
    trace, config = burst(shape), Config(model="mamba-swa", window=64, policy=policy)
    report, _ = run_replay(trace, config, sizes=fit_sizes(trace, config, 2).sizes)
    flags = parse(sglang_flags(trace, config, report))
    assert pools_of(flags) == (report.pool_tokens["full"], report.pool_tokens["window"])
    assert int(flags["--max-running-requests"]) == report.max_running == report.peak_running
    assert (
        int(flags["--max-mamba-cache-size"])
        == report.state_slots
        >= max(report.max_running, config.stock_slots_per_row)
    )
    assert flags["--mamba-radix-cache-strategy"] == {"lazy": "extra_buffer_lazy", "eager": "extra_buffer"}[policy]


@pytest.mark.parametrize(
    ("ours", "page", "theirs"),
    [
        ((4800, 1600), 16, (4800, 1600)),
        ((3_000_001, 29_009), 1, (3_000_001, 29_009)),
        ((1600, 48), 16, (1600, 96)),  # a window and two pages at least
        ((160, 320), 16, (320, 320)),
    ],
)
def test_sglang_gets_the_same_window_pool_within_its_own_limits(ours, page, theirs):
    flags = flags_for(model="swa", page_size=page, full_tokens=ours[0], window_tokens=ours[1], window=64)
    assert pools_of(flags) == theirs


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize(
    ("shape", "cap", "asked", "context"),
    [("1x100x10", None, None, 110), ("1x96x1", None, None, 102), ("2x9x9", 380, None, 389), ("2x9x9", None, 500, 500)],
)
def test_no_request_of_the_context_or_the_log_is_cut_short_by_the_pool(shape, cap, asked, context, page):
    trace, config = burst(shape), Config(page_size=page, max_new_tokens=cap, context_tokens=asked)
    report, _ = run_replay(trace, config, sizes=fit_sizes(trace, config, 99).sizes)
    flags = parse(sglang_flags(trace, config, report))
    assert flags.get("--context-length") == (asked and str(asked))
    for prompt in range(1, context):
        assert pools_of(flags)[0] - -(-prompt // page) * page - page - 1 >= context - prompt


def test_the_pools_hold_what_the_log_says_was_asked_for():
    trace = replace(burst("2x10x5"), caps=np.array([0, 700]))
    assert least_sizes(trace, Config(page_size=1)) == {"full": 713}


def test_sglang_gets_a_row_and_state_slots_for_each_idle_session():
    # Each turn is over in one step, so never more than two of the five run.
    trace, config = burst("5x8x0"), Config(model="mamba", turns=2, page_size=4, chunk_tokens=4)
    report, _ = run_replay(trace, config)
    flags = parse(sglang_flags(trace, config, report))
    assert (report.peak_running, flags["--max-running-requests"], flags["--max-mamba-cache-size"]) == (2, "5", "20")


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize(("page", "interval"), [(16, None), (256, None), (192, "768"), (512, "512")])
def test_sglang_gets_checkpoints_that_are_whole_pages_apart(page, interval, unified):
    assert flags_for(model="mamba", page_size=page, unified=unified).get("--mamba-track-interval") == interval
