"""The set-ups that the adapters do not cover."""

from typing import Any

import torch
from sglang.srt.disaggregation.decode import DecodeReqToTokenPool, HybridMambaDecodeReqToTokenPool
from sglang.srt.environ import envs
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.state_storage import StateStorage
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, ReqToTokenPool
from sglang.srt.runtime_context import get_context, get_disagg, get_memory, get_parallel, get_spec

from fusedpool.sglang.allocators.unpaired import AllWindowAdapter, unpaired_adapter
from fusedpool.sglang.features.disaggregation import hooks as disaggregation

# Server arguments that, when set, bring code which frees, or writes the request table, where no hook sees it.
UNCOVERED_OPTIONS = {
    "enable_pd_role_switch": "switching between the prefill and decode roles is not covered",
    "enable_hisparse": "HiSparse has an allocator of its own",
    "enable_lmcache": "LMCache is not covered",
    "enable_flexkv": "FlexKV is not covered",
    "enable_unified_cache_external_linker": "the external cache linker is not covered",
    "radix_cache_backend": "a custom prefix cache is not covered",
    "speculative_draft_window_size": "a draft model with a request table of its own is not covered",
    "dllm_algorithm": "diffusion models are not covered",
    "elastic_ep_backend": "elastic expert parallelism adds ranks that had no say at start-up",
}
_COVERED_CLASSES = (
    TokenToKVPoolAllocator,
    PagedTokenToKVPoolAllocator,
    MambaSlotAllocator,
    ReqToTokenPool,
    HybridReqToTokenPool,
    DecodeReqToTokenPool,
    HybridMambaDecodeReqToTokenPool,
    StateStorage,
)
_READ_WHOLE_ROWS = "enable_return_routed_experts", "enable_return_indexer_topk", "enable_prefill_weight_versions"
_PLAIN_MAPPINGS = ("SWAKVPool", "DeepSeekV4TokenToKVPool")  # KV pools that translate by indexing the mapping


def uncovered_options() -> str | None:
    """By what SGLang has resolved each option to, which need not be what was typed."""
    if reason := disaggregation.uncovered_options():
        return reason
    if reason := get_memory().enable_unified_memory and _uncovered_with_unified_memory():
        return str(reason)
    if get_parallel().dcp_size > 1 or is_cp_sharded_padded():
        return "context-parallel KV sharding is not covered"
    if envs.SGLANG_DEBUG_MEMORY_POOL.get():
        return "SGLANG_DEBUG_MEMORY_POOL asks for the stock allocators' own assertions"
    resolved = get_context().config_leaf
    return next((reason for option, reason in UNCOVERED_OPTIONS.items() if resolved(option)), None)


def _uncovered_with_unified_memory() -> str | None:
    # Transfers pin physical pages, and a draft's pages and per-request units have had no run here.
    for used, what in (
        (get_disagg().disaggregation_mode != "null" or get_disagg().enable_pd_role_switch, "disaggregation"),
        (get_memory().enable_hierarchical_cache, "the hierarchical cache"),
        (get_spec().speculative_algorithm, "speculative decoding"),
    ):
        if used:
            return f"unified memory with {what} is not covered"
    return None


def uncovered_model(config: Any, page_size: int) -> str | None:
    if config.is_encoder_decoder and page_size > 1:
        return "an encoder-decoder model's positions do not line up with its pages"
    if any("UnlimitedOCRV2" in name for name in config.hf_config.architectures or ()):
        return "Unlimited-OCR v2 writes the request table directly"
    return None


def uncovered_pools(allocator: Any, requests: Any) -> str | None:
    """Classes are compared exactly, since a subclass may keep state that an adapter would not."""
    if (kind := torch.device(allocator.device).type) not in ("cpu", "cuda"):
        return f"there are no kernels for {kind} devices"
    if reason := disaggregation.uncovered_pools(allocator):
        return reason
    sides = [allocator]
    if unpaired_adapter(allocator):
        if allocator.swa_req_ring and allocator.page_size == 1:
            return "at page size 1, SGLang takes window slots beside a ring per request and never frees them"
        reading = next(filter(get_context().config_leaf, _READ_WHOLE_ROWS), None)
        if reading and unpaired_adapter(allocator) is AllWindowAdapter:
            return f"{reading} reads the slots that an all-window model's rows have given up"
        sides = [allocator.full_attn_allocator]
    elif type(allocator) is SWATokenToKVPoolAllocator:
        translate = type(allocator.get_kvcache()).translate_loc_from_full_to_swa
        if translate.__qualname__.partition(".")[0] not in _PLAIN_MAPPINGS:
            return f"there is no adapter for {translate.__qualname__}"
        sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
    slots = allocator.state_slots
    if slots is not None and get_spec().speculative_algorithm == "UNO":
        return "SGLang's UNO drafts do not keep a Mamba model's states"
    for part in (*sides, requests, slots, allocator.state):
        if part is not None and type(part) not in _COVERED_CLASSES:
            return f"there is no adapter for {type(part).__name__}"
    if any(side.available_size() != side.size - side.size % side.page_size for side in sides) or (
        slots is not None and slots.available_size() != slots.size
    ):
        return "something was allocated while the pools were built"
    return None
