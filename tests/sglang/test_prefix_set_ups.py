"""Twins and cuts on real engines with adapters, images, embeddings, all three kinds of memory, or a pipeline."""

import pytest

from tests.sglang import prefix_set_ups as set_ups
from tests.sglang import unified_runs
from tests.sglang.forked import run_forked
from tests.sglang.prefix_set_ups import ROOMY, ask, tokens
from tests.sglang.runs import TWO_RANKS
from tests.sglang.state_grid import NO_BUFFER
from tests.sglang.test_state_slots import register_qwen3_5, save_model_for_two_stages

pytestmark = pytest.mark.sglang

CUTTING = NO_BUFFER | {"page_size": 1, "max_mamba_cache_size": 64}
PROMPT = tokens(330, 0)


def questions(count, seed):
    return [tokens(300, seed) + tokens(30, seed + 1 + place) for place in range(count)]


def ask_under_adapters(model, folder, prompts, names, num_tokens, **server):
    run_forked(set_ups.save_adapters, model, folder, "ab")
    server |= set_ups.adapter_server(folder, "ab") | {"prepare": set_ups.pin_nothing}
    return ask(model, set_ups.under_adapters, (folder, prompts, names, num_tokens), **server)[0]


@pytest.mark.parametrize(("model", "server", "hit"), [("dense", {}, 329), ("gdn", CUTTING, 320)], ids=["dense", "cuts"])
def test_equal_prompts_are_twins_only_under_one_adapter(model, server, hit, tmp_path):
    answers = ask_under_adapters(model, tmp_path, [PROMPT] * 15, ["a", "b", None] * 5, 4, **server)
    assert answers == ([], [0] * 3 + [hit] * 12)


def test_twins_and_a_held_queue_get_their_turn_where_one_adapter_runs_at_a_time(tmp_path):
    tight = {"max_loras_per_batch": 1, "max_total_tokens": 800, "page_size": 16}
    answers = ask_under_adapters("swa", tmp_path, questions(18, 0), ["a", "b", None] * 6, 64, **tight)
    assert not answers.wrong and min(answers.hits[3:]) >= 256


def test_no_twin_resumes_within_an_image_that_attends_both_ways(tmp_path):
    """The prompts part just after their image, and the last page that they share ends within it."""
    run_forked(set_ups.save_gemma3, tmp_path)
    calls = ([[(tokens(before, before), before, tokens(30, place)) for place in range(6)]] for before in (55, 311))
    server = set_ups.IMAGE_SERVER | {"page_size": 64, "context_length": 1024, "prepare": set_ups.attend_within_images}
    assert ask(tmp_path, set_ups.about_images, *calls, **server) == [([], [0] * 6)] * 2


def test_an_encoder_has_no_twins(tmp_path):
    run_forked(set_ups.save_bert, tmp_path)
    assert not ask(tmp_path, set_ups.embeddings, [questions(6, 0)], is_embedding=True)[0].wrong


def test_no_wait_or_cut_takes_tokens_from_a_prompts_hidden_states_or_logprobs():
    states = questions(6, 0), ["states"] * 6
    logprobs = questions(8, 10), [100, *[None] * 5, 0, 280]
    answers = ask("gdn", set_ups.readouts, states, logprobs, enable_return_hidden_states=True, **CUTTING)
    assert answers == [([], [0] * 6), ([], [0, 0, 256, 256, 256, 256, 0, 256])]


def test_a_request_behind_twins_gets_the_hidden_states_of_its_whole_prompt():
    behind, without = (questions(7, 0), [None] * 6 + ["states"]), (questions(7, 10), [None] * 7)
    answers = ask("dense", set_ups.readouts, behind, without, enable_return_hidden_states=True)
    assert answers == [([], [0] * 7), ([], [0] + [300] * 6)]


def test_no_twin_waits_while_a_readout_is_queued():
    assert ask("dense", set_ups.pooled_last, (questions(7, 0), [10, 200])) == [[0] * 7]


@pytest.mark.parametrize("server", [{}, CUTTING], ids=["checkpoints", "cuts"])
def test_twins_resume_from_both_a_window_and_a_state(server):
    assert unified_runs.serve("window+state", "samples", count=6, new=24, **ROOMY | server).cached >= 3 * 5 * 256


def test_two_pipeline_stages_cut_a_prefill_at_the_same_token(tmp_path):
    run_forked(save_model_for_two_stages, tmp_path)
    stages = {"pp_size": 2, "env": TWO_RANKS, "prepare": register_qwen3_5}
    prompts = [tokens(66, 0) + tokens(1, 1 + place) for place in range(10)]
    assert ask(tmp_path, set_ups.readouts, (prompts, [None] * 10), **CUTTING | stages) == [([], [0] * 2 + [64] * 8)]
