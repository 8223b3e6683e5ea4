"""A pool's device memory, and the views through which kernels reach it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fusedpool.kernels import layout
from fusedpool.kernels.device import Device
from fusedpool.kernels.layout import Kind


@dataclass(frozen=True)
class Ring:
    """A first-in first-out ring of free ids, with a mark per id."""

    number: int  # its place among the control block's counters, and in the ledger
    capacity: int
    ids: torch.Tensor  # [capacity] int32
    marks: torch.Tensor  # [capacity + 1] int32


@dataclass(frozen=True)
class Side:
    """The ids of one ring that are held as one kind."""

    ring: Ring
    kind: Kind


@dataclass(frozen=True)
class View:
    """What one set of verbs works on: a main side, and perhaps its window peers."""

    state: "PoolState"
    page_size: int
    main: Side
    peer: Side | None
    mapping: torch.Tensor | None
    descriptor: torch.Tensor  # the above, for kernels
    address: int  # of the descriptor
    scrub_work: int  # of zeroing one block of a unified pool, should it change kind


@dataclass(frozen=True)
class Entries:
    """Which state slots each row holds."""

    slots: torch.Tensor  # [max_requests, 3] int64: working slot, ping, pong; -1 where nothing is held
    newest: torch.Tensor  # [max_requests] int32: 0 if ping is the newest checkpoint, 1 if pong is
    eager: bool

    @cached_property
    def words(self) -> tuple[int, int, int]:
        return self.slots.data_ptr(), self.newest.data_ptr(), len(self.newest)


class PoolState:
    """The buffers keep their addresses for the life of the pool."""

    def __init__(
        self, device: Device, capacities: Sequence[int], *, mapped_slots: int = 0, block_bytes: int = 0
    ) -> None:
        self.device = device
        self.block_bytes = block_bytes
        self._tensors: list[torch.Tensor] = []
        self.control = self.allocate(layout.CONTROL_WORDS, torch.int64)
        self.rings = [
            Ring(number, capacity, self.allocate(capacity, torch.int32), self.allocate(capacity + 1, torch.int32))
            for number, capacity in enumerate(capacities)
        ]
        self.mapping = self.allocate(mapped_slots + 1, torch.int64) if mapped_slots else None
        self.memory = self.allocate((capacities[0] + 1) * block_bytes, torch.uint8) if block_bytes else None
        with torch.inference_mode(False):
            self.alarms = device.host_words((max(layout.Fault) + 1) * layout.ALARM_WORDS)
        self.readable = self.control[: layout.READ_WORDS]
        self.reset()

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # An inference tensor could not be cleared outside that mode.
            tensor = self.device.empty(count, dtype=dtype)
        self._tensors.append(tensor)
        self.device.share([tensor])
        return tensor

    def reset(self) -> None:
        self.control.zero_()
        self.alarms.zero_()
        self.control[layout.PENDING_LOW : layout.PENDING_HIGH + 1].fill_(layout.NO_FAULT)
        for ring in self.rings:
            torch.arange(1, ring.capacity + 1, out=ring.ids, device=ring.ids.device)
            ring.marks.zero_()
            self.control[2 * ring.number + 1].fill_(ring.capacity)
        if self.mapping is not None:
            self.mapping.zero_()
            self.mapping[-1].fill_(-1)
        if self.memory is not None:
            self.memory.zero_()

    def view(self, page_size: int, main: Side, peer: Side | None = None, *, mapped: bool = False) -> View:
        mapping = self.mapping if mapped else None
        words = [
            page_size,
            -1 if page_size & (page_size - 1) else page_size.bit_length() - 1,
            self.control.data_ptr(),
            0 if mapping is None else mapping.data_ptr(),
            0 if self.memory is None else self.memory.data_ptr(),
            self.block_bytes // 8,
            *self._describe(main),
            *self._describe(peer),
            self.alarms.data_ptr(),
        ]
        descriptor = self.allocate(len(words), torch.int64)
        descriptor.copy_(torch.frombuffer(array("q", words), dtype=torch.int64))
        scrub_work = -(-self.block_bytes // (8 * layout.WORDS_PER_ITEM))
        return View(self, page_size, main, peer, mapping, descriptor, descriptor.data_ptr(), scrub_work)

    def _describe(self, side: Side | None) -> tuple[int, ...]:
        if side is None:
            return (0,) * 5
        ring = side.ring
        counters = self.control[2 * ring.number].data_ptr()
        return ring.ids.data_ptr(), ring.marks.data_ptr(), counters, ring.capacity, side.kind

    def num_bytes(self) -> int:
        """The pool's own bookkeeping: all but the mapping and the shared buffer."""
        return sum(t.nbytes for t in self._tensors if t is not self.mapping and t is not self.memory)
