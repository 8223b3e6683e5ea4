"""A finished request leaves the prefix cache as it would in stock."""

import random
from array import array

import pytest
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from fusedpool.sglang.features.fused_step.finish import Finisher
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]


class Server:
    def __init__(self, page_size, window=None, *, ours, states=False, bigrams=False):
        self.parts = Parts(page_size, 4000, window and 4000, ours=ours, states=400 * states)
        mamba = {"enable_mamba_extra_buffer": True} if states else {}
        self.cache = self.parts.with_cache(window, is_eagle=bigrams, **mamba).cache
        self.page_size, self.window, self.states, self.bigrams = page_size, window, states, bigrams
        if ours:
            assert Finisher.serves(self.cache)
            self.parts.allocator.fusedpool_finisher = Finisher(self.cache)

    def start(self, prompt, output, *, caches_prompt=True, **namespace):
        req = Req("", "", array("q", prompt), SamplingParams(), **namespace)
        (row,) = self.cache.kv_storage().acquire([req])
        assert self.parts.grow([(row, 0, len(prompt))])
        req.extend_end = len(prompt)
        req.kv.set_row_len(len(prompt))
        req.refresh_fill_ids()
        req.last_node = self.cache.root_node_handle()
        req.lock = self.cache.lock(req.last_node)
        if caches_prompt and not self.states:
            checkpoint_kv_cache(req, self.cache)
        length = len(prompt) + len(output)
        assert self.parts.grow([(row, len(prompt), length)])
        req.kv.set_row_len(length)
        req.output_ids.extend([*output, 0])
        if self.states:
            req.kv.mamba_last_track_seqlen = (length - 2) // self.page_size * self.page_size or None
        elif self.window:
            self.cache.kv_storage().advance(req, length, window=self.window, shares_prefixes=True)
        return req

    def finish(self, req):
        req.finished_reason = FINISH_LENGTH(len(req.output_ids))
        release_kv_cache(req, self.cache, checkpoint=True)

    def cached(self, tokens, **namespace):
        key = RadixKey(array("q", tokens), **namespace)
        return self.cache.match_prefix(MatchPrefixParams(key=key)).device_prefix_len

    def sizes(self):
        cache, sizes = self.cache, self.parts.available()
        sizes += [cache.full_evictable_size(), cache.full_protected_size()]
        if self.window:
            sizes += [cache.window_evictable_size("swa"), cache.window_protected_size("swa")]
        if self.states:
            sizes += [self.parts.allocator.state_slots.available_size(), cache.mamba_evictable_size()]
        return sizes


def history(server):
    """Requests of two letters, which share much, among evictions."""
    rng, running, texts = random.Random(0), [], [([1], {})]
    for _ in range(300):
        if len(running) < 6 and rng.random() < 0.6:
            prompt, output = ([rng.randrange(2)] * rng.randrange(1, 24) + rng.choices(range(2), k=3) for _ in range(2))
            namespace = rng.choice([{}, {}, {"extra_key": "adapter"}, {"cache_salt": "tenant"}])
            running.append(server.start(prompt, output, caches_prompt=rng.random() < 0.8, **namespace))
            texts.append((prompt + output, namespace))
        elif running:
            server.finish(running.pop(rng.randrange(len(running))))
        if rng.random() < 0.3:
            server.cache.evict(EvictParams(num_tokens=rng.randrange(1, 60)))
        tokens, namespace = rng.choice(texts[-12:])
        yield server.sizes(), server.cached(tokens, **namespace), server.cached(tokens)


@pytest.mark.parametrize(
    "kind",
    [{}, {"bigrams": True}, {"window": 8}, {"window": 8, "bigrams": True}, {"states": True}],
    ids=lambda kind: "-".join(kind) or "dense",
)
@pytest.mark.parametrize("page_size", [1, 4])
def test_the_cache_holds_and_evicts_what_stocks_does(page_size, kind):
    stock, ours = (Server(page_size, ours=ours, **kind) for ours in (False, True))
    assert list(history(ours)) == list(history(stock))
    ours.parts.audit()


def test_a_finish_neither_joins_the_cached_path_nor_writes_the_row():
    costs = []
    for server in (Server(4, ours=ours) for ours in (False, True)):
        req = server.start([1] * 8, [2] * 8)
        costs.append(server.parts.cost(lambda server=server, req=req: server.finish(req)).launches)
    assert costs[1] == costs[0] - 2


def test_a_request_that_finishes_after_a_flush_is_cached():
    server = Server(4, ours=True)
    server.cache.reset()
    server.finish(server.start([1] * 8, [2] * 8))
    assert server.cached([1] * 8 + [2] * 8) == 16


@pytest.mark.parametrize("ours", [False, True])
def test_a_finish_never_frees_pages_that_the_cache_keeps(ours):
    """A retracted request caches its thinking too, but SGLang has it give up all that follows its prompt."""
    with get_context().override_server_args(page_size=4, strip_thinking_cache=True):
        server = Server(4, 64, ours=ours)
        req = server.start([1] * 16, [2] * 24, caches_prompt=False)
        req.refresh_fill_ids()
        req.reasoning_tokens, req.extend_end = 20, 40
        checkpoint_kv_cache(req, server.cache)
        with pytest.raises(AssertionError, match="cache_protected_len=40"):
            server.finish(req)


def test_another_eviction_policy_is_left_to_sglang():
    with get_context().override_server_args(page_size=4, radix_eviction_policy="priority"):
        assert not Finisher.serves(Server(4, ours=False).cache)
