"""A slice of `make grid`. These are counts on the real scheduler, and repeat exactly."""

from dataclasses import replace

import pytest

from tests.sglang.forked import run_forked
from tests.sglang.grid import CHAT, compare, draw, shortfalls
from tests.sglang.traffic import Traffic, serve

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")


@pytest.mark.parametrize(
    "traffic", [*CHAT, *map(draw, [2, 5, 6, 9, 13, 16, 33, 37])], ids=lambda t: f"{t.seed}-{t.ending}"
)
def test_the_server_is_no_worse_than_stock(traffic):
    assert not shortfalls(*compare(traffic))


def test_with_the_reserve_off_admission_is_stocks():
    stock, ours = compare(CHAT[0])
    off, _ = run_forked(serve, CHAT[0], env={"FUSEDPOOL_DISABLE_RESERVE": "1", "FUSEDPOOL_STRICT": "1"})
    assert off == stock and ours["passes"] < stock["passes"]


def test_a_prefix_that_is_not_cached_yet_is_prefilled_no_more_often_than_by_stock():
    stock, ours = compare(replace(CHAT[0], shared=96))
    assert ours["prefilled"] <= stock["prefilled"]


def test_pages_outside_the_window_are_given_up_before_anyone_is_retracted():
    stock, ours = compare(Traffic(8, 8, 64, 200, "exact", 32, 1, window_tokens=640))
    assert ours["retractions"] == 0 < stock["retractions"]


def test_equal_requests_in_pages_larger_than_their_window_are_never_retracted():
    stock, ours = compare(Traffic(24, 32, 500, 300, "ignore_eos", 128, 256, window_tokens=6400, spread=False))
    assert ours["retractions"] == 0 < stock["retractions"]


@pytest.mark.parametrize("ranks", ["tp_size", "pp_size"])
def test_two_ranks_keep_the_same_reserve(ranks):
    assert not shortfalls(*compare(replace(CHAT[1], count=192, server={ranks: 2})))
