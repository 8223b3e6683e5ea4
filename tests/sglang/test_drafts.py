"""Each speculative algorithm's decode step through SGLang's own calls: stock's books and batch, in two launches."""

import random
from array import array
from contextlib import contextmanager

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.common import checkpoint_kv_cache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.uno_info import UnoDraftInput

from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features.fused_step.drafts import DraftDecoder
from fusedpool.sglang.features.fused_step.eviction import Evictor
from fusedpool.sglang.features.pools.coverage import check_options
from fusedpool.sglang.features.reclaim import unlock_prompts
from tests.rig.costs import Counts, OperatorCounter, watch_pools
from tests.sglang.parts import Parts, objection
from tests.sglang.test_decode import DRAFTS, Server, come_and_go, fields_of

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

DISTINCT = ["DFLASH", "DSPARK", "DFLY", "UNO", "EAGLE"]
ALGORITHMS = [*DISTINCT, "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM"]  # These four prepare a step as EAGLE does.


def test_every_algorithm_of_sglangs_is_tested():
    assert {*ALGORITHMS, "NONE"} == set(SpeculativeAlgorithm.__members__)


@contextmanager
def drafting(name, eviction_interval=6):
    with (
        envs.SGLANG_SWA_EVICTION_INTERVAL.override(eviction_interval),
        get_context().override_server_args(**DRAFTS | {"speculative_algorithm": name}),
    ):
        yield


def batch_of(server, name):
    """A running batch, with what its last forward pass would have left on it."""
    batch = server.batch()
    batch.spec_algorithm = algorithm = SpeculativeAlgorithm[name]
    carried = {"bonus_tokens": torch.zeros_like(batch.seq_lens), "new_seq_lens": batch.seq_lens}
    if algorithm.uses_block_verify():
        batch.spec_info = make_draft_input_v2(**carried)
    elif algorithm.is_uno():
        batch.spec_info = UnoDraftInput(**carried, forward_width=3)
    return batch


def accept(server, counts):
    for req, count in zip(server.reqs, counts, strict=True):
        req.kv.commit_decode(count)
        req.output_ids.extend([0] * count)


def shown_to_the_worker(batch):
    carried = vars(batch.spec_info) if batch.spec_info else {}
    carried = {k: v.tolist() if torch.is_tensor(v) else v for k, v in carried.items() if not k.startswith("_")}
    return fields_of(batch) | {"spec_info": carried}


@pytest.mark.parametrize(("page_size", "window_pages"), [(1, 600), (4, None), (4, 600)])
@pytest.mark.parametrize("name", DISTINCT)
def test_drafts_get_stocks_room_ahead_of_their_lengths(name, page_size, window_pages):
    with drafting(name):
        both = [Server(page_size, 1500, window_pages, ours=ours, kind=DraftDecoder) for ours in (False, True)]
        rng, (stock, ours) = random.Random(0), both
        for _ in range(60):
            come_and_go(both, rng)
            accepted, shown = [rng.randint(1, 3) for _ in ours.reqs], []
            for each in both:
                batch, before = batch_of(each, name), each.slots()
                batch.prepare_for_decode()
                shown.append(shown_to_the_worker(batch))
                assert set(before) <= set(each.slots())
                accept(each, accepted)
            assert ours.books() == stock.books() and shown[0] == shown[1]
            assert len(set(ours.slots())) == len(ours.slots()) and min(ours.slots()) >= page_size
    ours.parts.audit()


def launches_of_a_step(server, name):
    """The pool's and torch's, up to the forward pass. Uploads are left out."""
    batch, pool, cost, buffers = batch_of(server, name), server.parts.allocator.pool, Counts(), []
    if batch.spec_algorithm.uses_block_verify():  # On a CPU, its host buffers would be taken for device memory.
        batch.spec_info._ensure_prepare_length_buffers(len(batch.reqs), "cpu")
        buffers = [buffer for field, buffer in vars(batch.spec_info).items() if field.endswith("_buf")]
    with watch_pools(cost, [pool]), OperatorCounter(cost, buffers):
        batch.prepare_for_decode()
        pool.apply_staged()
    assert not cost.host_syncs
    return cost.launches


