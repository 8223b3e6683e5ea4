"""SGLang's token and paged allocators, on a `PagePool`.

An adapter is never constructed. It adopts the allocator that SGLang built, so every reference to that stays good.
"""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator

from fusedpool.pools.staged_pages import StagingPool, Target
from fusedpool.sglang.allocators.reuse_guard import ReuseGuard
from fusedpool.sglang.allocators.storage import BatchingStorage
from fusedpool.sglang.allocators.watch import TableWatch


class Adapter(BaseTokenToKVPoolAllocator):  # type: ignore[misc]
    """What all KV adapters share. `_target` says which side of the pool, or both, this one stands for."""

    pool: StagingPool
    watch: TableWatch
    free_group: list[torch.Tensor] | None
    page_size: int
    _target: Target
    _side: Any  # `pool`, or one side of it

    @classmethod
    def adopt(cls, stock: Any, watch: TableWatch, target: Target = Target.FULL) -> None:
        """Turn `stock`, which must have nothing allocated, into an adapter."""
        vars(stock).pop("free_pages")
        stock.__class__ = cls
        stock.pool, stock.watch, stock._target = watch.pool, watch, target
        stock._side = watch.pool if target is Target.BOTH else watch.pool.sides[target is Target.WINDOW]
        stock.supports_fused_decode_write = stock.page_size > 1

    @property
    def _static_kv_storage(self) -> Any:
        return self.__dict__["_static_kv_storage"]

    @_static_kv_storage.setter
    def _static_kv_storage(self, storage: Any) -> None:
        # SGLang builds a new storage whenever it is asked with another request table, such as a draft model's copy.
        storage.__class__ = BatchingStorage
        self.__dict__["_static_kv_storage"] = storage

    def alloc(self, need_size: int) -> Any:
        return self._side.alloc(need_size - need_size % self.page_size)

    def alloc_extend(
        self,
        prefix_lens: torch.Tensor,
        prefix_lens_cpu: torch.Tensor,
        seq_lens: torch.Tensor,
        seq_lens_cpu: torch.Tensor,
        last_loc: torch.Tensor,
        extend_num_tokens: int,
        num_new_pages: int | None = None,
    ) -> Any:
        return self._side.append(
            last_loc, prefix_lens_cpu, seq_lens_cpu, old_lens_device=prefix_lens, new_lens_device=seq_lens
        )

    def alloc_decode(
        self,
        seq_lens: torch.Tensor,
        seq_lens_cpu: torch.Tensor,
        last_loc: torch.Tensor | None,
        req_to_token_write: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> Any:
        new_lens = seq_lens_cpu.numpy()
        if req_to_token_write is None:
            return self._side.append(last_loc, new_lens - 1, new_lens, new_lens_device=seq_lens)
        table, rows = req_to_token_write
        return self._side.decode(table, None, new_lens, rows_device=rows, new_lens_device=seq_lens)

    def free(self, free_index: torch.Tensor) -> None:
        self.pool.stage_slots(self._target, free_index)

    def free_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(self._target, free_index, start_pos)

    def free_group_begin(self) -> None:
        assert self.free_group is None, "a free group is already open"
        self.free_group = []

    def free_group_end(self) -> None:
        self.free_group = None  # Its frees wait for the next step's launch.

    def _free_run(self, target: Target, slots: torch.Tensor, start_pos: int) -> None:
        assert start_pos % self.page_size == 0 or not slots.numel(), f"position {start_pos} does not begin a page"
        self.pool.stage_run(target, slots)


class CountingAdapter(Adapter):
    """One whose count is just that of the side, or both sides, that it stands for."""

    def available_size(self) -> int:
        """Free tokens, exactly. Waits for the device only after a free for which stock would have waited too."""
        if self.pool.uncounted and self.watch.on_scheduler_thread():
            self.watch.settle()
        free: int = self._side.available()
        return free


class _OneSide(CountingAdapter):
    size: int

    @property
    def free_pages(self) -> torch.Tensor:
        free: torch.Tensor = self._side.free_pages()
        return free

    def get_all_free_pages(self) -> torch.Tensor | None:
        """None makes SGLang skip its census of pages and slots."""
        return self.free_pages if self.watch.on_scheduler_thread() else None

    def free_full_segment(self, free_index: torch.Tensor, *, start_pos: int) -> None:
        self._free_run(self._target, free_index, start_pos)

    def free_page_ids(self, page_ids: torch.Tensor) -> None:
        slots = (page_ids * self.page_size).unsqueeze(1).expand(-1, self.page_size).reshape(-1)
        self.pool.stage_run(self._target, slots, owned=True)

    def clear(self) -> None:
        self._side.resize(self.size // self.page_size)
        self.free_group = None


class TokenAdapter(_OneSide, TokenToKVPoolAllocator):  # type: ignore[misc]
    pass


class PagedAdapter(_OneSide, PagedTokenToKVPoolAllocator):  # type: ignore[misc]
    _guard: ReuseGuard | None = None

    @property
    def supports_reuse_guard(self) -> bool:
        return bool(self.need_sort) and len(self.pool.sides) == 1  # SGLang guards no window allocator either.

    def set_reuse_guard_event(self, event: Any) -> None:
        self._guard = self._guard or ReuseGuard(self.pool)
        self._guard.set_event(event)
