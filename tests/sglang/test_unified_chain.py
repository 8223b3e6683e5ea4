"""SGLang's own chain allocator beside a twin that the plugin has taken over, under the same seeded calls."""

import random
from bisect import bisect_left
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.kv.alloc import chain as chain_module
from sglang.srt.runtime_context import get_context

from fusedpool.kernels.layout import Fault
from fusedpool.sglang.features.unified import hooks
from fusedpool.sglang.startup import coverage
from tests.sglang.parts import configurator, objection
from tests.sglang.unified_parts import SHAPES, Memory, random_call
from tests.sglang.unified_runs import DecodeKernel

pytestmark = pytest.mark.sglang


@pytest.fixture(autouse=True)
def configured(monkeypatch):
    monkeypatch.setattr(chain_module, "alloc_decode_kernel", DecodeKernel())
    with get_context().override_server_args(page_size=4):
        yield


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_calls_fit_as_in_stock_and_no_move_loses_a_page(shape, page_size, monkeypatch):
    ours, stock, rng = Memory(shape, page_size), Memory(shape, page_size, ours=False), random.Random(page_size)
    moved = set()
    for band in ours.chain.members:
        move = band._move_pages
        monkeypatch.setattr(band, "_move_pages", lambda *pages, b=band, move=move: (moved.add(b), move(*pages)))
    for _ in range(400):
        verb, *args = random_call(rng)
        assert getattr(ours, verb)(*args) == getattr(stock, verb)(*args), verb
        # A check launches the frees, which are otherwise only counted until something needs them.
        assert (ours.check() if rng.random() < 0.3 else ours.chain.usage()) == stock.chain.usage(), verb
        for band, twin in zip(ours.chain.members, stock.chain.members, strict=True):
            assert band._span_range() == twin._span_range(), verb
        names = [band.sub_pool_name for band in rng.sample(ours.chain.members, rng.randrange(1, 3))]
        most = bisect_left(range(1, 1000), True, key=lambda n: not stock.chain.units_fit(dict.fromkeys(names, n)))
        assert [ours.chain.units_fit(dict.fromkeys(names, n)) for n in (most, most + 1)] == [True, False], verb
    assert moved == set(ours.chain.members)
    assert not ours.chain.watch.alarms.take()


@pytest.mark.parametrize(("limit", "spans"), [(4096, [5]), (2, [8, 6, 5])])
@pytest.mark.parametrize("shape", ["window", "all three"])
def test_an_idle_band_is_packed_on_the_device_within_sglangs_limit_on_moves(shape, limit, spans):
    memory = Memory(shape)
    for length in (20, 8, 12):
        memory.start(length)
    memory.finish(1, 0)
    full = memory.chain.full_attn_allocator
    full._lazy_max_moves_per_call = limit
    memory.forward(True)
    memory.chain.flush_opportunistic()
    assert len(range(*full._span_range())) == 10  # A forward pass is in flight.
    memory.forward(False)
    for span in spans:
        memory.chain.flush_opportunistic()  # A band raises if anything reads its lists back.
        assert len(range(*full._span_range())) == span
        memory.check()
    memory.start(20)
    memory.check()


def test_a_band_refuses_a_take_that_would_put_its_lists_out_of_order():
    with pytest.raises(RuntimeError, match="only the chain allocator"):
        Memory("window").chain.full_attn_allocator.alloc(4)


