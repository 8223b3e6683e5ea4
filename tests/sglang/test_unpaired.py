"""The all-window and the ring allocator, each beside stock, under SGLang's own batch and prefix cache."""

import random
from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator, SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.pure_swa_radix_cache import PureSWARadixCache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features import reclaim
from fusedpool.sglang.features.disaggregation.hooks import DisaggregationFeature
from fusedpool.sglang.features.pools import coverage
from fusedpool.sglang.features.pools.takeover import Takeover
from fusedpool.sglang.startup.coverage import check_allocator
from tests.sglang.objects import make_decode_batch
from tests.sglang.parts import Parts, objection, sizes

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

WINDOW_SIZE, WIDTH = 8, 64
KINDS = ["all-window", "ring"]


class Unpaired(Parts):
    def __init__(self, kind, num_tokens, *, ours, rows=8, disable=False, page_size=4):
        self.requests = ReqToTokenPool(rows, WIDTH, "cpu", enable_memory_saver=False)
        kvcache = object.__new__(SWAKVPool)  # with no K or V
        common = {"dtype": torch.float16, "device": "cpu", "need_sort": False, "kvcache": kvcache}
        if kind == "ring":
            kvcache.swa_req_ring_size = WINDOW_SIZE
            allocator = SWATokenToKVPoolAllocator(num_tokens, 16, page_size, req_to_token_pool=self.requests, **common)
            allocator.full_attn_allocator.use_triton_kernels = False
        else:
            kvcache.swa_kv_pool = None
            allocator = PureSWATokenToKVPoolAllocator(num_tokens, 1, **common)
        self.allocator, self.page_size, self.table = allocator, allocator.page_size, self.requests.req_to_token
        self.sides = [allocator.full_attn_allocator]
        if ours:
            assert objection(coverage.check_static_pools, allocator, self.requests) is None
            Takeover(allocator, self.requests).commit()
        if kind == "ring":
            self.with_cache(WINDOW_SIZE, disable=disable)
        else:
            kv_storage_of(self.requests, allocator).bind_window_retention(WINDOW_SIZE, None)
            params = CacheInitParams(disable, self.requests, allocator, 1, sliding_window_size=WINDOW_SIZE)
            self.cache = PureSWARadixCache(params)
        if ours:
            reclaim.start(self.as_scheduler())

    def start(self, prompt, keep_prompt=False):
        """A request that has had its prefill, or None."""
        req = Req("", "", array("q", prompt), SamplingParams())
        (row,) = self.requests.alloc_rows(1)
        if not self.grow([(row, 0, len(prompt))]):
            self.requests.free_rows([row])
            return None
        req.kv.req_pool_idx, req.extend_end, req.decode_batch_idx = row, len(prompt), 1
        req.kv.set_row_len(len(prompt))
        req.kv.window_evict_floor = len(prompt) * keep_prompt
        req.refresh_fill_ids()
        req.last_node = self.cache.root_node_handle() if self.page_size > 1 else self.cache.root_node
        req.lock = self.cache.lock(req.last_node)
        checkpoint_kv_cache(req, self.cache)
        req.output_ids.append(row)
        return req

    def batch(self, reqs):
        self.start_decoder()
        return make_decode_batch(self.cache, reqs, torch.device("cpu"))

    def decode(self, reqs, count=1):
        if fits := self.grow([(req.kv.req_pool_idx, req.seqlen - 1, req.seqlen - 1 + count) for req in reqs]):
            for req in reqs:
                req.kv.set_row_len(req.seqlen - 1 + count)
                req.output_ids.extend([req.kv.req_pool_idx] * count)
        return fits

    def slide(self, reqs):
        with envs.SGLANG_SWA_EVICTION_INTERVAL.override(4):
            self.batch(reqs).maybe_evict_swa()

    def finish(self, reqs, checkpoint):
        self.allocator.free_group_begin()
        for req in reqs:
            release_kv_cache(req, self.cache, checkpoint=checkpoint)
        self.allocator.free_group_end()

    def evict_tree(self, num_tokens):
        self.cache.evict(EvictParams(num_tokens=num_tokens))

    def counts(self):
        allocator = self.allocator
        free = allocator.available_size(), allocator.full_available_size(), allocator.swa_available_size()
        return *free, self.cache.evictable_size(), self.cache.protected_size()


def traffic(parts, seed, keep_prompts):
    """Yields all that the scheduler could tell stock from the plugin by, after each event."""
    rng, running = random.Random(seed), []
    for _ in range(150):
        event, some = rng.choice("ppdddsfe"), [req for req in running if rng.random() < 0.6]
        if event == "p" and len(running) < 6:
            prompt = [rng.randrange(2)] * rng.randrange(1, 12) + rng.choices(range(99), k=rng.randrange(9))
            running += filter(None, [parts.start(prompt, keep_prompts)])
        elif event == "d" and (some := [req for req in some if req.seqlen < WIDTH - 8]):
            yield parts.decode(some, rng.randrange(1, 8))
        elif event == "s" and running:
            parts.slide(running)
        elif event == "f":
            parts.finish(some[:2], checkpoint=rng.random() < 0.7)
            running = [req for req in running if req not in some[:2]]
        elif event == "e":
            parts.evict_tree(rng.randrange(1, 9) * 100)
        yield parts.counts(), [req.kv.get_evicted_seqlen(WINDOW) for req in running]
    parts.finish(running, checkpoint=False)
    parts.evict_tree(1000)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("kind", "disable", "keep_prompts"),
    [("all-window", True, False), ("all-window", False, True), ("ring", True, False), ("ring", False, False)],
)
def test_the_counts_and_refusals_are_stocks(kind, disable, keep_prompts, seed):
    stock, ours = (Unpaired(kind, 120, ours=ours, disable=disable) for ours in (False, True))
    assert list(traffic(ours, seed, keep_prompts)) == list(traffic(stock, seed, keep_prompts))
    assert ours.available() == [120]
    ours.audit()


