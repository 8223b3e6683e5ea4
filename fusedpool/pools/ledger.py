"""The host's count of free ids: a lower bound that never depends on timing.

available = last credited read + counted frees since that read - allocations since that read + staged work
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedpool.kernels.layout import OPERATION_BITS
from fusedpool.pools.faults import PoolFault, read_fault
from fusedpool.runtime.device import Read

READ_DELAY = 2  # ticks from beginning a read to crediting it, by when it has nearly always landed

# An allocation can fault too, and it starts no read. So one starts this many ticks later, if no free has by then.
QUIET_TICKS = 32


class _Pending(NamedTuple):
    finish: Read
    tick: int
    epoch: int
    net: list[int]


class Ledger:
    """The counts of every ring of one pool. An epoch is the time between the beginnings of two reads."""

    def __init__(self, capacities: Sequence[int], begin_read: Callable[[], Read]) -> None:
        self._begin_read = begin_read
        self.ticks = 0
        self.host_syncs = 0
        self.num_faults = 0
        self.stamp = 1 << OPERATION_BITS  # the epoch, as kernels take it
        self.reset(capacities)

    def reset(self, capacities: Sequence[int]) -> None:
        self.capacities = tuple(capacities)
        self.base = list(self.capacities)  # the last credited read, less `net` as it stood when that began
        self.net = [0] * len(self.capacities)  # counted frees less allocations, ever
        self.staged = [0, 0]  # by ring: the same, of work that has not been launched
        self.num_sorted = list(self.capacities)  # of an ordered pool: ids at the head that are known to ascend
        self._uncounted = [0] * len(self.capacities)  # the stamp of the latest free that only the device can count
        self._credited = 0  # the stamp of the last credited read
        self.read_due: int | None = None  # the tick that starts the next read
        self._reads: deque[_Pending] = deque()
        self._faults: list[PoolFault] = []

    def available(self, ring: int) -> int:
        # A faulty free that was counted can take the sum outside the ring, until a read corrects it.
        count = self.base[ring] + self.net[ring]
        if not 0 <= count <= self.capacities[ring]:
            count = max(0, min(count, self.capacities[ring]))
        return count + self.staged[ring]

    def fits(self, ring: int, count: int) -> bool:
        """Whether `count` ids are free. Waits for the device only where that could turn a no into a yes."""
        if self.available(ring) < count <= self.capacities[ring] and self._uncounted[ring] > self._credited:
            self.settle()
        return count <= self.available(ring)

    def note_uncounted(self, ring: int) -> None:
        """Note that the ring may hold more than the host has counted."""
        self._uncounted[ring] = self.stamp
        self.read_due = self.ticks

    def tick(self) -> None:
        if self.read_due is not None and self.read_due <= self.ticks:
            self._start_read()
        if self._reads and self._reads[0].tick <= self.ticks - READ_DELAY:
            self._apply(self._reads.popleft())
        self.ticks += 1

    def settle(self) -> None:
        """Make every account exact. Reads in flight are only searched for faults."""
        self.host_syncs += 1
        self._start_read()
        while self._reads:
            self._apply(self._reads.popleft())
        self.read_due = None
        self._uncounted = [0] * len(self.capacities)

    def raise_fault(self) -> None:
        """Raise the first fault that has been read, once, with any later ones as its notes."""
        if self._faults:
            first, *later = self._faults
            self._faults = []
            if later:  # as add_note does, which Python 3.10 lacks
                vars(first)["__notes__"] = [f"and later: {fault}" for fault in later]
            raise first

    def _start_read(self) -> None:
        self._reads.append(_Pending(self._begin_read(), self.ticks, self.stamp >> OPERATION_BITS, self.net.copy()))
        self.stamp += 1 << OPERATION_BITS
        self.read_due = None

    def _apply(self, read: _Pending) -> None:
        words = read.finish()
        self._credited = read.epoch << OPERATION_BITS
        for ring, net in enumerate(read.net):
            base = words[2 * ring + 1] - words[2 * ring] - net
            if base < self.base[ring]:
                # The host had counted too much, so an allocation since may have been debited and taken nothing.
                self.note_uncounted(ring)
                self.num_sorted[ring] = 0
            self.base[ring] = base
        if fault := read_fault(words, read.epoch, read.tick):
            self._faults.append(fault)
            self.num_faults += 1


class Account:
    """One pool object's dealings with the ledger, in pages of `ring` and their peers.

    The peers come from another ring, from the same one, or from none, and then their counts are ignored.
    """

    def __init__(self, ledger: Ledger, ring: int, peer_ring: int | None = None) -> None:
        self._ledger, self._ring, self._peer_ring = ledger, ring, peer_ring
        self._shares_ring = peer_ring == ring

    def covers(self, pages: int, peers: int, freed_pages: int, freed_peers: int) -> bool:
        """Whether these are sure to fit after a counted free."""
        ledger, ring, peer_ring = self._ledger, self._ring, self._peer_ring
        base, net, capacities = ledger.base, ledger.net, ledger.capacities
        if self._shares_ring:
            pages, freed_pages = pages + peers, freed_pages + freed_peers
        elif peer_ring is not None and peers:
            peers_free = base[peer_ring] + net[peer_ring] + freed_peers
            if peers > peers_free or peers > capacities[peer_ring]:
                return False
        return pages == 0 or (pages <= base[ring] + net[ring] + freed_pages and pages <= capacities[ring])

    def fits(self, pages: int, peers: int = 0) -> bool:
        """Waits for the device only where that could turn a no into a yes."""
        if self.covers(pages, peers, 0, 0):
            return True
        if self._shares_ring:
            return self._ledger.fits(self._ring, pages + peers)
        return self._ledger.fits(self._ring, pages) and (
            self._peer_ring is None or self._ledger.fits(self._peer_ring, peers)
        )

    prepare = fits  # `fits`, as an allocation asks it just before its launch

    def debit(self, pages: int, peers: int = 0) -> None:
        ledger = self._ledger
        ledger.net[self._ring] -= pages
        if self._peer_ring is not None:
            ledger.net[self._peer_ring] -= peers
        if ledger.read_due is None:
            ledger.read_due = ledger.ticks + QUIET_TICKS

    def credit(self, pages: int | None, peers: int | None = 0) -> None:
        """A count is None where only the device knows it."""
        ledger = self._ledger
        if pages is None:
            ledger.note_uncounted(self._ring)
        else:
            ledger.net[self._ring] += pages
        if self._peer_ring is not None:
            if peers is None:
                ledger.note_uncounted(self._peer_ring)
            else:
                ledger.net[self._peer_ring] += peers
        ledger.read_due = ledger.ticks
