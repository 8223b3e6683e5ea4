"""A decode step through SGLang's own calls: stock's evictions and verdicts, in one launch."""

import random
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fusedpool.bench.sglang_objects import make_decode_batch, make_request
from fusedpool.sglang import decode
from fusedpool.sglang.storage import WINDOW
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]


class Server:
    def __init__(self, page_size, full_pages, window_pages, *, ours=True, rows=6):
        self.parts = Parts(page_size, full_pages, window_pages, ours=ours, rows=rows, width=256)
        self.cache, self.reqs = self.parts.with_cache(window_pages and 8, disable=True).cache, []
        self.storage = kv_storage_of(self.parts.requests, self.parts.allocator)

    def start(self, length):
        req = make_request(0, length)
        req.kv.req_pool_idx = None
        (row,) = self.storage.acquire([req])
        assert self.parts.grow([(row, 0, length)])
        self.reqs.append(req)

    def finish(self, place):
        req = self.reqs.pop(place)
        self.cache.free_kv_row(req.kv, [(0, req.kv.kv_allocated_len)])
        self.storage.release_row(req)

    def batch(self):
        batch = make_decode_batch(self.cache, self.reqs, torch.device("cpu"))
        batch.seq_lens = batch.seq_lens_cpu = torch.tensor([req.kv.kv_committed_len for req in self.reqs])
        batch.req_pool_indices = batch.req_pool_indices_cpu = torch.tensor([req.kv.req_pool_idx for req in self.reqs])
        batch.model_config, batch.spec_algorithm = SimpleNamespace(is_encoder_decoder=False), SpeculativeAlgorithm.NONE
        return batch

    def step(self, batch):
        slots = allocation.alloc_for_decode_default(batch, 1)
        for req in self.reqs:
            req.output_ids.append(0)
        return slots

    def books(self):
        lens = [
            (req.kv.kv_allocated_len, req.kv.kv_committed_len, req.kv.get_evicted_seqlen(WINDOW)) for req in self.reqs
        ]
        return self.parts.available(), lens


@pytest.mark.parametrize("window_pages", [None, 600])
@pytest.mark.parametrize("page_size", [1, 4])
def test_steps_evict_and_take_what_stocks_do_as_rows_change_hands(page_size, window_pages):
    rng, both = random.Random(0), [Server(page_size, 1500, window_pages, ours=ours) for ours in (False, True)]
    stock, ours = both
    with envs.SGLANG_SWA_EVICTION_INTERVAL.override(6):
        for _ in range(300):
            length, roll = rng.randrange(1, 40), rng.random()
            for each in both:
                if each.reqs and (roll < 0.1 or each.reqs[0].kv.kv_allocated_len > 200):
                    each.finish(0)
                if len(each.reqs) < 6 and (roll > 0.85 or not each.reqs):
                    each.start(length)
                slots = each.step(batch := each.batch())
                assert each.parts.table[batch.req_pool_indices, batch.seq_lens].tolist() == slots.tolist()
            assert ours.books() == stock.books()
    ours.parts.audit()


@pytest.mark.parametrize("count", [8, 256])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_step_that_releases_evicts_and_decodes_is_one_launch(page_size, count):
    ours = Server(page_size, 200 * count, 200 * count, rows=count)
    for _ in range(count):
        ours.start(160)
    ours.finish(0)
    batch = ours.batch()
    cost = ours.parts.cost(lambda: ours.step(batch))
    assert (cost.launches, cost.host_syncs) == (1, 0)
    assert all(req.kv.get_evicted_seqlen(WINDOW) > 0 for req in ours.reqs)
    ours.parts.audit()


def test_no_request_is_looked_at_until_its_eviction_is_due(monkeypatch):
    ours, looks, evict = Server(4, 100, 100), [], decode.evict_decoding
    monkeypatch.setattr("fusedpool.sglang.eviction.evict_decoding", lambda *args: (looks.append(1), evict(*args)))
    ours.start(20)
    for _ in range(110):  # The window and SGLang's interval come to 136.
        ours.step(ours.batch())
    assert len(looks) == 1


@pytest.mark.parametrize(("page_size", "lengths"), [(4, [4, 8, 3]), (4, [5, 6, 3]), (1, [1, 2, 2])])
@pytest.mark.parametrize("spare_pages", range(4))
def test_a_step_fits_when_stock_says_so(page_size, lengths, spare_pages):
    verdicts = []
    for ours in (False, True):
        server = Server(page_size, sum(-(-length // page_size) for length in lengths) + spare_pages, None, ours=ours)
        for length in lengths:
            server.start(length)
        verdicts.append(bool(server.batch().check_decode_mem()))
    assert verdicts[0] == verdicts[1]
