"""SGLang's chain allocator, with one launch to bind what a take has chosen and one to unbind a free group."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.kv.alloc.chain import ChainAllocator, take_new_pages
from sglang.srt.mem_cache.kv.alloc.pricing import first_plan

from fusedpool.pools.bands import Decode, Placed
from fusedpool.sglang.unified.frees import ChainQueue


class ChainAdapter(ChainAllocator):  # type: ignore[misc]
    frees: ChainQueue
    rank: Any = None
    placed: dict[Any, Placed] | None = None  # by band, while a take is under way

    def alloc(self, *args: Any, **kwargs: Any) -> Any:
        return self._take(self.full_attn_allocator, partial(super().alloc, *args, **kwargs))

    def alloc_extend(self, *args: Any, **kwargs: Any) -> Any:
        return self._take(self.full_attn_allocator, partial(super().alloc_extend, *args, **kwargs))

    def alloc_state_slots(self, need_size: int, entries: Sequence[tuple[torch.Tensor, int]] = ()) -> Any:
        """`entries` has two places for each slot, which are given it."""
        return self._take(self.mamba_allocator, partial(super().alloc_state_slots, need_size), entries=entries)

    def decode(self, rows: torch.Tensor, lens: torch.Tensor, lens_cpu: torch.Tensor) -> Any:
        """Grow each row of the request table by a token. Returns the new slots, or None if they do not fit."""
        owner, count = self.full_attn_allocator, np.count_nonzero(lens_cpu.numpy() % self.page_size == 0)

        def take() -> Any:
            if not count:
                return True
            mint = partial(take_new_pages, owner, int(count), lambda _: True, copy_new_pages=False)
            return self._allocate(
                full_tokens=int(count) * self.page_size,
                num_owner_pages=int(count),
                owner_take=lambda physical: mint(physical_pages=physical),
            )

        return self._take(owner, take, decode=Decode(owner.tables, self.storage.requests.req_to_token, rows, lens))

    def _take(self, owner: Any, take: Callable[[], Any], **uses: Any) -> Any:
        """Let SGLang choose the pages, and then bind them. `owner` is the band whose virtual ids they get."""
        self.frees.flush()
        ids, bind = owner.free_virtual_ids, self.frees.pool.bind
        placed: dict[Any, Placed] = {}
        self.placed = placed
        try:
            result = take()
        finally:
            self.placed = None
        if result is None or not (placed or "decode" in uses):
            return result
        places = list(placed.values())
        ids = ids[: places[0].numel() if places else 0]
        for first in range(2, len(places), 2):  # A model with several windows.
            bind(ids, places[first : first + 2], self.arena.raw)
        slots = bind(ids, places[:2], self.arena.raw, **uses)
        return result if slots is None else slots

    def free_run(self, bands: Sequence[Any], slots: torch.Tensor | None, start_pos: int) -> None:
        assert start_pos % self.page_size == 0, f"a run must begin a page, not at {start_pos}"
        if slots is not None and slots.numel():
            # A run of int64 is a prefix cache's own, which it drops.
            self.frees.add(bands, slots, self.page_size, owned=slots.dtype is torch.int64)

    def free_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run((self.full_attn_allocator, *self.window_allocators.values()), free_index, start_pos)

    def free_full_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run((self.full_attn_allocator,), free_index, start_pos)

    def free_window_segment(self, name: str, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run((self.window_allocators[name],), free_index, start_pos)

    def free_window(self, name: str, free_index: torch.Tensor | None) -> None:
        self.frees.flush()  # It asks the window's table which pages are still bound.
        super().free_window(name, free_index)

    def free_group_end(self) -> None:
        self.frees.flush()
        super().free_group_end()

    def flush_deferred_full_frees(self) -> None:
        self.frees.flush()
        super().flush_deferred_full_frees()

    def _settle_state_free_group(self) -> None:
        """SGLang calls this before each take and each question about capacity."""
        self.frees.flush()
        super()._settle_state_free_group()

    def _pack_ends_on_device(self, demands: dict[str, int]) -> Any:
        """SGLang moves a middle band from the host. Behind the forward pass, as it packs the ends, the device can."""
        if len(self.bands) < 3 or not all(map(_moves_on_device, self.bands)):
            return super()._pack_ends_on_device(demands)
        for band in self.bands:
            band._settle_inflight_forward()
            band.settle_pending()
            if band.grow_direction == "float":
                band._park_if_empty()
        return first_plan(self.pricing_snapshot(), demands, growth=self._growth)

    def clear(self) -> None:
        self.frees.forget()
        for band in self.members:  # After a fault, the last step of requests that have ended may still be running.
            band._settle_inflight_forward()
        super().clear()


def _moves_on_device(band: Any) -> bool:
    usage = band.usage
    return not (usage.fixed or band.records_transfers or (usage.latest_forward is None and usage.forwards()))
