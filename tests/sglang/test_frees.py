"""What a deferred free must not do, and what a batch of frees may cost."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.session.streaming_session import SessionSlot

from fusedpool.sglang import hooks
from fusedpool.sglang.storage import WINDOW
from tests.sglang.parts import Parts, sizes

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]
page_sizes = pytest.mark.parametrize("page_size", [1, 4])
backends = pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])


@page_sizes
@backends
@pytest.mark.parametrize("verb", ["free_swa", "free_swa_segment", "row"])
def test_a_deferred_window_free_takes_the_old_peer_and_spares_the_new(page_size, backend, verb):
    parts = Parts(page_size, 4, 4, backend=backend)
    allocator, slots = parts.allocator, parts.table[1, :page_size]
    parts.grow([(1, 0, page_size)])
    old, new = allocator.translate_loc_from_full_to_swa(slots), allocator.swa_attn_allocator.alloc(page_size)
    allocator.free_group_begin()
    if verb == "row":
        allocator.frees.evict([(1, 0, page_size)])
    else:
        getattr(allocator, verb)(slots, **({"start_pos": 0} if verb.endswith("segment") else {}))
    allocator.set_full_to_swa_mapping(slots, new)
    allocator.free_group_end()
    assert sorted(allocator.swa_attn_allocator.free_pages.tolist()) == [old[0] // page_size, 3, 4]
    assert torch.equal(allocator.translate_loc_from_full_to_swa(slots), new)
    parts.audit()


@page_sizes
@backends
@pytest.mark.parametrize("window_pages", [None, 4])
@pytest.mark.parametrize("verb", ["free", "free_segment", "free_kv_row", "free_token_rows", "reissued row"])
def test_a_deferred_free_takes_the_slots_that_the_row_held_then(page_size, backend, window_pages, verb):
    parts = Parts(page_size, 4, window_pages, backend=backend).with_cache(window_pages and 8)
    allocator, table, storage = parts.allocator, parts.table, parts.cache.kv_storage()
    first, second = (req.kv for req in parts.run([2 * page_size] * 2).reqs)
    row, view = first.req_pool_idx, table[first.req_pool_idx, : 2 * page_size]
    allocator.free_group_begin()
    if verb in ("free_kv_row", "reissued row"):
        parts.cache.free_kv_row(first, [(0, 2 * page_size)])
    elif verb == "free_token_rows":
        storage.free_token_rows(view)
    else:
        getattr(allocator, verb)(view, **({"start_pos": 0} if verb == "free_segment" else {}))
    if verb == "reissued row":
        storage.release_rows([row])
        assert storage.take_rows(1) == [row]
    if verb == "free_kv_row":
        parts.requests.write((row, slice(None)), table[second.req_pool_idx])
    else:
        table[row] = table[second.req_pool_idx]
    allocator.free_group_end()
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2]] * len(parts.sides)
    parts.audit()


def admit(parts, lengths, *, same_prompt=False):
    reqs = parts.run(lengths).reqs
    for req in reqs:
        if same_prompt:
            req.origin_input_ids = reqs[0].origin_input_ids
        req.refresh_fill_ids()
        req.extend_end = len(req.origin_input_ids)
    return reqs


def in_a_group(parts, work, reqs):
    parts.allocator.free_group_begin()
    for req in reqs:
        work(req)
    parts.allocator.free_group_end()


@page_sizes
@pytest.mark.parametrize("window_pages", [None, 2048])
@pytest.mark.parametrize("count", [2, 40])
def test_releasing_requests_is_one_launch_however_many(page_size, window_pages, count):
    parts = Parts(page_size, 2048, window_pages, rows=40).with_cache(window_pages and 8)
    reqs = admit(parts, [30] * count)
    cost = parts.cost(lambda: in_a_group(parts, lambda r: release_kv_cache(r, parts.cache, checkpoint=False), reqs))
    assert (cost.launches, cost.host_syncs, parts.available()[0]) == (1, 0, 2048 * page_size)
    parts.audit()


@pytest.mark.parametrize("window_pages", [None, 512])
@pytest.mark.parametrize("finished", [False, True])
def test_caching_requests_adds_no_launch_per_request_and_leaves_what_stock_leaves(window_pages, finished):
    def cache_all(count, ours):
        parts = Parts(4, 512, window_pages, rows=40, ours=ours).with_cache(window_pages and 8)
        reqs = admit(parts, [30] * count, same_prompt=True)

        def work(req):
            if finished:
                req.finished_reason = FINISH_LENGTH(1)
                release_kv_cache(req, parts.cache, checkpoint=True)
            else:
                checkpoint_kv_cache(req, parts.cache)

        in_a_group(parts, work, reqs)
        parts.audit()
        return parts

    few, many, stock = cache_all(2, True), cache_all(40, True), cache_all(40, False)
    assert many.available() == stock.available()
    assert many.allocator.frees.pool.stats().launches == few.allocator.frees.pool.stats().launches


@pytest.mark.parametrize(("window_pages", "launches"), [(None, 1), (512, 4)])
@pytest.mark.parametrize("draft_table", [False, True])
def test_evicting_tree_nodes_is_a_fixed_number_of_launches(window_pages, launches, draft_table):
    parts = Parts(4, 512, window_pages, rows=40).with_cache(window_pages and 8)
    for req in admit(parts, [28] * 40):
        req.finished_reason = FINISH_LENGTH(1)
        release_kv_cache(req, parts.cache, checkpoint=True)
    parts.audit()
    if draft_table:  # as every forward pass of a draft model with Mamba state of its own does
        kv_storage_of(copy.copy(parts.requests), parts.allocator)
    cost = parts.cost(lambda: parts.cache.evict(EvictParams(num_tokens=2048)))
    assert (cost.launches, cost.host_syncs) == (launches, 0)
    assert parts.available() == [2048] * len(parts.sides)
    parts.audit()


@pytest.mark.parametrize("count", [2, 32])
def test_closing_sessions_is_a_fixed_number_of_launches(count):
    parts = Parts(4, 256, rows=32, states=64).with_cache()
    slots, sessions = parts.allocator.state_slots, parts.cache.session
    for number, req in enumerate(parts.run([20] * count).reqs):
        kv, (working, checkpoint) = req.kv, slots.alloc(2).tolist()
        kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer = torch.tensor(working), torch.tensor([checkpoint, -1])
        kv.mamba_ping_pong_empty = [False, True]
        sessions.slots[str(number)] = SessionSlot(kv=kv)
    cost = parts.cost(lambda: [sessions.release_session(name) for name in list(sessions.slots)])
    assert (cost.launches, cost.host_syncs) == (3, 0)  # the rows; joining the state slots, and freeing them
    assert (parts.available(), sorted(slots.free_slots.tolist())) == ([1024], list(range(1, 65)))


def idle_check(parts):
    """SGLang's idle leak check, on the state slots alone."""
    slots = parts.allocator.state_slots
    observer = SimpleNamespace(get_pool_stats=slots.available_size)
    checker = SimpleNamespace(token_to_kv_pool_allocator=parts.allocator, pool_stats_observer=observer)
    return hooks._check_all_pools(lambda _, free: (free != slots.size, []), checker, slots.available_size())[0]


