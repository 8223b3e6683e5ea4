"""Real engines under SGLang's strict memory checks. Stock's greedy tokens are transformers', the oracle here."""

from types import SimpleNamespace

import pytest

from tests.sglang.engines import around
from tests.sglang.runs import DRAFTS, HOST_CACHE, LAZY, TWO_RANKS, serve

pytestmark = pytest.mark.sglang

TIGHT = {"swa_full_tokens_ratio": 0.15, "chunked_prefill_size": 64, "schedule_conservativeness": 0.1}
BURST = {
    "max_total_tokens": 16384,
    "swa_full_tokens_ratio": 0.1,
    "max_running_requests": 48,
    "chunked_prefill_size": 256,
}


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_dense_model_serves_through_aborts_and_a_cache_flush(page_size):
    run = serve("dense", "turns", "aborts", "flush", "turns", page_size=page_size)
    assert run.cached and run.aborted == 12


def test_two_ranks_keep_the_same_books():
    first, second = serve("dense", "turns", tp_size=2, env=TWO_RANKS).ranks
    assert first == second


@pytest.mark.parametrize(
    ("page_size", "env"), [(16, {}), (1, {}), (16, {"SHIM_TRITON": "1"})], ids=["16", "1", "gpu-paths"]
)
def test_a_tight_window_pool_serves_with_few_retractions(page_size, env):
    assert serve("swa", "turns", new=120, page_size=page_size, env=env, **TIGHT).retractions <= 8  # stock: 18 or 28


def test_a_window_model_serves_through_retractions_aborts_and_a_cache_flush():
    env = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25", "SGLANG_SWA_EVICTION_INTERVAL": "8"}
    run = serve("swa", "aborts", "flush", "turns", new=60, enable_mixed_chunk=True, chunked_prefill_size=64, env=env)
    assert run.retractions and run.aborted == 12 and run.ranks[0]["overlap"]


def test_the_triton_kernels_serve_in_the_interpreter():
    env = {"FUSEDPOOL_BACKEND": "triton", "SGLANG_SWA_EVICTION_INTERVAL": "8"}
    assert "triton back end" in serve("swa", "turns", count=4, new=50, env=env, **TIGHT).lines[0]


@pytest.mark.parametrize("new", [12, 24])
def test_a_burst_that_stock_retracts_is_served_with_no_retraction(new):
    stock = serve("swa", "burst", count=40, new=new, env={"FUSEDPOOL_DISABLE": "1"}, active=False, **BURST)
    ours = serve("swa", "burst", count=40, new=new, **BURST)
    assert ours.outputs == stock.outputs
    assert ours.retractions == 0 < stock.retractions


def test_a_lazy_mamba_model_serves():
    run = serve("gdn", "turns", new=70, max_mamba_cache_size=40, **LAZY)
    assert run.cached and run.ranks[0]["allocators"] == ["PagedAdapter", "SlotAdapter"]


def test_streaming_sessions_on_a_lazy_mamba_model_leak_nothing():
    options = {"enable_streaming_session": True, "max_mamba_cache_size": 40, **LAZY}
    run = serve("gdn", "sessions", "aborts", new=30, **options)
    assert (len(run.outputs), run.aborted) == (9, 13) and run.cached


def test_a_window_model_serves_with_the_radix_cache_off():
    assert serve("swa", "turns", new=60, disable_radix_cache=True, **TIGHT).cached == 0


def test_speculative_decoding_serves():
    assert serve("dense", "repeats", count=2, new=10, **DRAFTS).drafts_accepted


def test_the_hierarchical_cache_loads_pages_and_peers_back():
    assert serve("swa", "revisits", new=20, max_total_tokens=1024, **HOST_CACHE).loaded_back


def test_a_server_whose_prefix_cache_keeps_the_pool_full_never_syncs():
    env = {"SGLANG_CHECK_KV_PAGE_INVARIANTS": "0"}  # That check reads the free list.
    run = serve("swa", "revisits", new=20, max_total_tokens=1024, env=env)
    assert run.cached < 8 * 112  # Some prompts were evicted before they came back.
    assert run.ranks[0]["pools"][0]["host_syncs"] == 0


def note_streams():
    """Fail a scheduler whose pools launch on another stream than its own, or wait for more than the result's step."""
    import torch
    from sglang.srt.managers.scheduler import Scheduler

    from fusedpool.runtime.device import Device

    state = SimpleNamespace(scheduler=None, processing=None)

    def starting(run_event_loop, scheduler):
        state.scheduler = scheduler
        assert scheduler.schedule_stream is not scheduler.forward_stream
        run_event_loop(scheduler)

    def ordering(order, device):
        assert not state.scheduler or torch.cpu.current_stream() is state.scheduler.schedule_stream

    def processing(process, scheduler, batch, result):
        state.processing = batch.forward_iter
        process(scheduler, batch, result)
        state.processing = None

    def recording(record_event, device):
        step = state.scheduler.forward_ct + 1

        def wait():
            assert step == state.processing or state.scheduler.is_fully_idle()

        return wait

    around(Scheduler, "run_event_loop", starting)
    around(Scheduler, "process_batch_result", processing)
    around(Device, "order", ordering)
    around(Device, "record_event", recording)


@pytest.mark.parametrize(("model", "server"), [("swa", {}), ("dense", {"pp_size": 2, "env": TWO_RANKS})])
def test_pools_work_on_the_schedulers_stream_and_wait_only_with_a_result(model, server):
    run = serve(
        model, "revisits", new=8, prepare=note_streams, chunked_prefill_size=64, max_total_tokens=1024, **server
    )
    assert run.ranks[0]["launches"] and run.ranks[0] == run.ranks[-1]
