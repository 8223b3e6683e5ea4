"""A decode step. SGLang asks whether it fits (`Decoder.fits`), and then has it prepared (`Decoder.prepare`).

Preparing is as a rule one launch, the pool's `advance`. It frees the rows of the requests that have finished, evicts
what has left the windows, gives each row its next slot, and writes the request table and the batch's new lengths.

This runs between every two forward passes, on CPU caches that they have emptied. So it asks SGLang only once for what
cannot change, and does as little as it can for each request.
"""

from typing import Any

import torch
from sglang.srt.beam_search.batch_tail import append_beam_tail, num_beam_member_rows, strip_beam_tail
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv.alloc.demand import window_retire_interval, windows_retire_by_forward
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec

from fusedpool.runtime._native import add_one, find_multiples
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.unpaired import UnpairedAdapter
from fusedpool.sglang.features.fused_step.eviction import Evictor
from fusedpool.sglang.features.fused_step.tracking import StateTracker, Tracker
from fusedpool.sglang.features.fused_step.trimming import Trimmer, no_room
from fusedpool.sglang.protocols import Batch, Cache

_DECODE = ForwardMode.DECODE
_host_vector = torch.empty(0, dtype=torch.int64, device="cpu").new_empty


class Decoder:
    """One scheduler's decode steps. `beams` is its beam coordinator.

    Where no kernel may write the request table, `prepares` is false, and SGLang prepares each step itself.
    """

    tracker_type: type[Tracker] = StateTracker

    def __init__(self, cache: Cache, beams: Any, *, prepares: bool = True) -> None:
        self._cache, self._beams, self.prepares = cache, beams, prepares
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        self._pool, self._page_size, self._trimmer = allocator.pool, allocator.page_size, Trimmer(cache)
        self._tracker = self.tracker_type(cache) if get_exec().mamba.enable_mamba_decode_tracking else None

        # The evictor knows SGLang's default rule for one window. Any other is left to SGLang's own loop.
        self._has_window, self.evictor = cache.supports_swa(), None
        has_other_rule = envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get() or windows_retire_by_forward()
        if self._has_window and self._has_one_window() and not has_other_rule:
            self.evictor = Evictor(allocator.watch, cache, window_retire_interval())
        self._window_space = None  # the key by which a forward pass asks for window slots
        if isinstance(allocator, WindowAdapter):
            self._window_space = IdSpaceKind.SLIDING_WINDOW, id(allocator.get_kvcache())

    def fits(self, batch: Batch) -> bool:
        """Whether the step fits, once the prefix cache has made what room it can."""
        reqs, free = batch.reqs, self._allocator.available_size()
        needed = len(reqs) * self._page_size  # A page for each row is a bound. Count exactly only if that fails.
        if self._beams._num_live_groups:  # Beam search has pages of one token, and rows beyond its requests'.
            needed += num_beam_member_rows(reqs)
        elif free < needed:
            needed = self._tokens_in_new_pages(batch)
        return free >= needed or self._trimmer.makes_room(batch, needed)

    def prepare(self, batch: Batch) -> None:
        """Does the work of `ScheduleBatch.prepare_for_decode`, for a server without drafts."""
        # Drop what the batch's prefill has left.
        batch.forward_mode = _DECODE
        batch.input_embeds = batch.replace_embeds = batch.replace_positions = batch.seq_lens_sum = None
        batch.mamba_track_seqlens_cpu = batch.mamba_prefill_track_mask_cpu = batch.mamba_clear_indices = None
        batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
        if self._beams._num_live_groups or batch.beam_tail is not None:
            strip_beam_tail(batch)
            append_beam_tail(batch)

        # Stage the evictions from the windows.
        old_lens = batch.seq_lens_cpu
        if self.evictor:
            self.evictor.evict_due(batch.reqs, batch.req_pool_indices_cpu, old_lens)
        elif self._has_window:
            batch.maybe_evict_swa()

        # Launch. The new lengths are a new tensor, since a forward pass may still read the old ones.
        lens = _host_vector(num_rows := old_lens.numel())
        add_one(old_lens, lens.data_ptr())  # lens = old_lens + 1, without torch's dispatch
        self._grow(batch, lens, num_rows)
        batch.seq_lens_cpu = lens

        # Count the token, and choose the Mamba checkpoints that this step writes.
        for req in batch.reqs:
            req.decode_batch_idx += 1
            kv = req.kv
            kv.kv_allocated_len = kv.kv_committed_len = kv.kv_committed_len + 1  # Only drafts allocate ahead.
        if self._tracker:
            self._tracker.track(batch, lens)
        elif batch.mamba_track_mask is not None or batch.mamba_track_mask_cpu is not None:
            Tracker.forget(batch)

    def _grow(self, batch: Batch, new_lens: torch.Tensor, num_rows: int) -> None:
        """Give each row a slot, and the batch its new lengths on the device."""
        arguments = batch.req_pool_indices, new_lens, batch.seq_lens, batch.orig_seq_lens
        # Trim the prefix cache first if `fits` has asked for that, and otherwise only if the step does not fit.
        if self._trimmer.is_due or (results := self._pool.advance(*arguments)) is None:
            self._trimmer.trim(num_rows * self._page_size)
            results = self._pool.advance(*arguments)
        if results is None:
            raise no_room(f"decode {num_rows} requests", self._cache)
        slots, window_slots, batch.seq_lens, batch.orig_seq_lens = results
        if self._window_space:  # Cache the window slots on the tensor, where the `_window_in` hook reads them.
            slots.translated = self._window_space, window_slots
        batch.out_cache_loc = slots

    def _tokens_in_new_pages(self, batch: Batch) -> int:
        """A row needs a new page when its last one is full."""
        size, lens = self._page_size, batch.seq_lens_cpu
        return lens.numel() if size == 1 else len(find_multiples(lens, 0, size)) * size

    def _has_one_window(self) -> bool:
        return isinstance(self._allocator, WindowAdapter | UnpairedAdapter)
