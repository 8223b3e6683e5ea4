"""Gives a finished request's tokens to the prefix cache.

SGLang treats it like a request that runs on: it joins the cached path, writes that back to the row, and moves the
request's lock there. That is two launches a request, for a row and a lock that are given up straight afterwards.
"""

from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_memory

_TOP_PRIORITY = (1 << 63) - 1


class Finisher:
    def __init__(self, cache: Any) -> None:
        self._cache, self._parts, self._page_size = cache, cache._components_tuple, cache.page_size
        self._rows, self._bigrams = cache.req_to_token_pool.req_to_token.unbind(), cache.tree_core.is_eagle
        self._only_pages = [part.component_type for part in self._parts] == [BASE_COMPONENT_TYPE]
        self._by_recency = get_memory().radix_eviction_policy == "lru"

    @staticmethod
    def serves(cache: Any) -> bool:
        """Other tiers and sessions act on the path and on its lock."""
        if type(cache) is not UnifiedRadixCache or cache.disable or cache.enable_session_radix_cache:
            return False
        return cache.cache_controller is None and cache.linker is None and not cache._mamba_host_only_checkpoint()

    def insert(self, req: Any, up_to: int) -> bool:
        """False, with nothing done, for a request whose insert may take several rounds."""
        kv, tokens, parts = req.kv, req.full_untruncated_fill_ids, self._parts
        branches = (req.swa_branching_seqlen or 0) > kv.cache_protected_len
        if branches or req.bidir_prefix_len >= 0 or req.kv_rotation_base is not None or not req.finished():
            return False
        params = InsertParams(
            priority=req.priority or 0,
            session_id=req.session_id,
            prev_prefix_len=kv.cache_protected_len,
            inserted_len=kv.cache_inserted_len,
        )
        length = kept = min(up_to, len(tokens))
        for part in parts:
            limit = part.prepare_for_caching_req(req, params, length, True)
            kept = kept if limit is None else min(kept, limit)
        for part in parts:
            kept = part.floor_cache_len(kept)
        result = None
        if kept > 0:
            params.key = self._key(req, tokens, kept)
            kept = len(params.key)
            params.value = self._rows[kv.req_pool_idx][:kept].to(torch.int64, copy=True)
            result = self._cache.insert(params)
            kv.record_insert(kept)
            kv.protect_prefix(kept)
            req.last_node = result.last_device_node
        for part in parts:
            part.cleanup_after_caching_req(req, True, result, params)
        if result is not None and self._only_pages:
            self._favour_prompt(req, params, kept)
        return True

    def _favour_prompt(self, req: Any, params: Any, kept: int) -> None:
        """Insert the prompt again, so that it ends a node and outlasts the output."""
        size = self._page_size
        if self._by_recency and (len(req.origin_input_ids) - self._bigrams) // size * size == params.prev_prefix_len:
            return  # Its prefill has ended a node there, and priorities play no part.
        key = self._key(req, req.origin_input_ids, len(req.origin_input_ids))
        if 0 < (length := len(key)) < kept:
            params.key, params.value = key, params.value[:length]
            params.prev_prefix_len = params.inserted_len = length
            params.priority = min(params.priority + 1, _TOP_PRIORITY)
            self._cache.insert(params)

    def _key(self, req: Any, tokens: Any, length: int) -> Any:
        """The whole pages of the first `length` tokens."""
        size, bigrams = self._page_size, self._bigrams
        if req.cache_salt or length <= size:  # A salt may rewrite the tokens, so they are cut afterwards.
            return RadixKey.from_req(req, tokens[:length], is_bigram=bigrams).page_aligned(size)
        return RadixKey.from_req(req, tokens[: (length - bigrams) // size * size + bigrams], is_bigram=bigrams)
