"""Bugs planted in real engines. Every run must give transformers' tokens, refuse nobody, and end with clean pools."""

import random
import re
from functools import partial

import pytest

from tests.sglang import plants
from tests.sglang.forked import Died
from tests.sglang.runs import DRAFTS, HOST_CACHE, LAZY, TWO_RANKS, serve

pytestmark = pytest.mark.sglang

MAMBA = {**LAZY, "max_mamba_cache_size": 32}
SLIDING = {"env": {"SGLANG_SWA_EVICTION_INTERVAL": "4"}, "new": 64, "swa_full_tokens_ratio": 0.6}


def serve_with(model, plant, *arguments, scripts=("waves",), **options):
    """Eight requests at a time, in pools that their prefix cache keeps full."""
    options = {"new": 24, "max_total_tokens": 832, **options}
    run = serve(model, *scripts, prepare=partial(plant, *arguments), faulty=True, **options)
    assert run.aborted == ("sessions" in scripts)  # That script aborts one turn itself.
    run.figures, *others = [
        {key: rank[key] for key in ("faults", "recomputed_requests", "resets")} for rank in run.ranks
    ]
    assert all(other == run.figures for other in others)
    return run


def seeded_point(seed):
    rng = random.Random(seed)
    model, plant, options = [
        ("dense", plants.evict_twice, {}),
        ("dense", plants.release_twice, {}),
        ("swa", plants.evict_twice, {}),
        ("swa", plants.slide_twice, SLIDING),
        ("gdn", plants.free_state_twice, MAMBA),
        ("gdn", plants.evict_twice, MAMBA),
    ][seed % 6]
    page_size = rng.choice([4, 16] if plant is plants.release_twice or model == "gdn" else [1, 4, 16])
    options = {**options, "page_size": page_size, "seed": seed, "chunked_prefill_size": rng.choice([128, 2048, 2048])}
    return pytest.param(model, plant, rng.randrange(1, 7), options, id=f"{seed}-{model}-{plant.__name__}-{page_size}")


@pytest.mark.parametrize(("model", "plant", "nth", "options"), [seeded_point(seed) for seed in range(24)])
def test_a_double_free_gives_no_wrong_token(model, plant, nth, options):
    assert serve_with(model, plant, nth, **options).figures["faults"]["double_free"] == 1


@pytest.mark.parametrize("nth", [3, 12])
@pytest.mark.parametrize(("model", "options"), [("swa", SLIDING), ("gdn", MAMBA)])
def test_a_padded_decode_gives_no_wrong_token_in_a_window_or_mamba_model(model, options, nth):
    figures = serve_with(model, plants.pad_a_decode, nth, page_size=1, **options).figures
    assert figures["faults"]["exhausted"] and figures["recomputed_requests"]


@pytest.mark.parametrize("overlap", [True, False])
def test_the_requests_of_a_padded_step_are_computed_again_and_the_cache_is_kept(overlap):
    run = serve_with("dense", plants.evict_twice, 2, page_size=1, disable_overlap_schedule=not overlap)
    assert run.figures == {"faults": {"double_free": 1, "exhausted": 1}, "recomputed_requests": 8, "resets": 0}
    assert re.match(
        r"fusedpool met a fault in the KV pool: page \d+ was freed twice \(free_segments, step \d+\)", run.lines[1]
    )
    assert run.lines[-1] == "fusedpool retracted 8 requests after a fault, to compute them again"


def test_a_double_free_that_pads_no_step_costs_no_request_anything():
    run = serve_with("dense", plants.at_decode, 3, plants.free_a_free_page, max_total_tokens=4096)
    assert (run.figures, run.retractions) == ({"faults": {"double_free": 1}, "recomputed_requests": 0, "resets": 0}, 0)


def test_a_bug_that_strikes_at_every_eviction_is_logged_once_and_served_through():
    run = serve_with("dense", plants.evict_twice, 1, True, page_size=4)
    assert run.figures["faults"]["double_free"] > 1 == sum("freed twice" in line for line in run.lines)


