"""A slice of `make agreement`: a replay beside SGLang's real scheduler, at the flags that the replay prints."""

import json
from dataclasses import replace

import pytest

from fusedpool.replay.config import Config, choose_sizes
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.trace import burst
from fusedpool.replay.traces.reader import read_trace
from tests.sglang.agreement import PASSES, compare, describe, disagreements, draw

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")


# Each kind of model in each room. Seed 13 is retracted, and in 4201 a token of each window counts.
@pytest.mark.parametrize("seed", [0, 2, 4, 6, 7, 8, 9, 13, 15, 17, 22, 23, 4201], ids=describe)
def test_passes_peak_running_and_retractions_agree(seed):
    replayed, real = compare(*draw(seed))
    assert not disagreements(replayed, real), (replayed, real)


@pytest.mark.parametrize(
    ("traffic", "seed"),
    [("prefixes", 4), ("prefixes", 22), ("prefixes", 4109), ("conversations", 6), ("conversations", 3009)],
)
def test_requests_that_share_prefixes_agree_in_their_cache_hits_too(traffic, seed):
    replayed, real = compare(*draw(seed, traffic))
    assert not disagreements(replayed, real) and real.percent_cached > 20, (replayed, real)


@pytest.mark.parametrize("seed", [3001, 3018, 3019], ids=describe)
def test_shared_prefixes_agree_where_the_cache_and_the_running_requests_compete_for_memory(seed):
    replayed, real = compare(*draw(seed, "prefixes"))
    assert not disagreements(replayed, real), (replayed, real)


@pytest.mark.parametrize(
    ("model", "question", "full_tokens"),
    [("dense", 0, 1 << 16), ("dense", 0, 8192), ("swa", 100, 1 << 16), ("mamba", 100, 1 << 16)],
    ids=["samples", "a leader is refused", "window", "mamba"],
)
def test_requests_pass_a_waiting_twin_as_in_the_plugin(model, question, full_tokens, tmp_path):
    """The reader interleaves the groups, since all have one time."""
    sizes = {"timestamp": 0, "input_length": 1040 + question, "output_length": 40}
    own = ([f"{place}/{block}" for block in range(-(-question // 16))] for place in range(48))
    blocks = ([f"group {place // 4}/{block}" for block in range(65)] + rest for place, rest in enumerate(own))
    (log := tmp_path / "log.jsonl").write_text("\n".join(json.dumps(sizes | {"hash_ids": each}) for each in blocks))
    trace = read_trace(str(log), block_tokens=16)
    config = Config(model=model, window=128, state_tokens=146, full_tokens=full_tokens, max_new_tokens=40, **PASSES)
    replayed, real = compare(trace, config, choose_sizes(trace, config))
    assert replayed == real and real.percent_cached > 60


@pytest.mark.parametrize(
    ("traffic", "seed"),
    [("unrelated", 4020), ("prefixes", 3007)],
    ids=["SGLang's own check refuses", "checkpoints hold the memory"],
)
def test_a_refused_request_holds_the_queue_as_in_the_plugin(traffic, seed):
    replayed, real = compare(*draw(seed, traffic))
    assert not disagreements(replayed, real), (replayed, real)


@pytest.mark.parametrize("seed", [1021, 1141], ids=["a token read after a prefill", "a window less a token"])
def test_stocks_admission_agrees_where_one_token_decides(seed):
    trace, config, sizes = draw(seed)
    replayed, real = compare(trace, replace(config, decode_reserve=False), sizes)
    assert replayed == real


@pytest.mark.parametrize(("reserve", "running"), [(False, 5), (True, 17)])
def test_requests_that_ask_for_far_more_than_they_write_run_as_many_at_once(reserve, running):
    trace, config = burst("40x100x14"), Config(max_new_tokens=380, full_tokens=2176, decode_reserve=reserve, **PASSES)
    replayed, real = compare(trace, config, choose_sizes(trace, config))
    assert not disagreements(replayed, real) and replayed.peak_running == real.peak_running == running


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("reserve", [False, True])
def test_the_flags_without_a_prefix_cache_run_as_many_mamba_requests_as_the_replay(reserve, unified):
    shape = {"model": "mamba", "state_tokens": 146, "unified": unified, "prefix_cache": False}
    trace = burst("24x100x300")
    config = Config(state_slots=12, full_tokens=4096 if unified else 16384, decode_reserve=reserve, **shape, **PASSES)
    replayed, real = compare(trace, config, choose_sizes(trace, config))
    assert not disagreements(replayed, real) and (unified or real.peak_running == 12)  # one for each slot


@pytest.mark.parametrize("reserve", [False, True])
def test_the_replay_sets_as_much_aside_as_a_less_conservative_server(reserve):
    config = Config(max_new_tokens=380, full_tokens=2176, decode_reserve=reserve, conservativeness=0.3, **PASSES)
    trace = burst("40x100x14")
    replayed, real = compare(trace, config, choose_sizes(trace, config))
    assert not disagreements(replayed, real) and real.peak_running > 5


@pytest.mark.parametrize("page", [1, 16])
def test_the_least_pool_admits_a_request_with_ignore_eos_that_fills_the_context(page):
    trace, config = burst("1x97x15"), Config(page_size=page, **PASSES)
    replayed, real = compare(trace, config, fit_sizes(trace, config, None).sizes)
    assert replayed == real


def test_a_prompt_far_longer_than_its_fitted_window_pool_is_served_in_as_many_passes():
    trace, config = burst("1x600x8"), Config(model="swa", window=32, chunk_tokens=64, **PASSES)
    sizes = fit_sizes(trace, config, None).sizes
    replayed, real = compare(trace, config, sizes)
    assert replayed == real and sizes.capacities["window"] <= 256


@pytest.mark.parametrize("reserve", [True, False])
def test_long_prompts_whose_windows_slide_together_are_retracted_only_without_the_reserve(reserve):
    shape = {"model": "swa", "window": 32, "page_size": 64, "chunk_tokens": 1024, "window_tokens": 4096}
    trace, config = burst("24x512x150"), Config(decode_reserve=reserve, **shape, **PASSES)
    replayed, real = compare(trace, config, choose_sizes(trace, config))
    assert replayed == real and bool(real.retractions) != reserve
