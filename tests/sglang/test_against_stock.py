"""Each adapter and its stock class get the same calls. Ids may differ; capacity, refusals and live peers may not."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from fusedpool.sglang.allocators.storage import WINDOW
from tests.sglang.parts import Parts, sizes

pytestmark = pytest.mark.sglang

ROWS, WIDTH = st.integers(1, 4), 40
SETTINGS = settings(max_examples=60, stateful_step_count=40, deadline=None, database=None, derandomize=True)
outside_a_group = precondition(lambda self: not self.grouped)


class KVMachine(RuleBasedStateMachine):
    def __init__(self, page_size, full_pages, window_pages):
        super().__init__()
        self.size, self.capacity = page_size, (full_pages, window_pages or full_pages)
        self.stock, self.ours = self.both = [Parts(page_size, full_pages, window_pages, ours=o) for o in (False, True)]
        self.forget()

    def forget(self):
        self.grouped = False
        self.lengths, self.evicted = dict.fromkeys(range(1, 5), 0), dict.fromkeys(range(1, 5), 0)

    def agree(self, spans, accepted):
        assert accepted[0] == accepted[1]
        if accepted[0]:
            self.lengths.update({row: new for row, _, new in spans})
        return accepted[0]

    @outside_a_group
    @rule(growth=st.dictionaries(ROWS, st.integers(1, 14), min_size=1))
    def extend(self, growth):
        spans = [(row, self.lengths[row], self.lengths[row] + n) for row, n in growth.items()]
        if max(new for *_, new in spans) <= WIDTH:
            self.agree(spans, [parts.grow(spans) for parts in self.both])

    @outside_a_group
    @rule(rows=st.sets(ROWS, min_size=1), fused=st.booleans())
    def decode(self, rows, fused):
        spans = [(row, self.lengths[row], self.lengths[row] + 1) for row in rows if 0 < self.lengths[row] < WIDTH]
        if not spans:
            return
        if fused and self.size > 1:
            rows, _, new = (torch.tensor(column) for column in zip(*spans, strict=True))
            ours = self.ours.allocator.alloc_decode(new, new, None, req_to_token_write=(self.ours.table, rows))
            accepted = ours is not None
        else:
            accepted = self.ours.grow(spans, "alloc_decode")
        # Stock's window allocator loses one side's pages if the other refuses, so its scheduler asks first.
        fits = self.stock.allocator.available_size() >= self.size * sum(old % self.size == 0 for _, old, _ in spans)
        self.agree(spans, [fits and self.stock.grow(spans, "alloc_decode"), accepted])

    @precondition(lambda self: not self.grouped and self.ours.windowed and self.size > 1)
    @rule(row=ROWS, length=st.integers(1, 24), skipped_pages=st.integers(0, 6))
    def extend_with_a_tail(self, row, length, skipped_pages):
        start, spans = skipped_pages * self.size, [(row, 0, length)]
        if not self.lengths[row] and start <= length:
            tail = {"swa_tail_len": length - start}
            if self.agree(spans, [parts.grow(spans, "alloc_extend_swa_tail", **tail) for parts in self.both]):
                self.evicted[row] = start

    @precondition(lambda self: self.ours.windowed)
    @rule(row=ROWS, pages=st.integers(1, 6), loose=st.booleans())
    def evict(self, row, pages, loose):
        start = self.evicted[row]
        end = min(start + pages * self.size, self.lengths[row] // self.size * self.size)
        for parts in self.both:
            slots = parts.table[row, start:end]
            parts.allocator.free_swa(slots.flip(0)) if loose else parts.allocator.free_swa_segment(slots, start_pos=0)
        self.evicted[row] = max(start, end)

    @precondition(lambda self: not self.grouped and self.ours.windowed)
    @rule(row=ROWS)
    def load_back(self, row):
        count = self.evicted[row]
        peers = [parts.allocator.swa_attn_allocator.alloc(count) for parts in self.both]
        if self.agree([], [slots is not None for slots in peers]):
            for parts, slots in zip(self.both, peers, strict=True):
                parts.allocator.set_full_to_swa_mapping(parts.table[row, :count], slots)
            self.evicted[row] = 0

    @rule(row=ROWS, verb=st.sampled_from(["free", "free_segments", "sides"]))
    def finish(self, row, verb):
        cut, length = self.evicted[row], self.lengths[row]
        for parts in self.both:
            allocator, gone, live = parts.allocator, parts.table[row, :cut], parts.table[row, cut:length]
            if verb == "free":
                allocator.free_full(gone.flip(0))
                allocator.free(live.flip(0))
            elif verb == "free_segments":
                allocator.free_full_segments([(gone, 0)])
                allocator.free_segments([(live, cut)])
            else:  # as the prefix cache evicts: the full side first
                parts.sides[0].free_page_ids(parts.table[row, : length : self.size].long() // self.size)
                if parts.windowed:
                    allocator.free_swa_segment(live, start_pos=cut)
            parts.table[row] = 0
        self.lengths[row] = self.evicted[row] = 0

    @rule()
    def open_or_close_a_group(self):
        for parts in self.both:
            parts.allocator.free_group_end() if self.grouped else parts.allocator.free_group_begin()
        self.grouped = not self.grouped

    @rule()
    def tick(self):
        self.ours.allocator.watch.tick()

    @precondition(lambda self: not any(self.lengths.values()) or all(self.lengths.values()))
    @rule(fewer=st.tuples(st.integers(0, 3), st.integers(0, 3)), resize=st.booleans())
    def clear(self, fewer, resize):
        config = sizes(*((pages - less) * self.size for pages, less in zip(self.capacity, fewer, strict=True)))
        for parts in self.both:
            parts.allocator.resize(config) if resize else parts.allocator.clear()
        self.forget()

    @outside_a_group
    @invariant()
    def capacity_is_the_same(self):
        assert self.ours.available() == self.stock.available()
        assert self.ours.allocator.available_size() == self.stock.allocator.available_size()

    @rule()
    def look_at_the_slots(self):
        """A rule, not an invariant, since looking launches what is queued."""
        held = [torch.cat([parts.table[row, :n] for row, n in self.lengths.items()]).long() for parts in self.both]
        spaces = [held[1]]
        if self.ours.windowed:
            stock, ours = (p.allocator.translate_loc_from_full_to_swa(s) for p, s in zip(self.both, held, strict=True))
            assert torch.equal(stock > 0, ours > 0)
            spaces.append(ours[ours > 0])
        for side, slots in zip(self.ours.sides, spaces, strict=True):
            assert len(slots.unique()) == len(slots)
            assert all(self.size <= slot < side.size + self.size for slot in slots.tolist())
            assert not torch.isin(slots // self.size, side.free_pages).any()

    def teardown(self):
        self.ours.audit()


@pytest.mark.parametrize("shape", [(1, 40, None), (4, 12, None), (1, 50, 30), (4, 14, 9), (3, 9, 14)], ids=str)
def test_a_kv_adapter_has_stocks_capacity_and_refusals(shape):
    run_state_machine_as_test(lambda: KVMachine(*shape), settings=SETTINGS)


def test_a_paged_alloc_rounds_down_to_whole_pages_as_stock_does():
    assert [len(Parts(4, 4, ours=ours).allocator.alloc(11)) for ours in (False, True)] == [8, 8]


def test_an_extend_with_no_tail_takes_no_window_page_even_for_a_partial_page():
    for ours in (False, True):
        parts = Parts(4, 4, 4, ours=ours)
        assert parts.grow([(1, 0, 6)], "alloc_extend_swa_tail", swa_tail_len=0)
        assert parts.available() == [8, 16]


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_cached_page_that_takes_over_a_window_peer_has_it_alone(page_size):
    for ours in (False, True):
        parts = Parts(page_size, 4, 4, ours=ours)
        allocator, storage = parts.allocator, kv_storage_of(parts.requests, parts.allocator)
        parts.grow([(1, 0, page_size), (2, 0, page_size)])
        kept, incoming = parts.table[1:3, :page_size].long()
        storage.free_units(WINDOW, kept)
        peers = storage.rehome_window(WINDOW, kept, incoming)
        # Draft models read this attribute, where attention reads the KV pool's.
        mapping = allocator.full_to_swa_index_mapping
        assert torch.equal(mapping[kept], peers) and peers.all() and not mapping[incoming].any()
        storage.release_rehomed_owner_rows(incoming)
        assert parts.available() == [3 * page_size] * 2
        parts.audit()


@pytest.mark.parametrize("window_pages", [None, 4])
def test_a_paged_adapter_offers_the_fused_decode_write_and_no_reuse_guard(window_pages):
    allocator = Parts(4, 4, window_pages).allocator
    assert (allocator.supports_fused_decode_write, allocator.supports_reuse_guard) == (True, False)


class SlotMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.both = [Parts(1, 1, states=9, ours=ours).allocator.state_slots for ours in (False, True)]
        self.held = []

    @rule(count=st.sampled_from([1, 1, 1, 2, 3, 7]))
    def alloc(self, count):
        stock, ours = (slots.alloc(count) for slots in self.both)
        assert (stock is None) == (ours is None)
        if ours is not None:
            self.held.append((stock, ours))

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 8), owned=st.booleans())
    def free(self, which, owned):
        for slots, taken in zip(self.both, self.held.pop(which % len(self.held)), strict=True):
            taken = taken.clone()
            slots.free(taken, owned=owned)
            if not owned:
                taken.fill_(-1)

    @rule()
    def clear(self):
        for slots in self.both:
            slots.clear()
        self.held = []

    @rule()
    def look_at_the_slots(self):
        stock, ours = (slots.free_slots.tolist() for slots in self.both)
        assert len(ours) == len(stock)
        assert sorted(ours + [slot for _, held in self.held for slot in held.tolist()]) == list(range(1, 10))

    @invariant()
    def capacity_is_the_same(self):
        assert self.both[0].available_size() == self.both[1].available_size()


def test_the_slot_adapter_has_stocks_capacity_and_refusals():
    run_state_machine_as_test(SlotMachine, settings=SETTINGS)
