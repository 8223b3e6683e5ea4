"""The hooks of a decode step: whether it fits, what leaves the window, and one launch for that and its new slots."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.beam_search.batch_tail import num_beam_member_rows
from sglang.srt.environ import envs
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import window_retire_interval, windows_retire_by_forward

from fusedpool.sglang.eviction import evict_decoding, evict_due, unlock_prompts
from fusedpool.sglang.pages import Adapter
from fusedpool.sglang.swa import WindowAdapter
from fusedpool.sglang.unpaired import AllWindowAdapter, UnpairedAdapter

Method = Callable[..., Any]


def check_decode_mem(original: Method, batch: Any, selected_indices: list[int] | None = None) -> Any:
    """Before anyone is retracted, take back the pages that are outside their windows but not yet due."""
    allocator, cache = batch.token_to_kv_pool_allocator, batch.tree_cache
    if selected_indices is None and _surely_fits(allocator, batch):
        return True
    if original(batch, selected_indices):
        return True
    if not (isinstance(allocator, WindowAdapter | AllWindowAdapter) and cache.supports_swa()):
        return False
    if evict_decoding(allocator.frees, cache, batch.reqs, 1) and original(batch, selected_indices):
        return True
    return unlock_prompts(cache, batch.reqs) and original(batch, selected_indices)


def maybe_evict_swa(original: Method, batch: Any) -> None:
    allocator = batch.token_to_kv_pool_allocator
    if batch.forward_mode.is_decode() and _evicts_by_length(allocator, batch.tree_cache):
        evict_decoding(allocator.frees, batch.tree_cache, batch.reqs, window_retire_interval())
        allocator.frees.flush()
    else:
        original(batch)  # Its own loop, which the storage still turns into one launch.


def alloc_for_decode_default(original: Method, batch: Any, token_per_req: int) -> Any:
    allocator, cache, requests = batch.token_to_kv_pool_allocator, batch.tree_cache, batch.req_to_token_pool
    if (
        not isinstance(allocator, Adapter)
        or token_per_req != 1
        or batch.model_config.is_encoder_decoder
        or requests is not allocator.frees.requests
        or getattr(requests, "_aux_cache", None) is not None
    ):
        return original(batch, token_per_req)
    frees, rows, lens = allocator.frees, batch.req_pool_indices_cpu.numpy(), batch.seq_lens_cpu.numpy()
    if _evicts_by_length(allocator, cache):
        evict_due(frees, cache, batch.reqs, rows, lens, window_retire_interval())
    elif cache.supports_swa():
        batch.maybe_evict_swa()
    if allocator.available_size() < (room := len(rows) * frees.page_size):  # SGLang makes room for a page each.
        evict_from_tree_cache(cache, room)
    if (slots := frees.step(rows, lens + 1)) is None:
        raise RuntimeError(f"there is no room to decode {len(rows)} requests: {available_and_evictable_str(cache)}")
    for req in batch.reqs:
        kv = req.kv
        kv.kv_allocated_len += 1
        kv.kv_committed_len += 1
    return slots[0]


def _surely_fits(allocator: Any, batch: Any) -> bool:
    """Judged from the batch's lengths, where SGLang asks each request."""
    if not isinstance(allocator, Adapter) or batch.spec_algorithm is None or not batch.spec_algorithm.is_none():
        return False
    size, free = allocator.page_size, allocator.available_size()
    if size == 1:  # Beam search, which needs this page size, has rows beyond its requests.
        return bool(free >= len(allocator.frees.table) or free >= len(batch.reqs) + num_beam_member_rows(batch.reqs))
    return bool(
        free >= len(batch.reqs) * size or free >= np.count_nonzero(batch.seq_lens_cpu.numpy() % size == 0) * size
    )


def _evicts_by_length(allocator: Any, cache: Any) -> bool:
    return (
        isinstance(allocator, WindowAdapter | UnpairedAdapter)
        and cache.supports_swa()
        and not envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get()
        and not windows_retire_by_forward()
    )
