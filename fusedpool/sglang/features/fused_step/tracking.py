"""The Mamba part of a decode step: which requests write a checkpoint in it, and to which slots."""

from array import array
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import set_mamba_track_indices_from_reqs
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.runtime_context import get_exec, get_schedule, mamba_track_grid

from fusedpool.pools.entries import NO_COLUMN, PING
from fusedpool.runtime._native import find_multiples
from fusedpool.sglang.protocols import Batch, Cache, Req

Boundary = tuple[int, int]  # a request's index in the batch, and the empty position of its ping-pong buffer


class Tracker:
    """A request writes a checkpoint at a *boundary*, a multiple of the track interval. Only those there are visited."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._device = cache, cache.token_to_kv_pool_allocator.watch.device
        self._interval: int = mamba_track_grid(cache.page_size)
        self._lazy: bool = get_exec().mamba.enable_mamba_extra_buffer_lazy
        self._overlaps = bool(get_schedule().launches_before_result)
        slots = self._device.empty(len(cache.req_to_token_pool.req_to_token)).zero_()
        mask = slots.bool()
        self._blanks = lru_cache(64)(lambda count: (slots[:count], mask[:count]))  # Forward passes only read them.

    def track(self, batch: Batch, lens: torch.Tensor) -> None:
        """`lens` count this step."""
        reqs, interval = batch.reqs, self._interval
        writing = find_multiples(lens, 0, interval)
        writing_next = find_multiples(lens, 1, interval) if self._overlaps else []
        if batch.has_bidir_reqs:  # A bidirectional request keeps the checkpoint of its prompt.
            writing, writing_next = (
                [k for k in indices if reqs[k].bidir_prefix_len < 0] for indices in (writing, writing_next)
            )
        batch.mamba_track_mask = None
        if not self._lazy:
            self._choose_slots(batch, [])
        elif boundaries := self._boundaries(reqs, writing):
            writing = [index for index, _ in self._choose_slots(batch, boundaries)]
        else:  # Nobody writes, so there is nothing to launch or upload.
            writing, batch.mamba_track_buffer_indices = [], [req.kv.mamba_next_track_idx for req in reqs]
            batch.mamba_track_indices, batch.mamba_track_mask = self._blanks(len(reqs))
        if batch.mamba_track_mask is None:
            batch.mamba_track_mask = self._device.to_tensor(_mask_of(len(reqs), writing), torch.bool)
        batch.mamba_track_mask_cpu = _marked([False] * len(reqs), writing)
        batch.mamba_track_mask_next_cpu = _marked([False] * len(reqs), writing_next) if self._overlaps else None
        batch.mamba_decode_batch_idx_cpu = [req.decode_batch_idx for req in reqs]

    @staticmethod
    def forget(batch: Batch) -> None:
        """Where decodes write no checkpoint: drop what the batch's prefill left."""
        batch.mamba_track_mask = batch.mamba_track_indices = batch.mamba_track_seqlens = None
        batch.mamba_track_mask_cpu = batch.mamba_track_mask_next_cpu = None
        batch.mamba_track_buffer_indices = batch.mamba_decode_batch_idx_cpu = None

    def _boundaries(self, reqs: list[Req], indices: list[int]) -> list[Boundary]:
        """Those of the requests at a boundary that may take a slot for a lazy checkpoint."""
        boundaries = []
        for index in indices:
            kv = reqs[index].kv
            # Under overlap the other position may still be held, until the last boundary's result comes.
            if kv.mamba_ping_pong_empty[other := 1 - kv.mamba_next_track_idx]:
                boundaries.append((index, other))
        if boundaries and (on_demand := getattr(self._cache.token_to_kv_pool_allocator, "fusedpool_slots", None)):
            return list(compress(boundaries, on_demand.at_boundary([reqs[index] for index, _ in boundaries])))
        return boundaries

    def _choose_slots(self, batch: Batch, boundaries: list[Boundary]) -> list[Boundary]:
        """Fill the boundaries' positions, and give the batch each request's slot. Returns those that were filled."""
        reqs = batch.reqs
        served = batch._alloc_tracking_slots([(reqs[index], position) for index, position in boundaries])
        boundaries = list(compress(boundaries, served))
        for index, position in boundaries:
            reqs[index].kv.mamba_next_track_idx = position
        set_mamba_track_indices_from_reqs(batch)
        return boundaries


class StateTracker(Tracker):
    """On a `StatePool`, one `track` both takes the boundaries' slots and reads those of all the other requests."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._slots = cache.token_to_kv_pool_allocator.state_slots

    def _choose_slots(self, batch: Batch, boundaries: list[Boundary]) -> list[Boundary]:
        reqs, pool = batch.reqs, self._slots.pool
        positions = [req.kv.mamba_next_track_idx for req in reqs]
        if not self._lazy and None in positions:  # Under overlap, a request may have ended and given its slots back.
            return super()._choose_slots(batch, boundaries)
        if len(boundaries) > pool.available():
            if self._cache.supports_mamba():
                self._cache.evict_for_alloc(KVDemand(state_slots=len(boundaries)))
            boundaries = boundaries[: max(pool.available(), 0)]
        taking = []
        for index, position in boundaries:
            kv = reqs[index].kv
            kv.mamba_next_track_idx = positions[index] = position
            kv.mamba_ping_pong_empty[position] = False
            taking.append((index, kv.req_pool_idx, PING + position))
        if self._lazy:  # Only the boundaries write. Any other request may hold no checkpoint.
            entries = array("i", [NO_COLUMN]) * len(reqs)
            for index, _, entry in taking:
                entries[index] = entry
            mask = _mask_of(len(reqs), [index for index, _ in boundaries])
            uploaded = self._device.to_tensor(entries.tobytes() + mask, torch.bool)
            batch.mamba_track_mask = uploaded[-len(reqs) :]
        else:
            uploaded = self._device.to_tensor(array("i", [PING + position for position in positions]).tobytes())
        batch.mamba_track_indices, taken = pool.track(batch.req_pool_indices, uploaded, taking)
        batch.mamba_track_buffer_indices = positions
        for (index, position), slot in zip(boundaries, taken, strict=True):
            reqs[index].kv.mamba_ping_pong_track_buffer[position] = slot
        return boundaries


def _mask_of(count: int, indices: list[int]) -> bytes:
    return bytes(_marked(bytearray(count), indices))


def _marked(mask: Any, indices: list[int]) -> Any:
    for index in indices:
        mask[index] = True
    return mask
