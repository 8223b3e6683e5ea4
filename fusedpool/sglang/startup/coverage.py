"""A server's traits, and the set-ups that no feature covers. Each option is read as SGLang has resolved it."""

from typing import Any

from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.runtime_context import get_context, get_disagg, get_memory, get_parallel, get_schedule, get_spec

from fusedpool.sglang.features import Uncovered
from fusedpool.sglang.protocols import Allocator
from fusedpool.sglang.startup.catalog import Traits

# Server options that bring code which takes, frees or counts memory where no hook sees it.
UNCOVERED_OPTIONS = {
    "enable_pd_role_switch": "switching between the prefill and decode roles is not covered",
    "enable_hisparse": "HiSparse has an allocator of its own",
    "enable_lmcache": "LMCache is not covered",
    "enable_flexkv": "FlexKV is not covered",
    "enable_unified_cache_external_linker": "the external cache linker is not covered",
    "radix_cache_backend": "a custom prefix cache is not covered",
    "dllm_algorithm": "diffusion models are not covered",
    "elastic_ep_backend": "elastic expert parallelism adds ranks that had no say at start-up",
}
_KNOWN_ALLOCATORS = {
    "TokenToKVPoolAllocator",
    "PagedTokenToKVPoolAllocator",
    "SWATokenToKVPoolAllocator",
    "PureSWATokenToKVPoolAllocator",
    "ChainAllocator",
}
_COUNTS = {"available_size", "full_available_size", "swa_available_size", "create_prefill_budget"}


def traits_of(configurator: Any) -> Traits:
    traits = {
        "window": configurator.is_hybrid_swa,
        "mamba": configurator.mambaish_config is not None,
        "drafts": get_spec().speculative_algorithm,
        "pipeline": get_parallel().pp_size > 1,
        "unified": get_memory().enable_unified_memory,
        "static": not get_memory().enable_unified_memory,
        "disaggregated": get_disagg().disaggregation_mode != "null",
    }
    return frozenset(name for name, holds in traits.items() if holds)


def check_set_up(configurator: Any) -> None:
    for option, reason in UNCOVERED_OPTIONS.items():
        if get_context().config_leaf(option):
            raise Uncovered(reason)
    if get_parallel().dcp_size > 1 or is_cp_sharded_padded():
        raise Uncovered("context-parallel KV sharding is not covered")
    if get_memory().enable_unified_memory:
        # Transfers pin physical pages, and a draft's pages and per-request units have never been run.
        for used, what in (
            (get_disagg().disaggregation_mode != "null", "disaggregation"),
            (get_memory().enable_hierarchical_cache, "the hierarchical cache"),
            (get_spec().speculative_algorithm, "speculative decoding"),
        ):
            if used:
                raise Uncovered(f"unified memory with {what} is not covered")
    model = configurator.model_config
    if model.is_encoder_decoder and get_schedule().page_size > 1:
        raise Uncovered("an encoder-decoder model's positions do not line up with its pages")
    if any("UnlimitedOCRV2" in name for name in model.hf_config.architectures or ()):
        raise Uncovered("Unlimited-OCR v2 writes the request table directly")


def check_allocator(allocator: Allocator) -> None:
    """Every feature needs an allocator that counts as one of SGLang's usual ones does. A subclass may do that too."""
    for kind in type(allocator).__mro__:
        if kind.__name__ in _KNOWN_ALLOCATORS:
            break
        if kind is object or _COUNTS & vars(kind).keys():
            raise Uncovered(f"{type(allocator).__name__} counts its memory in a way of its own")
    if getattr(allocator, "swa_req_ring", False) and allocator.page_size == 1:
        raise Uncovered("at page size 1, SGLang takes window slots beside a ring per request and never frees them")
