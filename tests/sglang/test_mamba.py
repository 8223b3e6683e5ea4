"""Mamba slots through SGLang's own calls: the same books as stock, in a fixed number of launches."""

import random
from functools import partial
from itertools import zip_longest
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.managers.schedule_batch import ScheduleBatch, _gather_mamba_track_indices
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.mem_cache.kv.state_storage import StateSlotsExhausted
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.session.streaming_session import SessionSlot

from fusedpool.sglang.features.disaggregation.arrivals import Arrivals
from fusedpool.sglang.features.disaggregation.recovery import DecodeRecovery
from fusedpool.sglang.features.pools import mamba
from fusedpool.sglang.features.pools.recovery import Recovery
from tests.sglang import plants
from tests.sglang.parts import Parts
from tests.sglang.runs import HOST_CACHE, LAZY, serve

pytestmark = pytest.mark.sglang

STRATEGIES = {
    "lazy": {},
    "eager": {"checkpoints": 2, "lazy": False},
    "eager, no overlap": {"checkpoints": 1, "width": 1, "lazy": False},
    "no buffer": {"checkpoints": 0, "lazy": False},
}


class Server:
    """Makes the calls that SGLang's scheduler and prefix cache make for a request's state."""

    def __init__(self, strategy, num_slots, rows, *, ours=True):
        self.parts = Parts(4, 4 * rows, states=num_slots, rows=rows, ours=ours, tracking=STRATEGIES[strategy])
        self.requests, self.slots = self.parts.requests, self.parts.allocator.state_slots
        self.storage = kv_storage_of(self.requests, self.parts.with_cache().allocator)
        self.running, self.cached, self.copies = [], [], []
        self.parts.allocator.state.pool.copy_from = lambda *pair: self.copies.append(pair)
        self.parts.allocator.state_ids = lambda name: SimpleNamespace(ids=lambda slots: slots)

    def take(self):
        component = SimpleNamespace(cache=self.parts.cache)
        return mamba._deferring(lambda _: self.storage.take_state_slots("mamba", 1), component)

    def prefill(self, kinds):
        """A "hit" takes its working slot as its prefix is matched, a "load" needs it then, a "refused" gives it up."""
        reqs = []
        for kind in kinds:
            req = SimpleNamespace(kv=ReqKvInfo())
            slot = None if kind == "miss" else self.slots.alloc(1) if kind == "load" else self.take()
            if slot is not None:
                req.kv.mamba_pool_idx = slot[0]
            if kind != "refused":
                reqs.append(req)
            elif slot is not None:
                self.storage.release_state_slot(req)
        try:
            if reqs and self.storage.acquire(reqs) is not None:
                self.running += reqs
                return
        except StateSlotsExhausted:
            pass
        for req in reqs:
            if req.kv.holds_mamba:
                self.storage.release_state_slot(req)

    def track(self, reqs):
        batch = SimpleNamespace(token_to_kv_pool_allocator=self.parts.allocator)
        batch.req_to_token_pool, batch.tree_cache = self.requests, None
        lacking = [(req, req.kv.mamba_ping_pong_empty) for req in reqs if req.kv.mamba_ping_pong_empty]
        candidates = [(req, empty.index(True)) for req, empty in lacking if True in empty]
        mamba._alloc_tracking_slots(ScheduleBatch._alloc_tracking_slots, batch, candidates)

    def commit(self, reqs):
        for req in reqs:
            if self.requests.enable_mamba_extra_buffer_lazy and not any(req.kv.mamba_ping_pong_empty):
                old = req.kv.mamba_last_track_idx
                self.storage.advance(req, tracking=TrackingAdvance(last_position=1 - old, release_positions=(old,)))

    def donate(self, reqs):
        with self.storage.lease_state_slots("mamba", len(reqs)):
            for req in reqs:
                if (slot := self.take()) is not None and self.requests.enable_mamba_extra_buffer:
                    self.cached.append(self.storage.donate_tracking_slot("mamba", req, slot))
                elif slot is not None:
                    self.storage.copy_state("mamba", req.kv.mamba_pool_idx.unsqueeze(0), slot)
                    self.cached.append(slot)

    def finish(self, reqs, keeps=True):
        for req in reqs:
            kv, buffered = req.kv, self.requests.enable_mamba_extra_buffer
            if keeps:
                kept = kv.mamba_ping_pong_track_buffer[kv.mamba_last_track_idx] if buffered else kv.mamba_pool_idx
                self.cached.append(kept.unsqueeze(-1).clone())
            if buffered or not keeps:
                self.storage.release_state("mamba", req, keep=kv.mamba_last_track_idx if keeps else None)
            self.storage.release_row(req)
        self.running = [req for req in self.running if req.kv.holds_kv]

    def abort(self, reqs):
        self.finish(reqs, keeps=False)

    def close(self, reqs):
        sessions = self.parts.cache.session
        for req in reqs:
            sessions.slots["any"] = SessionSlot(kv=req.kv)
            sessions.release_session("any")
        self.running = [req for req in self.running if req.kv.holds_kv]

    def evict(self, count):
        for _ in range(min(count, len(self.cached))):
            self.storage.free_state_slots("mamba", self.cached.pop(0))

    def books(self):
        return self.slots.available_size(), len(self.cached), [req.kv.mamba_ping_pong_empty for req in self.running]

    def check(self):
        """Each slot is in one place, and SGLang's tables say what its requests do."""
        ids = self.slots.free_slots.tolist() + [slot.item() for slot in self.cached]
        for kv in (req.kv for req in self.running):
            ids.append(kv.mamba_pool_idx.item())
            assert self.requests.req_index_to_mamba_index_mapping[kv.req_pool_idx] == ids[-1]
            if self.requests.enable_mamba_extra_buffer:
                pair = [slot.clone().item() for slot in kv.mamba_ping_pong_track_buffer]
                row = self.requests.req_index_to_mamba_ping_pong_track_buffer_mapping[kv.req_pool_idx]
                assert row.tolist() == [max(slot, 0) for slot in pair]
                ids += [slot for slot in pair if slot > 0]
        assert sorted(ids) == list(range(1, self.slots.size + 1))
        self.slots.pool.audit()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_any_traffic_keeps_stocks_books_and_true_tables(server, strategy):
    rng = random.Random(0)
    stock, ours = both = [Server(strategy, 14, 6, ours=ours) for ours in (False, True)]
    for _ in range(1500):
        verb = rng.choice(["prefill", "prefill", "track", "commit", "donate", "finish", "abort", "close", "evict"])
        kinds, count = rng.choices(["miss", "hit", "load", "refused"], k=rng.randrange(1, 4)), rng.randrange(6)
        chosen = [place for place in range(len(ours.running)) if rng.random() < 0.4]
        for each in both:
            reqs = [each.running[place] for place in chosen]
            getattr(each, verb)(kinds if verb == "prefill" else count if verb == "evict" else reqs)
        assert ours.books() == stock.books()
        if rng.random() < 0.2:
            ours.check()
    assert sum(len(source) for source, _ in ours.copies) <= sum(len(source) for source, _ in stock.copies)


