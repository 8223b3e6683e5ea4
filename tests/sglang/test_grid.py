"""A slice of `make grid`. These are counts on the real scheduler, and repeat exactly."""

from dataclasses import replace

import pytest

from tests.sglang.forked import run_forked
from tests.sglang.grid import compare, counts_of, draw, shortfalls
from tests.sglang.runs import HOST_CACHE
from tests.sglang.traffic import Traffic, serve

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")

CHAT = Traffic(320, 256, 150, 60, "early", full_tokens=16384, ask=1024, sigma=0.7, clients=160)
CAPPED = Traffic(288, 48, 60, 60, "early", ask=256, sigma=0.6)
UNIFIED = {"enable_unified_memory": True}
STATIC = [{}, {"window": 128, "window_tokens": 16_384}, {"states": True}]
ALLOCATORS = [{}, {"FUSEDPOOL_DISABLE_FEATURES": "pools"}]
WINDOW_CHAT = Traffic(96, 96, 80, 60, "early", 128, 16, window_tokens=5243, full_tokens=65536)


def in_groups(*groups, ending="early", window, page_size=16, window_tokens=8192, sigma=0.1, ask=4096):
    count = sum(group[0] for group in groups)
    shape = {"window": window, "page_size": page_size, "window_tokens": window_tokens, "full_tokens": 1 << 18}
    return Traffic(count, 128, 0, 0, ending, **shape, sigma=sigma, ask=ask, groups=groups)


# These seeds were fixed before any of their results were seen. Do not trade one for another.
@pytest.mark.parametrize("seed", range(9000, 9012))
def test_the_server_is_no_worse_than_stock(seed):
    assert not shortfalls(*compare(draw(seed)))


@pytest.mark.parametrize(
    "traffic",
    [CHAT, replace(CHAT, states=True, page_size=16), replace(CHAT, shared=300), replace(CHAT, ending="ignore_eos")],
    ids=["dense", "mamba", "shared prefix", "ignore_eos"],
)
def test_more_requests_run_in_the_same_pool_for_less_work(traffic):
    stock, ours = compare(traffic)
    assert not shortfalls(stock, ours)
    assert ours["running"] > 1.1 * stock["running"] and ours["work"] < 0.95 * stock["work"]


@pytest.mark.parametrize("shape", STATIC, ids=["dense", "window", "mamba"])
@pytest.mark.parametrize("env", ALLOCATORS, ids=["ours", "stock's allocators"])
def test_one_pass_of_prompts_that_are_shorter_than_a_page_fills_the_pool(shape, env):
    burst = Traffic(480, 480, 50, 10, "ignore_eos", page_size=64, full_tokens=16_384, spread=False, **shape)
    ours = counts_of(replace(burst, server={"chunked_prefill_size": 16_384}), FUSEDPOOL_STRICT="1", **env)
    assert (ours["passes"], ours["retractions"], ours["outputs"]) == (2 * 10, 0, [10] * 480)


@pytest.mark.parametrize(
    "shape",
    [*STATIC, {"states": True, "server": UNIFIED}, {"window": 128, "window_tokens": 16_384, "server": UNIFIED}],
    ids=["dense", "window", "mamba", "unified mamba", "unified window"],
)
@pytest.mark.parametrize("env", ALLOCATORS, ids=["ours", "stock's allocators"])
def test_a_pass_that_fills_the_pool_gets_its_pages_from_the_prefix_cache(shape, env):
    burst = Traffic(400, 400, 90, 4, "exact", page_size=64, full_tokens=16_384, **shape)
    assert min(counts_of(burst, FUSEDPOOL_STRICT="1", **env)["outputs"]) >= 2


def test_a_burst_of_long_prompts_takes_the_window_pages_that_each_prefill_gives_back():
    groups = (8, 1000, 100, 0, 0), (64, 1000, 100, 200, 0)
    assert not shortfalls(*compare(Traffic(72, 128, 0, 0, "ignore_eos", 128, 16, 16_384, groups=groups)))


def test_the_lengths_of_one_wave_hold_for_the_next_that_waited_behind_it():
    assert not shortfalls(*compare(Traffic(600, 600, 250, 40, "early", 0, 64, 0, 16_384, ask=64, spread=False)))


@pytest.mark.parametrize(
    "traffic",
    [CAPPED, replace(CAPPED, states=True), replace(CAPPED, window=128, window_tokens=1 << 16)],
    ids=["dense", "mamba", "window"],
)
def test_at_the_limit_on_running_requests_one_prefill_fills_several_rows(traffic):
    stock, ours = compare(traffic)
    assert not shortfalls(stock, ours)
    assert ours["work"] < 0.92 * stock["work"] and ours["wait"] < 0.9 * stock["wait"]


@pytest.mark.parametrize(
    "traffic",
    [
        replace(CAPPED, server={"min_free_slots_delay": 1}),
        replace(CAPPED, server={"enable_mixed_chunk": True}),
        replace(CAPPED, server={"prefill_max_requests": 1}),
        replace(CAPPED, priorities=True),
        replace(CAPPED, clients=48),
    ],
    ids=["SGLang's own rule", "mixed chunks", "one to a prefill", "priorities", "no queue"],
)
def test_no_rows_are_gathered_where_that_is_not_wanted(traffic):
    stock, ours = compare(traffic)
    assert (ours["passes"], ours["wait"]) == (stock["passes"], stock["wait"])


