"""SGLang's own calls, on its stock allocators or through the plugin's adapters. Needs SGLang.

Hooks go on this allocator's own objects, never on SGLang's classes, so every stock one in the process stays stock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.runtime_context import get_context

from fusedpool.bench.allocator import LIVE_REQUESTS, Ranges, Shape
from fusedpool.bench.counting import watch_pools
from fusedpool.bench.sglang_objects import NO_BEAMS, add_states, make_cache, make_decode_batch, make_request
from fusedpool.bench.stock import StockAllocator, load_sglang
from fusedpool.bench.trial import Counts, Snapshot, Trial
from fusedpool.bench.workloads import BATCH_REQUESTS, EVICT_TOKENS
from fusedpool.pools.state import StatePool
from fusedpool.profiles.timing import Call, Calls
from fusedpool.sglang.allocators.mamba import SlotAdapter
from fusedpool.sglang.features.fused_step import decode
from fusedpool.sglang.features.pools.takeover import Takeover
from fusedpool.sglang.startup import hooks
from fusedpool.sglang.startup.rank import queues_of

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
                self._stock.decoder = decode.Decoder(self._cache, NO_BEAMS)
        if backend is not None:
            for owner, hook in (
                (self._batch, decode.maybe_evict_swa),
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

    def _in_free_group(self, frees: Call) -> Call:
        grouped = super()._in_free_group(frees)

        def and_launch() -> None:  # In a server, the next step's launch does them.
            grouped()
            for queue in self._queues:
                queue.flush()

        return and_launch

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
    requests = ReqToTokenPool(BATCH_REQUESTS, 1, str(device), enable_memory_saver=False)
    state, rows = add_states(requests, STATE_SLOTS), list(range(1, BATCH_REQUESTS + 1))
    pools = []
    if backend is not None:
        pools = [StatePool(STATE_SLOTS, BATCH_REQUESTS + 1, policy="lazy", device=device, backend=backend)]
        SlotAdapter.adopt(state, pools[0], requests)
    slots, reqs = state.slots, [SimpleNamespace(kv=ReqKvInfo()) for _ in rows]

    def release() -> None:
        for req, row in zip(reqs, rows, strict=True):
            state.release(requests, req)
            if pools:
                slots.frees.vacate(row)
        if pools:
            slots.frees.flush()

    def calls() -> Calls:
        acquire = partial(state.acquire, requests, reqs, rows)
        while True:
            (yield acquire) if verb == "alloc" else acquire()
            (yield release) if verb == "release" else release()

    def snapshot() -> Snapshot:
        return {"free tokens": torch.tensor(slots.available_size()), "free slots": slots.free_slots.sort()[0]}

    return Trial(calls(), snapshot=snapshot, watch=partial(watch_pools, pools=pools))
