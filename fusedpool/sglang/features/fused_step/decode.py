"""A decode step: whether it fits, what leaves the window, and one launch for that, the last finishes and its slots.

This runs between every two forward passes, on caches that they have emptied. So it asks SGLang once for all that
cannot change, and visits a request in Python only when something is due for it.
"""

from typing import Any

import torch
from sglang.srt.beam_search.batch_tail import append_beam_tail, num_beam_member_rows, strip_beam_tail
from sglang.srt.environ import envs
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand, window_retire_interval, windows_retire_by_forward
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec

from fusedpool.runtime._native import add_one, find_multiples
from fusedpool.sglang.allocators.pages import PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.unpaired import UnpairedAdapter
from fusedpool.sglang.features.fused_step.eviction import Evictor
from fusedpool.sglang.features.fused_step.tracking import StateTracker, Tracker
from fusedpool.sglang.protocols import Batch, Cache

_DECODE = ForwardMode.DECODE
_host_vector = torch.empty(0, dtype=torch.int64, device="cpu").new_empty
# At page size 1, a pool that has run short takes up to 16 steps' tokens from the prefix cache, but at most a 64th of
# what is evictable. That makes a window model's whole step about 2% faster, on a CPU.
_STEPS_TRIMMED, _CACHE_PARTS = 16, 64


class Decoder:
    """One scheduler's decode steps. `beams` is its beam coordinator. Unless this `prepares` them, SGLang does."""

    tracker_type: type[Tracker] = StateTracker

    def __init__(self, cache: Cache, beams: Any, *, prepares: bool = True) -> None:
        self._cache, self._beams, self.prepares = cache, beams, prepares
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        self._pool, self._page_size = allocator.pool, allocator.page_size
        self._has_window, self._ran_short = cache.supports_swa(), False
        by_length = self._has_window and not (envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get() or windows_retire_by_forward())
        evicts = by_length and self._has_one_window()
        self.evictor = Evictor(allocator.watch, cache, window_retire_interval()) if evicts else None
        self._tracker = self.tracker_type(cache) if get_exec().mamba.enable_mamba_decode_tracking else None
        paired = isinstance(allocator, WindowAdapter)
        self._trims_pages = isinstance(allocator, TokenAdapter | PagedAdapter) and cache.supports_prefix_sharing()
        self._trims_ahead = self._page_size == 1 and (self._trims_pages or (paired and cache.supports_prefix_sharing()))
        self._window_space = (IdSpaceKind.SLIDING_WINDOW, id(allocator.get_kvcache())) if paired else None

    def fits(self, batch: Batch) -> bool:
        """SGLang's verdict, with its evictions from the prefix cache. It would ask each request for its length."""
        reqs, free = batch.reqs, self._allocator.available_size()
        needed = len(reqs) * self._page_size
        if self._beams._num_live_groups:  # They need page size 1, and have rows beyond their requests.
            needed += num_beam_member_rows(reqs)
        elif free < needed:
            needed = self._fresh_tokens(batch)
        return free >= needed or self._makes_room(batch, needed)

    def prepare(self, batch: Batch) -> None:
        """`ScheduleBatch.prepare_for_decode`, without drafts."""
        batch.forward_mode = _DECODE
        batch.input_embeds = batch.replace_embeds = batch.replace_positions = batch.seq_lens_sum = None
        batch.mamba_track_seqlens_cpu = batch.mamba_prefill_track_mask_cpu = batch.mamba_clear_indices = None
        batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
        if self._beams._num_live_groups or batch.beam_tail is not None:
            strip_beam_tail(batch)
            append_beam_tail(batch)
        old_lens = batch.seq_lens_cpu
        if self.evictor:
            self.evictor.evict_due(batch.reqs, batch.req_pool_indices_cpu, old_lens)
        elif self._has_window:
            batch.maybe_evict_swa()
        lens = _host_vector(count := old_lens.numel())  # A forward pass may still read the old ones.
        add_one(old_lens, lens.data_ptr())
        self._grow(batch, lens, count)
        batch.seq_lens_cpu = lens
        for req in batch.reqs:
            req.decode_batch_idx += 1
            kv = req.kv
            kv.kv_allocated_len += 1
            kv.kv_committed_len += 1
        if self._tracker:
            self._tracker.track(batch, lens)
        elif batch.mamba_track_mask is not None or batch.mamba_track_mask_cpu is not None:
            Tracker.forget(batch)

    def _grow(self, batch: Batch, new_lens: torch.Tensor, num_rows: int) -> None:
        """Give each row a slot, and the batch its new lengths on the device."""
        # SGLang trims the prefix cache at every step, to keep a page free for each row. Here it is trimmed as far,
        # but only once the pool has run short, which makes many small evictions one.
        arguments = batch.req_pool_indices, new_lens, batch.seq_lens, batch.orig_seq_lens
        if self._ran_short or (results := self._pool.advance(*arguments)) is None:
            self._ran_short = False
            evict_from_tree_cache(self._cache, num_rows * self._page_size)
            if (results := self._pool.advance(*arguments)) is None:
                raise no_room(f"decode {num_rows} requests", self._cache)
        slots, window_slots, batch.seq_lens, batch.orig_seq_lens = results
        if self._window_space:
            slots.translated = self._window_space, window_slots  # So they live as long as SGLang keeps the slots.
        batch.out_cache_loc = slots

    def _fresh_tokens(self, batch: Batch) -> int:
        size, lens = self._page_size, batch.seq_lens_cpu
        return int(lens.numel() if size == 1 else len(find_multiples(lens, 0, size)) * size)

    def _makes_room(self, batch: Batch, num_tokens: int) -> bool:
        self._ran_short = self._page_size > 1  # Otherwise this makes all the room that SGLang wants.
        if self._trims_ahead and self._trim_ahead(num_tokens):
            return True
        if self._trims_pages:
            self._cache.evict_for_alloc(KVDemand(full_tokens=num_tokens))
            return bool(self._allocator.available_size() >= num_tokens)
        asking = {"num_tokens": num_tokens, "requests": batch.reqs, "spec_algorithm": batch.spec_algorithm}
        return bool(check_decode_capacity(self._cache, self._allocator, **asking))

    def _trim_ahead(self, num_tokens: int) -> bool:
        """Evict for several steps at once, as SGLang does at any larger page size. True if this step then fits."""
        cache, allocator, most = self._cache, self._allocator, _STEPS_TRIMMED * num_tokens
        full, windows = cache.full_evictable_size(), {}
        if self._window_space and allocator.swa_available_size() < num_tokens:
            windows[WINDOW] = max(num_tokens, min(most, cache.window_evictable_size(WINDOW) // _CACHE_PARTS))
        short = self._pool.sides[0].available() < num_tokens
        cache.evict_for_alloc(KVDemand(max(num_tokens, min(most, full // _CACHE_PARTS) * short), windows))
        return bool(allocator.available_size() >= num_tokens)

    def _has_one_window(self) -> bool:
        return isinstance(self._allocator, WindowAdapter | UnpairedAdapter)


def no_room(work: str, cache: Cache) -> RuntimeError:
    return RuntimeError(f"there is no room to {work}: {available_and_evictable_str(cache)}")
