"""A decode step on unified memory. The prefix cache gives up just what it would in stock, and at the same step."""

import numpy as np
import torch

from fusedpool.sglang.allocators.unified.chain import ChainAdapter
from fusedpool.sglang.features.fused_step.decode import Decoder
from fusedpool.sglang.features.fused_step.tracking import Boundary, Tracker
from fusedpool.sglang.features.fused_step.trimming import no_room
from fusedpool.sglang.protocols import Batch


class ChainTracker(Tracker):
    def _choose_slots(self, batch: Batch, boundaries: list[Boundary]) -> list[Boundary]:
        reqs = batch.reqs
        positions = [req.kv.mamba_next_track_idx for req in reqs]
        if not self._lazy and None in positions:  # Under overlap, a request may have ended and given its slots back.
            return super()._choose_slots(batch, boundaries)
        if boundaries:
            candidates = [(reqs[index], position) for index, position in boundaries]
            boundaries = boundaries[: self._cache.kv_storage().take_tracking_slots(candidates, self._cache)]
            for index, position in boundaries:
                reqs[index].kv.mamba_next_track_idx = positions[index] = position
        table = batch.req_to_token_pool.req_index_to_mamba_ping_pong_track_buffer_mapping
        entries = batch.req_pool_indices_cpu.numpy() * table.shape[1] + np.frombuffer(bytes(positions), np.uint8)
        if self._lazy:
            # Only the boundaries write. Any other request may hold no checkpoint, and reads the padding row.
            writes = np.zeros_like(entries)
            writes[[index for index, _ in boundaries]] = 1
            entries *= writes
        batch.mamba_track_indices = table.take(self._device.to_tensor(entries.tobytes(), torch.int64))
        batch.mamba_track_buffer_indices = positions
        return boundaries


class ChainDecoder(Decoder):
    tracker_type = ChainTracker
    _allocator: ChainAdapter

    def fits(self, batch: Batch) -> bool:
        needed = self._tokens_in_new_pages(batch)
        return self._allocator.pages_fit(needed // self._page_size) or self._trimmer.makes_room(batch, needed)

    def _grow(self, batch: Batch, new_lens: torch.Tensor, num_rows: int) -> None:
        chain, size = self._allocator, self._page_size
        if not chain.pages_fit(num_rows):  # SGLang keeps a page free for each row.
            self._trimmer.trim(num_rows * size)
        num_pages = self._tokens_in_new_pages(batch) // size
        if (slots := chain.decode(batch.req_pool_indices, batch.seq_lens, num_pages)) is None:
            raise no_room(f"decode {num_rows} requests", self._cache)
        batch.out_cache_loc, batch.seq_lens, batch.orig_seq_lens = slots, batch.seq_lens + 1, batch.orig_seq_lens + 1

    def _has_one_window(self) -> bool:
        return len(self._allocator.window_allocators) == 1
