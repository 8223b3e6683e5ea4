"""A prefill batch's rows and slots: one upload, and one launch that allocates and writes the table."""

from array import array
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_req_slots
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from fusedpool.kernels.ops import Index, Prefixes
from fusedpool.sglang import Method
from fusedpool.sglang.features.fused_step.trimming import no_room, spare_tokens
from fusedpool.sglang.protocols import Batch


def alloc_for_extend(original: Method, batch: Batch) -> Any:
    allocator, cache, reqs = batch.token_to_kv_pool_allocator, batch.tree_cache, batch.reqs
    if not (hasattr(allocator, "fusedpool_decoder") and allocator.watch.writes(batch.req_to_token_pool)):
        return original(batch)
    pool, size, starts, ends = allocator.pool, allocator.page_size, batch.prefix_lens, batch.seq_lens_cpu.tolist()
    # The launch copies these requests' cached prefixes to their rows. One that holds a row has its prefix there.
    cached = {index: req for index, req in enumerate(reqs) if req.prefix_len and not req.kv.holds_kv}
    if any(req.prefix_len % size or req.prefix_len != starts[index] for index, req in cached.items()):
        return original(batch)
    batch.maybe_evict_swa()
    prefixes = {index: cache.prefix_device_indices(req).long().contiguous() for index, req in cached.items()}
    rows = alloc_req_slots(kv_storage_of(batch.req_to_token_pool, allocator), allocator.state, reqs, cache)
    evict_from_tree_cache(cache, batch.extend_num_tokens + spare_tokens(len(reqs), size))

    # One upload holds three columns: the rows, where each starts to grow, and the address of its prefix, or 0.
    count, words = len(reqs), array("q", [*rows, *starts, *[0] * len(reqs)])
    for index, prefix in prefixes.items():
        words[2 * count + index] = prefix.data_ptr()
    rows_device, starts_device, addresses = pool.link.to_tensor(words.tobytes(), torch.int64).view(3, count)
    copied = Prefixes(Index(addresses.data_ptr(), 8 | 1), sum(starts[index] for index in cached))  # int64, packed
    slots = pool.extend_rows((rows, starts, ends), rows_device, starts_device, batch.seq_lens, prefixes=copied)
    if slots is None:
        raise no_room(f"prefill {batch.extend_num_tokens} tokens", cache)
    for req, end in zip(reqs, ends, strict=True):
        req.kv.set_row_len(end)
        cache.maybe_hand_to_session(req)
    return slots, rows_device, torch.frombuffer(words, dtype=torch.int64, count=count)
