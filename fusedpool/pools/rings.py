"""A pool's device memory, and the views through which kernels reach it. `kernels/layout.py` says what each word is."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Control, Kind, cdiv, word_of
from fusedpool.kernels.ops import WORDS_PER_ITEM, Weights
from fusedpool.runtime.device import Device, GpuDevice


@dataclass
class Ring:
    """A first-in first-out ring of free ids, with a status for each id."""

    name: str
    number: int  # its index among the control block's counters, and in the ledger
    capacity: int  # what is in use of...
    all_ids: torch.Tensor  # ...[the most] int32
    all_status: torch.Tensor  # [the most + 1] int32
    counters: torch.Tensor  # head, tail

    @property
    def ids(self) -> torch.Tensor:
        return self.all_ids[: self.capacity]

    @property
    def status(self) -> torch.Tensor:
        return self.all_status[: self.capacity + 1]


@dataclass(frozen=True)
class View:
    """What one pool object's operations work on: ids of `pages` that are held as `kind`, and perhaps their peers."""

    page_size: int
    pages: Ring
    kind: Kind
    peers: Ring | None
    mapped: bool  # whether its pages are full pages with a mapping
    weights: Weights
    descriptor: torch.Tensor  # the above as a `layout.Pool`
    address: int  # of the descriptor


class Rings:
    """The buffers keep their addresses for the life of the pool, unless a caller moves one."""

    clears_all = True  # of a unified pool; set it before making a view

    def __init__(self, device: Device, capacities: Mapping[str, int], mapped_slots: int, block_bytes: int) -> None:
        self._device, self.block_bytes = device, block_bytes
        self._tensors: list[torch.Tensor] = []
        self._views: list[View] = []
        self.control = self.allocate(ctypes.sizeof(Control) // 8, torch.int64)
        self.readable = self.control[: word_of(Control.pending_low)]
        self.rings = []
        for number, (name, capacity) in enumerate(capacities.items()):
            ids, status = self.allocate(capacity, torch.int32), self.allocate(capacity + 1, torch.int32)
            self.rings.append(Ring(name, number, capacity, ids, status, self.control[2 * number : 2 * number + 2]))
        self.mapping = self.allocate(mapped_slots + 1, torch.int64) if mapped_slots else None
        self.memory = self.allocate((self.rings[0].capacity + 1) * block_bytes, torch.uint8) if block_bytes else None
        self.entries: torch.Tensor | None = None  # of a state pool's rows
        with torch.inference_mode(False):
            self.alarms = device.host_words((max(layout.Fault) + 1) * ctypes.sizeof(layout.Alarm) // 8)
        on_gpu = isinstance(device, GpuDevice)
        self.movable = [(t, t.data_ptr()) for t in (self.mapping, self.memory) if t is not None and not on_gpu]
        self.reset()

    def follow_moves(self) -> None:
        """Callers can reach these tensors, and `share_memory_()` gives one a new address."""
        for tensor, address in self.movable:
            if tensor.data_ptr() != address:
                self.resize({})
                self.movable = [(tensor, tensor.data_ptr()) for tensor, _ in self.movable]
                return

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # An inference tensor could not be cleared outside that mode.
            tensor = self._device.empty(count, dtype=dtype)
        self._tensors.append(tensor)
        self._device.share([tensor])
        return tensor

    def reset(self) -> None:
        self.control.zero_()
        self.control[word_of(Control.pending_low) : word_of(Control.start)].fill_(layout.NO_FAULT)
        self._device.zero_host_words(self.alarms)
        for ring in self.rings:
            torch.arange(1, len(ring.all_ids) + 1, out=ring.all_ids, device=ring.all_ids.device)
            ring.all_status.zero_()
            self.control[2 * ring.number + 1].fill_(ring.capacity)
        if self.mapping is not None:
            self.mapping.zero_()
            self.mapping[-1].fill_(-1)
        if self.memory is not None:
            self.memory.zero_()

    def resize(self, capacities: Mapping[int, int]) -> None:
        """Give these rings, by number, other capacities. A `reset` must follow."""
        for number, capacity in capacities.items():
            self.rings[number].capacity = capacity
        for view in self._views:
            self._describe(view)

    def view(self, page_size: int, pages: Ring, kind: Kind, peers: Ring | None = None, *, mapped: bool = False) -> View:
        descriptor = self.allocate(ctypes.sizeof(layout.Pool) // 8, torch.int64)
        weights = Weights(page_size * mapped, zeroing=cdiv(self.block_bytes, 8 * WORDS_PER_ITEM))
        self._views.append(View(page_size, pages, kind, peers, mapped, weights, descriptor, descriptor.data_ptr()))
        self._describe(self._views[-1])
        return self._views[-1]

    def num_bytes(self) -> int:
        """The pool's own bookkeeping: all but the mapping and the shared buffer."""
        return sum(t.nbytes for t in self._tensors if t is not self.mapping and t is not self.memory)

    def _describe(self, view: View) -> None:
        pool = _filled(
            layout.Pool,
            page_size=view.page_size,
            page_shift=view.page_size.bit_length() - 1 if view.page_size.bit_count() == 1 else -1,
            control=self.control,
            mapping=self.mapping if view.mapped else None,
            memory=self.memory,
            block_words=self.block_bytes // 8,
            clears_all=self.clears_all,
            alarms=self.alarms,
        )
        for field, ring, kind in (("pages", view.pages, view.kind), ("peers", view.peers, Kind.WINDOW)):
            if ring is not None:
                parts = {"ids": ring.all_ids, "status": ring.all_status, "counters": ring.counters}
                setattr(pool, field, _filled(layout.Ring, **parts, capacity=ring.capacity, kind=kind))
        view.descriptor.copy_(torch.frombuffer(pool, dtype=torch.int64))


def _filled(structure: Any, **fields: Any) -> Any:
    """Tensors go in as their addresses."""
    types = dict(structure._fields_)
    pointers = {k: ctypes.cast(v.data_ptr(), types[k]) for k, v in fields.items() if isinstance(v, torch.Tensor)}
    return structure(**fields | pointers)
