"""SGLang's Mamba slots and ping-pong table, on a `StatePool`.

SGLang keeps a tensor for each slot that a request holds, and writes it to the table as well. Here those tensors are
views of a kernel's result, which never change, and the table is the pool's own entries, which only kernels write.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
from sglang.srt.mem_cache.kv.state_storage import StateSlotsExhausted, StateStorage

from fusedpool.kernels import ops
from fusedpool.pools.state import StatePool
from fusedpool.pools.state_queue import NO_ROW, PING, WORKING, Place, StateQueue
from fusedpool.sglang.allocators.frees import Watched


class Slot(torch.Tensor):
    """A slot's id, as a scalar or a vector of one, that knows where the slot is. It needs no copying."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    place: Place

    @staticmethod
    def of(view: torch.Tensor, place: Place) -> "Slot":
        """`view` must be the caller's own, since it becomes the slot."""
        view.__class__ = Slot
        view.place = place  # type: ignore[attr-defined]
        return view  # type: ignore[return-value]

    def unsqueeze(self, dim: int) -> "Slot":
        return Slot.of(torch.unsqueeze(self, dim), self.place)

    def __getitem__(self, index: Any) -> "Slot":
        return Slot.of(super().__getitem__(index), self.place)

    def clone(self, **_: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)


class Checkpoint(Place):
    """An item of a request's ping-pong buffer. Most come and go unread, so it is a tensor only once it is copied."""

    __slots__ = ()

    def unsqueeze(self, dim: int) -> "Checkpoint":
        return self

    def clone(self) -> torch.Tensor:
        return self.view()

    def reshape(self, *_: int) -> torch.Tensor:
        return self.view()


class SlotQueue(Watched, StateQueue):
    """`requests` is SGLang's request pool, and `state` its state storage, whose copies can wait for the flush too."""

    place_type = Checkpoint

    def __init__(self, pool: StatePool, requests: Any, state: Any) -> None:
        super().__init__(pool)
        self._state, self._table = state, None
        self._working = requests.req_index_to_mamba_index_mapping
        pool._rows.working = self._working.data_ptr()
        if requests.enable_mamba_extra_buffer:
            self._table = requests.req_index_to_mamba_ping_pong_track_buffer_mapping
            # In place, since draft models share this tensor.
            with torch.inference_mode(self._table.is_inference()):
                self._table.set_(pool.slots[:, PING : PING + self._table.shape[1]]).zero_()

    def copy_later(self, source: torch.Tensor, target: Slot) -> None:
        self._copies.append((source, target))

    def before_forward(self) -> None:
        """A forward pass reads only entries that are held, so frees can wait on."""
        if self._waiting or self._copies:
            self.flush()

    def flush(self, taker: ops.Operation = ops.track) -> None:
        if not self.pending:
            return
        copies = [pair for pair in self._copies if not pair[1].place.dropped]
        StateQueue.flush(self, taker)
        if self._table is not None:  # Speculative decoding keeps what it read from the table until its version changes.
            torch.autograd.graph.increment_version(self._table)
        if copies:
            sources, targets = zip(*copies, strict=True)
            adjacent = targets[-1].data_ptr() - targets[0].data_ptr() == 8 * (len(targets) - 1)
            joined = targets[0].as_strided((len(targets),), (1,)) if adjacent else torch.cat(targets)
            self._state.pool.copy_from(torch.cat(sources), joined)

    def _forget(self) -> None:
        super()._forget()
        self._copies: list[tuple[torch.Tensor, Slot]] = []


class SlotAdapter(MambaSlotAllocator):  # type: ignore[misc]
    frees: SlotQueue
    defers = False  # set while the caller is known not to read the slot that it takes
    defers_copies = False  # set while a batch of checkpoints is made, which ends in a flush
    leased: list[torch.Tensor]  # taken ahead for such a batch, where each checkpoint must be copied at once

    @classmethod
    def adopt(cls, state: Any, pool: StatePool, requests: Any) -> None:
        """Turn SGLang's state storage and its slot allocator, which must have nothing allocated, into adapters."""
        del state.slots.free_slots
        state.__class__, state.slots.__class__ = StateAdapter, cls
        state.slots.frees, state.slots.leased = SlotQueue(pool, requests, state), []
        state.empty_entry = Checkpoint(pool.slots.new_full((1,), -1), 0, waits=False)

    @property
    def free_slots(self) -> torch.Tensor:
        self.frees.flush()
        free: torch.Tensor = self.frees.pool._free_ids(self.frees.pool._view.pages)
        return free

    def available_size(self) -> int:
        return self.frees.available() + len(self.leased)

    def alloc_group_begin(self, num_reqs: int) -> None:
        """Admission's slots wait for the launch that gives their requests rows, so there is nothing to set aside."""

    def alloc_group_end(self) -> None:
        pass

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size == 1 and self.leased:
            return self.leased.pop()
        if need_size > self.frees.available():
            return None
        if need_size == 1 and self.defers:
            place = self.frees.take()
            return Slot.of(place.view(), place)
        self.frees.flush()
        slots: torch.Tensor | None = self.frees.pool.alloc(need_size)
        return slots

    def take_into(self, row: int, entry: int) -> Place:
        return self.frees.take_into([(row, entry)])[0]

    def free(self, free_index: torch.Tensor | Place | list[Place], *, owned: bool = False) -> None:
        """A list is a request's ping-pong buffer, or a part of it."""
        if isinstance(free_index, list):
            for place in free_index:
                self.free(place)
        elif isinstance(free_index, Place):
            if not self.frees.free(free_index):
                self.frees.free_loose(free_index.view())
        elif isinstance(free_index, Slot):
            self.free(free_index.place)
        else:
            self.frees.free_loose(free_index if owned else free_index.to(torch.int64, copy=True))

    def clear(self) -> None:
        self.frees.clear(self.size)


