"""SGLang's own chain allocator beside a twin that the plugin has taken over, under the same seeded calls."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.mem_cache.kv import decl
from sglang.srt.mem_cache.kv.alloc import chain as chain_module
from sglang.srt.mem_cache.kv.build import UnifiedBuildContext, build_unified_pools
from sglang.srt.mem_cache.kv.sizing import KVSizingInputs
from sglang.srt.runtime_context import get_context

from fusedpool.kernels.layout import Fault
from fusedpool.sglang.unified.takeover import ChainTakeover, uncovered_chain
from tests.sglang.marked_model import first_words, physical_slots
from tests.sglang.unified_runs import DecodeKernel

pytestmark = pytest.mark.sglang

WIDTH, ROWS = 96, 8
SHAPES = {"window": ((8,), False), "state": ((), True), "all three": ((8,), True), "three windows": ((8, 12, 16), True)}


@pytest.fixture(autouse=True)
def configured(monkeypatch):
    monkeypatch.setattr(chain_module, "alloc_decode_kernel", DecodeKernel())
    with get_context().override_server_args(page_size=4):
        yield


class Memory:
    """Every slot that is handed out must be zeros, and is then given a mark that names its row and position."""

    marks = True

    def __init__(self, shape, page_size=4, *, ours=True):
        windows, has_state = SHAPES[shape]
        kv = [decl.MHAGeometry(head_num=1, head_dim=n, v_head_dim=n, kv_cache_dtype=torch.float32) for n in (16, 8)]
        state = decl.StateGeometry(
            conv_state_shapes=((8, 3),), conv_dtype=torch.float32, temporal_state_shape=(2, 8, 8),
            temporal_dtype=torch.float32,
        )  # fmt: skip
        layers = decl.kv_layer_decls(
            full_layer_ids=[0],
            full_geometry=kv[0],
            windows=[decl.WindowLayers(layer_ids=(n,), geometry=kv[1], window=n) for n in windows],
            **({"state_layer_ids": [1], "state_geometry": state} if has_state else {}),
        )
        sizing = KVSizingInputs(
            full_tokens=160, window_tokens=64, state_slots=4 * ROWS * has_state, req_to_token_row_width=WIDTH
        )
        context = UnifiedBuildContext(
            device="cpu", start_layer=0, end_layer=17, enable_memory_saver=False, need_sort=False, max_num_reqs=ROWS,
            enable_mamba_extra_buffer=has_state, enable_mamba_extra_buffer_lazy=has_state, launches_before_result=True,
        )  # fmt: skip
        self.storage = build_unified_pools(decls=layers, page_size=page_size, sizing=sizing, ctx=context)
        self.chain, self.requests, self.ours = self.storage.allocator, self.storage.requests, ours
        self.table, self.page_size, self.reqs, self.launched = self.requests.req_to_token, page_size, [], None
        self.token_bands = [self.chain.full_attn_allocator, *self.chain.window_allocators.values()]
        if ours:
            assert uncovered_chain(self.chain, self.requests) is None
            ChainTakeover(self.chain, self.requests).commit()

    def start(self, length):
        chain, kv = self.chain, ReqKvInfo()
        req, count = SimpleNamespace(kv=kv, length=0, evicted=0), -(-length // self.page_size)
        demand = {band.sub_pool_name: count for band in self.token_bands} | ({"mamba": 2} if chain.state else {})
        if chain.units_fit(demand) and self.storage.acquire([req]):
            self.table[kv.req_pool_idx, :length] = chain.alloc(count * self.page_size)[:length]
            self.reqs.append(req)
            self._mark(req, length)
        return len(self.reqs)

    def decode(self):
        reqs = [req for req in self.reqs if req.length < WIDTH]
        rows, lens = (
            torch.tensor(each, dtype=torch.int64)
            for each in ([r.kv.req_pool_idx for r in reqs], [r.length for r in reqs])
        )
        if self.ours:
            slots = self.chain.decode(rows, lens, lens)
        else:
            last = self.table[rows, lens - 1].long()
            slots = (
                self.chain.alloc(len(reqs))
                if self.page_size == 1
                else self.chain.alloc_decode(lens + 1, lens + 1, last)
            )
            if slots is not None:
                self.table[rows, lens] = slots.int()
        if slots is None:
            return self.finish(1, 0)
        assert self.table[rows, lens].tolist() == slots.tolist()
        for req in reqs:
            self._mark(req, req.length + 1)

    def evict(self):
        self.chain.free_group_begin()
        for req in self.reqs:
            end = max(req.length - 8, 0) // self.page_size * self.page_size
            for name in self.chain.window_allocators:
                self.chain.free_window_segment(name, self._row(req)[req.evicted : end], start_pos=req.evicted)
            req.evicted = end
        self.chain.free_group_end()

    def finish(self, count, style):
        """Free views of the table, or copies as a prefix cache does, or arbitrary slots."""
        self.chain.free_group_begin()
        for req in self.reqs[:count]:
            row = self._row(req)[: req.length].long() if style else self._row(req)[: req.length]
            if style == 2:
                self.chain.free(row)
            else:
                self.chain.free_full_segment(row[: req.evicted], start_pos=0)
                self.chain.free_segment(row[req.evicted :], start_pos=req.evicted)
            if self.chain.state:
                self.storage.release_state("mamba", req)
            self.requests.free_rows([req.kv.req_pool_idx])
        self.chain.free_group_end()
        del self.reqs[:count]

    def boundary(self, count):
        if not (self.chain.state and self.reqs):
            return None
        wanted = [(req, req.kv.mamba_ping_pong_empty.index(True)) for req in self.reqs[:count]]
        if self.ours:
            served = self.storage.take_tracking_slots(wanted)
        else:  # At once, as ours does: the next take could otherwise find the bands laid out in another way.
            served = max(n for n in range(len(wanted) + 1) if self.chain.state_slots_fit(n))
            for (req, position), slot in zip(wanted, self.chain.alloc_state_slots(served), strict=False):
                self.requests.set_mamba_ping_pong_slot(req, position, slot)
        self.chain.free_group_begin()
        for req, position in wanted[:served]:
            self._mark(req, req.length)
            self.storage.release_tracking_slot(req, 1 - position)
        self.chain.free_group_end()
        return served

    def forward(self, overlapped):
        """Leave a forward pass in flight, or none."""
        steps, last, self.launched = self.chain.forward_steps, self.launched, None
        if overlapped:
            self.launched, done = steps.forward_launched(), torch.cpu.Event()
            rows = torch.tensor([req.kv.req_pool_idx for req in self.reqs], dtype=torch.int64)
            self.storage.record_forward(
                done, written_tokens=self.table[rows, 0], token_writes_unknown=False, req_pool_indices=rows,
                state_slots=(),
            )  # fmt: skip
            steps.forward_recorded(done)
        steps.forward_processed(last)

    def check(self):
        """Every mark is where its request left it. Returns what each band holds."""
        for req in self.reqs:
            for band, first in zip(self.token_bands, [0, *[req.evicted] * 3], strict=False):
                found = first_words(band)[physical_slots(band, self._row(req)[first : req.length].numpy())]
                assert found.tolist() == self._marks(req, first, req.length).tolist()
            if self.chain.state:
                copy = self.requests.req_index_to_mamba_ping_pong_track_buffer_mapping[req.kv.req_pool_idx]
                assert copy.tolist() == req.kv.mamba_ping_pong_track_buffer.tolist()
                assert (copy < 0).tolist() == req.kv.mamba_ping_pong_empty
                assert (first_words(self.chain.mamba_allocator)[self._states(req)] == req.kv.req_pool_idx).all()
        assert self.chain.verify_byte_accounting() == []
        for band in self.chain.members:
            bound = (band.ids.physical_to_virtual[1:] >= 0).nonzero().flatten() + 1
            assert band.ids.virtual_to_physical[band.ids.physical_to_virtual[bound]].tolist() == bound.tolist()
            assert len(bound) * band.page_size == band.allocated_count()
            if band.is_id_owner:
                ids = [*band.free_virtual_ids.tolist(), *band.ids.physical_to_virtual[bound].tolist()]
                assert sorted(ids) == list(range(band.min_page_index, band.num_pages))
        return self.chain.usage()

    def _row(self, req):
        return self.table[req.kv.req_pool_idx]

    def _marks(self, req, start, end):
        return req.kv.req_pool_idx * 1000 + np.arange(start, end)

    def _states(self, req):
        slots = [int(req.kv.mamba_pool_idx), *req.kv.mamba_ping_pong_track_buffer.tolist()]
        return physical_slots(self.chain.mamba_allocator, np.array([slot for slot in slots if slot > 0]))

    def _mark(self, req, length):
        for band in self.token_bands * self.marks:
            slots = physical_slots(band, self._row(req)[req.length : length].numpy())
            assert slots.all() and not band.arena.entries(band.sub_pool_name)[slots].any()
            first_words(band)[slots] = self._marks(req, req.length, length)
        if self.chain.state:
            first_words(self.chain.mamba_allocator)[self._states(req)] = req.kv.req_pool_idx
        req.length = length


def random_call(rng):
    return rng.choice(
        [
            *[("start", rng.randrange(1, 60))] * 3,
            *[("decode",)] * 4,
            ("evict",),
            ("finish", rng.randrange(1, 4), rng.randrange(3)),
            ("boundary", rng.randrange(1, ROWS)),
            ("forward", rng.random() < 0.7),
        ]
    )


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_calls_fit_as_in_stock_and_no_move_loses_a_page(shape, page_size, monkeypatch):
    ours, stock, rng = Memory(shape, page_size), Memory(shape, page_size, ours=False), random.Random(page_size)
    moved = set()
    for band in ours.chain.members:
        move = band._move_pages
        monkeypatch.setattr(band, "_move_pages", lambda *pages, b=band, move=move: (moved.add(b), move(*pages)))
        monkeypatch.setattr(band, "_known_free_pages_host", None)  # No take or move may read the free list back.
    for _ in range(250):
        verb, *args = random_call(rng)
        assert getattr(ours, verb)(*args) == getattr(stock, verb)(*args), verb
        assert ours.check() == stock.chain.usage(), verb
        for band, twin in zip(ours.chain.members, stock.chain.members, strict=True):
            assert band._span_range() == twin._span_range(), verb
    assert moved == set(ours.chain.members)
    assert not ours.chain.frees.alarms.take()


def test_an_idle_band_is_packed_on_the_device():
    memory = Memory("window")
    for length in (20, 8, 12):
        memory.start(length)
    memory.forward(True)
    memory.forward(False)
    memory.finish(1, 0)
    for band in memory.chain.members:
        band._topmost_survivor = band._read_ahead = None  # Both read from the device.
    memory.chain.flush_opportunistic()
    assert [len(range(*band._span_range())) for band in memory.chain.members] == [5, 5]
    memory.check()


@pytest.mark.parametrize("event", ["write", "reissue", "copy"])
def test_a_queued_row_is_read_before_it_changes(event):
    memory = Memory("window")
    memory.start(16)
    chain, row, window = memory.chain, memory.reqs[0].kv.req_pool_idx, memory.chain.swa_attn_allocator
    slots, launches = memory.table[row, :16].long(), chain.frees.pool.stats().launches
    chain.free_group_begin()
    chain.free_window_segment(window.sub_pool_name, memory.table[row, 4:12], start_pos=4)
    if event == "reissue":
        memory.requests.alloc_rows(1)
        memory.table[row] = 0
    else:
        chain.frees.expect_insert(row, SimpleNamespace(value=slots if event == "copy" else slots[:8]))
        memory.requests.write((row, slice(0, 16)), 0)
    assert chain.frees.pool.stats().launches == launches + (event != "copy")
    chain.free_group_end()
    assert (window.ids.virtual_to_physical[slots[::4] // 4] < 0).tolist() == [False, True, True, False]
    assert not chain.frees.alarms.take()


def test_a_slot_tensor_may_be_overwritten_inside_a_free_group():
    memory = Memory("state")
    slots = memory.chain.alloc_state_slots(3).clone()
    memory.chain.free_group_begin()
    memory.chain.state_slots.free(slots)
    slots.zero_()
    assert memory.chain.usage()["mamba"] == Memory("state").chain.usage()["mamba"]  # A question sees queued frees.
    assert not memory.chain.frees.alarms.take()


@pytest.mark.parametrize("kind", ["full", "window_8", "mamba"])
def test_a_double_free_in_any_band_raises_the_alarm_and_unbinds_nothing_else(kind):
    memory = Memory("all three")
    memory.start(8)
    memory.start(8)
    gone, band = memory.reqs[0], memory.storage._member(kind)
    slots = (gone.kv.mamba_pool_idx.view(1) if kind == "mamba" else memory.table[gone.kv.req_pool_idx, :4]).long()
    memory.finish(1, 0)
    before = band.ids.virtual_to_physical.clone(), band.ids.physical_to_virtual.clone()
    band.free(slots)
    assert list(memory.chain.frees.alarms.take()) == [Fault.DOUBLE_FREE]
    assert torch.equal(before[0], band.ids.virtual_to_physical) and torch.equal(before[1], band.ids.physical_to_virtual)


def test_states_are_cleared_by_the_marker_kernel():
    memory = Memory("state")
    entries, launches = memory.chain.arena.entries("mamba").fill_(1), memory.chain.frees.pool.stats().launches
    memory.chain.state.pool.clear_slots(torch.tensor([5, 2], dtype=torch.int32))
    assert (~entries.bool().any(1)).nonzero().flatten().tolist() == [2, 5]
    assert memory.chain.frees.pool.stats().launches == launches + 1


@pytest.mark.parametrize(
    "option",
    [{"enable_hierarchical_cache": True}, {"disaggregation_mode": "decode"}, {"speculative_algorithm": "EAGLE"}],
)
def test_what_has_had_no_run_on_unified_memory_is_left_to_sglang(option):
    memory = Memory("window", ours=False)
    with get_context().override_server_args(**option):
        assert uncovered_chain(memory.chain, memory.requests).startswith("unified memory with")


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
        assert Fault.DOUBLE_FREE in chain.frees.alarms.take()
        memory.requests.clear()
        chain.clear()
        memory.reqs, memory.marks = [], True