def test_a_freed_minus_one_is_harmless_and_raises_no_leak_alarm():
    parts = Parts(1, 1, states=8)
    slots = parts.allocator.state_slots
    working, checkpoint = slots.alloc(2).tolist()
    slots.free(torch.tensor([checkpoint, -1]))
    slots.free(torch.tensor([working]))
    assert slots.available_size() == 9  # counted on the host, as stock counts it
    assert not idle_check(parts)
    assert sorted(slots.free_slots.tolist()) == list(range(1, 9))
    slots.alloc(1)
    assert idle_check(parts)  # A true leak is still one.


def test_a_contained_fault_is_logged_once_and_the_count_is_corrected(caplog):
    parts = Parts(4, 8)
    slots = parts.allocator.alloc(8)[:4]
    with caplog.at_level(logging.ERROR, "fusedpool"):
        for step in range(10):
            if step in (0, 1, 5):
                parts.allocator.free_segment(slots, start_pos=0)
            hooks.tick(parts.allocator)
    (line,) = caplog.messages
    assert line.startswith("fusedpool contained a fault: page 1 was freed twice (free_segments, step 1)")
    assert parts.available() == [28]


def test_only_a_free_that_stock_waits_for_makes_the_count_wait():
    parts = Parts(4, 4, 4).with_cache(8)
    allocator, kv = parts.allocator, parts.run([16]).reqs[0].kv
    row = parts.table[kv.req_pool_idx]

    def counted():
        allocator.free_swa_segment(row[:4], start_pos=0)
        allocator.free_full_segment(row[:4], start_pos=0)
        parts.cache.free_kv_row(kv, [(12, 16)])
        assert parts.available() == [8, 8]
        assert allocator.swa_attn_allocator.alloc(12) is None

    def uncounted():
        allocator.free(row[5:7])
        assert parts.available() == parts.available() == [12, 12]

    assert (parts.cost(counted).host_syncs, parts.cost(uncounted).host_syncs) == (0, 1)


def test_a_release_counts_peers_on_both_sides_of_the_evicted_range():
    twins = [Parts(4, 8, 8, ours=ours).with_cache(8) for ours in (False, True)]
    for parts in twins:
        parts.grow([(1, 0, 26)])
        kv = ReqKvInfo(req_pool_idx=1, window_evict_floor=7, window_evicted_seqlens={WINDOW: 16})
        parts.allocator.free_swa_segment(parts.table[1, 8:16], start_pos=8)
        parts.cache.free_kv_row(kv, [(4, 10), (10, 26)])
        assert parts.available() == [28, 28]
        parts.audit()


def test_a_resize_keeps_the_mapping_that_cuda_graphs_have_captured():
    parts = Parts(4, 8, 8)
    address = parts.allocator.get_kvcache().full_to_swa_index_mapping.data_ptr()
    parts.allocator.resize(sizes(20, 12))
    parts.allocator.clear()
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2, 3, 4, 5], [1, 2, 3]]
    assert parts.allocator.frees.pool.mapping.data_ptr() == address
    with pytest.raises(ValueError, match="cannot grow"):
        parts.allocator.resize(sizes(36, 12))


def test_the_watchdogs_thread_neither_waits_nor_launches():
    parts = Parts(4, 8, None)
    parts.grow([(1, 0, 8)])
    allocator = parts.allocator
    allocator.free(parts.table[1, :4])
    before = allocator.frees.pool.stats()
    with ThreadPoolExecutor(1) as watchdog:
        assert watchdog.submit(lambda: (allocator.get_all_free_pages(), allocator.available_size())).result() == (
            None,
            24,
        )
    assert allocator.frees.pool.stats() == before
    assert (len(allocator.get_all_free_pages()), allocator.available_size()) == (7, 28)


def test_a_resize_in_pieces_keeps_the_first_pages(monkeypatch):
    monkeypatch.setattr("fusedpool.sglang.frees._PIECE_TOKENS", 8)
    parts = Parts(4, 8, 8)
    parts.allocator.resize(sizes(20, 12))
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2, 3, 4, 5], [1, 2, 3]]