class StateAdapter(StateStorage):  # type: ignore[misc]
    slots: SlotAdapter
    empty_entry: Place

    def acquire(self, table: Any, reqs: Sequence[Any], rows: Sequence[int]) -> None:
        """One launch gives every request what it lacks, and writes both of the table's columns."""
        queue, kvs = self.slots.frees, {row: req.kv for req, row in zip(reqs, rows, strict=True)}
        fresh = {row: kv for row, kv in kvs.items() if kv.mamba_pool_idx is None}
        tracks = table.enable_mamba_extra_buffer
        untracked = {row: kv for row, kv in kvs.items() if tracks and kv.mamba_ping_pong_track_buffer is None}
        needed = len(fresh) + (len(untracked) * table.mamba_initial_tracking_slots if untracked else 0)
        if needed > queue.available():
            raise StateSlotsExhausted(
                f"{needed} Mamba slots are needed and {queue.available()} are free; "
                "raise --max-mamba-cache-size or --mamba-full-memory-ratio"
            )
        loose = {}
        for row, kv in kvs.items():
            if (slot := kv.mamba_pool_idx) is None:
                continue
            place = getattr(slot, "place", None)
            if place and place.waits and place.row == NO_ROW:  # It was promised when its prefix was matched.
                queue.bind(place, row, WORKING)
            elif not place or place.row != row:  # A load from the host needed it at once.
                loose[row] = kv
        if fresh:
            places = queue.take_into([(row, WORKING) for row in fresh])
            views = places[0].ids[places[0].index : places[-1].index + 1].unbind()
            for kv, view, place in zip(fresh.values(), views, places, strict=True):
                kv.mamba_pool_idx, kv.mamba_needs_clear = Slot.of(view, place), True
        if untracked:
            self._start_tracking(table, untracked)
        queue.flush(ops.acquire)
        if loose:
            loose_rows, ids = self._on_device(loose)
            table.req_index_to_mamba_index_mapping[loose_rows] = ids.int()
        if fresh and (self.pool.replayssm_write_pos is not None or self.own_state is not None):
            fresh_rows, ids = self._on_device(fresh)
            if self.pool.replayssm_write_pos is not None:
                self.pool.replayssm_write_pos.index_fill_(0, ids, 0)
            if self.own_state is not None:
                self.own_state.reset_state_slots(ids, fresh_rows)

    def release(self, table: Any, req: Any, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        kv = req.kv
        kv.mamba_pool_idx = getattr(kv.mamba_pool_idx, "place", kv.mamba_pool_idx)  # which spares a tensor
        super().release(table, req, mamba_ping_pong_track_buffer_to_keep)

    def alloc_ping_pong_buffer(self, table: Any, req: Any) -> bool:
        if fits := self.slots.available_size() >= table.mamba_initial_tracking_slots:
            self._start_tracking(table, {req.kv.req_pool_idx: req.kv})
        return bool(fits)

    def set_entry(self, kv: Any, position: int, slot: Place | None) -> None:
        kv.mamba_ping_pong_track_buffer[position] = self.empty_entry if slot is None else slot
        kv.mamba_ping_pong_empty[position] = slot is None

    def _start_tracking(self, table: Any, kvs: dict[int, Any]) -> None:
        """`kvs` are by row."""
        width, count = table.mamba_ping_pong_track_buffer_size, table.mamba_initial_tracking_slots
        entries, last = range(PING, PING + count), 0 if table.enable_mamba_extra_buffer_lazy else width - 1
        taken = self.slots.frees.take_into([(row, entry) for row in kvs for entry in entries]) if count else []
        rest, empty = [self.empty_entry] * (width - count), [position >= count for position in range(width)]
        for nth, kv in enumerate(kvs.values()):
            first = nth * count
            kv.mamba_ping_pong_track_buffer, kv.mamba_ping_pong_empty = taken[first : first + count] + rest, [*empty]
            kv.mamba_next_track_idx, kv.mamba_last_track_idx, kv.mamba_prev_track_seqlen = 0, last, None

    def _on_device(self, kvs: dict[int, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.slots.frees.device.to_tensor(array("q", kvs).tobytes(), torch.int64)
        return rows, torch.stack([kv.mamba_pool_idx for kv in kvs.values()])
