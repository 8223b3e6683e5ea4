"""The host's count of free ids: a lower bound that never depends on timing.

available = last credited read + counted frees since that read - allocations since that read
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedpool.kernels.device import Read
from fusedpool.kernels.layout import OPERATION_BITS
from fusedpool.pools.faults import PoolFault, read_fault

READ_DELAY = 2  # ticks from beginning a read to crediting it, by when it has nearly always landed

# An allocation can fault too, and it starts no read. So one starts this many ticks later, if no free has by then.
QUIET_TICKS = 32


class _Pending(NamedTuple):
    finish: Read
    step: int
    epoch: int
    net: list[int]


class Ledger:
    """One account per ring. An epoch is the time between the beginnings of two reads."""

    def __init__(self, capacities: Sequence[int], begin_read: Callable[[], Read]) -> None:
        self._capacities = tuple(capacities)
        self._begin_read = begin_read
        self.step = 0
        self.host_syncs = 0
        self.num_faults = 0
        self.stamp = 1 << OPERATION_BITS  # the epoch, as kernels take it
        self.reset()

    def reset(self) -> None:
        self._base = list(self._capacities)  # the last credited read, less `_net` as it stood when that began
        self._net = [0] * len(self._capacities)  # counted frees less allocations, ever
        self._uncounted = [0] * len(self._capacities)  # the stamp of the latest free that only the device can count
        self._credited = 0  # the stamp of the last credited read
        self._read_due: int | None = None  # the step whose tick starts the next read
        self._reads: deque[_Pending] = deque()
        self._faults: list[PoolFault] = []

    def available(self, ring: int) -> int:
        # A faulty free that was counted can take the sum outside the ring, until a read corrects it.
        return max(0, min(self._base[ring] + self._net[ring], self._capacities[ring]))

    def covers(self, ring: int, count: int, freed: int) -> bool:
        """Whether `count` ids are sure to be free after a counted free of `freed`."""
        return count == 0 or count <= min(self._base[ring] + self._net[ring] + freed, self._capacities[ring])

    def fits(self, ring: int, count: int) -> bool:
        """Whether `count` ids are free. Waits for the device only where that could turn a no into a yes."""
        if count > self._capacities[ring]:
            return False
        if count <= self._base[ring] + self._net[ring] or count == 0:
            return True
        if self._uncounted[ring] <= self._credited:
            return False
        self.settle()
        return count <= self.available(ring)

    def debit(self, ring: int, count: int) -> None:
        self._net[ring] -= count
        if self._read_due is None:
            self._read_due = self.step + QUIET_TICKS

    def credit(self, ring: int, count: int) -> None:
        self._net[ring] += count
        self._read_due = self.step

    def doubt(self, ring: int) -> None:
        """Note that the ring may hold more than the host has counted."""
        self._uncounted[ring] = self.stamp
        self._read_due = self.step

    def tick(self) -> None:
        if self._read_due is not None and self._read_due <= self.step:
            self._start_read()
        if self._reads and self._reads[0].step <= self.step - READ_DELAY:
            self._apply(self._reads.popleft())
        self.step += 1

    def settle(self) -> None:
        """Make every account exact. Reads in flight are only searched for faults."""
        self.host_syncs += 1
        self._start_read()
        while self._reads:
            self._apply(self._reads.popleft())
        self._read_due = None
        self._uncounted = [0] * len(self._capacities)

    def raise_fault(self) -> None:
        """Raise the first fault that has been read, once, with any later ones as its notes."""
        if self._faults:
            first, *later = self._faults
            self._faults = []
            for fault in later:
                first.add_note(f"and later: {fault}")
            raise first

    def _start_read(self) -> None:
        self._reads.append(_Pending(self._begin_read(), self.step, self.stamp >> OPERATION_BITS, self._net.copy()))
        self.stamp += 1 << OPERATION_BITS
        self._read_due = None

    def _apply(self, read: _Pending) -> None:
        words = read.finish()
        self._credited = read.epoch << OPERATION_BITS
        for ring, net in enumerate(read.net):
            base = words[2 * ring + 1] - words[2 * ring] - net
            if base < self._base[ring]:
                # The host had counted too much, so an allocation since may have been debited and taken nothing.
                self.doubt(ring)
            self._base[ring] = base
        if fault := read_fault(words, read.epoch, read.step):
            self._faults.append(fault)
            self.num_faults += 1