@pytest.mark.parametrize(
    ("model", "plant", "options"),
    [
        ("dense", (plants.evict_twice, 2), {"page_size": 1, "chunked_prefill_size": 128}),
        ("dense", (plants.pad_beside_a_finish,), {"page_size": 1}),
        ("gdn", (plants.pad_state_slots,), MAMBA),
        ("swa", (plants.pad_a_decode, 30), {"page_size": 1, **HOST_CACHE}),
    ],
    ids=["a chunk", "a request that ends", "a state slot", "a host cache"],
)
def test_padding_that_may_be_cached_empties_the_cache(model, plant, options):
    figures = serve_with(model, *plant, **options).figures
    assert figures["faults"]["exhausted"] and figures["resets"] == 1


@pytest.mark.parametrize(
    ("model", "plant", "options", "kind"),
    [
        ("dense", (plants.free_past_the_pool, 2), {}, "out_of_range"),
        ("gdn", (plants.free_states_past_the_pool, 2), MAMBA, "out_of_range"),
        ("dense", (plants.at_decode, 5, plants.free_a_page_in_use), {"max_total_tokens": 4096}, "not_held"),
        (
            "swa",
            (plants.at_decode, 5, plants.free_a_window_page_in_use),
            {"max_total_tokens": 4096, "disable_radix_cache": True},
            "bad_peer",
        ),
    ],
)
def test_a_fault_that_leaves_the_books_wrong_empties_the_pools(model, plant, options, kind):
    figures = serve_with(model, *plant, **options).figures
    assert figures["faults"][kind] and figures["resets"] == 1


def test_a_fault_in_the_last_step_is_mended_before_the_idle_check():
    assert serve_with("dense", plants.lose_the_last_release, 8, scripts=["burst"], new=8).figures["resets"] == 1


def test_padding_that_was_counted_as_freed_is_found_when_it_is_spent():
    figures = serve_with("dense", plants.at_decode, 30, plants.free_minus_ones, page_size=1).figures
    assert figures["faults"] == {"exhausted": 1} and figures["recomputed_requests"]


@pytest.mark.parametrize("chunk", [128, 2048])
@pytest.mark.parametrize("ranks", ["tp_size", "pp_size"])
def test_two_ranks_recover_alike(ranks, chunk):
    run = serve_with(
        "dense", plants.evict_twice, 2, page_size=1, env=TWO_RANKS, chunked_prefill_size=chunk, **{ranks: 2}
    )
    assert len(run.ranks) == 2 and run.figures["recomputed_requests"]


def test_drafts_that_ran_on_padding_are_computed_again():
    options = {"scripts": ["repeats"], "count": 2, "new": 8, "page_size": 1, **DRAFTS}
    assert serve_with("dense", plants.pad_a_decode, 3, **options).figures["recomputed_requests"]


def test_a_streaming_session_goes_on_after_its_turn_ran_on_padding():
    options = {"count": 1, "new": 30, "page_size": 1, "enable_streaming_session": True}
    assert serve_with("dense", plants.pad_a_decode, 100, scripts=["sessions"], **options).figures["resets"] == 1


def test_recomputed_requests_pass_a_full_queue():
    run = serve_with("dense", plants.pad_a_decode_with_a_full_queue, scripts=["burst"], page_size=1, count=4)
    assert run.figures["recomputed_requests"] == 4


def test_a_reset_takes_back_the_row_of_a_turn_that_waits():
    options = {"max_total_tokens": 640, "enable_streaming_session": True, "count": 2, "new": 400}
    assert serve_with("dense", plants.pad_beside_a_waiting_turn, scripts=["waiting_turn"], **options).figures["resets"]


def test_a_reset_does_not_wait_for_a_prefetch_that_only_admission_would_end(tmp_path):
    storage = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete", **HOST_CACHE}
    options = {"hicache_host_memory_mode": "buffer_only", "max_running_requests": 1, "page_size": 1, "count": 2}
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)}
    run = serve_with("dense", plants.pad_beside_a_prefetch, scripts=["stored"], new=200, env=env, **storage, **options)
    assert run.figures["resets"] == 1


def test_a_fault_can_be_made_to_stop_the_server():
    with pytest.raises(Died, match=r"was freed twice.*\n.*FUSEDPOOL_STOP_ON_FAULT is set"):
        serve_with("dense", plants.evict_twice, 2, env={"FUSEDPOOL_STOP_ON_FAULT": "1"})
