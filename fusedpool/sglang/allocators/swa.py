"""SGLang's sliding-window allocator, on a `WindowPool`."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

from fusedpool.pools.free_queue import Target
from fusedpool.sglang.allocators.frees import SchedulerQueue
from fusedpool.sglang.allocators.pages import Adapter, PagedAdapter, TokenAdapter


class WindowAdapter(Adapter, SWATokenToKVPoolAllocator):  # type: ignore[misc]
    free_pages = None  # which sends SGLang's invariant checker to the two sides

    @classmethod
    def adopt(cls, stock: Any, frees: SchedulerQueue, target: Target = Target.BOTH) -> None:
        side = TokenAdapter if stock.page_size == 1 else PagedAdapter
        side.adopt(stock.full_attn_allocator, frees, Target.FULL)
        side.adopt(stock.swa_attn_allocator, frees, Target.WINDOW)
        super().adopt(stock, frees, target)
        stock.full_to_swa_index_mapping = stock._pool.mapping
        stock.get_kvcache().register_mapping(stock._pool.mapping)

    def available_size(self) -> int:
        return min(self.frees.available(0), self.frees.available(1))

    def full_available_size(self) -> int:
        return self.frees.available(0)

    def swa_available_size(self) -> int:
        return self.frees.available(1)

    def alloc_extend_swa_tail(
        self,
        prefix_lens: torch.Tensor,
        prefix_lens_cpu: torch.Tensor,
        seq_lens: torch.Tensor,
        seq_lens_cpu: torch.Tensor,
        last_loc: torch.Tensor,
        extend_num_tokens: int,
        swa_tail_len: int,
    ) -> Any:
        (end,) = seq_lens_cpu.tolist()
        assert 0 <= swa_tail_len <= extend_num_tokens
        self.frees.flush()
        start = end - swa_tail_len if swa_tail_len else end + self.page_size  # No tail: not even a partial last page.
        return self._pool.append(last_loc, prefix_lens_cpu, seq_lens_cpu, window_starts=(start,))

    def translate_loc_from_full_to_swa(self, kv_indices: torch.Tensor) -> Any:
        self.frees.flush()
        return self._kvcache.translate_loc_from_full_to_swa(kv_indices)

    def set_full_to_swa_mapping(self, full_indices: torch.Tensor, swa_indices: torch.Tensor) -> None:
        self.frees.flush()  # A queued free means the peer that its page had then.
        self._pool.remap(full_indices, swa_indices)

    def clear_full_to_swa_mapping(self, full_indices: torch.Tensor) -> None:
        nothing = self._pool.mapping[:1]  # Padding maps to 0.
        self.set_full_to_swa_mapping(full_indices, nothing.expand(full_indices.numel()))

    def free_swa(self, free_index: torch.Tensor) -> None:
        self.frees.add_slots(Target.PEERS, free_index)

    def free_swa_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(Target.PEERS, free_index, start_pos)

    def free_full(self, free_index: torch.Tensor) -> None:
        self.frees.add_slots(Target.FULL, free_index)

    def free_full_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(Target.FULL, free_index, start_pos)

    def clear(self) -> None:
        self.frees.clear(self.size_full, self.size_swa)
        self.free_group = None