@pytest.mark.parametrize(("ours", "cached"), [(False, 35), (True, 5)])
def test_slots_that_left_the_window_are_not_cached_as_stock_caches_them(ours, cached):
    parts = Unpaired("all-window", 60, ours=ours)
    reqs = [parts.start([1] * 5)]
    parts.decode(reqs, 30)
    parts.slide(reqs)
    parts.finish(reqs, checkpoint=True)
    assert parts.cache.evictable_size() == cached
    assert (parts.allocator.available_size() + cached == 60) is ours


def test_slots_that_admission_takes_back_from_stocks_allocator_are_not_cached():
    parts = Unpaired("all-window", 50, ours=False)
    reclaim.start(parts.as_scheduler())
    reqs = [parts.start([token] * 5) for token in (1, 2)]
    parts.decode(reqs, 20)
    assert parts.batch(reqs).check_decode_mem()
    parts.finish(reqs[:1], checkpoint=True)
    assert not {*parts.allocator.swa_attn_allocator.free_pages.tolist()} & {*parts.cache.all_values_flatten().tolist()}


def test_an_all_window_request_that_lost_no_slot_is_cached_whole():
    parts = Unpaired("all-window", 60, ours=True)
    reqs = [parts.start([1] * 20)]
    parts.decode(reqs, 4)
    parts.slide(reqs)  # Only its prompt is behind the window, and that is the cache's.
    parts.finish(reqs, checkpoint=True)
    assert parts.cache.evictable_size() == 24


@pytest.mark.parametrize(("ours", "fits"), [(False, False), (True, True)])
def test_slots_outside_the_window_go_before_an_all_window_request_is_retracted(ours, fits):
    parts = Unpaired("all-window", 40, ours=ours, disable=True)
    assert parts.batch([parts.start([1] * 20), parts.start([2] * 20)]).check_decode_mem() is fits


@pytest.mark.parametrize("verb", ["free", "free_swa", "free_full"])
@pytest.mark.parametrize("kind", KINDS)
def test_loose_slots_are_freed_as_stock_frees_them_and_may_then_be_overwritten(kind, verb):
    stock, ours = both = [Unpaired(kind, 40, ours=ours) for ours in (False, True)]
    for parts in both:
        parts.grow([(1, 0, 14)])
        getattr(parts.allocator, verb)(slots := parts.table[1, :14].long().flip(0))
        slots.fill_(1)
    assert ours.counts() == stock.counts()
    ours.audit()


@pytest.mark.parametrize("kind", KINDS)
def test_resizing_leaves_stocks_capacity(kind):
    stock, ours = both = [Unpaired(kind, 40, ours=ours) for ours in (False, True)]
    for parts in both:
        parts.grow([(1, 0, 14)])
        parts.allocator.resize(sizes(24 * (kind == "ring"), 12))
    assert ours.counts() == stock.counts() and ours.available() == [24 if kind == "ring" else 12]
    ours.audit()


@pytest.mark.parametrize("option", coverage._READ_WHOLE_ROWS)
def test_an_all_window_model_is_left_to_stock_where_sglang_reads_its_rows_evicted_slots(option):
    parts = Unpaired("all-window", 40, ours=False)
    assert objection(coverage.check_static_pools, parts.allocator, parts.requests) is None
    with get_context().override_server_args(**{option: True}):
        assert option in objection(coverage.check_static_pools, parts.allocator, parts.requests)


def test_a_ring_at_page_size_1_is_left_to_stock():
    parts = Unpaired("ring", 40, ours=False, page_size=1)
    assert "never frees them" in objection(check_allocator, parts.allocator)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_or_decode_worker_is_left_to_stock(kind):
    parts = Unpaired(kind, 40, ours=False)
    built = SimpleNamespace(token_to_kv_pool_allocator=parts.allocator)
    assert "prefill or decode worker" in objection(DisaggregationFeature(None, frozenset()).prepare, built)


def costs(kind, count, ours):
    """The launches and syncs of each event, for `count` requests."""
    parts = Unpaired(kind, count * WIDTH, ours=ours, rows=count)
    reqs = [parts.start([number] * 8, keep_prompt=kind == "all-window") for number in range(count)]
    parts.decode(reqs, 24)
    events = {
        "slide": lambda: parts.slide(reqs),
        "finish": lambda: parts.finish(reqs, checkpoint=False),
        "evict": lambda: parts.evict_tree(count * WIDTH),
    }
    counted = {name: parts.cost(event) for name, event in events.items()}
    assert parts.available() == [count * WIDTH]
    return {name: (cost.launches, cost.host_syncs) for name, cost in counted.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_event_is_at_most_one_launch_for_8_requests_and_for_256(kind):
    expected = {"slide": (kind == "all-window", 0), "finish": (1, 0), "evict": (1, 0)}
    assert costs(kind, 8, ours=True) == costs(kind, 256, ours=True) == expected
