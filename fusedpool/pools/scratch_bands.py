"""Two bands that stand in for SGLang's, on which the start-up check, the tuner and the benchmarks run their kernels."""

import random
from collections.abc import Iterator, Sequence

import torch

from fusedpool.pools.bands import BandPool, Decode, Freeing, PhysicalPages, Runs
from fusedpool.pools.base import DeviceChoice
from fusedpool.runtime.backends import BackendChoice, Check

Result = Sequence[torch.Tensor | None]


class ScratchBands:
    """Each of `num_pages` rows takes one page of each band. The second band's pages lie above the first's."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        page_words: int,
        device: DeviceChoice,
        backend: BackendChoice,
        check: Check | None = None,
    ) -> None:
        self.pool, self.num_pages, size = BandPool(device, backend, check), num_pages, 2 * num_pages + 1
        allocate = self.pool._core.state.allocate
        self.maps = [allocate(size, torch.int64) for _ in range(4)]
        self.memory = allocate(size * page_words, torch.int64)
        self.table = allocate(num_pages * 2 * page_size, torch.int32).view(num_pages, -1)
        self.bands = [self.pool.band(self.maps[k], self.maps[k + 1], page_size, 8 * page_words) for k in (0, 2)]
        self.ids = self.vector(random.Random(0).sample(range(1, size), num_pages))
        self.rows, self.zeros = self.vector(range(num_pages - 1, -1, -1)), self.vector([0] * num_pages)
        self.holes = self.vector(range(num_pages // 4, 0, -1))
        self._physical = (
            PhysicalPages(self.bands[0], self.holes, range(num_pages, num_pages // 4, -1)),
            PhysicalPages(self.bands[1], None, range(num_pages + 1, size)),
        )
        self.reset()

    def vector(self, values: Sequence[int]) -> torch.Tensor:
        return self.pool._core.state.allocate(len(values), torch.int64).copy_(torch.tensor(values, device="cpu"))

    def reset(self) -> None:
        self.pool.clear()
        for table in self.maps:
            table.fill_(-1)
        self.memory.fill_(1)
        self.table.zero_()

    def tensors(self) -> list[torch.Tensor]:
        return [*self.maps, self.memory, self.table, *(band.claims for band in self.bands)]

    def bind(self, entries: Sequence[tuple[torch.Tensor, int]] = ()) -> torch.Tensor | None:
        """The first decode of every row."""
        decode = Decode(self.bands[0], self.table, self.rows, self.zeros)
        return self.pool.bind(self.ids, self._physical, self.memory, decode=decode, entries=entries)

    def unbind(
        self,
        runs: Sequence[torch.Tensor],
        old: torch.Tensor | None = None,
        *entries: tuple[torch.Tensor, int],
        released: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, ...]:
        """Free the runs' slots in both bands, whose free lists both hold `old`."""
        staged, empty = Runs(), self.pool._empty
        for run in runs:
            staged.add(run)
        count = staged.num_pages + (0 if old is None else old.numel())
        lists = [Freeing(band, staged, old, empty(count), old, empty(count)) for band in self.bands]
        self.pool.unbind(lists, entries, [word for cells in released for word in (cells.data_ptr(), len(cells))])
        return tuple(tensor for freeing in lists for tensor in (freeing.ids, freeing.holes))

    def rebind(self, num_live: int) -> tuple[torch.Tensor, ...]:
        """Move the second band down by half its span."""
        count = self.num_pages
        old, new = range(count + 1, 2 * count + 1), range(count // 2 + 1, count // 2 + count + 1)
        return self.pool.rebind(self.bands[1], old, new, num_live)

    def exercise(self) -> Iterator[tuple[str, Result]]:
        """Each operation, sound and then at fault, with all that it returns or may change."""
        count, owner, first_slots = self.num_pages, self.bands[0], self.table[:, 0]
        entries, ones = self.vector([0] * count), self.vector([1] * count)
        pairs = [(entries, k) for k in range(count // 2 * 2)]
        yield "bind", [self.bind(pairs), entries, *self.tensors()]
        rows = self.table[0], self.table[-1, :1]
        freed = self.unbind(
            [first_slots[: count // 3], first_slots[-1:].long()], self.holes, *pairs[::3], released=rows
        )
        yield "unbind", [*freed, entries, *self.tensors()]
        yield "rebind", [*self.rebind(count - count // 3 - 1), *self.tensors()]
        grown = self.pool.bind(ones[:0], (), self.memory, decode=Decode(owner, self.table, self.rows, ones))
        yield "bind", [grown, *self.tensors()]  # Some of those rows' pages are free.
        yield "rebind", [*self.rebind(count // 2), *self.tensors()]  # That is not how many there are.
        yield "unbind", [*self.unbind([first_slots[count // 2 :], first_slots, ones << 40, -ones]), *self.tensors()]
