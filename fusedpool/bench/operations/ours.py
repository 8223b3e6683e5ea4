"""fusedpool, through its public calls."""

from functools import partial

import torch

from fusedpool.bench.operations.allocator import Allocator, Ranges, Shape
from fusedpool.pools.pages import PagePool
from fusedpool.pools.window import WindowPool
from fusedpool.profiles.timing import Call


class OurAllocator(Allocator):
    def __init__(self, shape: Shape, device: torch.device, backend: str) -> None:
        super().__init__(shape, device)
        self.pool = (
            WindowPool(shape.num_pages, shape.num_pages, shape.page_size, device=device, backend=backend)
            if shape.windowed
            else PagePool(shape.num_pages, shape.page_size, device=device, backend=backend)
        )
        self.pools = [self.pool]

    @property
    def _window_pool(self) -> WindowPool:
        assert isinstance(self.pool, WindowPool)
        return self.pool

    def available(self) -> list[int]:
        return [ring.available * self.shape.page_size for ring in self.pool.stats().rings]

    def restore_window(self, slots: torch.Tensor) -> None:
        peers = self._window_pool.window.alloc(len(slots))
        assert peers is not None
        self._window_pool.remap(slots, peers)

    def alloc(self, num_tokens: int) -> Call:
        return partial(self.pool.alloc, num_tokens)

    def extend(self, ranges: Ranges) -> Call:
        return partial(self.pool.extend, self.table, *ranges)

    def decode(self, ranges: Ranges) -> Call:
        rows, lens = self.column(ranges.rows), self.column(ranges.ends)
        call = partial(self.pool.decode, self.table, rows.host, lens.host)
        if self.device.type == "cpu":
            return call
        # A scheduler has these on its GPU already, and the baseline is given them too.
        return partial(call, rows_device=rows.device, new_lens_device=lens.device)

    def release(self, ranges: Ranges) -> Call:
        if isinstance(self.pool, WindowPool):  # The baseline counts window pages at once, so we must too.
            return partial(self.pool.release, self.table, *ranges, evicted=[0] * len(ranges.rows))
        return partial(self.pool.release, self.table, *ranges)

    def free_segments(self, segments: list[torch.Tensor]) -> Call:
        if isinstance(self.pool, WindowPool):
            return partial(self.pool.free_segments, segments, peers_live=True)
        return partial(self.pool.free_segments, segments)

    def free(self, slots: torch.Tensor) -> Call:
        return partial(self.pool.free, slots)

    def evict(self, ranges: Ranges) -> Call:
        return partial(self._window_pool.evict, self.table, *ranges)

    def free_window(self, slots: torch.Tensor) -> Call:
        return partial(self._window_pool.free_window, slots)

    def translate(self, slots: torch.Tensor) -> Call:
        return partial(self._window_pool.translate, slots)
