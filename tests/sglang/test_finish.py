"""A finished request leaves the prefix cache as it would in stock."""

import random
from array import array
from types import SimpleNamespace

import pytest
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.sampling.sampling_params import SamplingParams

from fusedpool.sglang.features.fused_step.finish import Finisher
from fusedpool.sglang.startup import hooks
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]


class Server:
    def __init__(self, page_size, window, *, ours):
        self.parts = Parts(page_size, 4000, window and 4000, ours=ours).with_cache(window)
        self.cache = self.parts.cache
        if ours:
            assert Finisher.serves(self.cache)
            self.parts.allocator.rank = SimpleNamespace(admission=None, leaving=None, finisher=Finisher(self.cache))

    def start(self, prompt, output, priority=0):
        req = Req("", "", array("q", prompt), SamplingParams())
        (row,) = self.parts.requests.alloc_rows(1)
        assert self.parts.grow([(row, 0, len(prompt))])
        req.kv.req_pool_idx, req.extend_end, req.priority = row, len(prompt), priority
        req.kv.set_row_len(len(prompt))
        req.refresh_fill_ids()
        req.last_node = self.cache.root_node_handle()
        req.lock = self.cache.lock(req.last_node)
        checkpoint_kv_cache(req, self.cache)
        assert self.parts.grow([(row, len(prompt), len(prompt) + len(output))])
        req.kv.set_row_len(len(prompt) + len(output))
        req.output_ids.extend([*output, 0])
        return req

    def finish(self, req):
        req.finished_reason = FINISH_LENGTH(len(req.output_ids))
        retirer = SimpleNamespace(tree_cache=self.cache)
        hooks.release(lambda _, req: release_kv_cache(req, self.cache, checkpoint=True), retirer, req)

    def cached(self, tokens):
        return self.cache.match_prefix(MatchPrefixParams(key=RadixKey(array("q", tokens)))).device_prefix_len


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("page_size", [1, 4])
def test_the_cache_holds_and_evicts_what_stocks_does(page_size, window):
    def history(server):
        rng, running, texts = random.Random(0), [], []
        for _ in range(200):
            if len(running) < 6 and rng.random() < 0.6:
                prompt, output = (
                    [rng.randrange(2)] * rng.randrange(1, 14) + rng.choices(range(2), k=3) for _ in range(2)
                )
                running.append(server.start(prompt, output))
                texts.append(prompt + output)
            elif running:
                server.finish(running.pop(rng.randrange(len(running))))
            if rng.random() < 0.2:
                server.cache.evict(EvictParams(num_tokens=rng.randrange(1, 30)))
            sizes = server.cache.full_evictable_size(), server.cache.full_protected_size()
            yield server.parts.available(), sizes, server.cached(rng.choice(texts or [[1]]))

    stock, ours = (Server(page_size, window, ours=ours) for ours in (False, True))
    assert list(history(ours)) == list(history(stock))
    ours.parts.audit()


def test_a_finish_neither_joins_the_cached_path_nor_writes_the_row():
    stock, ours = (Server(4, None, ours=ours) for ours in (False, True))
    costs = []
    for server in (stock, ours):
        req = server.start([1] * 8, [2] * 8)
        costs.append(server.parts.cost(lambda server=server, req=req: server.finish(req)).launches)
    assert costs[1] == costs[0] - 2


@pytest.mark.parametrize("bigrams", [False, True], ids=["tokens", "bigrams"])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_key_has_the_pages_that_stocks_has(page_size, bigrams):
    finisher = Finisher(Server(page_size, None, ours=False).cache)
    finisher._bigrams = bigrams  # as under EAGLE
    req = Req("", "", tokens := array("q", range(1, 15)), SamplingParams())
    for length in range(1, len(tokens) + 1):
        stocks = RadixKey.from_req(req, tokens[:length], is_bigram=bigrams).page_aligned(page_size)
        assert finisher._key(req, tokens, length).raw_token_ids() == stocks.raw_token_ids()
