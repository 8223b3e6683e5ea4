"""A decode step under speculative decoding: one launch releases and evicts, and one takes the drafts' room."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead

from fusedpool.kernels.layout import cdiv
from fusedpool.runtime.checks import HostInts
from fusedpool.sglang.features.fused_step.decode import Decoder
from fusedpool.sglang.features.fused_step.trimming import no_room, spare_tokens
from fusedpool.sglang.protocols import Batch, Cache, KvInfo, Req


class DraftDecoder(Decoder):
    """Under speculative decoding a row holds whole pages ahead of its length, so most steps grow only a few rows."""

    def __init__(self, cache: Cache, beams: Any, *, prepares: bool = True) -> None:
        super().__init__(cache, beams, prepares=False)
        self.prepares_drafts = prepares

    def fits(self, batch: Batch) -> bool:
        size, free = self._page_size, self._allocator.available_size()
        if free >= len(batch.reqs) * cdiv(get_decode_ahead(), size) * size:
            return True
        _, starts, ends = self._growth(batch.reqs)
        needed = sum(ends) - sum([cdiv(start, size) for start in starts]) * size
        return free >= needed or self._trimmer.makes_room(batch, needed)

    def prepare_drafts(self, batch: Batch) -> None:
        """Does the work of `eagle_prepare_for_decode`, which n-gram, STANDALONE and MTP drafts use too."""
        reqs = batch.reqs
        if batch.seq_lens_cpu is None:
            batch.max_seq_len_host = max([req.kv.kv_allocated_len for req in reqs])
        if self.evictor:
            self.evict(batch)
        elif self._has_window:
            batch.maybe_evict_swa()
        for req in reqs:
            req.decode_batch_idx += 1
        growing, starts, ends = self._growth(reqs)
        rows = [kv.req_pool_idx for kv in growing]
        self.extend(len(reqs), sum(ends) - sum(starts), (rows, starts, ends))
        for kv, end in zip(growing, ends, strict=True):
            kv.kv_allocated_len = end

    def evict(self, batch: Batch) -> None:
        """Stage what has left the windows. The batch's own lengths may be on the device alone."""
        if self.evictor:
            lens = [req.kv.kv_committed_len for req in batch.reqs]
            self.evictor.evict_due(batch.reqs, batch.req_pool_indices_cpu, lens)

    def extend(self, num_reqs: int, num_tokens: int, columns: Sequence[HostInts], *copies: torch.Tensor) -> None:
        """One launch for the staged releases and evictions, and one that grows rows from their starts to their ends."""
        pool, size = self._pool, self._page_size
        if pool.has_staged:
            pool.step_rows((), ())
        if num_tokens and (self._trimmer.is_due or pool.extend_rows(columns, *copies) is None):
            self._trimmer.trim(num_tokens + spare_tokens(num_reqs, size))
            if pool.extend_rows(columns, *copies) is None:
                raise no_room(f"draft for {num_reqs} requests", self._cache)

    def _growth(self, reqs: list[Req]) -> tuple[list[KvInfo], list[int], list[int]]:
        """The KV records of the rows that must grow, and from where to where."""
        size, ahead = self._page_size, get_decode_ahead()
        growing = [kv for req in reqs if (kv := req.kv).kv_committed_len + ahead > kv.kv_allocated_len // size * size]
        ends = [cdiv(kv.kv_committed_len + ahead, size) * size for kv in growing]
        return growing, [kv.kv_allocated_len for kv in growing], ends
