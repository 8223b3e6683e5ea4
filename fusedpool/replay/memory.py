"""The pools, the table and the markers: everything that a running request holds."""

from collections.abc import Callable

import numpy as np
import torch

from fusedpool import PagePool, PoolFault, WindowPool
from fusedpool.kernels.device import resolve_device
from fusedpool.replay.batch import Batch
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.markers import Markers
from fusedpool.replay.trace import Ints, ReplayError


class Memory:
    """Carries out the scheduler's decisions on the real pools, and keeps each `Batch` in step with them."""

    def __init__(self, config: Config, sizes: Sizes) -> None:
        device = _usable_device(config.device)
        pages = [tokens // config.page_size for tokens in sizes.pool_tokens.values()]
        self.pool: PagePool | WindowPool
        if config.windowed:
            pool = WindowPool(pages[0], pages[1], page_size=config.page_size, device=device, backend=config.backend)
            self.pool, self._sides = pool, [pool.full, pool.window]
        else:
            self.pool = PagePool(pages[0], page_size=config.page_size, device=device, backend=config.backend)
            self._sides = [self.pool]
        # Left unwritten, so that the host maps only the part of each row that a request reaches.
        self.table = torch.empty(sizes.max_running, sizes.max_len, dtype=torch.int32, device=device)
        self.free_rows = list(reversed(range(sizes.max_running)))
        self.markers = Markers(self.pool, self.table, config.backend) if config.verify else None
        self.faults: list[str] = []

    def extend(self, batch: Batch, ends: Ints) -> bool:
        """Grow each request to `ends`, or none if they do not all fit."""
        return self._took(batch, ends, self.pool.extend(self.table, batch.rows, batch.lens, ends))

    def decode(self, batch: Batch, num_tokens: int) -> bool:
        """Grow each request by `num_tokens`, or none if they do not all fit."""
        ends = batch.lens + num_tokens
        if num_tokens > 1:
            return self.extend(batch, ends)
        return self._took(batch, ends, self.pool.decode(self.table, batch.rows, ends))

    def evict(self, batch: Batch, ends: Ints) -> None:
        """Give up each request's whole window pages before `ends`."""
        ends = ends - ends % self.pool.page_size
        (due,) = (ends > batch.evicted).nonzero()
        if len(due) and isinstance(self.pool, WindowPool):
            leaving, ends = batch[due], ends[due]
            if self.markers:
                self.markers.check_window(leaving, leaving.evicted, ends)
            self.pool.evict(self.table, leaving.rows, leaving.evicted, ends)
            batch.evicted[due] = ends

    def truncate(self, batch: Batch, lens: Ints) -> None:
        """Give back what each request holds past `lens`."""
        if self.markers:
            self.markers.check_full(batch, lens, batch.lens)
            self.markers.check_window(batch, np.maximum(lens, batch.evicted), batch.lens)
        if isinstance(self.pool, WindowPool):
            self.pool.release(self.table, batch.rows, lens, batch.lens, evicted=batch.evicted)
        else:
            self.pool.release(self.table, batch.rows, lens, batch.lens)
        batch.lens[:] = lens

    def release(self, batch: Batch) -> None:
        """Give back all that the requests hold, their rows too."""
        self.truncate(batch, np.zeros_like(batch.lens))
        self.free_rows += batch.rows.tolist()

    def tick(self) -> None:
        self._noting_faults(self.pool.tick)

    def free_tokens(self) -> list[int]:
        """Per pool. Exact, because every free that is made here is one that the host can count."""
        return [side.available() for side in self._sides]

    def leaked_pages(self) -> int:
        """Settle and audit the pools, which should be empty by now, and count the pages that they lack."""
        self._noting_faults(self.pool.settle)
        self._noting_faults(self.pool.audit)
        return sum(abs(side.num_pages - side.available() // self.pool.page_size) for side in self._sides)

    def _took(self, batch: Batch, ends: Ints, slots: torch.Tensor | None) -> bool:
        if slots is None:
            return False
        if self.markers:
            self.markers.write(batch, ends, slots)
        batch.lens[:] = ends
        return True

    def _noting_faults(self, call: Callable[[], object]) -> None:
        try:
            call()
        except PoolFault as fault:
            self.faults.append(str(fault))


def _usable_device(name: str) -> torch.device:
    try:
        return resolve_device(name)
    except ValueError as error:
        raise ReplayError(f"--device: {error}") from None
