"""Stock SGLang: its own allocators and table writers, in the order that its scheduler calls them.

The scheduler's bookkeeping on its request objects and prefix cache is left out, since fusedpool does none.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from fusedpool.bench.allocator import Allocator, Ranges, Shape
from fusedpool.bench.counting import watch_triton
from fusedpool.bench.trial import Counts
from fusedpool.profiles.timing import Call
from fusedpool.sglang.startup import status


class StockUnavailable(Exception):
    """Why SGLang cannot be the baseline here."""


def load_sglang() -> SimpleNamespace:
    """The parts of SGLang that `StockAllocator` calls."""
    if (version := status.sglang_version()) is None:
        raise StockUnavailable("SGLang is not installed")
    if reason := status.untested(version):  # The benchmark follows the same scheduler as the plugin.
        raise StockUnavailable(reason)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            from sglang.srt.mem_cache import allocation
            from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
            from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
            from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
            from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
            from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
            from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    except Exception as error:  # Its import loads native libraries, which fail in many ways.
        raise StockUnavailable(f"SGLang {version} does not import: {type(error).__name__}: {error}") from error
    return SimpleNamespace(
        version=version,
        allocation=allocation,
        token_allocator=TokenToKVPoolAllocator,
        paged_allocator=PagedTokenToKVPoolAllocator,
        window_allocator=SWATokenToKVPoolAllocator,
        state_allocator=MambaSlotAllocator,
        request_pool=ReqToTokenPool,
        window_kv=SWAKVPool,
    )


@contextmanager
def serving_on(sglang: SimpleNamespace, device: torch.device) -> Iterator[None]:
    """Answer the one question that SGLang's table writer asks of a running server: its attention back ends."""
    backends = ("torch_native" if device.type == "cpu" else "triton",) * 2
    with patch.object(sglang.allocation, "attention_backends", lambda: backends):
        yield


class StockAllocator(Allocator):
    """Call it inside `serving_on`. With `gpu_paths`, SGLang uses the Triton kernels that its platform has."""

    def __init__(self, sglang: SimpleNamespace, shape: Shape, device: torch.device, *, gpu_paths: bool) -> None:
        super().__init__(shape, device)
        self._sglang = sglang
        # Both pools are made without their constructors, which would allocate a model's K and V and a second table.
        self._requests = object.__new__(sglang.request_pool)
        self._requests.req_to_token, self._requests.device = self.table, str(device)
        size, page_size = shape.num_tokens, shape.page_size
        common = {"dtype": torch.float16, "device": str(device), "need_sort": False}
        if shape.windowed:
            stock = sglang.window_allocator(size, size, page_size, kvcache=object.__new__(sglang.window_kv), **common)
        elif page_size == 1:
            stock = sglang.token_allocator(size, kvcache=None, **common)
        else:
            stock = sglang.paged_allocator(size, page_size, kvcache=None, **common)
        self._stock = stock
        self._members = [stock.full_attn_allocator, stock.swa_attn_allocator] if shape.windowed else [stock]
        if not gpu_paths:  # SGLang decides by the machine, which may have a GPU that this run leaves alone.
            for allocator in (stock, *self._members):
                allocator.use_triton_kernels = allocator.supports_fused_decode_write = False

    def watch(self, counts: Counts) -> AbstractContextManager[None]:
        return watch_triton(counts)

    def available(self) -> list[int]:
        return [member.available_size() for member in self._members]

    def state_allocator(self, num_slots: int) -> Any:
        return self._sglang.state_allocator(num_slots, str(self.device))

    def release_alone(self, row: int, end: int) -> Call:
        stock, table = self._stock, self.table
        return lambda: stock.free_segments([(table[row][0:end], 0)])

    def restore_window(self, slots: torch.Tensor) -> None:
        self._stock.set_full_to_swa_mapping(slots, self._stock.swa_attn_allocator.alloc(len(slots)))

    def alloc(self, num_tokens: int) -> Call:
        if not self.shape.windowed or self.shape.page_size == 1:
            return partial(self._stock.alloc, num_tokens)
        stock, (full, window) = self._stock, self._members

        def both_sides() -> Any:  # A paged window allocator has no alloc of its own.
            slots = full.alloc(num_tokens)
            stock.set_full_to_swa_mapping(slots, window.alloc(num_tokens))
            return slots

        return both_sides

    def extend(self, ranges: Ranges) -> Call:
        stock, allocation, requests = self._stock, self._sglang.allocation, self._requests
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
        stock, table, requests = self._stock, self.table, self._requests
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
        stock, table, requests = self._stock, self.table, list(zip(*ranges, strict=True))

        def each_request() -> None:
            for row, start, end in requests:
                stock.free_segments([(table[row][start:end], start)])

        return self._in_free_group(each_request)

    def free_segments(self, segments: list[torch.Tensor]) -> Call:
        stock = self._stock

        def each_segment() -> None:
            for segment in segments:
                stock.free_segment(segment, start_pos=0)

        return self._in_free_group(each_segment)

    def free(self, slots: torch.Tensor) -> Call:
        return self._in_free_group(partial(self._stock.free, slots))

    def evict(self, ranges: Ranges) -> Call:
        stock, table, requests = self._stock, self.table, list(zip(*ranges, strict=True))

        def each_request() -> None:
            for row, start, end in requests:
                stock.free_swa_segment(table[row, start:end], start_pos=start)

        return self._in_free_group(each_request)

    def free_window(self, slots: torch.Tensor) -> Call:
        return self._in_free_group(partial(self._stock.free_swa, slots))

    def translate(self, slots: torch.Tensor) -> Call:
        return partial(self._stock.translate_loc_from_full_to_swa, slots)

    def _in_free_group(self, frees: Callable[[], None]) -> Call:
        stock = self._stock

        def call() -> None:
            stock.free_group_begin()
            frees()
            stock.free_group_end()

        return call
