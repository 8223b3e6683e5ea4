"""Ordered reuse: a pool hands out ascending ids, so that a long request lies in a few runs of consecutive pages.

Freed ids join the tail of the ring as ever, behind those that are sorted. The ring is sorted again only when an
allocation would reach them, which is about once for each time round the pool.
"""

from collections.abc import Callable

from fusedpool.kernels import ops
from fusedpool.kernels.layout import Kind
from fusedpool.pools.ledger import Account, Ledger
from fusedpool.pools.rings import Rings
from fusedpool.profiles import ranges
from fusedpool.runtime.launcher import Launcher


class Order:
    """Sorts the rings of one pool."""

    def __init__(self, state: Rings, ledger: Ledger, launcher: Launcher) -> None:
        self._ledger, self._launcher = ledger, launcher
        self._views = [state.view(1, ring, Kind.FULL) for ring in state.rings]
        # No id that was freed since the last sort has been handed out when this is called. True if it waited.
        self.before_sort: Callable[[], bool] = lambda: False

    def num_unsorted(self) -> int:
        """The free ids of the first ring that lie behind the sorted ones."""
        return self._ledger.available(0) - self._ledger.num_sorted[0]

    def sort(self, ring: int) -> None:
        view, ledger = self._views[ring], self._ledger
        ledger.host_syncs += self.before_sort()
        self._launcher.device.order()
        call = ops.WHOLE, view.address, ledger.stamp | ops.sort_free.code
        self._launcher.launch(ops.sort_free, view.weights, (call, view.pages.capacity))
        ledger.num_sorted[ring] = ledger.available(ring)


class OrderedAccount(Account):
    """An account that spends only sorted ids."""

    def __init__(self, order: Order, ledger: Ledger, ring: int, peer_ring: int | None) -> None:
        super().__init__(ledger, ring, peer_ring)
        self._order = order
        self._rings = (ring,) if peer_ring is None else (ring, peer_ring)

    def covers(self, pages: int, peers: int, freed_pages: int, freed_peers: int) -> bool:
        """With no sort, since a fused step cannot do one."""
        return not self._short(pages, peers) and super().covers(pages, peers, freed_pages, freed_peers)

    def prepare(self, pages: int, peers: int = 0) -> bool:
        if not self.fits(pages, peers):
            return False
        for ring in self._short(pages, peers):
            ranges.within("sort_free", None, self._order.sort, ring)
        return True

    def debit(self, pages: int, peers: int = 0) -> None:
        for ring, count in zip(self._rings, (pages, peers), strict=False):
            self._ledger.num_sorted[ring] -= count
        super().debit(pages, peers)

    def sort(self) -> None:
        for ring in self._rings:
            self._order.sort(ring)

    def _short(self, *counts: int) -> list[int]:
        num_sorted = self._ledger.num_sorted
        return [ring for ring, count in zip(self._rings, counts, strict=False) if count > num_sorted[ring]]
