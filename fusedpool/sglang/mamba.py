"""SGLang's Mamba slot allocator, on a `PagePool` of page size 1. SGLang keeps the ping-pong state itself."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator

from fusedpool.pools.free_queue import Target
from fusedpool.sglang.frees import SchedulerQueue


class SlotAdapter(MambaSlotAllocator):  # type: ignore[misc]
    frees: SchedulerQueue
    handed_over = False  # set while the caller is known to drop every tensor that it frees
    _promised = 0  # slots of the open allocation group that are still in the pool
    _taken: tuple[torch.Tensor, int] | None = None  # the group's slots, and how many of them have been given out

    @classmethod
    def adopt(cls, stock: Any, frees: SchedulerQueue) -> None:
        """Turn `stock`, which must have nothing allocated, into an adapter."""
        del stock.free_slots
        stock.__class__ = cls
        stock.frees = frees

    @property
    def free_slots(self) -> torch.Tensor:
        return self.frees.free_pages()[self._promised :]

    def available_size(self) -> int:
        return self.frees.available() - self._promised

    def alloc_group_begin(self, num_reqs: int) -> None:
        # The scheduler opens a group at every try at a prefill, and most take nothing. So it only promises.
        self.alloc_group_end()
        self._promised = num_reqs if 0 < num_reqs <= self.available_size() else 0

    def alloc_group_end(self) -> None:
        if self._taken is not None:
            slots, used = self._taken
            self.free(slots[used:], owned=True)
        self._promised, self._taken = 0, None

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size == 1:
            if self._promised:
                count, self._promised = self._promised, 0
                slots = self._do_alloc(count)
                self._taken = None if slots is None else (slots, 0)
            if self._taken is not None:
                slots, used = self._taken
                self._taken = (slots, used + 1) if used + 1 < len(slots) else None
                return slots[used : used + 1]
        return self._do_alloc(need_size)

    def _do_alloc(self, need_size: int) -> torch.Tensor | None:
        if self._promised and need_size > self.available_size():
            return None
        self.frees.flush()
        return self.frees.pool.alloc(need_size)

    def free(self, free_index: torch.Tensor, *, owned: bool = False) -> None:
        self.frees.add_run(Target.FULL, free_index, owned=owned or self.handed_over)

    def clear(self) -> None:
        self._promised, self._taken = 0, None
        self.frees.clear(self.size)
