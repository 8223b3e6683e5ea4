"""SGLang's unified memory with no engine around it, and seeded calls to make on it."""

from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.mem_cache.kv import decl
from sglang.srt.mem_cache.kv.build import UnifiedBuildContext, build_unified_pools
from sglang.srt.mem_cache.kv.sizing import KVSizingInputs

from fusedpool.sglang.features.unified.hooks import UnifiedFeature
from tests.sglang.marked_model import first_words, physical_slots

WIDTH, ROWS = 96, 8
SHAPES = {"window": ((8,), False), "state": ((), True), "all three": ((8,), True), "three windows": ((8, 12, 16), True)}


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
        self.cached = []  # state slots that were donated, each with its mark
        self.token_bands = [self.chain.full_attn_allocator, *self.chain.window_allocators.values()]
        if ours:
            built = SimpleNamespace(token_to_kv_pool_allocator=self.chain, req_to_token_pool=self.requests)
            feature = UnifiedFeature(None, frozenset({"unified"}))
            feature.prepare(built)
            feature.commit(built)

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
            slots = self.chain.decode(rows, lens, int((lens % self.page_size == 0).sum()))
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
            served = self.storage.take_tracking_slots(wanted, SimpleNamespace(supports_mamba=bool))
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

    def donate(self, count):
        """A batch of checkpoints. As in a prefix cache, the oldest gives way when there is no room."""
        if not self.chain.state:
            return None
        storage, donors = self.storage, []
        with storage.lease_state_slots("mamba", 0):
            for req in self.reqs[:count]:
                while (slot := storage.take_state_slots("mamba", 1)) is None and self.cached:
                    storage.free_state_slots("mamba", self.cached.pop(0)[0])
                if slot is not None:
                    req.kv.mamba_last_track_idx = req.kv.mamba_ping_pong_empty.index(False)
                    self.cached.append((storage.donate_tracking_slot("mamba", req, slot), req.kv.req_pool_idx))
                    donors.append(req)
            if count % 3 == 0 and donors:  # One ends before the batch does.
                self.reqs.sort(key=lambda req: req is not donors[-1])
                self.finish(1, 0)
                donors.pop()
        for req in donors:
            self._mark(req, req.length)
        while len(self.cached) > ROWS:
            storage.free_state_slots("mamba", self.cached.pop(0)[0])
        return len(donors)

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
        self.chain.pool.apply_staged()
        for req in self.reqs:
            for band, first in zip(self.token_bands, [0, *[req.evicted] * 3], strict=False):
                found = first_words(band)[physical_slots(band, self._row(req)[first : req.length].numpy())]
                assert found.tolist() == self._marks(req, first, req.length).tolist()
            if self.chain.state:
                copy = self.requests.req_index_to_mamba_ping_pong_track_buffer_mapping[req.kv.req_pool_idx]
                assert copy.tolist() == req.kv.mamba_ping_pong_track_buffer.tolist()
                assert (copy < 0).tolist() == req.kv.mamba_ping_pong_empty
                assert (first_words(self.chain.mamba_allocator)[self._states(req)] == req.kv.req_pool_idx).all()
        for slot, mark in self.cached:
            band = self.chain.mamba_allocator
            assert first_words(band)[physical_slots(band, slot.numpy())] == mark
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
            ("donate", rng.randrange(1, ROWS)),
            ("forward", rng.random() < 0.7),
        ]
    )
