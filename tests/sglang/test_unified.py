"""Unified memory in a real engine. Every run is active under FUSEDPOOL_STRICT, and every token of it is right."""

import json
from functools import partial

import pytest

from tests.sglang import set_ups
from tests.sglang.runs import TWO_RANKS
from tests.sglang.unified_runs import MODELS, free_twice, serve

pytestmark = pytest.mark.sglang

TIGHT = {
    "max_total_tokens": 640,
    "max_mamba_cache_size": 24,
    "swa_full_tokens_ratio": 0.3,
    "schedule_conservativeness": 0.1,
    "chunked_prefill_size": 64,
}
NO_BUFFER = {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True, "page_size": 1}


def outcome(run):
    return run.outputs, run.rank["steps"], run.retractions, run.cached


@pytest.mark.parametrize("kinds", ["window", "state"])
def test_a_real_model_gives_transformers_tokens(kinds):
    assert serve(kinds, "alike", count=1, new=18, real=True).rank["launches"]


@pytest.mark.parametrize("kinds", MODELS)
def test_a_tight_pool_serves_as_stock_does_with_no_walk_over_pages(kinds):
    env = {"FUSEDPOOL_DISABLE_RESERVE": "1"}  # The same admission, so that the same requests are retracted.
    ours, stock = (serve(kinds, "hopeful", "turns", new=90, stock=stock, env=env, **TIGHT) for stock in (False, True))
    assert outcome(ours) == outcome(stock) and ours.retractions and ours.cached
    assert ours.rank["calls"]["moves"] and "walks" not in ours.rank["calls"]
    assert "walks" in stock.rank["calls"] or kinds != "window+state"  # With two bands, stock walks only when idle.
    assert ours.rank["host_syncs"] == 0


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ("window+state", {"enable_mixed_chunk": True}),
        ("window+state", {"mamba_radix_cache_strategy": "extra_buffer", "disable_overlap_schedule": True}),
        ("state", NO_BUFFER),
        ("window", {"page_size": 1}),
        ("window", {"disable_radix_cache": True}),
    ],
    ids=["mixed chunks", "eager, no overlap", "no buffer", "page 1", "no cache"],
)
def test_aborts_and_retractions_leak_nothing(kinds, options):
    run = serve(kinds, "hopeful", "aborts", "turns", new=70, **TIGHT | options)
    assert run.aborted == 12


def test_streaming_sessions_leak_nothing():
    run = serve("window+state", "sessions", count=3, new=30, enable_streaming_session=True)
    assert (len(run.outputs), run.aborted) == (9, 1) and run.cached


def test_two_ranks_recover_from_a_double_free_in_step():
    run = serve("window", "turns", tp_size=2, env=TWO_RANKS, plant=partial(free_twice, "stage_evictions", 2))
    assert [(rank["resets"], rank["steps"]) for rank in run.ranks] == [(1, run.rank["steps"])] * 2


def test_two_pipeline_stages_keep_the_same_pages():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = {"json_model_override_args": json.dumps(layers), "load_format": "dummy"}
    run = serve("window", "hopeful", "turns", new=60, pp_size=2, env=TWO_RANKS, **model, **TIGHT)
    assert len(run.ranks) == 2 and all(rank["calls"]["moves"] for rank in run.ranks)


def test_data_parallel_ranks_each_keep_their_own_pages():
    env = {**TWO_RANKS, "SGLANG_ENABLE_RUNNING_REQS_CHECK": "0"}  # The client holds requests in no list.
    ranks = {"tp_size": 2, "attn_dp_size": 2, "max_running_requests": 16, "chunked_prefill_size": 128}
    run = serve("window+state", "hopeful", "turns", count=12, new=70, env=env, **TIGHT | ranks)
    assert len(run.ranks) == 2 and all(rank["calls"]["moves"] for rank in run.ranks)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_mla_pages_move_and_leak_nothing(sparse, tmp_path):
    model = set_ups.kimi_linear_server(tmp_path, sparse)
    run = serve("state", "hopeful", "aborts", "turns", new=90, **model, **TIGHT)
    assert run.aborted == 12 and run.cached and run.rank["calls"]["moves"]


