"""A prefill worker and a decode worker, joined over loopback. `serve` holds every token against transformers'."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.runtime_context import get_context

from fusedpool.sglang.features.disaggregation.hooks import DisaggregationFeature, _retraction_device_transfers
from fusedpool.sglang.features.disaggregation.recovery import LOST
from fusedpool.sglang.startup import coverage
from tests.sglang import plants
from tests.sglang.parts import Parts, configurator, objection
from tests.sglang.runs import LAZY, TWO_RANKS
from tests.sglang.worker_probes import (
    costs,
    keep_waves_whole,
    land_late,
    pad_a_prefill,
    pad_arrivals,
    publish_later,
    read_at_once,
)
from tests.sglang.workers import ROLES, count_runs, serve

pytestmark = pytest.mark.sglang

CACHING = {"disaggregation_decode_enable_radix_cache": True}
MAMBA = {"prefill": LAZY, "max_mamba_cache_size": 32}
IN_TURN = {"disable_overlap_schedule": True}


def figures(ranks):
    """The requests that were resumed and the resets, which all ranks must agree on."""
    (agreed,) = {(rank["recomputed_requests"], rank["resets"]) for rank in ranks}
    return agreed


def only_lost(run):
    return all(LOST in error for error in run.errors)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense", {"max_total_tokens": 768, "decode": CACHING}),
        ("swa", {"chunked_prefill_size": 64, "decode": {"max_total_tokens": 896, "swa_full_tokens_ratio": 0.6}}),
        ("swa", {"page_size": 1, "max_total_tokens": 768, **IN_TURN}),
    ],
    ids=["dense", "window", "window at page size 1"],
)
def test_tight_workers_give_the_right_tokens_through_retractions_and_aborts(model, options):
    run = serve(model, ("turns", 8, 100), ("aborts", 12), ("wave",), **options)
    assert run.retractions and run.cached and len(run.errors) == 12
    assert all(rank["pools"][0]["launches"] for rank in (*run.prefill, *run.decode))


def test_tight_mamba_workers_give_the_right_tokens_through_retractions_and_aborts():
    # Without overlap, no step is in flight as SGLang backs up a retracted request's state.
    decode = {"max_total_tokens": 192, "num_reserved_decode_tokens": 1, **IN_TURN}
    run = serve("gdn", ("alike", 3, 44, 24), ("aborts", 2, 100), ("turns", 1, 6), decode=decode, **MAMBA)
    assert run.retractions and len(run.errors) == 2


def test_page_ids_are_read_only_behind_the_launch_or_the_copy_that_gives_them():
    run = serve("swa", ("turns",), decode=CACHING, prepare={"decode": [publish_later], "prefill": [land_late]})
    assert run.decode[0]["rows_written"] == [True] * 16 and run.prefill[0]["late_copies"] and not run.errors


def test_a_sender_that_takes_no_event_gets_ids_that_have_landed():
    run = serve("swa", ("wave",), prepare={"prefill": [land_late, read_at_once]})
    assert not run.errors and "late_copies" not in run.prefill[0]


@pytest.mark.parametrize("model", ["dense", "swa", "gdn"])
def test_launches_do_not_grow_with_the_batch_and_are_never_more_than_stocks(model):
    ours, stock = costs(model, (8, 256)), costs(model, (8,), active=False)
    for event, (few, many) in ours.items():
        ((launches, syncs),) = stock[event]
        assert 0 < few[0] <= launches and few[1] <= syncs, event
        assert few == many, event


@pytest.mark.parametrize("ranks", [1, 2])
def test_requests_that_a_double_free_padded_go_on_where_their_kv_is_still_good(ranks):
    bugs = {
        "prefill": [keep_waves_whole, partial(plants.evict_twice, 2)],
        "decode": [partial(plants.pad_a_decode, 5), partial(plants.release_twice, 10)],  # after the 8 retractions
    }
    options = {
        "page_size": 1,
        "tp_size": ranks,
        "prefill": {"max_total_tokens": 832},
        "env": TWO_RANKS if ranks > 1 else {},
    }
    run = serve("dense", ("wave",), ("turns",), prepare=bugs, faulty=ROLES, **options)
    assert not run.errors and run.prefill[0]["faults"]["double_free"] == run.decode[0]["faults"]["double_free"] == 1
    assert figures(run.decode) == (8, 0) and figures(run.prefill)[0]


@pytest.mark.parametrize("decode", [{}, CACHING], ids=["uncached", "cached"])
def test_requests_whose_kv_was_sent_to_padding_are_aborted_and_the_next_are_served(decode):
    run = serve(
        "swa", ("wave",), ("wave",), decode=decode, prepare={"decode": [partial(pad_arrivals, 1)]}, faulty=["decode"]
    )
    assert len(run.errors) == 8 and only_lost(run) and all(run.outputs[8:])
    assert figures(run.decode) == (0, bool(decode))


@pytest.mark.parametrize("options", [{}, IN_TURN], ids=["overlap", "in turn"])
def test_a_padded_chunk_aborts_only_requests_of_which_something_was_sent(options):
    bugs = {"prefill": [keep_waves_whole, partial(pad_a_prefill, 2)]}
    run = serve("swa", ("turns",), page_size=4, chunked_prefill_size=128, prepare=bugs, faulty=["prefill"], **options)
    resumed, resets = figures(run.prefill)
    assert resumed and resets == 1 and 1 <= len(run.errors) <= 2 and only_lost(run)


def test_a_mamba_request_is_aborted_after_a_padded_step_has_advanced_its_state():
    bugs = {"prefill": [keep_waves_whole, partial(pad_a_prefill, 1)], "decode": [partial(plants.pad_a_decode, 3)]}
    run = serve("gdn", ("alike", 2, 14, 8), ("alike", 1, 14, 4), prepare=bugs, faulty=ROLES, **MAMBA)
    assert len(run.errors) == 2 and only_lost(run) and figures(run.prefill)[0] == 2


def test_a_decode_worker_whose_books_are_wrong_starts_afresh():
    bugs = {"decode": [partial(plants.at_decode, 5, plants.free_a_page_in_use)]}
    run = serve("dense", ("wave", 12), ("wave",), prepare=bugs, faulty=["decode"])
    assert figures(run.decode) == (0, 1) and len(run.errors) == 12 and only_lost(run)


def test_a_backup_skips_the_device_assertions_of_its_own_thread_alone():
    def copy(cache, req):
        torch._assert_async(torch.tensor(False))
        with ThreadPoolExecutor(1) as other:
            return other.submit(torch._assert_async, torch.tensor(False)).exception()

    cache = SimpleNamespace(token_to_kv_pool_allocator=SimpleNamespace(fusedpool_recovery="a recovery"))
    assert isinstance(_retraction_device_transfers(copy, cache, None), RuntimeError)


def runs_of_prompts(parts, seed):
    """Requests of mixed lengths come, decode and go. The runs of consecutive pages that each prompt lay in."""
    rng, lengths, runs = random.Random(seed), {}, []
    for _ in range(600):
        row, length = rng.randrange(1, 9), rng.choice([20, 60, 100, 400])
        if row in lengths:
            parts.allocator.free_segment(parts.table[row, : lengths.pop(row)], start_pos=0)
        elif parts.grow([(row, 0, length)]):
            lengths[row] = length
            slots = parts.table[row, :length:4].long()
            sides = [slots, parts.allocator.translate_loc_from_full_to_swa(slots)] if parts.windowed else [slots]
            runs.append(sum(count_runs(side // 4) for side in sides))
        if lengths and parts.grow([(row, length, length + 1) for row, length in lengths.items()], "alloc_decode"):
            lengths = {row: length + 1 for row, length in lengths.items()}
    return runs


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("window_pages", [None, 450], ids=["dense", "window"])
def test_prompts_lie_in_about_as_few_runs_as_stocks(window_pages):
    def total(**options):
        return sum(runs_of_prompts(Parts(4, 512, window_pages, width=512, **options), seed=0))

    ours, stock, unsorted = total(need_sort=True), total(need_sort=True, ours=False), total()
    assert ours <= 1.25 * stock < unsorted


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("seed", range(3))
def test_a_freed_page_is_reused_only_after_the_event_that_stood_at_its_free_as_in_stock(seed):
    def history(ours):
        allocator, rng = Parts(4, 24, need_sort=True, ours=ours).allocator, random.Random(seed)
        assert allocator.supports_reuse_guard
        held, log = [], []
        for step in range(200):
            allocator.set_reuse_guard_event(SimpleNamespace(synchronize=partial(log.append, f"wait for {step}")))
            if held and rng.random() < 0.4:
                allocator.free_segment(held.pop(rng.randrange(len(held))), start_pos=0)
            if (size := 4 * rng.randrange(1, 4)) <= allocator.available_size() and rng.random() < 0.5:
                held.append(allocator.alloc(size))
                log.append(held[-1].tolist())
        return log

    assert history(ours=True) == history(ours=False)
    assert sum(isinstance(entry, str) for entry in history(ours=True)) > 3


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("pp_size", 2, "pipeline parallelism"),
        ("enable_streaming_session", True, "streaming sessions"),
        ("disaggregation_decode_enable_offload_kvcache", True, "KV offload"),
        ("disaggregation_decode_host_receive_threshold", 0.5, "host memory"),
        ("disaggregation_transfer_backend", "ascend", "the ascend transfer back end"),
    ],
)
@pytest.mark.usefixtures("server")
def test_a_worker_steps_aside_for_an_uncovered_option(option, value, words):
    with get_context().override_server_args(disaggregation_mode="decode"):
        assert objection(DisaggregationFeature, None, coverage.traits_of(configurator())) is None
    with get_context().override_server_args(disaggregation_mode="decode", **{option: value}):
        assert words in objection(DisaggregationFeature, None, coverage.traits_of(configurator()))


@pytest.mark.usefixtures("server")
def test_a_worker_steps_aside_for_a_window_ring_and_for_another_hook_on_its_table(monkeypatch):
    allocator = Parts(4, 8, 6, need_sort=True, ours=False).allocator
    check = DisaggregationFeature(None, frozenset()).prepare, SimpleNamespace(token_to_kv_pool_allocator=allocator)
    assert objection(*check) is None
    monkeypatch.setattr(DecodeReqToTokenPool.write, "__wrapped__", print, raising=False)
    assert "another plugin" in objection(*check)
    allocator._swa_req_ring = True
    assert "window ring" in objection(*check)
