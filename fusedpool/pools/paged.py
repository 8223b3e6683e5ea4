"""The verbs that page pools and window pools share."""

from collections.abc import Callable, Iterable, Sequence

import torch

from fusedpool.kernels import layout
from fusedpool.kernels.arguments import (
    DECODE,
    EVICT,
    EXTEND,
    RELEASE,
    Batch,
    Copies,
    HostInts,
    Table,
    check_count,
    check_index,
    check_table,
    plan_append,
    plan_batch,
)
from fusedpool.kernels.state import View
from fusedpool.pools.base import Core, Pool, verb

PAGE_OPERATIONS = ("alloc", "extend", "append", "decode", "step", "release", "free", "free_segments")

_MOST_ZEROED_IN_A_STEP = 1 << 18  # bytes; a step has one block to zero them with
_PARTS = (tuple, list)
_NOTHING = Batch(b"", 0, 0, 0, 0)
_EVICT_CODE, _DECODE_CODE = layout.OPERATION_CODES["evict"], layout.OPERATION_CODES["decode"]


def check_pages(name: str, num_pages: int, page_size: int) -> int:
    num_pages = check_count(name, num_pages, 1, layout.MAX_ITEMS)
    if (num_pages + 1) * page_size > layout.MAX_SLOTS:
        raise ValueError(f"{name}={num_pages} at page size {page_size} gives slots that an int32 table cannot hold")
    return num_pages


