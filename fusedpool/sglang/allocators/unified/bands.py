"""SGLang's bands. They keep their own counts, and leave the device's work to the kernels.

Capacity depends on how many holes a band has, and never on where they are. So holes are reused in the order of their
frees, and nothing sorts them or reads them back.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.kv.alloc.band import Band, FloatBand

from fusedpool.pools.bands import BandTables, FreeIds, Freeing, PhysicalPages, Runs


class FusedBand(Band):  # type: ignore[misc]
    tables: BandTables
    free_virtual_ids: Any
    _free_phys_pages: torch.Tensor
    _ids: FreeIds
    _holes: FreeIds  # and behind them, the pages that wait for a forward pass

    def adopt_lists(self) -> None:
        self._holes = FreeIds(self._free_phys_pages, self.num_pages)
        self._ids = FreeIds(self.free_virtual_ids if self.is_id_owner else self._free_phys_pages, self.num_pages)

    def clear(self) -> None:
        super().clear()
        self.adopt_lists()

    def free(self, free_index: torch.Tensor | None, *, _pages: torch.Tensor | None = None, owned: bool = False) -> None:
        if free_index is None or not free_index.numel():
            return
        if _pages is None and self.page_size > 1:  # Arbitrary slots. This waits for the device, as stock does.
            free_index, owned = torch.unique(free_index - free_index % self.page_size), True
        self.chain_allocator.pool.stage_run((self,), free_index, owned=owned)

    def free_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.chain_allocator.free_run((self,), free_index, start_pos)

    def book(self, count: int) -> None:
        """Count this many more pages as free. The next `unbind` says which they are."""
        # Until a double free is found, SGLang plans with these counts, and it cannot with fewer pages than none.
        counted = min(count, self.allocated_count() // self.page_size)
        if self.is_id_owner:
            left = self.free_virtual_ids.numel()
            self._ids.book(count, left)
            self.free_virtual_ids = self._ids.last(left + counted)
        self._holes.book(count, self._reusable_pages())
        if self.lazy_compaction:
            self.live_page_count -= counted
        if counted and not self._pend_until_retire(freed := self._holes.last(counted)):
            self.release(freed)

    def freeing(self, runs: Runs) -> Freeing:
        """Where `unbind` is to write what has been booked."""
        ids = self._ids.unwritten() if self.is_id_owner else (None, self._free_phys_pages.new_empty(runs.num_pages))
        return Freeing(self.tables, runs, *ids, *self._holes.unwritten())

    def release(self, pages: torch.Tensor | Sequence[torch.Tensor], *_: Any, **__: Any) -> None:
        """They are the oldest that waited, and so lie right behind the holes."""
        count = pages.numel() if isinstance(pages, torch.Tensor) else sum(part.numel() for part in pages)
        self._free_phys_pages = self._holes.last(self._free_pages.numel() + count, self._pending_until_retire.count)

    def give_out(self, count: int, planned: Any = None) -> PhysicalPages:
        """Give out pages that are known to fit: holes, then those that wait for a forward pass, then new ones."""
        self._note_step_activity()
        if (short := count - self._free_pages.numel()) > 0:
            self.settle_pending(self._pending_until_retire.batches_for(short))
        holes, fresh = None, range(0)
        if num_holes := min(count, self._free_pages.numel()):
            holes, self._free_phys_pages = self._free_pages[:num_holes], self._free_pages[num_holes:]
        if count > num_holes:
            fresh = range(*self._advance_frontier(count - num_holes, planned and planned.pages))
        self._count_taken(count)
        return PhysicalPages(self.tables, holes, fresh)

    def quiesce(self) -> None:
        """Put the stream behind the forward pass, after which any page may move."""
        self._settle_inflight_forward()
        self.settle_pending()

    def _bind_pages(self, v_pages: torch.Tensor, phys_pages: PhysicalPages) -> None:
        """The chain binds all its bands in one launch."""

    def _before_wait(self) -> None:
        """Stock reads its lists back here, in case it goes on to choose pages on the host."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"with fusedpool, only the chain allocator may take or move pages of {self.sub_pool_name}")

    # Only a host tier or a transfer comes to these, and neither is covered. They would put the lists out of order.
    _acquire = _known_free_pages_host = _refuse

    def _move_into(self, span: range, num_live: int) -> None:
        """Move the band's pages into `span`. The caller sets the band's bounds."""
        pool, holes = self.chain_allocator.pool, self._free_pages[:0]
        pool.apply_staged()  # It writes to the list of holes, which is about to be replaced.
        if span:
            sources, targets, holes = pool.rebind(self.tables, range(*self._span_range()), span, num_live)
            self._move_pages(sources, targets)
        self._free_phys_pages, self._holes = holes, FreeIds(holes, self.num_pages)


class EndBand(FusedBand):
    def flush_for_allocation(self) -> int:
        return self._shrink(self._reusable_pages())

    def flush_opportunistic(self) -> int:
        """SGLang limits how much it moves at a time when nobody needs the room."""
        count, limit = self._reusable_pages(), self._lazy_max_moves_per_call
        if self.forward_steps.in_flight():
            return 0
        return self._shrink(count if self.live_page_count <= limit else min(count, limit))

    def _shrink(self, count: int) -> int:
        if count:
            self.quiesce()
            (first, end), upwards = self._span_range(), self.grow_direction == "up"
            span = range(first, end - count) if upwards else range(first + count, end)
            self._move_into(span, self.live_page_count)
            self.watermark_physical = span.stop if upwards else span.start - 1
        return 0  # The host does not learn how many pages moved, and no caller asks.


class MiddleBand(FusedBand, FloatBand):  # type: ignore[misc]
    def book(self, count: int) -> None:
        super().book(count)
        self._park_if_empty()

    def give_out(self, count: int, planned: Any = None) -> PhysicalPages:
        if planned.side == "place":
            self._park_if_empty()
        return super().give_out(count, planned)

    def quiesce(self) -> None:
        super().quiesce()
        self._park_if_empty()

    def flush_opportunistic(self) -> int:
        """Stock trims the holes at the band's edges. A move drops them too, once a neighbour needs the room."""
        return 0

    def relocate_into(self, first: int, end: int) -> int:
        self._move_into(range(first, end), self._live_pages())
        self.low_wm_page, self.high_wm_page = first, end
        return 0
