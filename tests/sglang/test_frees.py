"""What a deferred free must not do, and what a batch of frees may cost."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from fusedpool.kernels.layout import Fault
from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features.pools import hooks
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
        allocator.pool.stage_evictions([(1, 0, page_size)])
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
@pytest.mark.parametrize("verb", ["free", "free_segment", "free_kv_row", "free_token_rows", "take_rows", "acquire"])
def test_a_deferred_free_takes_the_slots_that_the_row_held_then(page_size, backend, window_pages, verb):
    parts = Parts(page_size, 4, window_pages, backend=backend).with_cache(window_pages and 8)
    allocator, table, storage = parts.allocator, parts.table, parts.cache.kv_storage()
    first, second = (req.kv for req in parts.run([2 * page_size] * 2).reqs)
    row, view = first.req_pool_idx, table[first.req_pool_idx, : 2 * page_size]
    allocator.free_group_begin()
    if verb in ("free_kv_row", "take_rows", "acquire"):
        parts.cache.free_kv_row(first, [(0, 2 * page_size)])
    elif verb == "free_token_rows":
        storage.free_token_rows(view)
    else:
        getattr(allocator, verb)(view, **({"start_pos": 0} if verb == "free_segment" else {}))
    if verb in ("take_rows", "acquire"):
        storage.release_rows([row])
        assert getattr(storage, verb)(1 if verb == "take_rows" else [SimpleNamespace(kv=ReqKvInfo())]) == [row]
    if verb == "free_kv_row":
        parts.requests.write((row, slice(None)), table[second.req_pool_idx])
    else:
        table[row] = table[second.req_pool_idx]
    allocator.free_group_end()
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2]] * len(parts.sides)
    parts.audit()


@pytest.mark.parametrize(
    "twist", [None, "another row's insert", "short insert", "no insert", "not last", "queued twice", "indexed write"]
)
def test_a_queued_eviction_survives_the_rewrite_of_its_row(twist):
    parts = Parts(4, 12, 12)
    parts.grow([(1, 0, 16), (2, 0, 16), (3, 0, 16)])
    watch, before = parts.allocator.watch, parts.table[:, :16].long()
    ranges = {"not last": [(1, 4, 8), (2, 8, 12)], "queued twice": [(1, 0, 4), (1, 4, 12)]}.get(twist, [(1, 4, 12)])
    watch.pool.stage_evictions(ranges)
    inserted = 2 if twist == "another row's insert" else 1
    value = {"short insert": before[1, :8], "no insert": None}.get(twist, before[inserted])
    watch.expect_insert(inserted, SimpleNamespace(value=value))
    launches = watch.pool.stats().launches
    parts.requests.write((torch.tensor([1]) if twist == "indexed write" else 1, slice(0, 16)), before[3].int())
    assert watch.pool.stats().launches - launches == (twist is not None)  # Only the tree's own copy lets it wait.
    evicted = torch.zeros_like(before, dtype=torch.bool)
    for row, start, end in ranges:
        evicted[row, start:end] = True
    assert torch.equal(parts.allocator.translate_loc_from_full_to_swa(before[1:4]) == 0, evicted[1:4])
    parts.audit()


@pytest.mark.parametrize("window_pages", [None, 1])
@pytest.mark.parametrize("verb", ["alloc_extend", "alloc_decode"])
def test_an_allocation_can_take_what_is_only_queued(window_pages, verb):
    parts = Parts(4, 1, window_pages)
    parts.grow([(1, 0, 4)])
    parts.allocator.free_segment(parts.table[1, :4], start_pos=0)
    assert parts.grow([(2, 0, 1)], verb)
    parts.audit()


def test_freed_pages_wait_for_the_tick_and_freed_state_slots_for_a_take():
    parts = Parts(4, 2, states=2)
    allocator, slots = parts.allocator, parts.allocator.state_slots
    pages, pools = allocator.alloc(8).split(4), [watch.pool for watch in watches_of(allocator)]
    slots.free(slots.alloc(2))
    in_a_group(parts, lambda page: allocator.free_segment(page, start_pos=0), pages[:1])
    allocator.free_segment(pages[1], start_pos=0)
    assert [(pool.available(), pool.has_staged) for pool in pools] == [(8, True), (2, True)]
    for watch in watches_of(allocator):
        watch.tick()
    assert [(pool.has_staged, pool.stats().steps) for pool in pools] == [(False, 1), (True, 1)]
    assert sorted(slots.alloc(2).tolist()) == [1, 2]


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


@page_sizes
def test_a_finished_row_that_is_released_again_spares_its_pages_next_owner(page_size):
    parts = Parts(page_size, 16 // page_size).with_cache()
    (req,) = admit(parts, [16])
    stale, watch = copy.copy(req.kv), parts.allocator.watch
    release_kv_cache(req, parts.cache, checkpoint=False)
    assert parts.grow([(stale.req_pool_idx - 1, 0, 16)])
    parts.cache.free_kv_row(stale, [(0, 16)])
    watch.settle()
    assert (list(watch.alarms.take()), parts.available()) == ([Fault.DOUBLE_FREE], [0])


@pytest.mark.parametrize("cached", [True, False])
def test_a_forward_pass_that_lags_a_finish_reads_what_was_cached_and_then_padding(cached):
    """With no barrier, the step in flight may read the row after its release. Only what is cached matters then."""
    parts = Parts(4, 16).with_cache()
    (req,) = admit(parts, [14])
    row = parts.table[req.kv.req_pool_idx]
    slots, kept = row[:14].tolist(), 12 * cached
    req.finished_reason = FINISH_LENGTH(0)
    release_kv_cache(req, parts.cache, checkpoint=cached)
    parts.audit()
    assert row[:16].tolist() == slots[:kept] + [0] * (16 - kept)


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
    assert many.allocator.pool.stats().launches == few.allocator.pool.stats().launches


@pytest.mark.parametrize(("window_pages", "launches"), [(None, 1), (512, 2)])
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


def test_the_prefix_caches_look_at_live_peers_leaves_the_staged_work_alone():
    parts = Parts(4, 2, 2)
    allocator = parts.allocator
    live, done = allocator.alloc(8).split(4)
    allocator.free_segment(done, start_pos=0)
    assert kv_storage_of(parts.requests, allocator).window_ids(WINDOW, live).tolist() == [4, 5, 6, 7]
    assert allocator.pool.has_staged


def test_a_freed_minus_one_is_skipped_and_counted_until_the_device_is_asked():
    slots = Parts(1, 1, states=8).allocator.state_slots
    working, checkpoint = slots.alloc(2).tolist()
    slots.free(torch.tensor([checkpoint, -1]))
    slots.free(torch.tensor([working]))
    assert slots.available_size() == 9  # as stock counts it
    slots.watch.settle()
    assert slots.available_size() == 8 and sorted(slots.free_slots.tolist()) == list(range(1, 9))


def test_a_fault_found_while_counting_is_left_to_the_alarms():
    allocator = Parts(4, 8).allocator
    allocator.free(torch.tensor([4]))
    assert allocator.available_size() == 32
    assert [(kind.name, alarm.page) for kind, alarm in allocator.watch.alarms.take().items()] == [("DOUBLE_FREE", 1)]


@pytest.mark.parametrize("window_pages", [None, 4])
def test_at_page_size_1_no_free_makes_the_count_wait(window_pages):
    parts = Parts(1, 4, window_pages)
    slots = parts.allocator.alloc(4).flip(0)
    assert parts.cost(lambda: (parts.allocator.free(slots), parts.available())).host_syncs == 0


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


@pytest.mark.parametrize("ours", [False, True])
def test_ranges_are_joined_cut_at_the_rows_end_and_refused_as_stock_does(ours):
    parts = Parts(4, 8, ours=ours, width=16).with_cache()
    kv = parts.run([16]).reqs[0].kv
    with pytest.raises(AssertionError, match="page"):
        parts.cache.free_kv_row(kv, [(2, 8)])
    assert parts.cost(lambda: parts.cache.free_kv_row(kv, [(0, 6), (6, 8)])).launches == (1 if ours else 2)
    parts.cache.free_kv_row(kv, [(8, 24)])
    assert parts.available() == [32]
    parts.audit()


def test_a_row_of_another_table_is_not_queued_as_ours():
    parts = Parts(4, 2)
    parts.grow([(1, 0, 4), (2, 0, 4)])
    parts.requests = copy.copy(parts.requests)
    parts.requests.req_to_token = parts.table.roll(-1, 0)
    parts.with_cache().cache.free_kv_row(ReqKvInfo(req_pool_idx=1), [(0, 4)])
    assert parts.allocator.free_pages.tolist() == [2]


def test_a_resize_keeps_the_mapping_that_cuda_graphs_have_captured():
    parts = Parts(4, 8, 8)
    address = parts.allocator.get_kvcache().full_to_swa_index_mapping.data_ptr()
    parts.allocator.resize(sizes(20, 12))
    parts.allocator.clear()
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2, 3, 4, 5], [1, 2, 3]]
    assert parts.allocator.pool.mapping.data_ptr() == address
    with pytest.raises(ValueError, match="must be at most 8"):
        parts.allocator.resize(sizes(36, 12))


def test_the_watchdogs_thread_neither_waits_nor_launches():
    parts = Parts(4, 8, states=2)
    parts.grow([(1, 0, 8)])
    parts.allocator.state_slots.alloc(1)
    allocator = parts.allocator
    allocator.free(parts.table[1, :4])
    allocator.fusedpool_recovery, checker = object(), SimpleNamespace(token_to_kv_pool_allocator=allocator)
    before = allocator.pool.stats()
    with ThreadPoolExecutor(1) as watchdog:
        assert watchdog.submit(allocator.get_all_free_pages).result() is None
        assert watchdog.submit(allocator.available_size).result() == 24
        assert watchdog.submit(hooks._check_all_pools, lambda *_: (True, []), checker, None).result() == (True, [])
    assert allocator.pool.stats() == before
    assert (len(allocator.get_all_free_pages()), allocator.available_size()) == (7, 28)


def test_the_scheduler_is_whichever_thread_ticks():
    with ThreadPoolExecutor(1) as builder:
        allocator = builder.submit(Parts, 4, 8).result().allocator
    allocator.watch.tick()
    assert len(allocator.get_all_free_pages()) == 8


def test_a_resize_keeps_the_first_pages():
    parts = Parts(4, 8, 8)
    parts.allocator.resize(sizes(20, 12))
    assert [side.free_pages.tolist() for side in parts.sides] == [[1, 2, 3, 4, 5], [1, 2, 3]]
