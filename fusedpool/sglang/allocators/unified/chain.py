"""SGLang's chain allocator, with one launch to bind what a take has chosen and one to unbind all that was freed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.kv.alloc.chain import ChainAllocator
from sglang.srt.mem_cache.kv.alloc.pricing import NO_MOVE, first_plan, plan

from fusedpool.pools.bands import Decode, PhysicalPages
from fusedpool.sglang.allocators.unified.pool import ChainPool
from fusedpool.sglang.allocators.watch import TableWatch


class Chosen(NamedTuple):
    """Pages that are counted as taken. Nothing may read them until they are bound."""

    ids: torch.Tensor
    physical: list[PhysicalPages]


class ChainAdapter(ChainAllocator):  # type: ignore[misc]
    pool: ChainPool
    watch: TableWatch
    token_bands: tuple[Any, ...]  # the full band, and the windows

    def alloc_state_slots(self, need_size: int, entries: Sequence[tuple[torch.Tensor, int]] = ()) -> Any:
        """`entries` has two cells for each slot, which are given it."""
        self.storage.bind_checkpoints()
        if (chosen := self.choose((self.mamba_allocator,), need_size)) is None:
            return None
        self.bind(chosen, entries=entries)
        return chosen.ids

    def decode(self, rows: torch.Tensor, lens: torch.Tensor, count: int) -> torch.Tensor | None:
        """Grow each row of the request table by a token, `count` of them on new pages. None if those do not fit."""
        bands = self.token_bands
        if (chosen := self.choose(bands, count)) is None:
            return None
        return self.bind(chosen, decode=Decode(bands[0].tables, self.pool.table, rows, lens))

    def _allocate(self, *, num_owner_pages: int, owner_take: Callable[[Any], Any], **_: Any) -> Any:
        """`owner_take` turns the first of the free ids into slots, and uses them up."""
        if (physical := self._take_physical(self.token_bands, num_owner_pages)) is None:
            return None
        self.bind(Chosen(self.full_attn_allocator.free_virtual_ids[:num_owner_pages], physical))
        return owner_take(physical)

    def choose(self, bands: Sequence[Any], count: int) -> Chosen | None:
        """`count` pages in each band, under ids of the first. None if they do not fit."""
        if (physical := self._take_physical(bands, count)) is None:
            return None
        ids = bands[0].free_virtual_ids
        if count:
            bands[0].free_virtual_ids = ids[count:]
        return Chosen(ids[:count], physical)

    def bind(self, chosen: Chosen, **uses: Any) -> torch.Tensor | None:
        (ids, physical), bind = chosen, self.pool.bind
        for first in range(2, len(physical), 2):  # A model with several windows.
            bind(ids, physical[first : first + 2], self.arena.raw)
        return bind(ids, physical[:2], self.arena.raw, **uses)

    def pages_fit(self, count: int) -> bool:
        return not count or self.units_fit({band.sub_pool_name: count for band in self.token_bands})

    def _take_physical(self, bands: Sequence[Any], count: int) -> list[PhysicalPages] | None:
        if count <= 0:
            return []
        demands = {band.sub_pool_name: count for band in bands}
        if not self.units_fit(demands):
            return None
        if len(self.bands) == 2:  # Two ends grow into one gap, and have no choice to make.
            growth = sum(max(count - band._reusable_pages(), 0) * band.entry_bytes_per_page for band in bands)
            if not growth or growth <= bands[0]._current_gap_bytes():
                return [band.give_out(count) for band in bands]
        layout = plan(self.pricing_snapshot(), demands, NO_MOVE, growth=self._growth) or self._make_room(demands)
        self._note_growth(layout)
        return [band.give_out(count, layout.takes[band.sub_pool_name]) for band in bands]

    def _make_room(self, demands: Mapping[str, int]) -> Any:
        """SGLang moves a middle band from the host. Behind the forward pass, as it packs the ends, the device can."""
        for band in self.bands:
            band.quiesce()
        layout = first_plan(self.pricing_snapshot(), demands, growth=self._growth)
        self._lay_out(layout)
        return layout

    def free_run(self, bands: Sequence[Any], slots: torch.Tensor | None, start_pos: int) -> None:
        assert start_pos % self.page_size == 0, f"a run must begin a page, not at {start_pos}"
        if slots is not None and slots.numel():
            # A run of int64 is a prefix cache's own, which it drops.
            self.pool.stage_run(bands, slots, self.page_size, owned=slots.dtype is torch.int64)

    def free_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run(self.token_bands, free_index, start_pos)

    def free_full_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run((self.full_attn_allocator,), free_index, start_pos)

    def free_window_segment(self, name: str, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.free_run((self.window_allocators[name],), free_index, start_pos)

    def free(self, free_index: torch.Tensor | None) -> None:
        if self.free_group is None:
            self.pool.apply_staged()  # SGLang asks the windows' tables which pages are still bound.
        super().free(free_index)

    def free_window(self, name: str, free_index: torch.Tensor | None) -> None:
        self.pool.apply_staged()  # as in `free`
        super().free_window(name, free_index)

    def free_group_end(self) -> None:
        self.pool.book()
        super().free_group_end()

    def _settle_state_free_group(self) -> None:
        """SGLang calls this before each question about capacity."""
        self.pool.book()

    def verify_byte_accounting(self) -> Any:
        self.pool.apply_staged()  # SGLang counts what a middle band has bound.
        return super().verify_byte_accounting()

    def clear(self) -> None:
        self.pool.unstage()
        for band in self.members:  # After a fault, the last step of requests that have ended may still be running.
            band._settle_inflight_forward()
        super().clear()
