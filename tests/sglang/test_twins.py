"""Requests that bring one prefix together, on the real scheduler."""

from dataclasses import replace

import pytest

from tests.sglang.grid import compare, counts_of, shortfalls
from tests.sglang.runs import HOST_CACHE, LAZY, serve
from tests.sglang.state_grid import EAGER, NO_BUFFER
from tests.sglang.traffic import Traffic

pytestmark = pytest.mark.sglang

SAMPLES = Traffic(32, 32, 1500, 20, "exact", page_size=16, samples=8, by_work=True)
MAMBA = replace(SAMPLES, states=True, server=EAGER)
UNBUFFERED = replace(MAMBA, page_size=1, server=NO_BUFFER)
LONG_QUESTIONS = Traffic(
    16, 8, 1100, 20, "exact", 1024, 16, spread=False, samples=2, question=3000, server={"chunked_prefill_size": 2048}
)
STATES_ON_HOST = HOST_CACHE | {"hicache_mem_layout": "page_first_direct", "max_mamba_cache_size": 64}
FEW_UNBUFFERED = NO_BUFFER | {"page_size": 1, "max_mamba_cache_size": 12}
CASES = {
    "dense": SAMPLES,
    "questions": replace(SAMPLES, question=30),
    "chunked": replace(SAMPLES, server={"chunked_prefill_size": 1024}),
    "window": replace(SAMPLES, window=128, window_tokens=1 << 15),
    "window, questions": replace(SAMPLES, window=128, window_tokens=1 << 15, question=300),
    "mamba": MAMBA,
    "mamba, whole blocks": replace(MAMBA, prompt=1024, spread=False),
    "mamba, questions": replace(MAMBA, question=100),
    "no buffer": UNBUFFERED,
    "no buffer, in chunks": replace(UNBUFFERED, question=100, server=NO_BUFFER | {"chunked_prefill_size": 500}),
    "no buffer, few slots": replace(UNBUFFERED, question=100, slots=12),
    "priorities": replace(SAMPLES, priorities=True),
    "drafts": replace(SAMPLES, drafts=3),
    "tensor": replace(MAMBA, server=EAGER | {"tp_size": 2}),
}


@pytest.mark.parametrize("traffic", CASES.values(), ids=CASES)
def test_a_prefix_is_prefilled_once(traffic):
    prompts = traffic.requests()[0]["input_ids"]
    once = sum(map(len, prompts[:: traffic.samples])) + traffic.count * (traffic.question + 64)
    assert counts_of(traffic, FUSEDPOOL_STRICT="1")["prefilled"] <= once


@pytest.mark.parametrize(
    "traffic",
    [
        replace(SAMPLES, count=8, prompt=200, samples=2),
        replace(SAMPLES, server={"disable_radix_cache": True}),
        replace(UNBUFFERED, server=NO_BUFFER | {"chunked_prefill_size": -1}),
        replace(SAMPLES, count=128, running=4, prompt=100, new=8, samples=32, spread=False),
        replace(LONG_QUESTIONS, window_tokens=3328),
        replace(LONG_QUESTIONS, window_tokens=6144),
    ],
    ids=["little to save", "no prefix cache", "no chunks to cut", "few rows", "3 windows", "6 windows"],
)
def test_no_pass_is_added_with(traffic):
    stock, ours = compare(traffic)
    assert ours["passes"] <= stock["passes"]


@pytest.mark.parametrize(
    "model",
    [{}, {"window": 128, "window_tokens": 1 << 16}, {"states": True, "server": EAGER}],
    ids=["dense", "window", "mamba"],
)
def test_the_twins_of_many_leaders_share_one_wait(model):
    traffic = Traffic(64, 64, 1100, 2, "exact", page_size=16, spread=False, samples=2, **model)
    stock, ours = compare(traffic)
    assert ours["prefilled"] < 0.55 * stock["prefilled"] and ours["passes"] <= stock["passes"]


def test_twins_start_in_the_memory_that_was_kept_for_them_although_a_later_leader_is_refused():
    traffic = Traffic(32, 32, 1500, 400, "ignore_eos", page_size=16, spread=False, samples=8, full_tokens=10_240)
    ours = counts_of(traffic, FUSEDPOOL_STRICT="1")
    assert ours["passes"] < 2 * 410 and ours["wait"] < 210


