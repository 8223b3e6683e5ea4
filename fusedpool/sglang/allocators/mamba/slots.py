"""SGLang's allocator of Mamba slots, and the pool behind it."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator

from fusedpool.kernels import ops
from fusedpool.pools.entries import PING
from fusedpool.pools.staged_slots import SlotRef, StagingStatePool
from fusedpool.sglang.allocators.mamba.handles import Checkpoint, SlotTensor
from fusedpool.sglang.allocators.watch import Watch


class MambaPool(StagingStatePool):
    """Also stages SGLang's copies of a state into a slot that is itself staged."""

    ref_type = Checkpoint
    _table: torch.Tensor | None = None

    def serve(self, requests: Any, states: Any) -> None:
        """Make the entries SGLang's ping-pong table. `states` is SGLang's pool of the states themselves."""
        self._states = states
        if requests.enable_mamba_extra_buffer:
            self._table = table = requests.req_index_to_mamba_ping_pong_track_buffer_mapping
            with torch.inference_mode(table.is_inference()):
                table.set_(self.slots[:, PING : PING + table.shape[1]])  # in place, since draft models share it

    def stage_copy(self, source: torch.Tensor, target: SlotTensor) -> None:
        self._copies.append((source, target))

    def _unstage(self) -> None:
        super()._unstage()
        self._copies: list[tuple[torch.Tensor, SlotTensor]] = []

    def _apply(self, fills: ops.Operation = ops.track) -> None:
        copies = [(source, target) for source, target in self._copies if not target.ref.cancelled]
        super()._apply(fills)
        if self._table is not None:  # Speculative decoding keeps what it read from the table until its version changes.
            torch.autograd.graph.increment_version(self._table)
        if copies:
            sources, targets = zip(*copies, strict=True)
            adjacent = targets[-1].data_ptr() - targets[0].data_ptr() == 8 * (len(targets) - 1)
            joined = targets[0].as_strided((len(targets),), (1,)) if adjacent else torch.cat(targets)
            self._states.copy_from(torch.cat(sources), joined)


class SlotAdapter(MambaSlotAllocator):  # type: ignore[misc]
    pool: MambaPool
    watch: Watch
    defers = False  # set while the caller is known not to read the slot that it takes
    defers_copies = False  # set while a batch of checkpoints is made, at whose end the staged work is applied
    leased: list[torch.Tensor]  # taken ahead for such a batch, where each checkpoint must be copied at once

    @property
    def free_slots(self) -> torch.Tensor:
        return self.pool.free_slots()

    def available_size(self) -> int:
        return self.pool.available() + len(self.leased)

    def alloc_group_begin(self, num_reqs: int) -> None:
        """Admission's slots wait for the launch that gives their requests rows, so there is nothing to set aside."""

    def alloc_group_end(self) -> None:
        pass

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size == 1 and self.leased:
            return self.leased.pop()
        if need_size > self.pool.available():
            return None
        if need_size == 1 and self.defers:
            ref = self.pool.stage_take()
            return SlotTensor.of(ref.view(), ref)
        return self.pool.alloc(need_size)

    def take_into(self, row: int, column: int) -> SlotRef:
        return self.pool.stage_fill([(row, column)])[0]

    def free(self, free_index: torch.Tensor | SlotRef | list[SlotRef], *, owned: bool = False) -> None:
        """A list is a request's ping-pong buffer, or a part of it."""
        if isinstance(free_index, list):
            for ref in free_index:
                self.pool.stage_free(ref)
        elif isinstance(free_index, SlotRef):
            self.pool.stage_free(free_index)
        elif isinstance(free_index, SlotTensor):
            self.pool.stage_free(free_index.ref)
        else:
            self.pool.stage_free_ids(free_index if owned else free_index.to(torch.int64, copy=True))

    def clear(self) -> None:
        self.pool.resize(self.size)
