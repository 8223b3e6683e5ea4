"""Markers for `--verify`: a slot that two owners share, or that is loaded back wrong, ends up with the wrong one."""

import numpy as np
import torch

from fusedpool import WindowPool, count_mismatches, fill_slots
from fusedpool.replay.batch import Batch
from fusedpool.replay.pools import Pools
from fusedpool.replay.prefix import Prefix
from fusedpool.replay.trace import Ints
from fusedpool.runtime.backends import BackendChoice


class Markers:
    """A token's marker names the request that wrote it and its position.

    A request's state slots hold its marker for position 0. A cached checkpoint holds the marker for its own position.
    """

    def __init__(self, pools: Pools, table: torch.Tensor, backend: BackendChoice) -> None:
        self._pool, self._state_pool, self._backend = pools.pages, pools.states, backend
        self._flat_table, self._width = table.view(-1), table.shape[1]
        self._buffers, self._states = pools.token_buffers(), pools.state_buffer()
        self._mismatches = torch.zeros((), dtype=torch.int64, device=table.device)

    def write(self, batch: Batch, ends: Ints, slots: torch.Tensor, peers: torch.Tensor | None = None) -> None:
        """Mark `slots`, which the pool has just given for tokens `batch.lens` up to `ends`."""
        firsts, counts = self._first_markers(batch.ids) + batch.lens, ends - batch.lens
        one_each = slots.numel() == len(counts) == np.count_nonzero(counts)  # as in nearly every step
        markers = self._on_device(firsts) if one_each else self._runs(firsts, counts)
        fill_slots(self._buffers[0], slots, markers, backend=self._backend)
        if isinstance(self._pool, WindowPool):
            peers = self._pool.translate(slots) if peers is None else peers
            fill_slots(self._buffers[1], peers, markers, backend=self._backend)

    def check_tokens(self, batch: Batch, starts: Ints) -> None:
        """Check all that the requests hold from `starts` on."""
        slots, markers = self._expected(batch, starts, batch.lens)
        self._mismatches += count_mismatches(self._buffers[0], slots, markers, backend=self._backend)
        self.check_window(batch, np.maximum(starts, batch.evicted), batch.lens)

    def check_window(self, batch: Batch, starts: Ints, ends: Ints) -> None:
        if isinstance(self._pool, WindowPool):
            slots, markers = self._expected(batch, starts, ends)
            slots = self._pool.translate(slots)
            self._mismatches += count_mismatches(self._buffers[1], slots, markers, backend=self._backend)

    def save_tokens(self, run: Batch) -> list[torch.Tensor]:
        """Move a cached run's contents to the host, per side."""
        return [self._save(buffer, slots) for buffer, slots in self._sides(run)]

    def load_tokens(self, run: Batch, saved: list[torch.Tensor]) -> None:
        for (buffer, slots), contents in zip(self._sides(run), saved, strict=True):
            self._load(buffer, slots, contents)

    def write_states(self, slots: torch.Tensor, ids: Ints, positions: Ints | int = 0) -> None:
        """Mark `slots`, which has one slot or one row of slots for each of `ids`."""
        fill_slots(self._states, slots.flatten(), self._state_markers(slots, ids, positions), backend=self._backend)

    def check_states(self, slots: torch.Tensor, ids: Ints, positions: Ints | int = 0) -> None:
        markers = self._state_markers(slots, ids, positions)
        wrong = count_mismatches(self._states, slots.flatten(), markers, backend=self._backend)
        self._mismatches += (wrong + self._states.shape[1] - 1) // self._states.shape[1]  # in slots, like the rest

    def check_requests(self, batch: Batch) -> None:
        self.check_states(self.state_slots(batch), batch.ids)

    def save_state(self, slot: torch.Tensor) -> torch.Tensor:
        return self._save(self._states, slot)

    def restore_state(self, one: Batch, prefix: Prefix) -> None:
        """Copy a prefix's checkpoint, from the device or the host, into a request's working slot."""
        if state := prefix.state:
            working = self.state_slots(one)[:, 0]
            self._load(self._states, working, state.saved[0] if state.slots is None else self._states[state.slots])
            self.check_states(working, np.array([state.writer]), prefix.end)
            self.write_states(working, one.ids)

    def state_slots(self, batch: Batch) -> torch.Tensor:
        assert self._state_pool
        return self._state_pool.slots.index_select(0, self._on_device(batch.rows))

    def mismatches(self) -> int:
        return int(self._mismatches.item())

    def _save(self, buffer: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        contents = buffer.index_select(0, slots).cpu()
        # Wiped, or a load-back that copies nothing would pass whenever it is given the same slots again.
        fill_slots(buffer, slots, 0, backend=self._backend)
        return contents

    def _load(self, buffer: torch.Tensor, slots: torch.Tensor, contents: torch.Tensor) -> None:
        buffer.index_copy_(0, slots, contents.to(buffer.device))

    def _sides(self, run: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The buffer and the run's slots, in the full pool and in any window pool."""
        sides = [(self._buffers[0], self._expected(run, run.starts, run.lens)[0].long())]
        if isinstance(self._pool, WindowPool):
            sides.append((self._buffers[1], self._pool.translate(self._expected(run, run.evicted, run.lens)[0])))
        return sides

    def _state_markers(self, slots: torch.Tensor, ids: Ints, positions: Ints | int) -> torch.Tensor:
        return self._on_device((self._first_markers(ids) + positions).repeat(slots.numel() // len(ids)))

    def _expected(self, batch: Batch, starts: Ints, ends: Ints) -> tuple[torch.Tensor, torch.Tensor]:
        # Slots come from the table, as attention reads them, while `write` used those that the pool returned.
        counts = ends - starts
        slots = self._flat_table.index_select(0, self._runs(batch.rows * self._width + starts, counts))
        return slots, self._runs(self._first_markers(batch.ids) + starts, counts)

    def _first_markers(self, ids: Ints) -> Ints:
        return (ids + 1) << 32  # never 0, which is what an unwritten slot holds

    def _runs(self, firsts: Ints, counts: Ints) -> torch.Tensor:
        """`counts[i]` consecutive numbers from `firsts[i]`, for each i in turn."""
        values = (firsts + counts - counts.cumsum()).repeat(counts)
        values += np.arange(len(values))
        return self._on_device(values)

    def _on_device(self, values: Ints) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor if self._flat_table.is_cpu else tensor.to(self._flat_table.device)