@pytest.mark.parametrize("count", [8, 256])
@pytest.mark.parametrize(
    ("strategy", "launches"),
    [
        ("lazy", {"prefill": 1, "track": 1, "commit": 1, "donate": 2, "finish": 2, "abort": 1, "close": 1}),
        ("eager", {"prefill": 1, "track": 0, "commit": 0, "donate": 2, "finish": 2, "abort": 1, "close": 1}),
        ("no buffer", {"prefill": 1, "track": 0, "commit": 0, "donate": 2, "finish": 1, "abort": 1, "close": 1}),
    ],
)
def test_each_event_is_a_fixed_number_of_launches_a_batch(server, strategy, launches, count):
    ours, found = Server(strategy, 8 * count, count), {}
    for verb in launches:
        if verb in ("abort", "close"):
            ours.prefill(["miss"] * count)
        given = ["hit", "refused", "miss"] * (count // 2) if verb == "prefill" else list(ours.running)
        cost = ours.parts.cost(partial(getattr(ours, verb), given))
        found[verb] = cost.launches
        assert cost.host_syncs == 0
    assert found == launches
    ours.check()


def test_a_full_cache_makes_room_for_a_batch_of_checkpoints_in_one_more_launch(server):
    ours = Server("lazy", 96, 32)
    ours.prefill(["miss"] * 32)
    ours.donate(ours.running)

    def evicting():
        with ours.storage.lease_state_slots("mamba", 32):
            for req in ours.running:
                assert ours.take() is None
                ours.evict(1)
                ours.cached.append(ours.storage.donate_tracking_slot("mamba", req, ours.take()))

    assert ours.parts.cost(evicting).launches == 3
    ours.check()


def test_checkpoints_that_the_cache_has_already_cost_no_launch_each(server):
    ours = Server("no buffer", 64, 16)
    ours.prefill(["miss"] * 16)

    def half_of_them_known():
        with ours.storage.lease_state_slots("mamba", 16):
            for _ in range(8):
                ours.cached.append(ours.take())
                ours.storage.free_state_slots("mamba", ours.take())

    assert ours.parts.cost(half_of_them_known).launches == 1
    ours.check()


def test_with_a_host_tier_states_are_copied_at_once_into_slots_taken_together(server, monkeypatch):
    monkeypatch.setattr(
        "fusedpool.sglang.allocators.storage.get_memory", lambda: SimpleNamespace(enable_hierarchical_cache=True)
    )
    ours = Server("no buffer", 32, 8)
    ours.prefill(["miss"] * 8)
    assert (ours.parts.cost(lambda: ours.donate(ours.running)).launches, len(ours.copies)) == (1, 8)
    with ours.storage.lease_state_slots("mamba", 3):
        assert ours.slots.available_size() == 16
    ours.check()


@pytest.mark.parametrize("recovery", [Recovery, DecodeRecovery])
def test_a_reset_takes_back_the_slot_that_a_waiting_request_kept(server, recovery):
    ours = Server("lazy", 8, 2)
    waiting = SimpleNamespace(kv=ReqKvInfo(mamba_pool_idx=ours.slots.alloc(1)[0]))
    scheduler = MagicMock(
        waiting_queue=[waiting] * (recovery is Recovery),
        token_to_kv_pool_allocator=SimpleNamespace(state_slots=None, clear=ours.slots.clear),
    )
    scheduler.disagg_decode_prealloc_queue.queue = [waiting] * (recovery is DecodeRecovery)
    recovery(scheduler)._reset()
    assert ours.storage.acquire([waiting])
    ours.running = [waiting]
    ours.check()


def test_a_prefix_match_cannot_take_the_slots_of_a_request_that_is_arriving(server):
    ours = Server("lazy", 6, 3)
    scheduler = SimpleNamespace(token_to_kv_pool_allocator=ours.parts.allocator, req_to_token_pool=ours.requests)
    arrivals = Arrivals(scheduler, note_taken=list)
    ours.running = [SimpleNamespace(kv=ReqKvInfo())]
    ours.requests.alloc(ours.running)
    arrivals.take_states(ours.running)
    ours.cached = [slot for _ in range(6) if (slot := ours.take()) is not None]
    arrivals._launch()
    assert len(ours.cached) == 4
    ours.check()


def test_a_copied_checkpoint_gets_its_requests_state(server):
    ours = Server("no buffer", 8, 3)
    ours.prefill(["miss"] * 3)
    ours.donate(ours.running)
    ((sources, targets),) = ours.copies
    assert sources.tolist() == [req.kv.mamba_pool_idx.item() for req in ours.running]
    assert targets.tolist() == torch.cat(ours.cached).tolist() == [4, 5, 6]


def test_a_kernels_write_shows_in_the_tables_version(server):
    ours = Server("lazy", 8, 2)
    ours.prefill(["miss"])
    table = ours.requests.req_index_to_mamba_ping_pong_track_buffer_mapping
    before = table._version
    ours.track(ours.running)
    assert table._version > before


@pytest.mark.parametrize("strategy", ["lazy", "eager"])
@pytest.mark.parametrize("verb", ["finish", "abort", "close", "donate", "commit"])
def test_a_verify_that_lags_with_no_barrier_writes_only_to_its_own_slots_or_to_padding(server, strategy, verb):
    """On ROCm nothing holds the scheduler's stream back while a verify has yet to read the tables."""
    ours = Server(strategy, 12, 3)
    ours.prefill(["miss"] * 3)
    ours.track(ours.running)
    rows = torch.tensor([req.kv.req_pool_idx for req in ours.running])
    tables = (
        ours.requests.req_index_to_mamba_ping_pong_track_buffer_mapping,
        ours.requests.req_index_to_mamba_index_mapping,
    )
    owned = [{*tables[0][row].tolist(), int(tables[1][row])} for row in rows]

    def verify():
        """As far as the forward stream has got when the scheduler's has done all below."""
        tracked = [_gather_mamba_track_indices(tables[0], rows, torch.full((3,), position)) for position in (0, 1)]
        return torch.stack([*tracked, tables[1][rows].long()], 1).tolist()

    getattr(ours, verb)(list(ours.running))
    ours.slots.pool.apply_staged()
    now_owned = [{slot.clone().item() for slot in req.kv.mamba_ping_pong_track_buffer} - {-1} for req in ours.running]
    for written, before, after in zip_longest(verify(), owned, now_owned, fillvalue=set()):
        assert set(written) <= before | after | {0}


def test_emptied_pools_show_sglang_no_slot_as_0(server):
    ours = Server("lazy", 8, 2)
    ours.prefill(["miss"])
    ours.slots.clear()
    assert not ours.requests.req_index_to_mamba_ping_pong_track_buffer_mapping.any()


RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25"}
TIGHT = {"max_mamba_cache_size": 24, "hybrid_cache_checkpoints_level": 3, "chunked_prefill_size": 64}
EAGER = {**LAZY, "mamba_radix_cache_strategy": "extra_buffer"}
NO_BUFFER = {"mamba_radix_cache_strategy": "no_buffer", "page_size": 1, "disable_overlap_schedule": True}


@pytest.mark.parametrize("strategy", [LAZY, EAGER, NO_BUFFER], ids=lambda each: each["mamba_radix_cache_strategy"])
def test_a_tight_state_pool_serves_through_retractions_aborts_and_a_flush(strategy):
    run = serve("gdn", "aborts", "flush", "turns", count=6, new=40, env=RETRACTING, **TIGHT, **strategy)
    assert run.cached and run.retractions and run.aborted == 10


@pytest.mark.parametrize("strategy", [EAGER, NO_BUFFER], ids=lambda each: each["mamba_radix_cache_strategy"])
def test_a_working_slot_that_is_freed_twice_gives_no_wrong_token(strategy):
    plant = partial(plants.release_state_twice, 1)
    run = serve("gdn", "turns", count=6, new=30, env=RETRACTING, prepare=plant, faulty=True, **TIGHT, **strategy)
    assert "double_free" in run.ranks[0]["faults"]


def test_the_hierarchical_cache_loads_states_back():
    host = {**HOST_CACHE, "hicache_mem_layout": "page_first_direct"}
    assert serve("gdn", "revisits", count=4, new=8, max_total_tokens=768, **TIGHT, **LAZY, **host).loaded_back
