"""Conversations that do not all fit in memory, on the real scheduler. The counts repeat exactly."""

from array import array
from dataclasses import replace

import pytest

from fusedpool.admission.conversations import Conversations
from fusedpool.sglang.prefix_keys import prompt_keys
from tests.sglang import conversation_grid, state_grid
from tests.sglang.engines import around
from tests.sglang.grid import compare, counts_of
from tests.sglang.runs import HOST_CACHE, LAZY, serve
from tests.sglang.traffic import Traffic

pytestmark = pytest.mark.sglang

OFF = {"FUSEDPOOL_DISABLE_FEATURES": "conversations"}
AGENTS = Traffic(
    120, 64, 2000, 30, "exact", page_size=16, full_tokens=40_000, clients=24, turns=5, pause=20, by_work=True
)
WINDOW = {"window": 128, "window_tokens": 24_000}
SHORT_WINDOW = {**vars(conversation_grid.draw(1002)), "count": 256}


# These seeds were fixed before any of their results were seen. Do not trade one for another.
@pytest.mark.parametrize("seed", range(9000, 9004))
def test_the_server_is_no_worse_than_stock(seed):
    assert not conversation_grid.shortfalls(*compare(conversation_grid.draw(seed)))


@pytest.mark.parametrize(
    "shape",
    [
        {},
        WINDOW,
        {"states": True},
        {**WINDOW, "server": {"enable_unified_memory": True}},
        {"running": 12},
        SHORT_WINDOW,
    ],
    ids=["dense", "window", "mamba", "unified", "limited rows", "short window pool"],
)
def test_next_turns_find_their_histories_cached(shape):
    stock, ours = compare(replace(AGENTS, **shape))
    assert not conversation_grid.shortfalls(stock, ours)
    assert ours["prefilled"] < 0.8 * stock["prefilled"] and ours["work"] < 0.85 * stock["work"]


@pytest.mark.parametrize("server", [{"tp_size": 2}, {"pp_size": 2}], ids=["tensor", "pipeline"])
def test_two_ranks_let_the_same_turns_go_first(server):
    stock, ours = compare(replace(AGENTS, server=server))
    assert ours["outputs"] == stock["outputs"] and ours["prefilled"] < 0.8 * stock["prefilled"]


def test_a_larger_batch_of_long_mamba_conversations_costs_no_more_work_than_stock():
    stock, ours = compare(state_grid.draw(2084))
    assert ours["running"] > 1.5 * stock["running"] and ours["work"] < stock["work"]


def test_a_larger_batch_does_not_evict_the_documents_of_waiting_requests():
    stock, ours = compare(conversation_grid.draw(119))
    assert ours["running"] > 1.1 * stock["running"] and ours["prefilled"] < stock["prefilled"]


@pytest.mark.parametrize(
    "traffic",
    [
        replace(AGENTS, turns=1),
        replace(AGENTS, full_tokens=1 << 19, running=12),
        replace(AGENTS, priorities=True),
        replace(AGENTS, server={"schedule_policy": "lpm"}),
        replace(AGENTS, server=HOST_CACHE),
    ],
    ids=["single turns", "room for all", "priorities", "another policy", "a host tier"],
)
def test_nothing_changes_with(traffic):
    assert counts_of(traffic, FUSEDPOOL_STRICT="1") == counts_of(traffic, **OFF)


def _log_yielding():
    def logged(first_to_yield, *args, **kwargs):
        if yielding := first_to_yield(*args, **kwargs):
            print("a request yields", flush=True)
        return yielding

    around(Conversations, "first_to_yield", logged)


@pytest.mark.parametrize(
    ("model", "server"),
    [("dense", {}), ("swa", {"swa_full_tokens_ratio": 1}), ("gdn", LAZY)],
    ids=["dense", "window", "mamba"],
)
def test_the_tokens_are_right_where_next_turns_go_first(model, server):
    run = serve(model, "rollouts", "aborts", count=10, new=6, prepare=_log_yielding, max_total_tokens=1024, **server)
    assert run.cached and "a request yields" in run.log


@pytest.mark.parametrize(("logprob_start_len", "num_keys"), [(-1, 3), (130, 2), (0, 0)])
def test_a_prompt_has_no_keys_for_tokens_whose_logprobs_are_wanted(logprob_start_len, num_keys):
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    req = Req("a", "", array("q", range(256)), SamplingParams(), return_logprob=True)
    req.logprob_start_len = logprob_start_len
    assert len(prompt_keys(req, 64)) == num_keys


@pytest.mark.parametrize(
    ("wants", "num_keys"),
    [
        ({"return_hidden_states": "last"}, 3),
        ({"return_hidden_states": True}, 0),
        ({"token_indices_to_pool": [70]}, 0),
        ({"multi_item_delimiter_indices": [70]}, 0),
    ],
)
def test_a_prompt_that_its_answer_is_read_from_has_no_keys(wants, num_keys):
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    assert len(prompt_keys(Req("a", "", array("q", range(256)), SamplingParams(), **wants), 64)) == num_keys
