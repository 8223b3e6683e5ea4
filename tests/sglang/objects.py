"""The parts of SGLang's scheduler that call an allocator, with no model behind them."""

from array import array
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.state_storage import StateStorage
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.sampling.sampling_params import SamplingParams

NO_BEAMS = SimpleNamespace(_num_live_groups=0)  # as a scheduler's beam coordinator


def make_cache(allocator: Any, requests: Any, window: int | None, *, disable: bool = False, **params: Any) -> Any:
    """SGLang's prefix cache. Build it under a server configuration, and after any takeover."""
    storage = kv_storage_of(
        requests,
        allocator,
        shape=StaticPoolShape(
            has_window=window is not None,
            has_state="enable_mamba_extra_buffer" in params,
            token_capacity=allocator.size_full,
            window=window,
            checkpoint_interval=allocator.page_size,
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
            **params,
        )
    )


def add_states(requests: Any, num_slots: int, *, checkpoints: int = 1, width: int = 2, lazy: bool = True) -> Any:
    """SGLang's state storage, with no states in it. `requests` gets the columns and settings of a Mamba model's."""
    state, table = StateStorage.empty("mamba"), requests.req_to_token
    state.slots = MambaSlotAllocator(num_slots, str(table.device))
    state.pool = SimpleNamespace(size=num_slots, replayssm_write_pos=None)
    requests.enable_mamba_extra_buffer, requests.enable_mamba_extra_buffer_lazy = checkpoints > 0, lazy
    requests.mamba_initial_tracking_slots, requests.mamba_ping_pong_track_buffer_size = checkpoints, width
    requests.req_index_to_mamba_index_mapping = table.new_zeros(len(table))
    requests.holds_state_slots = True
    requests.req_index_to_mamba_ping_pong_track_buffer_mapping = table.new_zeros(len(table), width, dtype=torch.int64)
    for name, method in vars(HybridReqToTokenPool).items():
        if "ping_pong" in name:
            setattr(requests, name, partial(method, requests))
    return state


def make_request(row: int, length: int) -> Any:
    """A decoding request whose row holds `length` tokens of its own."""
    req = Req(str(row), "", array("q", [row + 1] * length), SamplingParams())
    req.output_ids.append(0)
    req.kv.req_pool_idx, req.decode_batch_idx = row, 1
    req.kv.set_row_len(length)
    return req


def make_decode_batch(cache: Any, reqs: Sequence[Any], device: torch.device) -> Any:
    rows, lens = torch.tensor([(req.kv.req_pool_idx, req.kv.kv_committed_len) for req in reqs]).T.contiguous()
    return ScheduleBatch(
        req_pool_indices=rows.to(device, copy=True),
        req_pool_indices_cpu=rows,
        seq_lens=lens.to(device, copy=True),
        seq_lens_cpu=lens,
        orig_seq_lens=lens.to(device, torch.int32),
        reqs=list(reqs),
        req_to_token_pool=cache.req_to_token_pool,
        token_to_kv_pool_allocator=cache.token_to_kv_pool_allocator,
        tree_cache=cache,
        forward_mode=ForwardMode.DECODE,
        device=str(device),
    )