@pytest.mark.parametrize(("count", "page_size"), [(8, 1), (8, 4), (256, 1), (256, 4)])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_is_one_launch_for_its_room_and_one_for_all_that_it_frees(name, count, page_size):
    with drafting(name):
        ours = Server(page_size, 128 * count, 128 * count, rows=count + 1, kind=DraftDecoder)
        for _ in range(count + 1):
            ours.start(6)
        assert launches_of_a_step(ours, name) == 1
        assert launches_of_a_step(ours, name) == 0  # Nothing was accepted, so the room is still there.
        while ours.reqs[0].seqlen < 24:
            accept(ours, [3] * len(ours.reqs))
            batch_of(ours, name).prepare_for_decode()
        accept(ours, [6] * len(ours.reqs))
        ours.finish(0)
        before = [(req.kv.get_evicted_seqlen(WINDOW), req.kv.kv_allocated_len) for req in ours.reqs]
        assert launches_of_a_step(ours, name) == 2
    for req, (evicted, allocated) in zip(ours.reqs, before, strict=True):
        assert req.kv.get_evicted_seqlen(WINDOW) > evicted and req.kv.kv_allocated_len > allocated
    ours.parts.audit()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_request_is_looked_at_until_its_eviction_is_due(name, monkeypatch):
    looks, evict = [], Evictor.evict
    monkeypatch.setattr(Evictor, "evict", lambda *args: (looks.append(1), evict(*args)))
    with drafting(name, eviction_interval=128):
        ours = Server(4, 100, 100, kind=DraftDecoder)
        ours.start(20)
        while ours.reqs[0].kv.kv_committed_len < 8 + 128:
            batch_of(ours, name).prepare_for_decode()
            accept(ours, [2])
    assert len(looks) == 1


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_step_fits_when_stock_says_so_and_then_finds_its_room(name, page_size):
    verdicts = {False: [], True: []}
    with drafting(name):
        for ours, spare_pages in ((ours, spare) for ours in verdicts for spare in range(0, 28 // page_size)):
            server = Server(page_size, 16 // page_size + spare_pages, None, ours=ours, kind=DraftDecoder)
            for length in (4, 8, 3):
                server.start(length)
            batch = batch_of(server, name)
            if fits := bool(batch.check_decode_mem()):
                batch.prepare_for_decode()
            verdicts[ours].append((fits, server.books()))
    assert verdicts[False] == verdicts[True] and {fits for fits, _ in verdicts[True]} == {False, True}


@pytest.mark.parametrize(("num_tokens", "unlocks"), [(7, False), (8, True)])
def test_a_prompts_window_may_go_after_a_window_of_tokens_in_however_few_steps(num_tokens, unlocks):
    parts, req = Parts(4, 100, 100).with_cache(8), Req("", "", array("q", range(20)), SamplingParams())
    req.init_next_round_input(parts.cache)
    (req.kv.req_pool_idx,), req.extend_end, req.lock = parts.requests.alloc_rows(1), 20, parts.cache.lock(req.last_node)
    assert parts.grow([(req.kv.req_pool_idx, 0, 20)])
    req.kv.set_row_len(20)
    checkpoint_kv_cache(req, parts.cache)
    req.kv.set_row_len(20 + num_tokens)
    req.decode_batch_idx = 2
    assert unlock_prompts(parts.cache, [req]) == unlocks


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("name", DISTINCT)
def test_the_plugin_steps_aside_only_for_uno_on_a_mamba_model(name, states):
    with drafting(name):
        reason = objection(check_options, {"mamba"} if states else set())
    assert "UNO" in reason if name == "UNO" and states else reason is None
