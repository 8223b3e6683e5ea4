"""Decode steps and prefills through SGLang's own calls: stock's batch, evictions and verdicts, in one launch."""

import random
from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.kv.alloc.iteration_ids import IterationIds
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features.fused_step.decode import Decoder
from fusedpool.sglang.features.fused_step.drafts import DraftDecoder
from fusedpool.sglang.features.fused_step.eviction import Evictor
from tests.sglang.objects import make_decode_batch, make_request
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

DRAFTS = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 3,
    "page_size": 4,
    "attention_backend": "torch_native",
}


class Server:
    def __init__(self, page_size, full_pages, window_pages, *, ours=True, rows=6, kind=Decoder, caches=False):
        self.parts = Parts(page_size, full_pages, window_pages, ours=ours, rows=rows, width=256)
        self.cache, self.reqs = self.parts.with_cache(window_pages and 8, disable=not caches).cache, []
        self.storage = kv_storage_of(self.parts.requests, self.parts.allocator)
        self.parts.start_decoder(kind)

    def start(self, length):
        req = make_request(0, length)
        req.kv.req_pool_idx = None
        (row,) = self.storage.acquire([req])
        assert self.parts.grow([(row, 0, length)])
        self.reqs.append(req)

    def finish(self, place):
        req = self.reqs.pop(place)
        self.parts.allocator.free_group_begin()
        self.cache.free_kv_row(req.kv, [(0, req.kv.kv_allocated_len)])
        self.storage.release_row(req)
        self.parts.allocator.free_group_end()

    def batch(self):
        batch = make_decode_batch(self.cache, self.reqs, torch.device("cpu"))
        batch.model_config, batch.spec_algorithm = SimpleNamespace(is_encoder_decoder=False), SpeculativeAlgorithm.NONE
        batch.orig_seq_lens += 7
        return batch

    def step(self, batch):
        batch.prepare_for_decode()
        for req in self.reqs:
            req.output_ids.append(0)

    def books(self):
        kvs = [(req.kv, req.decode_batch_idx) for req in self.reqs]
        lens = [(kv.kv_allocated_len, kv.kv_committed_len, kv.get_evicted_seqlen(WINDOW), n) for kv, n in kvs]
        return self.parts.available(), lens

    def slots(self):
        return [
            slot
            for req in self.reqs
            for slot in self.parts.table[req.kv.req_pool_idx, : req.kv.kv_allocated_len].tolist()
        ]


def come_and_go(servers, rng):
    length, roll = rng.randrange(1, 40), rng.random()
    for each in servers:
        if each.reqs and (roll < 0.1 or each.reqs[0].kv.kv_allocated_len > 200):
            each.finish(0)
        if len(each.reqs) < 6 and (roll > 0.85 or not each.reqs):
            each.start(length)


def fields_of(batch):
    """All that is the same whichever slots were given."""
    own = "reqs", "req_to_token_pool", "token_to_kv_pool_allocator", "tree_cache", "out_cache_loc"
    return {k: (v.dtype, v.tolist()) if torch.is_tensor(v) else v for k, v in vars(batch).items() if k not in own}


@pytest.mark.parametrize("window_pages", [None, 600])
@pytest.mark.parametrize("page_size", [1, 4])
def test_steps_leave_stocks_batch_and_books_as_rows_change_hands(page_size, window_pages):
    with envs.SGLANG_SWA_EVICTION_INTERVAL.override(6):
        rng, both = random.Random(0), [Server(page_size, 1500, window_pages, ours=ours) for ours in (False, True)]
        stock, ours = both
        for _ in range(300):
            come_and_go(both, rng)
            batches = [each.batch() for each in both]
            for each, batch in zip(both, batches, strict=True):
                batch.forward_mode, batch.seq_lens_sum, batch.input_embeds = ForwardMode.EXTEND, 1, "stale"
                batch.mamba_track_mask = batch.mamba_track_indices = batch.mamba_clear_indices = "stale"
                old = batch.seq_lens, batch.seq_lens_cpu
                each.step(batch)
                assert each.parts.table[batch.req_pool_indices, old[0]].tolist() == batch.out_cache_loc.tolist()
                assert (old[0] + 1).tolist() == (old[1] + 1).tolist() == batch.seq_lens.tolist()  # in new tensors
            assert ours.books() == stock.books() and fields_of(batches[1]) == fields_of(batches[0])
    ours.parts.audit()