@pytest.mark.parametrize("event", ["write", "reissue", "copy", "old copy"])
def test_a_queued_row_is_read_before_it_changes(event):
    memory = Memory("window")
    memory.start(16)
    chain, row, window = memory.chain, memory.reqs[0].kv.req_pool_idx, memory.chain.swa_attn_allocator
    slots, launches = memory.table[row, :16].long(), chain.pool.stats().launches
    chain.watch.expect_insert(row, SimpleNamespace(value=slots.flip(0)))
    chain.free_group_begin()
    chain.free_window_segment(window.sub_pool_name, memory.table[row, 4:12], start_pos=4)
    if event == "reissue":
        memory.requests.alloc_rows(1)
        memory.table[row] = 0
    else:
        if event != "old copy":
            chain.watch.expect_insert(row, SimpleNamespace(value=slots if event == "copy" else slots[:8]))
        memory.requests.write((row, slice(0, 16)), 0)
    assert chain.pool.stats().launches == launches + (event != "copy")
    chain.free_group_end()
    chain.pool.apply_staged()
    assert (window.ids.virtual_to_physical[slots[::4] // 4] < 0).tolist() == [False, True, True, False]
    assert not chain.watch.alarms.take()


@pytest.mark.parametrize("shape", ["window", "state"])
def test_a_row_that_is_released_again_spares_its_pages_next_owner(shape):
    memory = Memory(shape)
    memory.start(14)
    chain, kv = memory.chain, memory.reqs.pop().kv
    cache = SimpleNamespace(token_to_kv_pool_allocator=chain, req_to_token_pool=memory.requests, logical_page_size=4)
    hooks.free_kv_row(BasePrefixCache.free_kv_row, cache, kv, [(4, 14)])
    chain.pool.apply_staged()
    assert memory.table[kv.req_pool_idx, :16].bool().tolist() == [True] * 4 + [False] * 12
    assert not chain.watch.alarms.take()
    hooks.free_kv_row(BasePrefixCache.free_kv_row, cache, kv, [(4, 14)])
    chain.pool.apply_staged()
    assert chain.watch.alarms.take()[Fault.DOUBLE_FREE].page == 0


@pytest.mark.parametrize("grouped", [True, False])
def test_a_slot_tensor_may_be_overwritten_once_it_is_freed(grouped):
    memory = Memory("state")
    slots = memory.chain.alloc_state_slots(3).clone()
    if grouped:
        memory.chain.free_group_begin()
    memory.chain.state_slots.free(slots)
    slots.zero_()
    assert memory.chain.usage()["mamba"] == Memory("state").chain.usage()["mamba"]  # A question sees queued frees.
    memory.check()
    assert not memory.chain.watch.alarms.take()


def test_a_checkpoint_that_the_prefix_cache_has_already_is_bound_before_it_is_freed():
    memory = Memory("state")
    memory.start(8)
    storage, before = memory.storage, memory.check()
    with storage.lease_state_slots("mamba", 1):
        slot = storage.take_state_slots("mamba", 1)
        storage.copy_state("mamba", memory.reqs[0].kv.mamba_pool_idx.view(1), slot)
        storage.free_state_slots("mamba", slot)
    assert memory.check() == before and not memory.chain.watch.alarms.take()


@pytest.mark.parametrize("method", ["free", "free_swa"])
def test_a_free_of_arbitrary_slots_skips_the_window_pages_that_are_queued(method):
    memory = Memory("window")
    memory.start(16)
    chain, row = memory.chain, memory.table[memory.reqs.pop().kv.req_pool_idx]
    chain.free_swa_segment(row[:8], start_pos=0)
    getattr(chain, method)(row[:16].long())
    memory.check()
    assert chain.swa_attn_allocator.allocated_count() == 0 and not chain.watch.alarms.take()


@pytest.mark.parametrize("kind", ["full", "window_8", "mamba"])
def test_a_double_free_in_any_band_raises_the_alarm_and_unbinds_nothing_else(kind):
    memory = Memory("all three")
    memory.start(8)
    memory.start(8)
    gone, band = memory.reqs[0], memory.storage._member(kind)
    slots = (gone.kv.mamba_pool_idx.view(1) if kind == "mamba" else memory.table[gone.kv.req_pool_idx, :4]).long()
    memory.finish(1, 0)
    memory.check()
    before = band.ids.virtual_to_physical.clone(), band.ids.physical_to_virtual.clone()
    band.free(slots)
    memory.chain.pool.apply_staged()
    assert list(memory.chain.watch.alarms.take()) == [Fault.DOUBLE_FREE]
    assert torch.equal(before[0], band.ids.virtual_to_physical) and torch.equal(before[1], band.ids.physical_to_virtual)


def test_states_are_cleared_by_the_marker_kernel():
    memory = Memory("state")
    entries, launches = memory.chain.arena.entries("mamba").fill_(1), memory.chain.pool.stats().launches
    memory.chain.state.pool.clear_slots(torch.tensor([5, 2], dtype=torch.int32))
    assert (~entries.bool().any(1)).nonzero().flatten().tolist() == [2, 5]
    assert memory.chain.pool.stats().launches == launches + 1


@pytest.mark.parametrize(
    "option",
    [{"enable_hierarchical_cache": True}, {"disaggregation_mode": "decode"}, {"speculative_algorithm": "EAGLE"}],
)
def test_what_has_had_no_run_on_unified_memory_is_left_to_sglang(option):
    with get_context().override_server_args(enable_unified_memory=True, **option):
        assert objection(coverage.check_set_up, configurator()).startswith("unified memory with")


@pytest.mark.parametrize("shape", ["window", "all three"])
def test_the_chain_serves_on_until_a_double_free_is_found_and_is_sound_once_cleared(shape):
    """The alarms are looked at up to two steps later, and until then SGLang plans with padding in its free lists."""
    memory, rng = Memory(shape), random.Random(0)
    chain = memory.chain
    for _ in range(60):
        while len(memory.reqs) < 2 or rng.random() < 0.9:
            verb, *args = random_call(rng)
            getattr(memory, verb)(*args)
        memory.check()
        req = rng.choice(memory.reqs)
        slots = memory.table[req.kv.req_pool_idx, req.evicted : req.length]
        for _ in range(2):
            chain.free_segment(slots, start_pos=0)
        memory.reqs.remove(req)
        memory.marks = False
        for _ in range(6):
            verb, *args = random_call(rng)
            getattr(memory, verb)(*args)
        memory.forward(False)
        chain.flush_opportunistic()
        assert Fault.DOUBLE_FREE in chain.watch.alarms.take()
        memory.requests.clear()
        chain.clear()
        memory.reqs, memory.cached, memory.marks = [], [], True