class PagedPool(Pool):
    def __init__(self, core: Core, view: View) -> None:
        super().__init__(core)
        self._view = view
        self._page_size = view.page_size
        self._ring = view.main.ring.number
        self._peer_ring = None if view.peer is None else view.peer.ring.number

    @property
    def page_size(self) -> int:
        return self._page_size

    def available(self) -> int:
        """A lower bound on the tokens that fresh pages can hold; exact after `settle()`."""
        pages = self._ledger.available(self._ring)
        if self._peer_ring == self._ring:
            pages //= 2
        elif self._peer_ring is not None:
            pages = min(pages, self._ledger.available(self._peer_ring))
        return pages * self._page_size

    @verb
    def fits(self, n: int) -> bool:
        """Whether `alloc(n)` would succeed. Waits for the device only before a no that might be wrong."""
        num_pages = -(-check_count("n", n) // self._page_size)
        return self._fit(num_pages, num_pages)

    @verb
    def alloc(self, num_tokens: int) -> torch.Tensor | None:
        """`num_tokens` slots on fresh pages, or None if they do not fit."""
        num_tokens = check_count("num_tokens", num_tokens)
        num_pages = -(-num_tokens // self._page_size)
        if not self._fit(num_pages, num_pages):
            return None
        out = self._core.device.empty(check_count("num_tokens", num_tokens, most=layout.MAX_ITEMS))
        if num_tokens:
            self._backend.alloc(self._view, self._begin("alloc"), num_pages, out)
            self._debit(num_pages, num_pages)
        return out

    @verb
    def decode(
        self,
        table: torch.Tensor,
        rows: HostInts,
        new_lens: HostInts,
        *,
        rows_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Grow each row by one token, to `new_lens`, and write the table. The new slots, or None."""
        copies = (rows_device, new_lens_device)
        checked = check_table(table, self._device)
        batch = plan_batch(DECODE, self._page_size, checked, rows, new_lens, None, None, copies)
        return self._grow("decode", self._backend.decode, checked, batch, copies)

    @verb
    def free(self, slots: torch.Tensor) -> None:
        """Free each page that `slots` touch. Any order, repeats, -1 and page 0 are fine."""
        slots = check_index("slots", slots, self._device)
        if slots.numel():
            self._ledger.doubt(self._ring)
            self._doubt_peers()
            self._backend.free(self._view, self._begin("free"), slots)

    @verb
    def free_segments(self, tensors: Iterable[torch.Tensor]) -> None:
        """Free runs of slots that each begin a page, as a prefix cache holds them."""
        self._free_segments(tensors, peers_live=False)

    def _free_segments(self, tensors: Iterable[torch.Tensor], *, peers_live: bool) -> None:
        if isinstance(tensors, torch.Tensor):
            raise TypeError("free_segments takes a list of tensors; wrap a single run as [run]")
        segments = [check_index("each segment", tensor, self._device) for tensor in tensors]
        num_pages = sum(-(-segment.numel() // self._page_size) for segment in segments)
        if check_count("the number of pages in one call", num_pages, most=layout.MAX_ITEMS):
            self._backend.free_segments(self._view, self._begin("free_segments"), segments, num_pages)
            self._credit(num_pages, num_pages if peers_live else None)

    def _extend(
        self,
        table: torch.Tensor,
        rows: HostInts,
        old_lens: HostInts,
        new_lens: HostInts,
        window_starts: HostInts | None,
        copies: Copies,
    ) -> torch.Tensor | None:
        checked = check_table(table, self._device)
        batch = plan_batch(EXTEND, self._page_size, checked, rows, old_lens, new_lens, window_starts, copies)
        return self._grow("extend", self._backend.extend, checked, batch, copies)

    def _append(
        self, old_lens: HostInts, new_lens: HostInts, window_starts: HostInts | None, copies: Copies
    ) -> torch.Tensor | None:
        batch = plan_append(self._page_size, self._device, old_lens, new_lens, window_starts, copies)
        if not self._fit(batch.num_pages, batch.num_peers):
            return None
        out = self._core.device.empty(batch.num_tokens)
        if batch.num_tokens:
            self._backend.append(self._view, self._begin("append"), batch, copies, out)
            self._debit(batch.num_pages, batch.num_peers)
        return out

    def _step(
        self,
        table: torch.Tensor,
        rows: HostInts,
        new_lens: HostInts,
        release: Sequence[HostInts] | None,
        evict: Sequence[HostInts] | None,
    ) -> list[torch.Tensor] | None:
        size, windowed, checked = self._page_size, self._peer_ring is not None, check_table(table, self._device)
        decoded = plan_batch(DECODE, size, checked, rows, new_lens)
        released = evicted = _NOTHING
        if release is not None:
            if not isinstance(release, _PARTS) or not 3 <= len(release) <= 3 + windowed:
                raise TypeError(f"release must be (rows, starts, ends{', and perhaps evicted' * windowed})")
            released = plan_batch(RELEASE, size, checked, *release)
        if evict is not None:
            if not isinstance(evict, _PARTS) or len(evict) != 3:
                raise TypeError("evict must be (rows, starts, ends)")
            evicted = plan_batch(EVICT, size, checked, evict[0], evict[1], evict[2])
        peers = released.num_peers if release is not None and len(release) == 4 and release[3] is not None else None

        light = decoded.num_pages * self._view.state.block_bytes <= _MOST_ZEROED_IN_A_STEP
        if light and self._surely_fit(decoded.num_pages, released.num_pages, evicted.num_pages + (peers or 0)):
            return self._fuse(checked, released, peers, evicted, decoded)
        # The decode may need the whole GPU, or its fit may rest on what only the device knows. The frees go first.
        self._fuse(checked, released, peers, evicted, _NOTHING)
        slots = self._grow("decode", self._backend.decode, checked, decoded, (None, None))
        return None if slots is None else self._with_peers(slots)

    def _with_peers(self, slots: torch.Tensor) -> list[torch.Tensor]:
        return [slots]

    def _fuse(
        self, table: Table, released: Batch, peers: int | None, evicted: Batch, decoded: Batch
    ) -> list[torch.Tensor]:
        """One launch of the step kernel. `peers` is how many the release frees, where the host knows."""
        outs = [self._core.device.empty(decoded.num_rows)]
        if self._peer_ring is not None:
            outs.append(self._core.device.empty(decoded.num_rows))
        if released.num_pages or evicted.num_pages or decoded.num_rows:
            stamps = self._begin("release"), self._ledger.stamp | _EVICT_CODE, self._ledger.stamp | _DECODE_CODE
            self._backend.step(self._view, stamps, table, (released, evicted, decoded), outs)
        if released.num_pages:
            self._credit(released.num_pages, peers)
        if evicted.num_pages:
            self._credit(0, evicted.num_pages)
        if decoded.num_rows:
            self._debit(decoded.num_pages, decoded.num_pages)
        return outs

    def _surely_fit(self, num_pages: int, freed_pages: int, freed_peers: int) -> bool:
        """Whether that many pages and peers fit by the ledger alone, once the freed ones are counted."""
        covers, ring, peer_ring = self._ledger.covers, self._ring, self._peer_ring
        if peer_ring == ring:
            return covers(ring, 2 * num_pages, freed_pages + freed_peers)
        return covers(ring, num_pages, freed_pages) and (peer_ring is None or covers(peer_ring, num_pages, freed_peers))

    def _release(
        self,
        table: torch.Tensor,
        rows: HostInts,
        starts: HostInts,
        ends: HostInts,
        evicted: HostInts | None,
        copies: Copies,
    ) -> None:
        checked = check_table(table, self._device)
        batch = plan_batch(RELEASE, self._page_size, checked, rows, starts, ends, evicted, copies)
        if batch.num_pages:
            self._backend.release(self._view, self._begin("release"), checked, batch, copies)
            self._credit(batch.num_pages, None if evicted is None else batch.num_peers)

    def _grow(
        self,
        operation: str,
        kernel: Callable[[View, int, Table, Batch, Copies, torch.Tensor], None],
        table: Table,
        batch: Batch,
        copies: Copies,
    ) -> torch.Tensor | None:
        if not self._fit(batch.num_pages, batch.num_peers):
            return None
        out = self._core.device.empty(batch.num_tokens)
        if batch.num_tokens:
            kernel(self._view, self._begin(operation), table, batch, copies, out)
            self._debit(batch.num_pages, batch.num_peers)
        return out

    def _fit(self, num_pages: int, num_peers: int) -> bool:
        fits, ring, peer_ring = self._ledger.fits, self._ring, self._peer_ring
        if peer_ring is None:
            return fits(ring, num_pages)
        if peer_ring == ring:
            return fits(ring, num_pages + num_peers)
        return fits(ring, num_pages) and fits(peer_ring, num_peers)

    def _debit(self, num_pages: int, num_peers: int) -> None:
        self._ledger.debit(self._ring, num_pages)
        if self._peer_ring is not None:
            self._ledger.debit(self._peer_ring, num_peers)

    def _credit(self, num_pages: int, num_peers: int | None) -> None:
        """`num_peers` is None where only the device knows."""
        self._ledger.credit(self._ring, num_pages)
        if num_peers is None:
            self._doubt_peers()
        elif self._peer_ring is not None:
            self._ledger.credit(self._peer_ring, num_peers)

    def _doubt_peers(self) -> None:
        if self._peer_ring is not None:
            self._ledger.doubt(self._peer_ring)
