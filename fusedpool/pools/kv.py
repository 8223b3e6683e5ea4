"""What all pools of KV pages do: grow and release rows of a request table, and free slots."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusedpool.kernels import layout, ops
from fusedpool.kernels.layout import cdiv
from fusedpool.kernels.ops import NO_BATCH, NO_LENGTHS, NO_PREFIXES, Batch, Lengths, Operation, Prefixes, Table
from fusedpool.pools.base import Core, Pool, pool_call
from fusedpool.pools.ledger import Account
from fusedpool.pools.order import OrderedAccount
from fusedpool.pools.rings import View
from fusedpool.runtime._native import APPEND, DECODE, EVICT, EXTEND, RELEASE, plan, plan_segments, vector
from fusedpool.runtime.checks import HostInts, check_count

PAGE_OPERATIONS = ("alloc", "extend", "append", "decode", "step", "release", "free", "free_segments")
WINDOW_OPERATIONS = (*PAGE_OPERATIONS, "evict", "evict_segments", "free_window", "remap", "translate")
Part = tuple[Any, ...]  # of a call, as `plan` takes it: a verb, its columns on the host, and their device copies

_MOST_ZEROED_IN_A_STEP = 1 << 18  # bytes; a step has one block to zero them with
# Pages. Reasoned, not measured: the step's one block would take 32 wide tiles, against six more launches.
# The tuner tries both forms below this.
MOST_FREED_IN_A_STEP = 1 << 15


def check_pages(name: str, num_pages: int, page_size: int) -> int:
    num_pages = check_count(name, num_pages, 1, layout.MAX_ITEMS)
    if (num_pages + 1) * page_size > layout.MAX_SLOTS:
        raise ValueError(f"{name}={num_pages} at page size {page_size} gives slots that an int32 table cannot hold")
    return num_pages


class KVPool(Pool):
    """The calls that `PagePool` and `WindowPool` share.

    Keywords that end in `_device` take device copies of the host sequences; with all of them, nothing is uploaded.
    With `rows_device`, `rows` may be None. Keywords about window peers have no effect on a pool that has none.
    """

    def __init__(self, core: Core, view: View) -> None:
        super().__init__(core)
        self._view, self._page_size, self._windowed = view, view.page_size, view.peers is not None
        self._ring, self._peer_ring = view.pages.number, view.peers.number if view.peers else None
        self._row_ends = core.row_ends if view.page_size > 1 else None  # At page size 1 no page is partly filled.
        self.order = core.order
        books = core.ledger, self._ring, self._peer_ring
        self._account = OrderedAccount(core.order, *books) if core.order else Account(*books)

    @property
    def page_size(self) -> int:
        return self._page_size

    def available(self) -> int:
        """A lower bound on the tokens that fresh pages can hold; exact after `settle()`."""
        num_pages = self._ledger.available(self._ring)
        if self._peer_ring == self._ring:
            num_pages //= 2
        elif self._peer_ring is not None:
            num_pages = min(num_pages, self._ledger.available(self._peer_ring))
        return num_pages * self._page_size

    @pool_call
    def fits(self, n: int) -> bool:
        """Whether `alloc(n)` would succeed. Waits for the device only before a no that might be wrong."""
        num_pages = cdiv(check_count("n", n), self._page_size)
        return self._account.fits(num_pages, num_pages)

    @pool_call
    def alloc(self, num_tokens: int) -> torch.Tensor | None:
        """`num_tokens` slots on fresh pages, or None if they do not fit."""
        num_tokens = check_count("num_tokens", num_tokens)
        num_pages = cdiv(num_tokens, self._page_size)
        if not self._account.prepare(num_pages, num_pages):
            return None
        out = self._empty(check_count("num_tokens", num_tokens, 0, layout.MAX_ITEMS))
        if num_tokens:
            num_peers = num_pages if self._windowed else 0
            self._launch(ops.alloc, self._view, num_tokens, num_pages, num_peers, out.data_ptr())
            self._account.debit(num_pages, num_peers)
        return out

    @pool_call
    def extend(
        self,
        table: torch.Tensor,
        rows: HostInts | None,
        old_lens: HostInts,
        new_lens: HostInts,
        *,
        window_starts: HostInts | None = None,
        rows_device: torch.Tensor | None = None,
        old_lens_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
        window_starts_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Grow each row, filling its partial page first, and write the table. The new slots row by row, or None.

        With `window_starts`, only a row's tail gets window pages: its fresh pages from `floor(window_start / P)` on.
        """
        copies = rows_device, old_lens_device, new_lens_device, window_starts_device
        return self._extend(table, (rows, old_lens, new_lens, window_starts), *copies)

    @pool_call
    def append(
        self,
        last_slots: torch.Tensor,
        old_lens: HostInts,
        new_lens: HostInts,
        *,
        window_starts: HostInts | None = None,
        old_lens_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
        window_starts_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """`extend` with no table. A row's last slot is read only where its old length ends inside a page."""
        copies = last_slots, old_lens_device, new_lens_device, window_starts_device
        part = APPEND, None, old_lens, new_lens, window_starts, *copies
        _, batch = plan(self.link, self._page_size, self._windowed, None, None, part)
        self._core.row_ends.forget()
        return self._take(ops.append, (), batch)

    @pool_call
    def decode(
        self,
        table: torch.Tensor,
        rows: HostInts | None,
        new_lens: HostInts,
        *,
        rows_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Grow each row by one token, to `new_lens`, and write the table. The new slots, or None."""
        words, batch = self._plan(table, (DECODE, rows, new_lens, rows_device, new_lens_device))
        return self._take(ops.decode, (words,), batch, self._claims_for(words, rows_device))

    @pool_call
    def release(
        self,
        table: torch.Tensor,
        rows: HostInts | None,
        starts: HostInts,
        ends: HostInts,
        *,
        evicted: HostInts | None = None,
        rows_device: torch.Tensor | None = None,
        starts_device: torch.Tensor | None = None,
        ends_device: torch.Tensor | None = None,
    ) -> None:
        """Free pages `ceil(start / P)` up to `ceil(end / P)` of each row, and the window peers that they still have.

        Those cells of the table get padding. `evicted` gives each row's eviction point, so that its peers count at once
        and not two ticks later.
        """
        copies = rows_device, starts_device, ends_device
        words, batch = self._plan(table, (RELEASE, rows, starts, ends, evicted, *copies))
        if batch.num_pages:
            self._launch(ops.release, self._view, words, batch)
            self._account.credit(batch.num_pages, None if evicted is None else batch.num_peers)

    @pool_call
    def free_segments(self, tensors: Iterable[torch.Tensor], *, peers_live: bool = False) -> None:
        """Free runs of slots that each begin a page, as a prefix cache holds them, and the peers that they still have.

        Pass `peers_live` if no peer was evicted. The peers then count at once.
        """
        self._free_runs(ops.free_segments, tensors, peers_live)

    @pool_call
    def free(self, slots: torch.Tensor) -> None:
        """Free each page that `slots` touch. Any order, repeats, -1 and page 0 are fine."""
        self._free_slots(ops.free, slots)

    @pool_call
    def sort_free(self) -> None:
        """Sort the free pages of an ordered pool now, and not when the sorted ones run out."""
        if not isinstance(self._account, OrderedAccount):
            raise ValueError("sort_free needs a PagePool or WindowPool that was built with ordered=True")
        self._account.sort()

    def _plan(self, table: torch.Tensor, part: Part) -> tuple[Any, ...]:
        return plan(self.link, self._page_size, self._windowed, table, self._row_ends, part)

    def _claims_for(self, table: Table, rows_device: torch.Tensor | None) -> int:
        """The host has checked its own rows for repeats. A kernel must check those on the device."""
        return 0 if rows_device is None else self._core.row_claims(table.num_rows)

    def _extend(
        self,
        table: torch.Tensor,
        columns: Sequence[HostInts | None],
        rows_device: torch.Tensor | None = None,
        *other_copies: torch.Tensor | None,
        prefixes: Prefixes = NO_PREFIXES,
    ) -> torch.Tensor | None:
        words, batch = self._plan(table, (EXTEND, *columns, rows_device, *other_copies))
        return self._take(ops.extend, (prefixes, words), batch, self._claims_for(words, rows_device))

    def _take(self, op: Operation, args: tuple[Any, ...], batch: Batch, claims: int = 0) -> torch.Tensor | None:
        """`args` are those that come before the batch."""
        if not self._account.prepare(batch.num_pages, batch.num_peers):
            self._core.row_ends.forget()
            return None
        out = self._empty(batch.num_tokens)
        if batch.num_tokens:
            self._launch(op, self._view, *args, batch, out.data_ptr(), claims=claims)
            self._account.debit(batch.num_pages, batch.num_peers)
        return out

    def _evict(self, table: torch.Tensor, *columns: Any) -> None:
        words, batch = plan(self.link, self._page_size, self._windowed, table, None, (EVICT, *columns))
        if batch.num_pages:
            self._launch(ops.evict, self._view, words, batch)
            self._account.credit(0, batch.num_pages)

    def _free_runs(self, op: Operation, tensors: Iterable[torch.Tensor], counts_peers: bool = True) -> None:
        """`op` is `free_segments` or `evict_segments`."""
        if isinstance(tensors, torch.Tensor):
            raise TypeError(f"{op.name} takes a list of tensors; wrap a single run as [run]")
        segments, _kept = plan_segments(self.link, self._page_size, tensors)
        if count := segments.num_pages:
            if self._row_ends:
                self._row_ends.forget()
            self._launch(op, self._view, segments)
            self._account.credit(count if op is ops.free_segments else 0, count if counts_peers else None)

    def _free_slots(self, op: Operation, slots: torch.Tensor) -> None:
        """`op` is `free` or `free_window`. Only the device can count what it gives back."""
        index, count, _kept = vector(self.link, "slots", slots)
        if count:
            if op is ops.free:
                self._core.row_ends.forget()
            self._account.credit(None if op is ops.free else 0, None)
            self._launch(op, self._view, index, count)

    def _remap(self, slots: torch.Tensor, window_slots: torch.Tensor) -> None:
        index, count, _kept = vector(self.link, "slots", slots)
        window_index, window_count, _also_kept = vector(self.link, "window_slots", window_slots)
        if count != window_count:
            raise ValueError(f"window_slots has {window_count} entries, but slots has {count}")
        if count:
            self._core.sides_apart = True
            self._launch(ops.remap, self._view, index, window_index, count)

    def _step(
        self,
        table: torch.Tensor,
        release: Part | None,
        evict: Part | None,
        decode: Part,
        lengths: Lengths = NO_LENGTHS,
        claims: int = 0,
        counts_peers: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Release, evict and decode. Gives the new slots, and their window slots or else the same slots again."""
        account, view, windowed = self._account, self._view, self._windowed
        words, released, evicted, decoded = plan(
            self.link, self._page_size, windowed, table, self._row_ends, release, evict, decode
        )
        num_pages, freed_pages, freed_peers = decoded.num_pages, released.num_pages, evicted.num_pages
        num_freed = freed_pages + freed_peers
        if counts_peers:
            freed_peers += released.num_peers
        # Launch the decode separately if it may need the whole GPU, or if the host cannot prove that it fits.
        fused = num_pages * self._rings.block_bytes <= _MOST_ZEROED_IN_A_STEP and account.covers(
            num_pages, num_pages, freed_pages, freed_peers
        )
        num_rows = decoded.num_rows if fused else 0
        out = self._empty(num_rows)
        peers = self._empty(num_rows) if windowed else out
        sized_as = ops.release if num_freed > MOST_FREED_IN_A_STEP else ops.step
        frees_first = num_freed and self._launcher.spreads(sized_as, num_freed)
        if frees_first:
            for op, batch in (ops.release, released), (ops.evict, evicted):
                if batch.num_pages:
                    self._launch(op, view, words, batch)
            released = evicted = NO_BATCH
        if num_rows or lengths.num_rows or (num_freed and not frees_first):
            stamp = self._ledger.stamp  # A fault names its part.
            self._launch(
                ops.step, view, stamp | ops.evict.code, stamp | ops.decode.code, lengths, words, released, evicted,
                decoded if fused else NO_BATCH, out.data_ptr(), peers.data_ptr(), named=ops.release, claims=claims,
            )  # fmt: skip
        if num_freed:
            account.credit(freed_pages, freed_peers)
            if freed_pages and not counts_peers:
                account.credit(0, None)
        if not fused:
            slots = self._take(ops.decode, (words,), decoded, claims)
            return None if slots is None else (slots, self._peers_of(slots))
        if num_rows:
            account.debit(num_pages, num_pages)
        return out, peers

    def _peers_of(self, slots: torch.Tensor) -> torch.Tensor:
        mapping = self._rings.mapping
        if mapping is None or not self._windowed:
            return slots
        index, count, flat = vector(self.link, "slots", slots)
        out = self._empty(count)
        if count:
            args = mapping.data_ptr(), mapping.numel() - 1, index, count, out.data_ptr()
            self._launcher.launch(ops.translate, self._view.weights, args)
        return out if flat is slots else out.view(slots.shape)


def part_of(verb: int, columns: Sequence[HostInts] | None, *, takes_evicted: bool = False) -> Part | None:
    """Check the `release` or `evict` that a caller gives to `step`."""
    if columns is None:
        return None
    if not isinstance(columns, tuple | list) or len(columns) not in (3, 3 + takes_evicted):
        name, fourth = "evict" if verb == EVICT else "release", ", and perhaps evicted" if takes_evicted else ""
        raise TypeError(f"{name} must be (rows, starts, ends{fourth})")
    return verb, *columns
