"""The parts of SGLang's scheduler that call an allocator, with no model behind them. Needs SGLang."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.sampling.sampling_params import SamplingParams


def make_cache(allocator: Any, requests: Any, window: int | None, *, disable: bool = False) -> Any:
    """SGLang's prefix cache. Build it under a server configuration, and after any takeover."""
    storage = kv_storage_of(
        requests,
        allocator,
        shape=StaticPoolShape(
            has_window=window is not None, has_state=False, token_capacity=allocator.size_full, window=window
        ),
    )
    storage.bind_window_retention(window, None)
    return UnifiedRadixCache(
        CacheInitParams(
            disable=disable,
            req_to_token_pool=requests,
            token_to_kv_pool_allocator=allocator,
            page_size=allocator.page_size,
            sliding_window_size=window,
            tree_slots=storage.tree_slots(),
        )
    )


def make_request(row: int, length: int) -> Any:
    """A decoding request whose row holds `length` tokens of its own."""
    req = Req(str(row), "", array("q", [row + 1] * length), SamplingParams())
    req.output_ids.append(0)
    req.kv.req_pool_idx, req.decode_batch_idx = row, 1
    req.kv.set_row_len(length)
    return req


def make_decode_batch(cache: Any, reqs: Sequence[Any], device: torch.device) -> Any:
    return ScheduleBatch(
        reqs=list(reqs),
        req_to_token_pool=cache.req_to_token_pool,
        token_to_kv_pool_allocator=cache.token_to_kv_pool_allocator,
        tree_cache=cache,
        forward_mode=ForwardMode.DECODE,
        device=str(device),
    )
