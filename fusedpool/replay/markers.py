"""Stand-in KV buffers for `--verify`: a slot that two owners share ends up with the wrong marker."""

import numpy as np
import torch

from fusedpool import PagePool, WindowPool, count_mismatches, fill_slots
from fusedpool.replay.batch import Batch
from fusedpool.replay.trace import Ints


class Markers:
    """One int64 per slot on each side. A marker names the request and the token's position in it."""

    def __init__(self, pool: PagePool | WindowPool, table: torch.Tensor, backend: str) -> None:
        self._pool, self._backend = pool, backend
        self._flat_table, self._width = table.view(-1), table.shape[1]
        sides = (pool.full, pool.window) if isinstance(pool, WindowPool) else (pool,)
        self._buffers = [
            torch.zeros((side.num_pages + 1) * pool.page_size, dtype=torch.int64, device=table.device) for side in sides
        ]
        self._mismatches = torch.zeros((), dtype=torch.int64, device=table.device)

    def write(self, batch: Batch, ends: Ints, slots: torch.Tensor) -> None:
        """Mark `slots`, which the pool has just given for tokens `batch.lens` up to `ends`."""
        firsts, counts = self._first_markers(batch) + batch.lens, ends - batch.lens
        one_each = slots.numel() == len(counts) == np.count_nonzero(counts)  # as in nearly every step
        markers = self._on_device(firsts) if one_each else self._runs(firsts, counts)
        fill_slots(self._buffers[0], slots, markers, backend=self._backend)
        if isinstance(self._pool, WindowPool):
            fill_slots(self._buffers[1], self._pool.translate(slots), markers, backend=self._backend)

    def check_full(self, batch: Batch, starts: Ints, ends: Ints) -> None:
        slots, markers = self._expected(batch, starts, ends)
        self._mismatches += count_mismatches(self._buffers[0], slots, markers, backend=self._backend)

    def check_window(self, batch: Batch, starts: Ints, ends: Ints) -> None:
        if isinstance(self._pool, WindowPool):
            slots, markers = self._expected(batch, starts, ends)
            slots = self._pool.translate(slots)
            self._mismatches += count_mismatches(self._buffers[1], slots, markers, backend=self._backend)

    def mismatches(self) -> int:
        """The count so far. This is the only call here that reads from the device."""
        return int(self._mismatches.item())

    def _expected(self, batch: Batch, starts: Ints, ends: Ints) -> tuple[torch.Tensor, torch.Tensor]:
        # Slots come from the table, as attention reads them, while `write` used those that the pool returned.
        counts = ends - starts
        slots = self._flat_table.index_select(0, self._runs(batch.rows * self._width + starts, counts))
        return slots, self._runs(self._first_markers(batch) + starts, counts)

    def _first_markers(self, batch: Batch) -> Ints:
        return (batch.ids + 1) << 32  # never 0, which is what an unwritten slot holds

    def _runs(self, firsts: Ints, counts: Ints) -> torch.Tensor:
        """`counts[i]` consecutive numbers from `firsts[i]`, for each i in turn."""
        values = (firsts + counts - counts.cumsum()).repeat(counts)
        values += np.arange(len(values))
        return self._on_device(values)

    def _on_device(self, values: Ints) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor if self._flat_table.is_cpu else tensor.to(self._flat_table.device)
