"""Stock SGLang: its own allocators and table writers, in the order that its scheduler calls them. Needs SGLang.

The scheduler's bookkeeping on its request objects and prefix cache is left out, since a pool does none.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from fusedpool.bench.operations.allocator import Allocator, Ranges, Shape
from fusedpool.profiles.timing import Call


def serving_on(device: torch.device) -> AbstractContextManager[object]:
    """Answer the one question that SGLang's table writer asks of a running server: its attention back ends."""
    backend = "torch_native" if device.type == "cpu" else "triton"
    return patch.object(allocation, "attention_backends", lambda: (backend, backend))


def make_allocator(
    page_size: int, full_tokens: int, window_tokens: int, device: str, *, need_sort: bool = False
) -> Any:
    """The allocator that SGLang chooses for these sizes, with no K or V behind it."""
    common = {"dtype": torch.float16, "device": device, "need_sort": need_sort}
    if window_tokens:
        kvcache = object.__new__(SWAKVPool)
        return SWATokenToKVPoolAllocator(full_tokens, window_tokens, page_size, kvcache=kvcache, **common)
    if page_size == 1:
        return TokenToKVPoolAllocator(full_tokens, kvcache=None, **common)
    return PagedTokenToKVPoolAllocator(full_tokens, page_size, kvcache=None, **common)


class StockAllocator(Allocator):
    """Use it inside `serving_on`. On a GPU, or with `triton`, SGLang uses the Triton kernels that its platform has."""

    def __init__(self, shape: Shape, device: torch.device, *, triton: bool = False) -> None:
        super().__init__(shape, device)
        self._requests = object.__new__(ReqToTokenPool)  # Its constructor would allocate a second table.
        self._requests.req_to_token, self._requests.device = self.table, str(device)
        window_tokens = shape.num_tokens if shape.windowed else 0
        self.stock = stock = make_allocator(shape.page_size, shape.num_tokens, window_tokens, str(device))
        self._sides = [stock.full_attn_allocator, stock.swa_attn_allocator] if shape.windowed else [stock]
        if device.type == "cpu" and not triton:  # SGLang goes by the machine, which may have a GPU.
            for allocator in (stock, *self._sides):
                allocator.use_triton_kernels = allocator.supports_fused_decode_write = False

    def available(self) -> list[int]:
        return [side.available_size() for side in self._sides]

    def restore_window(self, slots: torch.Tensor) -> None:
        self.stock.set_full_to_swa_mapping(slots, self.stock.swa_attn_allocator.alloc(len(slots)))

    def alloc(self, num_tokens: int) -> Call:
        if not self.shape.windowed or self.shape.page_size == 1:
            return partial(self.stock.alloc, num_tokens)
        stock, (full, window) = self.stock, self._sides

        def both_sides() -> Any:  # A paged window allocator has no alloc of its own.
            slots = full.alloc(num_tokens)
            stock.set_full_to_swa_mapping(slots, window.alloc(num_tokens))
            return slots

        return both_sides

    def extend(self, ranges: Ranges) -> Call:
        stock, requests = self.stock, self._requests
        growth = [end - start for start, end in zip(ranges.starts, ranges.ends, strict=True)]
        rows, old, new, grown = (self.column(values) for values in (*ranges, growth))
        columns = [tensor for column in (rows, old, new, grown) for tensor in (column.device, column.host)]
        num_tokens, paged = sum(growth), self.shape.page_size > 1
        # Each request holds its row already, like the later chunks of a prefill: no prefix is copied.
        prefixes = [self.table[row, :start] for row, start in zip(ranges.rows, ranges.starts, strict=True)]
        in_place = [True] * len(prefixes)
        reqs = [SimpleNamespace(kv=SimpleNamespace(req_pool_idx=row)) for row in ranges.rows]
        batch = SimpleNamespace(device=str(self.device), reqs=reqs, req_to_token_pool=requests)

        def call() -> Any:
            if paged:
                last_slots = torch.cat(allocation._prefix_last_locs(batch, prefixes, in_place))
                slots = stock.alloc_extend(old.device, old.host, new.device, new.host, last_slots, num_tokens)
            else:
                slots = stock.alloc(num_tokens)
            allocation.write_cache_indices(slots, *columns, prefixes, requests, in_place)
            return slots

        return call

    def decode(self, ranges: Ranges) -> Call:
        stock, table, requests = self.stock, self.table, self._requests
        rows, old, new = self.column(ranges.rows).device, self.column(ranges.starts).device, self.column(ranges.ends)
        if stock.supports_fused_decode_write:
            return partial(stock.alloc_decode, new.device, new.host, None, req_to_token_write=(table, rows))
        num_rows, paged = len(ranges.rows), self.shape.page_size > 1

        def call() -> Any:
            slots = stock.alloc_decode(new.device, new.host, table[rows, old - 1]) if paged else stock.alloc(num_rows)
            requests.write((rows, old.clone()), slots.to(torch.int32))
            return slots

        return call

    def release(self, ranges: Ranges) -> Call:
        stock, table, requests = self.stock, self.table, list(zip(*ranges, strict=True))

        def each_request() -> None:
            for row, start, end in requests:
                stock.free_segments([(table[row][start:end], start)])

        return self._in_free_group(each_request)

    def free_segments(self, segments: list[torch.Tensor]) -> Call:
        stock = self.stock

        def each_segment() -> None:
            for segment in segments:
                stock.free_segment(segment, start_pos=0)

        return self._in_free_group(each_segment)

    def free(self, slots: torch.Tensor) -> Call:
        return self._in_free_group(partial(self.stock.free, slots))

    def evict(self, ranges: Ranges) -> Call:
        stock, table, requests = self.stock, self.table, list(zip(*ranges, strict=True))

        def each_request() -> None:
            for row, start, end in requests:
                stock.free_swa_segment(table[row, start:end], start_pos=start)

        return self._in_free_group(each_request)

    def free_window(self, slots: torch.Tensor) -> Call:
        return self._in_free_group(partial(self.stock.free_swa, slots))

    def translate(self, slots: torch.Tensor) -> Call:
        return partial(self.stock.translate_loc_from_full_to_swa, slots)

    def _in_free_group(self, frees: Callable[[], None]) -> Call:
        stock = self.stock

        def call() -> None:
            stock.free_group_begin()
            frees()
            stock.free_group_end()

        return call
