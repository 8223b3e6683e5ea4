"""SGLang's bands. They keep their own books and choose their own pages, and leave the device's work to the kernels."""

from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.band import Band, FloatBand, allocator_operation

from fusedpool.pools.bands import BandTables, Freeing, Placed, Runs


class _Fused(Band):  # type: ignore[misc]
    tables: BandTables
    free_virtual_ids: Any
    _free_phys_pages: torch.Tensor
    _placed: Placed | None = None  # what the take that is under way has chosen so far
    _id_room: torch.Tensor | None = None  # The free virtual ids lie in this, with room behind them...
    _id_tail = 0  # ...from this address on.

    def free(self, free_index: torch.Tensor | None, *, _pages: torch.Tensor | None = None, owned: bool = False) -> None:
        if free_index is None or not free_index.numel():
            return
        if _pages is None and self.page_size > 1:  # Arbitrary slots. This waits for the device, as stock does.
            free_index, owned = torch.unique(free_index - free_index % self.page_size), True
        self.chain_allocator.frees.add((self,), free_index, owned=owned)

    def free_segment(self, free_index: torch.Tensor | None, *, start_pos: int) -> None:
        self.chain_allocator.free_run((self,), free_index, start_pos)

    def make_room(self, runs: Runs) -> Freeing:
        """The lists that will hold these pages once they are unbound."""
        empty, count = self.chain_allocator.frees.device.empty, runs.num_pages
        old_ids, ids = self._longer_ids(count) if self.is_id_owner else (None, empty(count))
        # While a forward pass may touch the pages, they wait in a list of their own.
        holes = None if self.forward_steps.in_flight() else self._free_phys_pages
        return Freeing(self.tables, runs, old_ids, ids, holes, empty(count + (0 if holes is None else holes.numel())))

    def take_back(self, freeing: Freeing) -> None:
        if self.is_id_owner:
            assert self._id_room is not None
            end = (self._id_tail - self._id_room.data_ptr()) // 8
            self.free_virtual_ids = self._id_room[end - self.free_virtual_ids.numel() - freeing.runs.num_pages : end]
        if self.lazy_compaction:
            self.live_page_count -= freeing.runs.num_pages
        if not self._pend_until_retire(freeing.holes):
            self._free_phys_pages, self._holes_dirty = freeing.holes, True
        self.clear_inverse_history()

    def _longer_ids(self, count: int) -> tuple[torch.Tensor | None, torch.Tensor]:
        """What to copy, and where to. Freed ids go straight behind the free ones, until the room there is used up."""
        ids, room, tail = self.free_virtual_ids, self._id_room, self._id_tail
        if room is not None and ids.data_ptr() + ids.nbytes == tail:
            end = (tail - room.data_ptr()) // 8
            if end + count <= room.numel():
                self._id_tail += 8 * count
                return None, room[end : end + count]
        self._id_room = room = self.chain_allocator.frees.device.empty(ids.numel() + count + self.num_pages)
        self._id_tail = room.data_ptr() + ids.nbytes + 8 * count
        return ids, room[: ids.numel() + count]

    def _acquire(self, num_pages: int, consumer: Any, *, bind: torch.Tensor | None = None, **plan: Any) -> Any:
        """Within one of the chain's takes, say which pages they are instead of listing them on the device."""
        if self.chain_allocator.placed is None or num_pages <= 0:
            return super()._acquire(num_pages, consumer, bind=bind, **plan)
        self._placed = Placed(self.tables, None, False, range(0))
        try:
            super()._acquire(num_pages, consumer, **plan)
            placed = self._placed
        finally:
            self._placed = None
        if placed.numel() != num_pages:
            return None
        if bind is not None:
            self._bind_pages(bind, placed)
        return placed

    def _take_holes(self, n: int, consumers: Any, *, span: tuple[int, int]) -> Any:
        holes, clearance = super()._take_holes(n, consumers, span=span)
        if self._placed is None:
            return holes, clearance
        self._placed = self._placed._replace(holes=holes)
        return None, clearance

    def _take_free_pages_from_end(self, n: int, end: str) -> Any:
        if self._placed is None or self._keeps_host_copy():
            return super()._take_free_pages_from_end(n, end)
        holes, backwards = self._sorted_free_phys_pages(), end == "high"
        cut = holes.numel() - n if backwards else n
        low, high = holes[:cut], holes[cut:]
        self._free_phys_pages = self._free_phys_sorted = low if backwards else high
        self._placed = self._placed._replace(backwards=backwards)
        return high if backwards else low

    def _extension_pages(self, first: int, end: int, *, after_holes: bool = False) -> Any:
        if self._placed is None:
            return super()._extension_pages(first, end, after_holes=after_holes)
        downwards = self._placed.holes is not None and self.grow_direction == "down"
        self._placed = self._placed._replace(fresh=range(first, end)[:: -1 if downwards else 1])
        return None

    def _bind_pages(self, v_pages: torch.Tensor, phys_pages: torch.Tensor | Placed) -> None:
        if isinstance(phys_pages, Placed):
            self.chain_allocator.placed[self] = phys_pages
        else:
            super()._bind_pages(v_pages, phys_pages)

    def _move_into(self, span: range, num_live: int) -> torch.Tensor:
        """Once no forward pass can touch the band: move its pages into `span`, and return the holes there."""
        self._wait_fences(span.start, span.stop)
        pool = self.chain_allocator.frees.pool
        sources, targets, holes = pool.rebind(self.tables, range(*self._span_range()), span, num_live)
        self._move_pages(sources, targets)
        return holes  # type: ignore[no-any-return]


class EndBand(_Fused):
    def flush_for_allocation(self) -> Any:
        if self._recovery_depth or not self.can_pack_on_device():
            return super().flush_for_allocation()
        self.pack_on_device()
        return 0  # The host does not learn how many pages moved, and no caller asks.

    def flush_opportunistic(self) -> Any:
        num_holes = self._free_phys_pages.numel()
        # SGLang limits how much it moves when nobody needs the room. A pack on the device is all or nothing.
        within_limit = min(num_holes, self.live_page_count) <= self._lazy_max_moves_per_call
        if not (num_holes and within_limit and self.can_pack_on_device()) or self.forward_steps.in_flight():
            return super().flush_opportunistic()
        # Outside an operation, SGLang reads every band's free list before it waits for the forward pass.
        with allocator_operation(self._chain_bands()) as operation:
            operation.declare_takes(())
            self.pack_on_device()
        return 0

    def _move_packed_pages(self, first: int, end: int, packed_end: int, grow_up: bool) -> None:
        span = range(first, packed_end) if grow_up else range(packed_end, end)
        self._move_into(span, len(span))


class MiddleBand(_Fused, FloatBand):  # type: ignore[misc]
    def take_back(self, freeing: Freeing) -> None:
        super().take_back(freeing)
        self._park_if_empty()

    def relocate_into(self, first: int, end: int) -> Any:
        if self._recovery_depth:  # SGLang is laying the chain out from the host.
            return super().relocate_into(first, end)
        holes = self._move_into(range(first, end), self._live_pages())
        self.low_wm_page, self.high_wm_page = first, end
        self._free_phys_pages = self._free_phys_sorted = holes
        self._holes_dirty = True
        return 0
