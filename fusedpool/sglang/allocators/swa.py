"""SGLang's sliding-window allocator, on a `WindowPool`."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

from fusedpool.pools.staged_pages import Target
from fusedpool.pools.window import WindowPool
from fusedpool.sglang.allocators.pages import CountingAdapter, PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.watch import TableWatch


class WindowAdapter(CountingAdapter, SWATokenToKVPoolAllocator):  # type: ignore[misc]
    pool: WindowPool
    free_pages = None  # which sends SGLang's invariant checker to the two sides

    @classmethod
    def adopt(cls, stock: Any, watch: TableWatch, target: Target = Target.BOTH) -> None:
        side = TokenAdapter if stock.page_size == 1 else PagedAdapter
        side.adopt(stock.full_attn_allocator, watch, Target.FULL)
        side.adopt(stock.swa_attn_allocator, watch, Target.WINDOW)
        super().adopt(stock, watch, target)
        stock.full_to_swa_index_mapping = stock.pool.mapping
        stock.get_kvcache().register_mapping(stock.pool.mapping)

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
        start = end - swa_tail_len if swa_tail_len else end + self.page_size  # No tail: not even a partial last page.
        return self.pool.append(last_loc, prefix_lens_cpu, seq_lens_cpu, window_starts=(start,))

    def translate_loc_from_full_to_swa(self, kv_indices: torch.Tensor) -> Any:
        self.pool.apply_staged()  # SGLang reads the mapping itself.
        return self._kvcache.translate_loc_from_full_to_swa(kv_indices)

    def set_full_to_swa_mapping(self, full_indices: torch.Tensor, swa_indices: torch.Tensor) -> None:
        self.pool.remap(full_indices, swa_indices)

    def clear_full_to_swa_mapping(self, full_indices: torch.Tensor) -> None:
        nothing = self.pool.mapping[:1]  # Padding maps to 0.
        self.set_full_to_swa_mapping(full_indices, nothing.expand(full_indices.numel()))

    def free_swa(self, free_index: torch.Tensor) -> None:
        self.pool.stage_slots(Target.PEERS, free_index)

    def free_swa_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(Target.PEERS, free_index, start_pos)

    def free_full(self, free_index: torch.Tensor) -> None:
        self.pool.stage_slots(Target.FULL, free_index)

    def free_full_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(Target.FULL, free_index, start_pos)

    def clear(self) -> None:
        self.pool.resize(self.size_full // self.page_size, self.size_swa // self.page_size)
        self.free_group = None