@pytest.mark.parametrize("kinds", ["window", "state"])
def test_sglang_refuses_beam_search_even_with_no_prefix_cache(kinds):
    """Unified memory is only for models with windows or states, so the plugin need not allocate for beams there."""
    options = NO_BUFFER | {"disable_radix_cache": True}
    assert serve(kinds, "refused_beams", "alike", count=1, new=2, **options).outputs


def test_a_lazy_request_is_debited_once_and_holds_a_second_checkpoint_only_at_a_boundary():
    calls = serve("state", "burst", new=70, chunked_prefill_size=64).rank["calls"]
    assert calls["states debited"] == 8  # a working slot, though each prompt takes two passes
    assert (calls["checkpoints elsewhere"], calls["checkpoints at a boundary"]) == (1, 2)


def test_a_burst_leaves_room_to_decode():
    """SGLang's own admission does it here. On static pools, stock retracts 15 of these."""
    pool = {"max_total_tokens": 4096, "swa_full_tokens_ratio": 0.1, "chunked_prefill_size": 256}
    run = serve("window", "hopeful", "burst", count=40, new=24, max_running_requests=48, **pool)
    assert run.retractions == 0 and 8 < run.rank["peak_batch"] < 40


def counted(kinds, count, *scripts, **options):
    wide = {"max_running_requests": count, "chunked_prefill_size": 1 << 15, "max_prefill_tokens": 1 << 15}
    run = serve(kinds, *scripts, count=count, new=50, counted=True, **wide, **options)
    return run.rank["events"] | {"cached": run.cached}


@pytest.mark.parametrize("count", [8, 256])
def test_each_event_launches_as_much_for_256_requests_as_for_8(count):
    pool = {"max_total_tokens": 1 << 15, "swa_full_tokens_ratio": 1, "max_mamba_cache_size": 1280}
    most = counted("window+state", count, "alike", **pool)
    assert most["finishes"] == count
    assert most.items() >= {"decode": 1, "boundary": 1, "each free": 0, "checkpoints": 0, "syncs": 0}.items()
    assert most["frees"] <= 2 and 0 < most["move"] <= 2 * 3  # Which of the three bands move depends on the layout.


@pytest.mark.parametrize(("count", "options"), [(8, {}), (64, {}), (64, NO_BUFFER)], ids=["8", "64", "no buffer"])
def test_a_full_prefix_cache_evicts_and_takes_checkpoints_with_no_launch_for_each(count, options):
    pool = {"max_total_tokens": 128 * count, "max_mamba_cache_size": 4 * count}
    most = counted("state", count, "crowds", hybrid_cache_checkpoints_level=3, **pool, **options)
    assert most["checkpoints made"] == count and most["cached"] and most["nodes evicted"] >= count
    # With no ping-pong buffer, SGLang's copy of the states follows the one launch that binds their slots.
    assert (most["each free"], most["checkpoints"], most["syncs"]) == (0, 8 if options else 0, 0)
    assert most["frees"] <= 2 + most["move"] // 2  # A move comes after the frees that made room for it.


@pytest.mark.parametrize(
    ("kinds", "method", "nth"),
    [
        ("window", "free_units", 2),
        ("state", "stage_entry", 2),
        ("state", "free_state_slots", 1),
        ("window+state", "stage_evictions", 3),
    ],
)
def test_a_double_free_gives_no_wrong_token(kinds, method, nth):
    run = serve(kinds, "hopeful", "turns", new=70, plant=partial(free_twice, method, nth), **TIGHT)
    assert run.rank["faults"]["double_free"] and run.rank["resets"] == 1