@pytest.mark.parametrize("count", [8, 256])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_step_that_releases_evicts_decodes_and_translates_is_one_launch(page_size, count):
    ours = Server(page_size, 200 * count, 200 * count, rows=count)
    for _ in range(count):
        ours.start(160)
    kvcache, translated = ours.parts.allocator.get_kvcache(), []
    space = SimpleNamespace(key=(IdSpaceKind.SLIDING_WINDOW, id(kvcache)), write=kvcache.translate_loc_from_full_to_swa)
    ours.finish(0)
    batch = ours.batch()

    def step():
        ours.step(batch)
        translated.append(IterationIds._window_in(SimpleNamespace(write_virtual=batch.out_cache_loc), space))

    before = ours.parts.allocator.pool.stats().launches
    cost = ours.parts.cost(step)
    assert (before, cost.launches, cost.host_syncs) == (count, 1, 0)
    assert all(req.kv.get_evicted_seqlen(WINDOW) > 0 for req in ours.reqs)
    assert translated[0].tolist() == space.write(batch.out_cache_loc).tolist()
    ours.parts.audit()


def test_no_request_is_looked_at_until_its_eviction_is_due(monkeypatch):
    ours, looks, evict = Server(4, 100, 100), [], Evictor.evict
    monkeypatch.setattr(Evictor, "evict", lambda *args: (looks.append(1), evict(*args)))
    ours.start(20)
    for _ in range(110):  # The window and SGLang's interval come to 136.
        ours.step(ours.batch())
    assert len(looks) == 1


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(("page_size", "lengths"), [(4, [4, 8, 3]), (4, [5, 6, 3]), (1, [1, 2, 2])])
def test_a_step_fits_when_stock_says_so(page_size, lengths, drafts):
    verdicts = {False: [], True: []}
    with get_context().override_server_args(**DRAFTS if drafts else {}):
        for ours, spare_pages in ((ours, spare) for ours in verdicts for spare in range(20)):
            pages = sum(-(-length // page_size) for length in lengths) + spare_pages
            server = Server(page_size, pages, None, ours=ours, kind=DraftDecoder if drafts else Decoder)
            for length in lengths:
                server.start(length)
            verdicts[ours].append(bool(server.batch().check_decode_mem()))
    assert verdicts[False] == verdicts[True] and verdicts[True][-1]


@pytest.mark.parametrize(
    ("full_pages", "window_pages", "trimmed"),
    [(4008, None, 32), (1288, None, 20), (108, None, 2), (1288, 2000, 20), (2000, 1288, 20)],
)
def test_page_size_1_trims_for_16_steps_but_at_most_a_64th_of_the_cache(full_pages, window_pages, trimmed):
    server = Server(1, full_pages, window_pages, caches=True)
    server.start(4)
    server.start(4)
    for first in range(min(server.parts.available()) // 2):
        key = RadixKey(array("q", [first + 10, 0]))
        server.cache.insert(InsertParams(key=key, value=server.parts.allocator.alloc(2)))
    assert server.batch().check_decode_mem() and min(server.parts.available()) == trimmed


def prefill_batch(server, prompts, num_chunked):
    """Each prompt behind its match in the prefix cache. The first few already hold rows, and go on from there."""
    reqs = server.reqs[:num_chunked] + [make_request(0, 0) for _ in prompts[num_chunked:]]
    for place, (req, (prefix, _)) in enumerate(zip(reqs, prompts, strict=True)):
        req.prefix_len = req.kv.kv_allocated_len if place < num_chunked else len(prefix)
        req.kv.req_pool_idx, req.last_node = req.kv.req_pool_idx if place < num_chunked else None, prefix
    server.cache.prefix_device_indices = lambda req: req.last_node
    batch = make_decode_batch(server.cache, server.reqs, torch.device("cpu"))
    batch.reqs, batch.forward_mode = reqs, ForwardMode.EXTEND
    batch.prefix_lens, batch.extend_lens = [req.prefix_len for req in reqs], [count for _, count in prompts]
    batch.seq_lens = batch.seq_lens_cpu = torch.tensor(batch.prefix_lens) + torch.tensor(batch.extend_lens)
    batch.extend_num_tokens = sum(batch.extend_lens)
    return batch


@pytest.mark.parametrize("window_pages", [None, 600])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_prefill_writes_stocks_table_in_one_launch(page_size, window_pages):
    outcomes = []
    for ours in (False, True):
        server = Server(page_size, 600, window_pages, ours=ours, caches=True)
        server.start(7)
        server.start(24)
        cached = server.parts.table[server.reqs[1].kv.req_pool_idx, :24].long()
        batch, results = prefill_batch(server, [((), 6), (cached[:8], 5), ((), 9), (cached.roll(4), 1)], 1), []
        with get_context().override_server_args(attention_backend="torch_native"):
            cost = server.parts.cost(lambda batch=batch, into=results: into.extend(allocation.alloc_for_extend(batch)))
        lens = [(req.kv.kv_allocated_len, req.kv.kv_committed_len) for req in batch.reqs]
        outcomes.append(
            ([each.tolist() for each in results], server.parts.table.tolist(), lens, server.parts.available())
        )
    assert outcomes[0] == outcomes[1] and (cost.launches, cost.host_syncs) == (1, 0)
    server.parts.audit()