@pytest.mark.parametrize("server", [{}, {"chunked_prefill_size": -1}], ids=["in chunks", "whole"])
def test_no_long_prompt_passes_twins(server):
    groups = (4, 1500, 8, 0, 0), (1, 60_000, 8, 0, 0)
    assert not shortfalls(*compare(replace(SAMPLES, count=5, samples=4, spread=False, groups=groups, server=server)))


def test_nobody_passes_a_twin_where_requests_have_priorities():
    traffic = replace(SAMPLES, count=8, prompt=1100, new=2, samples=2, spread=False)
    servers = {}, {"enable_priority_scheduling": True, "default_priority_value": 0}
    plain, ranked = (counts_of(replace(traffic, server=server), FUSEDPOOL_STRICT="1") for server in servers)
    assert ranked["passes"] > plain["passes"] + 3 and ranked["prefilled"] == plain["prefilled"]


def test_many_pairs_that_each_repeat_little_save_more_than_their_wait_costs():
    stock, ours = compare(replace(SAMPLES, prompt=200, samples=2))
    assert ours["work"] < stock["work"]


def test_no_twin_waits_where_that_would_empty_a_pipeline():
    stock, ours = compare(replace(SAMPLES, server={"pp_size": 2}))
    assert ours["prefilled"] == stock["prefilled"]


def test_a_small_window_pool_keeps_a_branch_where_twins_skip_most_of_their_prefill():
    stock, ours = compare(replace(LONG_QUESTIONS, prompt=6000, question=300, window_tokens=6144, by_work=True))
    assert ours["work"] < 0.9 * stock["work"]


def test_with_no_buffer_a_system_prompt_is_cached_although_its_requests_come_one_by_one():
    traffic = replace(UNBUFFERED, prompt=50, new=4, spread=False, samples=1, shared=1024, clients=1)
    assert counts_of(traffic, FUSEDPOOL_STRICT="1")["prefilled"] == 3 * 1024 + traffic.count * 50


def test_with_no_buffer_prefills_are_not_cut_for_states_that_are_evicted_before_their_next_use():
    traffic = Traffic(500, 1024, 100, 2, "exact", states=True, slots=24, shared=130, num_shared=40, clients=48)
    assert not shortfalls(*compare(replace(traffic, server=NO_BUFFER, by_work=True)))


def test_with_no_buffer_short_prompts_still_pass_a_long_one_that_is_being_chunked():
    groups, server = ((1, 30000, 8, 0, 0), (40, 50, 8, 1, 0)), NO_BUFFER | {"schedule_policy": "shortest-prefill-first"}
    traffic = Traffic(41, 64, 0, 0, "exact", states=True, spread=False, shared=256, groups=groups, server=server)
    assert not shortfalls(*compare(traffic))


def test_twins_of_a_cached_state_need_one_slot_each():
    traffic = replace(MAMBA, samples=32, question=20, new=100, spread=False, slots=34)
    assert counts_of(traffic, FUSEDPOOL_STRICT="1")["passes"] < 110


def test_the_forecast_counts_on_no_prefix_that_another_sample_still_holds():
    traffic = Traffic(256, 128, 1000, 200, "exact", page_size=16, full_tokens=34560, sigma=0.4, samples=4, by_work=True)
    stock, ours = compare(traffic)
    assert not shortfalls(stock, ours) and ours["retractions"] < 5


@pytest.mark.parametrize(
    ("model", "server"),
    [
        ("dense", {}),
        ("swa", {}),
        ("gdn", LAZY),
        ("gdn", {**LAZY, **STATES_ON_HOST, "chunked_prefill_size": 256}),
        ("gdn", FEW_UNBUFFERED),
        ("gdn", FEW_UNBUFFERED | {"enable_mixed_chunk": True, "chunked_prefill_size": 200}),
        ("swa", {"chunked_prefill_size": 256}),
    ],
    ids=["dense", "window", "mamba", "mamba in chunks", "no buffer", "no buffer in mixed chunks", "window in chunks"],
)
def test_the_tokens_are_right_where_twins_resume_from_their_leader(model, server):
    run = serve(model, "samples", count=6, new=24, max_total_tokens=8192, max_running_requests=32, **server)
    assert run.cached >= 3 * 4 * 256
