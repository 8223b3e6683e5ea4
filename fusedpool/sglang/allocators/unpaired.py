"""SGLang's window allocators whose pages have no peers, each on one `PagePool`.

A model with no full-attention layer has only window slots. DeepSeek-V4 can instead keep each request's window in a ring
that goes with its row, and then has only full pages.
"""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator, SWATokenToKVPoolAllocator

from fusedpool.pools.pages import PagePool
from fusedpool.pools.staged_pages import Span, Target
from fusedpool.sglang.allocators.pages import Adapter, PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.watch import TableWatch


class AllWindowPool(PagePool):
    """A slot that leaves its window is free at once, and its request's release must then pass over it."""

    def stage_evictions(self, spans: Iterable[Span]) -> None:
        for row, start, end in spans:
            self.stage_release(row, start, end)

    def stage_release(self, row: int, start: int, end: int, evicted: int = 0) -> None:
        if evicted < end:
            super().stage_release(row, max(start, evicted), end)


class RingWindowPool(PagePool):
    """A request's window ring overwrites itself, so the window's share of a free is nothing."""

    def stage_evictions(self, spans: Iterable[Span]) -> None:
        pass

    def stage_run(self, target: Target, slots: torch.Tensor, *, owned: bool = False) -> None:
        if target is not Target.PEERS:
            super().stage_run(Target.FULL, slots, owned=owned)


class UnpairedAdapter(Adapter):
    """SGLang's own methods do the counting, by asking `full_attn_allocator`. Its mapping stays, since none changes."""

    free_pages = None  # which sends SGLang's invariant checker to the sides
    pool_type: type[PagePool]

    @classmethod
    def adopt(cls, stock: Any, watch: TableWatch, target: Target = Target.FULL) -> None:
        (TokenAdapter if stock.page_size == 1 else PagedAdapter).adopt(stock.full_attn_allocator, watch)
        super().adopt(stock, watch, target)


class AllWindowAdapter(UnpairedAdapter, PureSWATokenToKVPoolAllocator):  # type: ignore[misc]
    pool_type = AllWindowPool

    def free_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        # This model's prefix cache frees here, not through the storage. Only a node's own slots are int64.
        self.pool.stage_run(Target.FULL, free_index, owned=free_index.dtype is torch.int64)

    def free_swa(self, free_index: torch.Tensor) -> None:
        self.free(free_index)


class RingAdapter(UnpairedAdapter, SWATokenToKVPoolAllocator):  # type: ignore[misc]
    pool_type = RingWindowPool

    def free_full(self, free_index: torch.Tensor) -> None:
        self.free(free_index)

    def free_full_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self.free_segment(free_index, start_pos=start_pos)


def unpaired_adapter(allocator: Any) -> type[UnpairedAdapter] | None:
    """The adapter for this stock allocator, if it is one of the two."""
    if type(allocator) is PureSWATokenToKVPoolAllocator:
        return AllWindowAdapter
    return RingAdapter if type(allocator) is SWATokenToKVPoolAllocator and allocator.swa_req_ring else None