def test_short_requests_beside_long_ones_do_not_wait_for_rows_that_never_come_free():
    groups = (50, 20, 500, 0, 0), (300, 20, 4, 20, 0)
    assert not shortfalls(*compare(Traffic(350, 54, 0, 0, "ignore_eos", spread=False, groups=groups)))


def test_the_operator_can_move_the_margin_or_have_stocks_admission():
    def served(scale=1.0, **env):
        traffic = replace(CHAT, server={"schedule_conservativeness": scale})
        return run_forked(serve, traffic, env={"FUSEDPOOL_STRICT": "1", **env})[0]

    assert served(FUSEDPOOL_DISABLE_RESERVE="1") == served(FUSEDPOOL_DISABLE="1")
    assert served(0.3)["running"] > served()["running"] > served(3.0)["running"]


@pytest.mark.parametrize(
    "traffic",
    [
        in_groups((4, 100, 800, 0, 0), (1, 12_000, 800, 300, 0), window=128, sigma=0.001),
        in_groups(
            (40, 20, 300, 0, 0), (128, 20, 30, 1000, 0), window=1024, page_size=1, window_tokens=16_384, ask=1024
        ),
        in_groups((13, 60, 700, 0, 0), (30, 60, 2, 10, 10), ending="ignore_eos", window=1024),
    ],
    ids=["a chunk that is cut to fit", "new traffic", "a cheap retraction"],
)
def test_nobody_is_held_back_for_nothing(traffic):
    stock, ours = compare(traffic)
    assert ours["wait"] <= stock["wait"] + 1 and ours["worst_wait"] <= stock["worst_wait"] + 2


def test_short_requests_pass_a_long_one_that_does_not_fit_and_do_not_delay_it():
    groups = (4, 1500, 300, 0, 0), (1, 4000, 10, 5, 0), (60, 60, 4, 10, 8)
    stock, ours = compare(Traffic(65, 64, 0, 0, "exact", full_tokens=10_000, spread=False, groups=groups))
    assert ours["wait"] < 0.8 * stock["wait"]
    assert ours["worst_wait"] <= stock["worst_wait"] + 30  # the passes of their prefills


def test_a_hit_in_the_hosts_cache_is_not_priced_as_a_fresh_prefill():
    shape = {"window": 128, "page_size": 16, "window_tokens": 6144, "full_tokens": 16_384, "clients": 32, "turns": 3}
    stock, ours = compare(Traffic(96, 32, 1000, 40, "exact", **shape, server=HOST_CACHE))
    assert ours["prefilled"] < 96 * 600 and not shortfalls(stock, ours)


def test_a_prefix_that_is_not_cached_yet_is_not_prefilled_over_and_over():
    stock, ours = compare(replace(WINDOW_CHAT, shared=512, window_tokens=16_384, ask=4096))
    assert ours["prefilled"] <= stock["prefilled"]


def test_a_stream_of_arrivals_does_not_keep_the_running_requests_from_decoding():
    assert not shortfalls(*compare(draw(64)))


def test_a_prompt_longer_than_the_window_pool_starts_as_soon_as_a_chunk_of_it_fits():
    assert not shortfalls(*compare(draw(25)))


def test_a_chunk_that_is_cut_short_leaves_the_window_pages_that_the_running_requests_need():
    shape = {"window_tokens": 22_528, "full_tokens": 1 << 18, "spread": False, "server": {"chunked_prefill_size": 2048}}
    stock, ours = compare(Traffic(12, 8, 8000, 200, "ignore_eos", 4096, 16, **shape))
    assert ours["retractions"] == 0 < stock["retractions"] and ours["work"] < 0.9 * stock["work"]


def test_equal_long_answers_are_not_made_to_wait_for_whole_waves_to_save_cheap_retractions():
    assert not shortfalls(*compare(Traffic(256, 256, 150, 1024, "exact", full_tokens=32768, spread=False, clients=96)))


def test_pages_outside_the_window_are_given_up_before_anyone_is_retracted():
    stock, ours = compare(Traffic(8, 8, 64, 200, "exact", 32, 1, window_tokens=640))
    assert ours["retractions"] == 0 < stock["retractions"]


def test_equal_requests_in_pages_larger_than_their_window_take_less_work_than_on_stock():
    stock, ours = compare(Traffic(24, 32, 500, 300, "ignore_eos", 128, 256, window_tokens=6400, spread=False))
    assert ours["retractions"] < stock["retractions"] and ours["work"] < stock["work"]


@pytest.mark.parametrize(
    "server",
    [{"tp_size": 2}, {"pp_size": 2}],
    ids=["tensor", "pipeline"],
)
def test_two_ranks_admit_the_same_requests(server):
    assert not shortfalls(*compare(replace(WINDOW_CHAT, count=192, server=server)))


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_prompt_starts_that_fits_the_window_pool_only_without_its_cached_prefix(page_size):
    """Stock waits for ever here."""
    traffic = Traffic(3, 8, 2200, 20, "ignore_eos", 256, page_size, 2400, 32_000, spread=False, shared=1024)
    ours = counts_of(replace(traffic, clients=1), FUSEDPOOL_STRICT="1")
    assert ours["outputs"] == [20] * 3
