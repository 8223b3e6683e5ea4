"""A tiny dense server's memory, built from SGLang's own classes on the CPU, for comparing a feature with stock."""

from array import array
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.sampling.sampling_params import SamplingParams

from fusedpool.sglang.features import Uncovered

NUM_TOKENS = 256


class Scratch:
    def __init__(self) -> None:
        self.allocator = TokenToKVPoolAllocator(NUM_TOKENS, torch.float16, "cpu", kvcache=None, need_sort=False)
        self.table = ReqToTokenPool(8, NUM_TOKENS, "cpu", enable_memory_saver=False)

    def open_cache(self) -> None:
        """Call after any takeover of the allocator."""
        shape = StaticPoolShape(has_window=False, has_state=False, token_capacity=NUM_TOKENS, window=None)
        self._storage = kv_storage_of(self.table, self.allocator, shape=shape)
        parts = {"req_to_token_pool": self.table, "token_to_kv_pool_allocator": self.allocator}
        self.cache = UnifiedRadixCache(
            CacheInitParams(disable=False, page_size=1, tree_slots=self._storage.tree_slots(), **parts)
        )

    def request(self, token: int, length: int, max_new_tokens: int = 1) -> Any:
        """A waiting request whose prompt repeats one token, matched against the prefix cache."""
        sampling = SamplingParams(max_new_tokens=max_new_tokens)
        req = Req(f"{token}x{length}", "", array("q", [token] * length), sampling)
        req.init_next_round_input(self.cache)
        return req

    def prefill(self, req: Req) -> None:
        """Give `req` a row, and slots for the part of its prompt that is not cached."""
        length, req.lock = len(req.origin_input_ids), self.cache.lock(req.last_node)
        (row,) = self._storage.acquire([req])
        slots = torch.cat([self.cache.prefix_device_indices(req), self.allocator.alloc(length - req.prefix_len)])
        self.table.write((row, slice(0, length)), slots.int())
        req.kv.set_row_len(length)
        req.extend_end = length

    def release(self, req: Req, *, cached: bool) -> None:
        req.output_ids.append(0)
        release_kv_cache(req, self.cache, checkpoint=cached)


def require_same(what: str, stock: object, ours: object) -> None:
    if stock != ours:
        raise Uncovered(f"at start-up, {what} came to {ours}, and to {stock} in stock")
