"""Window eviction, on SGLang's own batch."""

from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sglang.srt.environ import envs
from sglang.srt.managers import schedule_batch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features import reclaim
from fusedpool.sglang.features.fused_step import decode
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

REQUEST = st.fixed_dictionaries(
    {
        "length": st.integers(1, 60),
        "protected_pages": st.integers(0, 4),
        "floor": st.integers(0, 20),
        "decodes": st.integers(0, 2),
        "checkpoint": st.none() | st.integers(0, 60),
    }
)


@settings(max_examples=300, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    page_size=st.sampled_from([1, 4]),
    window=st.integers(1, 13),
    intervals=st.lists(st.integers(1, 24), min_size=2, max_size=2),
    disable=st.booleans(),
    holds_back=st.sampled_from([None, "is_mamba_enabled", "decoder_swa_bounded_replay"]),
    rule=st.sampled_from(["default", "default", "release locks", "by forward"]),
    requests=st.lists(REQUEST, min_size=1, max_size=5),
)
def test_eviction_frees_what_stock_frees(page_size, window, intervals, disable, holds_back, rule, requests):
    outcomes = []
    for ours in (False, True):
        parts = Parts(page_size, 320, 320, ours=ours).with_cache(window, disable=disable)
        if holds_back:
            setattr(parts.cache, holds_back, True)
        batch = parts.run([request["length"] for request in requests])
        for req, request in zip(batch.reqs, requests, strict=True):
            req.kv.cache_protected_len = min(request["protected_pages"], request["length"] // page_size) * page_size
            req.kv.window_evict_floor, req.decode_batch_idx = request["floor"], request["decodes"]
            req.kv.mamba_last_track_seqlen = request["checkpoint"]
        parts.cache.release_swa_prefix_lock = (unlocked := []).append
        for interval in intervals:
            with (
                envs.SGLANG_SWA_EVICTION_INTERVAL.override(interval),
                envs.SGLANG_OPT_RELEASE_PREFILL_SWA.override(rule == "release locks"),
                patch.object(schedule_batch, "windows_retire_by_forward", lambda: rule == "by forward"),
                patch.object(decode, "windows_retire_by_forward", lambda: rule == "by forward"),
            ):
                parts.start_decoder()
                batch.maybe_evict_swa()
            live = parts.allocator.translate_loc_from_full_to_swa(parts.table.long()) > 0
            cursors = [req.kv.get_evicted_seqlen(WINDOW) for req in batch.reqs]
            outcomes.append((parts.available(), cursors, live.tolist(), len(unlocked)))
        parts.audit()
    assert outcomes[:2] == outcomes[2:]


@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.EXTEND], ids=lambda mode: mode.name)
def test_evicting_for_256_requests_is_one_launch(mode):
    parts = Parts(4, 10240, 10240, rows=256, width=160).with_cache(8, disable=True)
    batch = parts.run([160] * 256)
    batch.forward_mode, batch.prefix_lens = mode, [160] * 256
    for req in batch.reqs:
        req.extend_batch_idx = 2

    cost = parts.cost(batch.maybe_evict_swa)
    assert (cost.launches, cost.host_syncs, parts.available()) == (1, 0, [0, 256 * 152])
    parts.audit()


@pytest.mark.parametrize(("ours", "decodes", "fits"), [(False, 1, True), (True, 1, True), (True, 0, False)])
def test_pages_outside_the_window_go_before_anyone_is_retracted(ours, decodes, fits):
    parts = Parts(4, 32, 10, ours=ours).with_cache(8)
    batch = parts.run([20, 20])
    assert ours or not batch.check_decode_mem()
    reclaim.start(parts.as_scheduler())
    for req in batch.reqs:
        req.decode_batch_idx = decodes  # At 0 its prefill may still be reading them.
    assert batch.check_decode_mem() is fits


def test_an_early_eviction_that_is_not_enough_still_ends_in_a_retraction():
    parts = Parts(4, 32, 7).with_cache(8)
    assert not parts.run([12, 8, 8]).check_decode_mem()
    assert parts.available()[1] == 4


def test_a_retracted_request_that_is_still_in_the_batch_is_passed_over():
    parts = Parts(4, 32, 10).with_cache(8)
    batch = parts.run([20, 20])
    parts.requests.free(batch.reqs[1])
    assert batch.check_decode_mem([0])
    assert parts.available()[1] == 12
    parts.audit()


def test_nothing_is_evicted_early_while_the_step_fits():
    parts = Parts(4, 32, 12).with_cache(8)
    assert parts.run([20, 20]).check_decode_mem()
    assert parts.available()[1] == 8
