"""The set-ups that the adapters do not cover. Classes are compared exactly: a subclass may keep state of its own."""

from collections.abc import Collection, Iterable

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.runtime_context import get_context, get_spec

from fusedpool.sglang.allocators.unpaired import AllWindowAdapter, unpaired_adapter
from fusedpool.sglang.features import Uncovered
from fusedpool.sglang.protocols import Allocator, RequestTable
from fusedpool.sglang.startup.catalog import Traits

_COVERED_CLASSES = {
    "TokenToKVPoolAllocator",
    "PagedTokenToKVPoolAllocator",
    "MambaSlotAllocator",
    "ReqToTokenPool",
    "HybridReqToTokenPool",
    "DecodeReqToTokenPool",
    "HybridMambaDecodeReqToTokenPool",
    "StateStorage",
}
_READ_WHOLE_ROWS = "enable_return_routed_experts", "enable_return_indexer_topk", "enable_prefill_weight_versions"
_PLAIN_MAPPINGS = ("SWAKVPool", "DeepSeekV4TokenToKVPool")  # KV pools that translate by indexing the mapping


def check_options(traits: Traits) -> None:
    if "mamba" in traits and get_spec().speculative_algorithm == "UNO":
        raise Uncovered("SGLang's UNO drafts do not keep a Mamba model's states")
    if get_context().config_leaf("speculative_draft_window_size"):
        raise Uncovered("a draft model with a request table of its own is not covered")


def check_device(allocator: Allocator) -> None:
    if (kind := torch.device(allocator.device).type) not in ("cpu", "cuda"):
        raise Uncovered(f"there are no kernels for {kind} devices")


def check_classes(parts: Iterable[object], covered: Collection[str]) -> None:
    for part in parts:
        kind = type(part)
        if part is not None and not (kind.__name__ in covered and kind.__module__.startswith("sglang.")):
            raise Uncovered(f"there is no adapter for {kind.__name__}")


def check_static_pools(allocator: Allocator, requests: RequestTable) -> None:
    sides = [allocator]
    if adapter := unpaired_adapter(allocator):
        reading = next(filter(get_context().config_leaf, _READ_WHOLE_ROWS), None)
        if reading and adapter is AllWindowAdapter:
            raise Uncovered(f"{reading} reads the slots that an all-window model's rows have given up")
        sides = [allocator.full_attn_allocator]
    elif type(allocator) is SWATokenToKVPoolAllocator:
        translate = type(allocator.get_kvcache()).translate_loc_from_full_to_swa
        if translate.__qualname__.partition(".")[0] not in _PLAIN_MAPPINGS:
            raise Uncovered(f"there is no adapter for {translate.__qualname__}")
        sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
    slots = allocator.state_slots
    check_classes((*sides, requests, slots, allocator.state), _COVERED_CLASSES)
    holds_pages = any(side.available_size() != side.size - side.size % side.page_size for side in sides)
    if holds_pages or (slots is not None and slots.available_size() != slots.size):
        raise Uncovered("something was allocated while the pools were built")
