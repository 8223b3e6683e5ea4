"""The Mamba part of a decode step, beside SGLang's own."""

import random
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fusedpool.sglang.allocators import watches_of
from tests.sglang.objects import make_decode_batch, make_request
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

INTERVAL = 8
FIELDS = "track_mask_cpu", "track_mask_next_cpu", "track_buffer_indices", "decode_batch_idx_cpu"


@pytest.fixture
def settings(request, monkeypatch):
    for module in ("sglang.srt.managers.schedule_batch", "fusedpool.sglang.features.fused_step.tracking"):
        monkeypatch.setattr(f"{module}.mamba_track_grid", lambda page_size: INTERVAL)
    strategy = "extra_buffer_lazy" if request.param == "lazy" else "extra_buffer"
    with get_context().override_server_args(page_size=4, mamba_radix_cache_strategy=strategy):
        yield {} if request.param == "lazy" else {"checkpoints": 2, "lazy": False}


class Server:
    def __init__(self, tracking, num_slots, rows, *, ours):
        self.parts = Parts(4, 64 * rows, states=num_slots, rows=rows, width=256, ours=ours, tracking=tracking)
        self.storage = kv_storage_of(self.parts.requests, self.parts.with_cache().allocator)
        self.slots, self.reqs = self.parts.allocator.state_slots, []
        self.parts.start_decoder()

    def start(self, length, bidirectional=False):
        req = make_request(0, length)
        req.kv.req_pool_idx, req.bidir_prefix_len = None, 0 if bidirectional else -1
        (row,) = self.storage.acquire([req])
        assert self.parts.grow([(row, 0, length)])
        self.reqs.append(req)

    def finish(self):
        req = self.reqs.pop(0)
        self.parts.cache.free_kv_row(req.kv, [(0, req.kv.kv_allocated_len)])
        self.storage.release_state("mamba", req)
        self.storage.release_row(req)

    def batch(self):
        batch = make_decode_batch(self.parts.cache, self.reqs, torch.device("cpu"))
        batch.model_config, batch.spec_algorithm = SimpleNamespace(is_encoder_decoder=False), SpeculativeAlgorithm.NONE
        batch.has_bidir_reqs = any(req.bidir_prefix_len >= 0 for req in self.reqs)
        return batch

    def commit(self, reqs):
        for req in reqs:
            if not any(req.kv.mamba_ping_pong_empty):
                self.storage.advance(
                    req, tracking=TrackingAdvance(release_positions=(1 - req.kv.mamba_next_track_idx,))
                )


@pytest.mark.parametrize(("settings", "num_slots"), [("lazy", 13), ("lazy", 30), ("eager", 18)], indirect=["settings"])
def test_the_same_requests_write_checkpoints_as_in_stock_and_each_to_its_own_slot(settings, num_slots):
    rng, both, written = random.Random(0), [Server(settings, num_slots, 6, ours=ours) for ours in (False, True)], 0
    for _ in range(200):
        roll, length, late, seen = rng.random(), rng.choice([3, 7, 11]), rng.random() < 0.7, []
        for each in both:
            if each.reqs and (roll < 0.08 or each.reqs[0].kv.kv_allocated_len > 200):
                each.finish()
            while len(each.reqs) < 6 and each.slots.available_size() > 2 and (roll > 0.8 or not each.reqs):
                each.start(length, bidirectional=roll > 0.97)
            (batch := each.batch()).prepare_for_decode()
            slots = [
                req.kv.mamba_ping_pong_track_buffer[req.kv.mamba_next_track_idx].clone().item() for req in each.reqs
            ]
            writes = batch.mamba_track_mask_cpu if each is both[1] and not settings else [True] * len(slots)
            assert batch.mamba_track_indices.tolist() == [s if w else 0 for s, w in zip(slots, writes, strict=True)]
            assert len(set(slots) - {0, -1}) == len(slots)
            assert batch.mamba_track_mask.dtype is torch.bool
            assert batch.mamba_track_mask.tolist() == batch.mamba_track_mask_cpu
            if not (late or settings):
                each.commit(each.reqs)
            books = each.slots.available_size(), [req.kv.mamba_ping_pong_empty for req in each.reqs]
            seen.append((books, [getattr(batch, f"mamba_{name}") for name in FIELDS]))
        assert seen[0] == seen[1]
        written += sum(batch.mamba_track_mask_cpu)
    assert written > 20 and batch.mamba_track_mask_next_cpu is not None
    both[1].parts.audit()


@pytest.mark.parametrize("count", [8, 256])
@pytest.mark.parametrize("settings", ["lazy"], indirect=True)
def test_a_step_at_a_boundary_is_one_launch_for_pages_and_one_for_states(settings, count):
    ours = Server(settings, 3 * count, count, ours=True)
    for _ in range(count):
        ours.start(INTERVAL - 1)
    batch = ours.batch()
    cost = ours.parts.cost(batch.prepare_for_decode)
    assert (cost.launches, cost.host_syncs, batch.mamba_track_mask_cpu) == (2, 0, [True] * count)
    ours.commit(ours.reqs)
    states = ours.slots.pool
    before = states.stats().launches
    batch.prepare_for_decode()
    for watch in watches_of(ours.parts.allocator):
        watch.tick()
    assert states.stats().launches == before  # Nobody writes, and the old checkpoints wait until they are needed.
    ours.parts.audit()
