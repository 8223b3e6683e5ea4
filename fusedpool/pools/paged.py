"""The verbs that page pools and window pools share."""

from collections.abc import Callable, Iterable, Sequence

import torch

from fusedpool.kernels import layout
from fusedpool.kernels.arguments import (
    DECODE,
    EXTEND,
    RELEASE,
    Batch,
    Copies,
    HostInts,
    check_count,
    check_index,
    plan_append,
    plan_batch,
    plan_segments,
    plan_step,
)
from fusedpool.kernels.state import View
from fusedpool.pools.base import Core, Pool, verb
from fusedpool.pools.ledger import Account

PAGE_OPERATIONS = ("alloc", "extend", "append", "decode", "step", "release", "free", "free_segments")

_MOST_ZEROED_IN_A_STEP = 1 << 18  # bytes; a step has one block to zero them with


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
        self._windowed = view.peer is not None
        self._account = Account(core.ledger, view.main.ring.number, view.peer.ring.number if view.peer else None)
        block_bytes = core.state.block_bytes
        self._most_fused_pages = _MOST_ZEROED_IN_A_STEP // block_bytes if block_bytes else layout.MAX_ITEMS

    @property
    def page_size(self) -> int:
        return self._page_size

    def available(self) -> int:
        """A lower bound on the tokens that fresh pages can hold; exact after `settle()`."""
        return self._account.available() * self._page_size

    @verb
    def fits(self, n: int) -> bool:
        """Whether `alloc(n)` would succeed. Waits for the device only before a no that might be wrong."""
        num_pages = -(-check_count("n", n) // self._page_size)
        return self._account.fits(num_pages, num_pages)

    @verb
    def alloc(self, num_tokens: int) -> torch.Tensor | None:
        """`num_tokens` slots on fresh pages, or None if they do not fit."""
        num_tokens = check_count("num_tokens", num_tokens)
        num_pages = -(-num_tokens // self._page_size)
        if not self._account.fits(num_pages, num_pages):
            return None
        out = self._empty(check_count("num_tokens", num_tokens, 0, layout.MAX_ITEMS))
        if num_tokens:
            self._backend.alloc(self._view, self._begin("alloc"), num_pages, out)
            self._account.debit(num_pages, num_pages)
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
        batch = plan_batch(DECODE, self._page_size, self._device, table, rows, new_lens, None, None, copies)
        return self._grow("decode", self._backend.decode, table, batch, copies)

    @verb
    def free(self, slots: torch.Tensor) -> None:
        """Free each page that `slots` touch. Any order, repeats, -1 and page 0 are fine."""
        slots = check_index("slots", slots, self._device)
        if slots.numel():
            self._account.doubt()
            self._backend.free(self._view, self._begin("free"), slots)

    @verb
    def free_segments(self, tensors: Iterable[torch.Tensor]) -> None:
        """Free runs of slots that each begin a page, as a prefix cache holds them."""
        self._free_segments(tensors, peers_live=False)

    def _free_segments(self, tensors: Iterable[torch.Tensor], *, peers_live: bool) -> None:
        segments = plan_segments(tensors, self._page_size, self._device)
        if num_pages := segments.num_pages:
            self._backend.free_segments(self._view, self._begin("free_segments"), segments)
            self._account.credit(num_pages, num_pages if peers_live else None)

    def _extend(
        self,
        table: torch.Tensor,
        rows: HostInts,
        old_lens: HostInts,
        new_lens: HostInts,
        window_starts: HostInts | None,
        copies: Copies,
    ) -> torch.Tensor | None:
        batch = plan_batch(
            EXTEND, self._page_size, self._device, table, rows, old_lens, new_lens, window_starts, copies
        )
        return self._grow("extend", self._backend.extend, table, batch, copies)

    def _append(
        self,
        last_slots: torch.Tensor,
        old_lens: HostInts,
        new_lens: HostInts,
        window_starts: HostInts | None,
        copies: Copies,
    ) -> torch.Tensor | None:
        copies = (last_slots, *copies)
        batch = plan_append(self._page_size, self._device, old_lens, new_lens, window_starts, copies)
        return self._grow("append", self._backend.append, last_slots, batch, copies)

    def _step(
        self,
        table: torch.Tensor,
        rows: HostInts,
        new_lens: HostInts,
        release: Sequence[HostInts] | None,
        evict: Sequence[HostInts] | None,
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The new slots, and their window slots or else themselves again."""
        step = plan_step(self._windowed, self._page_size, self._device, table, rows, new_lens, release, evict)
        _, _, _, released_pages, _, evicted_pages, num_rows, num_pages, freed_peers, in_doubt = step
        account = self._account
        if num_pages > self._most_fused_pages or not account.covers(num_pages, num_pages, released_pages, freed_peers):
            # The decode may need the whole GPU, or its fit may rest on what only the device knows. The frees go first.
            self._step(table, (), (), release, evict)
            slots = self.decode(table, rows, new_lens)
            return None if slots is None else (slots, self._peers_of(slots))
        out = self._empty(num_rows)
        peers = self._empty(num_rows) if self._windowed else out
        if released_pages or evicted_pages or num_rows:
            self._backend.step(self._view, self._begin("step"), table, step, out, peers)
        if released_pages or evicted_pages:
            account.credit(released_pages, freed_peers)
        if in_doubt:
            account.doubt_peers()
        if num_rows:
            account.debit(num_pages, num_pages)
        return out, peers

    def _peers_of(self, slots: torch.Tensor) -> torch.Tensor:
        return slots

    def _release(
        self,
        table: torch.Tensor,
        rows: HostInts,
        starts: HostInts,
        ends: HostInts,
        evicted: HostInts | None,
        copies: Copies,
    ) -> None:
        batch = plan_batch(RELEASE, self._page_size, self._device, table, rows, starts, ends, evicted, copies)
        if batch.num_pages:
            self._backend.release(self._view, self._begin("release"), table, batch, copies)
            self._account.credit(batch.num_pages, None if evicted is None else batch.num_peers)

    def _grow(
        self,
        operation: str,
        kernel: Callable[[View, int, torch.Tensor, Batch, Copies, torch.Tensor], None],
        table: torch.Tensor,
        batch: Batch,
        copies: Copies,
    ) -> torch.Tensor | None:
        _, _, _, num_tokens, num_pages, num_peers = batch
        if not self._account.fits(num_pages, num_peers):
            return None
        out = self._empty(num_tokens)
        if num_tokens:
            kernel(self._view, self._begin(operation), table, batch, copies, out)
            self._account.debit(num_pages, num_peers)
        return out
