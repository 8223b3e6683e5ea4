"""SGLang's own calls, on its stock allocators or through the plugin's adapters. Needs SGLang.

Hooks go on this allocator's own objects, never on SGLang's classes, so every stock one in the process stays stock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
from sglang.srt.mem_cache.kv.state_storage import StateStorage
from sglang.srt.runtime_context import get_context

from fusedpool.bench.allocator import LIVE_REQUESTS, Ranges, Shape
from fusedpool.bench.counting import watch_pools
from fusedpool.bench.sglang_objects import make_cache, make_decode_batch, make_request
from fusedpool.bench.stock import StockAllocator, load_sglang
from fusedpool.bench.trial import Counts, Trial
from fusedpool.bench.workloads import BATCH_REQUESTS, EVICT_TOKENS
from fusedpool.pools.pages import PagePool
from fusedpool.profiles.timing import Call, Calls
from fusedpool.sglang import hooks
from fusedpool.sglang.frees import SchedulerQueue
from fusedpool.sglang.mamba import SlotAdapter
from fusedpool.sglang.rank import queues_of
from fusedpool.sglang.takeover import Takeover

WINDOW = 512
STATE_SLOTS = 1024


class ScheduledAllocator(StockAllocator):
    """Frees start where the scheduler's do. With a `backend`, the plugin takes the allocator over."""

    def __init__(self, shape: Shape, device: torch.device, backend: str | None) -> None:
        super().__init__(load_sglang(), shape, device, gpu_paths=device.type != "cpu")
        if backend is not None:
            Takeover(self._stock, self._requests, backend).commit()
        self._queues = queues_of(self._stock)
        with get_context().override_server_args(page_size=shape.page_size):
            self._cache = make_cache(self._stock, self._requests, WINDOW if shape.windowed else None)
            self._reqs = [make_request(row, WINDOW + EVICT_TOKENS) for row in range(LIVE_REQUESTS)]
            self._batch = make_decode_batch(self._cache, self._reqs, device)
        if backend is not None:
            for owner, hook in (
                (self._batch, hooks.maybe_evict_swa),
                (self._cache, hooks.free_kv_row),
                (self._requests, hooks.write),
            ):
                setattr(owner, hook.__name__, partial(hook, getattr(type(owner), hook.__name__), owner))

    @contextmanager
    def watch(self, counts: Counts) -> Iterator[None]:
        with super().watch(counts), watch_pools(counts, [queue.pool for queue in self._queues]):
            yield

    def audit(self) -> None:
        for queue in self._queues:
            queue.flush()
            queue.pool.audit()

    def restore_window(self, slots: torch.Tensor) -> None:
        super().restore_window(slots)
        for req in self._reqs:
            req.kv.window_evicted_seqlens.clear()

    def available_size(self) -> None:
        self._stock.available_size()

    def evict(self, ranges: Ranges) -> Call:
        call: Call = self._batch.maybe_evict_swa
        return call

    def release(self, ranges: Ranges) -> Call:
        free_kv_row = self._cache.free_kv_row
        spans = [(self._reqs[row].kv, [(start, end)]) for row, start, end in zip(*ranges, strict=True)]

        def each_request() -> None:
            for kv, span in spans:
                free_kv_row(kv, span)

        return self._in_free_group(each_request)

    def free_segments(self, segments: list[torch.Tensor]) -> Call:
        storage = self._cache.kv_storage()

        def each_node() -> None:
            for segment in segments:
                storage.free_token_rows(segment)

        return self._in_free_group(each_node)

    def free(self, slots: torch.Tensor) -> Call:
        free = super().free(slots)

        def and_count() -> None:  # where the adapter waits for the device, as stock does in the free itself
            free()
            self._stock.available_size()

        return and_count


def state_trial(verb: str, device: torch.device, backend: str | None) -> Trial:
    """Lazy Mamba requests, each with a working slot and one checkpoint: `verb` is "alloc" or "release"."""
    state = StateStorage.empty("mamba")
    state.slots = slots = MambaSlotAllocator(STATE_SLOTS, str(device))
    frees = None if backend is None else SchedulerQueue(PagePool(STATE_SLOTS, 1, device=device, backend=backend))
    if frees:
        SlotAdapter.adopt(slots, frees)
    table = SimpleNamespace(enable_mamba_extra_buffer=True, mamba_ping_pong_track_buffer_size=2)

    def release(reqs: list[Any]) -> None:
        for req in reqs:
            state.release(table, req)
        if frees:
            frees.flush()

    def calls() -> Calls:
        alloc = partial(slots.alloc, 2 * BATCH_REQUESTS)
        while True:
            taken = (yield alloc) if verb == "alloc" else alloc()
            reqs = [_holding(working, checkpoint) for working, checkpoint in taken.view(-1, 2)]
            if verb == "release":
                yield partial(release, reqs)
            else:
                release(reqs)

    return Trial(
        calls(),
        snapshot=lambda: {"free tokens": torch.tensor(slots.available_size()), "free slots": slots.free_slots.long()},
        watch=partial(watch_pools, pools=[frees.pool] if frees else []),
    )


def _holding(working: torch.Tensor, checkpoint: torch.Tensor) -> SimpleNamespace:
    pair = torch.stack([checkpoint, torch.full_like(checkpoint, -1)])
    kv = SimpleNamespace(mamba_pool_idx=working, mamba_ping_pong_track_buffer=pair, mamba_ping_pong_empty=[False, True])
    return SimpleNamespace(kv=kv)
