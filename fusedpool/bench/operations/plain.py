"""The baseline where SGLang is absent: a free list in a tensor, in plain PyTorch. It is not SGLang's code."""

from functools import partial

import torch

from fusedpool.bench.operations.allocator import Allocator, Column, Ranges, Shape
from fusedpool.kernels.layout import cdiv
from fusedpool.profiles.timing import Call


class FreeList:
    def __init__(self, num_pages: int, device: torch.device) -> None:
        self.page_ids = torch.arange(1, num_pages + 1, device=device)

    def take(self, num_pages: int) -> torch.Tensor:
        taken, self.page_ids = self.page_ids[:num_pages], self.page_ids[num_pages:]
        return taken

    def give(self, page_ids: torch.Tensor) -> None:
        self.page_ids = torch.cat((self.page_ids, page_ids))


class PlainAllocator(Allocator):
    """It checks nothing: the workloads never exhaust it or free a page twice."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__(shape, device)
        self._size = shape.page_size
        self._offsets = torch.arange(self._size, device=device)
        self._lists = [FreeList(shape.num_pages, device) for _ in range(2 if shape.windowed else 1)]
        self._full, self._window = self._lists[0], self._lists[-1]
        mapped_pages = shape.num_pages + 1 if shape.windowed else 0
        self._mapping = torch.zeros(mapped_pages, self._size, dtype=torch.int64, device=device)

    def available(self) -> list[int]:
        return [len(free_list.page_ids) * self._size for free_list in self._lists]

    def restore_window(self, slots: torch.Tensor) -> None:
        self._map(slots[:: self._size] // self._size)

    def alloc(self, num_tokens: int) -> Call:
        return lambda: self._slots(self._take(cdiv(num_tokens, self._size))).flatten()[:num_tokens]

    def extend(self, ranges: Ranges) -> Call:
        rows, old, new = (self.column(values) for values in ranges)

        def call() -> torch.Tensor:
            num_tokens, growth = int((new.host - old.host).sum()), new.device - old.device
            owner = torch.repeat_interleave(growth, output_size=num_tokens)
            positions = torch.arange(num_tokens, device=self.device) + (new.device - growth.cumsum(0))[owner]
            return self._grow(rows.device[owner], positions, old.device[owner], old, new)

        return call

    def decode(self, ranges: Ranges) -> Call:
        rows, old, new = (self.column(values) for values in ranges)
        return partial(self._grow, rows.device, old.device, old.device, old, new)

    def release(self, ranges: Ranges) -> Call:
        return lambda: self._give(self._pages_of(ranges))

    def free_segments(self, segments: list[torch.Tensor]) -> Call:
        return lambda: self._give(torch.cat([segment[:: self._size] for segment in segments]) // self._size)

    def free(self, slots: torch.Tensor) -> Call:
        return lambda: self._give(torch.unique(slots // self._size))

    def evict(self, ranges: Ranges) -> Call:
        return lambda: self._unmap(self._pages_of(ranges))

    def free_window(self, slots: torch.Tensor) -> Call:
        return lambda: self._unmap(torch.unique(slots // self._size))

    def translate(self, slots: torch.Tensor) -> Call:
        return partial(self._mapping.flatten().__getitem__, slots)

    def _grow(
        self, rows: torch.Tensor, positions: torch.Tensor, old_lens: torch.Tensor, old: Column, new: Column
    ) -> torch.Tensor:
        """Fill `table[rows, positions]`. The first three arguments have one entry for each new token."""
        size = self._size
        if size == 1:
            slots = self._take(len(positions))
        else:
            offsets = positions % size
            page_starts = positions - offsets
            fresh = self._full.page_ids[(offsets == 0).cumsum(0) - 1] * size
            slots = torch.where(page_starts < old_lens, self.table[rows, page_starts], fresh) + offsets
            self._take(int((cdiv(new.host, size) - cdiv(old.host, size)).sum()))
        self.table[rows, positions] = slots.int()
        return slots

    def _slots(self, page_ids: torch.Tensor) -> torch.Tensor:
        return page_ids[:, None] if self._size == 1 else page_ids[:, None] * self._size + self._offsets

    def _pages_of(self, ranges: Ranges) -> torch.Tensor:
        heads = [self.table[row, start : end : self._size] for row, start, end in zip(*ranges, strict=True)]
        return torch.cat(heads).long() // self._size

    def _take(self, num_pages: int) -> torch.Tensor:
        page_ids = self._full.take(num_pages)
        if self.shape.windowed:
            self._map(page_ids)
        return page_ids

    def _give(self, page_ids: torch.Tensor) -> None:
        if self.shape.windowed:
            self._unmap(page_ids)
        self._full.give(page_ids)

    def _map(self, page_ids: torch.Tensor) -> None:
        self._mapping[page_ids] = self._slots(self._window.take(len(page_ids)))

    def _unmap(self, page_ids: torch.Tensor) -> None:
        self._window.give(self._mapping[page_ids, 0] // self._size)
        self._mapping.index_fill_(0, page_ids, 0)
