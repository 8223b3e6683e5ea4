"""Gives a finished request's tokens to the prefix cache.

SGLang treats a finished request like one that runs on: after the insert it joins the cached path, writes that back to
the row, and moves the request's lock there, just before it gives up both. A `Finisher` only inserts, and calls the
native tree directly. That spares two launches a request, and 2% to 4% of the scheduler's whole step on a CPU.
"""

from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.unified_cache.components.full import FullComponent
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.multimodal.cache.prefix_identity import EMPTY_MEDIA_PREFIX
from sglang.srt.runtime_context import get_memory

from fusedpool.sglang.protocols import Cache, Req


class Finisher:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._core, self._page_size = cache, cache.tree_core, cache.page_size
        self._tree, self._new_insert = self._core._binding, self._core._bindings.InsertParamsBinding
        self._rows = cache.req_to_token_pool.req_to_token.unbind()
        self._overhang = int(self._core.is_eagle)  # Under EAGLE a key is of bigrams, which span one more token.
        components = {type(component): component for component in cache._components_tuple}
        self._mamba, window = components.get(MambaComponent), components.get(SWAComponent)
        self._window_name = window.window_sub_pool if window else ""
        self._window_id = self._core._ids.core(window.component_type) if window else None
        self._window_slots = cache.kv_storage().window_ids
        self._splits_at_prompt = len(components) == 1

    @staticmethod
    def serves(cache: Any) -> bool:
        """Only SGLang's default cache: the native tree, one tier, least recently used first, and at most one window."""
        if type(cache) is not UnifiedRadixCache or cache.disable or not hasattr(cache.tree_core, "_binding"):
            return False
        kinds = [type(component) for component in cache._components_tuple]
        if len(set(kinds)) < len(kinds) or not set(kinds) <= {FullComponent, SWAComponent, MambaComponent}:
            return False
        if any(getattr(component, "_independent", False) for component in cache._components_tuple):
            return False
        has_tiers = cache.cache_controller or cache.linker or cache._mamba_host_only_checkpoint()
        return not (has_tiers or cache.enable_session_radix_cache) and get_memory().radix_eviction_policy == "lru"

    def takes(self, req: Req) -> bool:
        """Whether `req` has finished, and needs just one insert under a plain key."""
        if req.finished_reason is None or req.bidir_prefix_len >= 0 or req.kv_rotation_base is not None:
            return False
        if req.cache_salt or req.media_prefix_identity is not EMPTY_MEDIA_PREFIX or req.swa_branching_seqlen:
            return False
        # SGLang inserts the prompt again, so that it ends a node. As a rule the request's prefill has seen to that.
        return not self._splits_at_prompt or self._key_len(len(req.origin_input_ids)) == req.kv.cache_protected_len

    def finish(self, req: Req, up_to: int) -> None:
        """Does the work of `UnifiedRadixCache._checkpoint_into_tree`."""
        num_tokens = min(up_to, len(req.full_untruncated_fill_ids))
        if self._mamba is None:
            self._insert(req, num_tokens, None)
            return
        params = InsertParams()
        state_len = self._mamba.prepare_for_caching_req(req, params, num_tokens, True)
        result = self._insert(req, min(num_tokens, state_len), params.mamba_value)
        self._mamba.cleanup_after_caching_req(req, True, result, params)

    def _key_len(self, num_tokens: int) -> int:
        return max(num_tokens - self._overhang, 0) // self._page_size * self._page_size

    def _insert(self, req: Req, num_tokens: int, state: Any) -> Any:
        """Cache the whole pages of the first `num_tokens`. Gives the tree's result, or None if there are none."""
        kv, tree = req.kv, self._tree
        if not (length := self._key_len(num_tokens)):
            return None
        # SGLang's own check. The caller frees the row from `length` on, so the cache must hold none of that.
        assert kv.cache_protected_len < length + self._page_size, f"{kv.cache_protected_len=}, {length=}"
        step = tree.begin_insert(
            self._new_insert(
                key=req.full_untruncated_fill_ids[: length + self._overhang],
                value=self._rows[kv.req_pool_idx][:length].long(),
                extra_key=req.extra_key,
                session_id=req.session_id,
                mamba_value=state,
                prev_prefix_len=kv.cache_protected_len,
                swa_evicted_seqlen=kv.window_evicted_seqlens.get(self._window_name, 0),
                inserted_len=kv.cache_inserted_len,
                priority=req.priority or 0,
            )
        )
        self._act(step.actions)
        while (result := step.result) is None:
            step = tree.resume_insert()
            self._act(step.actions)
        self._act(tree.end_insert())
        kv.cache_protected_len, kv.cache_inserted_len = length, max(length, kv.cache_inserted_len)
        req.last_node = result.last_device_node
        return result

    def _act(self, actions: list[tuple[Any, ...]]) -> None:
        """The tree pauses an insert to have slots freed or translated. Each action is a tag and its arguments."""
        for action in actions:
            if action[0] == "swa_rebuild":
                _, node, slots = action
                self._tree.set_component_device_value(
                    node, self._window_id, self._window_slots(self._window_name, slots)
                )
            else:
                self._cache._apply_cache_action(self._core._cache_action_from_tagged(action))
