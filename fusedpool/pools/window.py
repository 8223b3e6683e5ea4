"""Full-attention pages, each with a sliding-window peer that can be given up early."""

from collections.abc import Iterable, Sequence
from typing import Self

import torch

from fusedpool.kernels.arguments import EVICT, Copies, HostInts, check_count, check_index, plan_batch
from fusedpool.kernels.backends import BackendChoice
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.state import Side
from fusedpool.pools.audit import audit_mapping
from fusedpool.pools.base import Core, DeviceChoice, verb
from fusedpool.pools.page import PagePool
from fusedpool.pools.paged import PAGE_OPERATIONS, PagedPool, check_pages
from fusedpool.profiles import ranges

WINDOW_OPERATIONS = (*PAGE_OPERATIONS, "evict", "free_window", "remap", "translate")


def _tail_copy(window_starts: HostInts | None, copy: torch.Tensor | None) -> Copies:
    if window_starts is None and copy is not None:
        raise ValueError("window_starts_device needs window_starts, its host copy")
    return () if window_starts is None else (copy,)


class _OneSide(PagePool):
    def _begin(self, operation: str) -> int:
        self._core.sides_apart = True
        return super()._begin(operation)


class WindowPool(PagedPool):
    """The verbs of `PagePool` on both sides at once. Slots are full slots; `translate` gives their window slots.

    `full` and `window` are each side alone, as a `PagePool` in that side's own slots.
    """

    def __init__(
        self,
        full_pages: int,
        window_pages: int,
        page_size: int = 16,
        *,
        device: DeviceChoice = "cpu",
        backend: BackendChoice = "auto",
    ) -> None:
        page_size = check_count("page_size", page_size, 1)
        capacities = {
            "full": check_pages("full_pages", full_pages, page_size),
            "window": check_pages("window_pages", window_pages, page_size),
        }
        core = Core(capacities, WINDOW_OPERATIONS, device, backend, mapped_slots=(capacities["full"] + 1) * page_size)
        self._attach(core, page_size)

    @classmethod
    def _over(cls, core: Core, page_size: int) -> Self:
        """The KV pages of a larger pool."""
        pool = cls.__new__(cls)
        pool._attach(core, page_size)
        return pool

    def _attach(self, core: Core, page_size: int) -> None:
        state = core.state
        full, window = Side(state.rings[0], Kind.FULL), Side(state.rings[-1], Kind.WINDOW)
        view = state.view(page_size, full, window, mapped=True)
        super().__init__(core, view)
        assert state.mapping is not None
        self._mapping = state.mapping
        self._full = _OneSide._over(core, state.view(page_size, full, mapped=True))
        self._window = _OneSide._over(core, state.view(page_size, window))
        core.audits.append(lambda audited: audit_mapping(view, allow_unmapped=audited.sides_apart))

    @property
    def full(self) -> PagePool:
        """The full side alone. Freeing a page here unmaps its peer, which stays held."""
        return self._full

    @property
    def window(self) -> PagePool:
        """The window side alone, for pages that are to be given to `remap` or have been unmapped."""
        return self._window

    @property
    def mapping(self) -> torch.Tensor:
        """What `translate` reads: int64, one entry per full slot, then a -1. Read it, but never write it."""
        return self._mapping

    @verb
    def extend(
        self,
        table: torch.Tensor,
        rows: HostInts,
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
        copies: Copies = (rows_device, old_lens_device, new_lens_device)
        if window_starts is not None or window_starts_device is not None:
            copies += _tail_copy(window_starts, window_starts_device)
        return self._extend(table, rows, old_lens, new_lens, window_starts, copies)

    @verb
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
        copies = (old_lens_device, new_lens_device, *_tail_copy(window_starts, window_starts_device))
        return self._append(last_slots, old_lens, new_lens, window_starts, copies)

    @verb
    def step(
        self,
        table: torch.Tensor,
        rows: HostInts,
        new_lens: HostInts,
        *,
        release: Sequence[HostInts] | None = None,
        evict: Sequence[HostInts] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """`release`, `evict`, `decode` and `translate` in one upload and one launch: the new full and window slots.

        `release` is (rows, starts, ends), and perhaps `evicted`; `evict` is (rows, starts, ends). If the decode does
        not fit, the result is None and the frees are done all the same.
        """
        return self._step(table, rows, new_lens, release, evict)

    @verb
    def release(
        self,
        table: torch.Tensor,
        rows: HostInts,
        starts: HostInts,
        ends: HostInts,
        *,
        evicted: HostInts | None = None,
        rows_device: torch.Tensor | None = None,
        starts_device: torch.Tensor | None = None,
        ends_device: torch.Tensor | None = None,
    ) -> None:
        """Free pages `ceil(start / P)` up to `ceil(end / P)` of each row, and the window peers that they still have.

        `evicted` gives each row's eviction point, so that its peers count at once and not two ticks later.
        """
        self._release(table, rows, starts, ends, evicted, (rows_device, starts_device, ends_device))

    @verb
    def free_segments(self, tensors: Iterable[torch.Tensor], *, peers_live: bool = False) -> None:
        """Free runs of slots that each begin a page, and the window peers that they still have.

        `peers_live` promises that none was evicted, so that the peers count at once.
        """
        self._free_segments(tensors, peers_live=peers_live)

    @verb
    def evict(
        self,
        table: torch.Tensor,
        rows: HostInts,
        starts: HostInts,
        ends: HostInts,
        *,
        rows_device: torch.Tensor | None = None,
        starts_device: torch.Tensor | None = None,
        ends_device: torch.Tensor | None = None,
    ) -> None:
        """Free the window peers of pages `floor(start / P)` up to `floor(end / P)` of each row."""
        copies = (rows_device, starts_device, ends_device)
        batch = plan_batch(EVICT, self._page_size, self._device, table, rows, starts, ends, None, copies)
        if batch.num_pages:
            self._backend.evict(self._view, self._begin("evict"), table, batch, copies)
            self._account.credit(0, batch.num_pages)

    @verb
    def free_window(self, slots: torch.Tensor) -> None:
        """Free the window peer of each page that `slots` touch, where it still has one."""
        slots = check_index("slots", slots, self._device)
        if slots.numel():
            self._account.doubt_peers()
            self._backend.free_window(self._view, self._begin("free_window"), slots)

    @verb
    def remap(self, slots: torch.Tensor, window_slots: torch.Tensor) -> None:
        """Point each page that `slots` touch at the page of the matching window slot, or at nothing for a 0.

        No other page may map to that window page; only `audit()` can tell if one does.
        A former peer stays held: free it first with `free_window`, or afterwards through `window`.
        """
        slots = check_index("slots", slots, self._device)
        window_slots = check_index("window_slots", window_slots, self._device)
        if slots.numel() != window_slots.numel():
            raise ValueError(f"window_slots has {window_slots.numel()} entries, but slots has {slots.numel()}")
        if slots.numel():
            self._core.sides_apart = True
            self._backend.remap(self._view, self._begin("remap"), slots, window_slots)

    def translate(self, slots: torch.Tensor) -> torch.Tensor:
        """The window slots of `slots`, in the same shape: 0 where evicted, -1 for -1. Orders no streams."""
        if ranges.active:
            return ranges.within("translate", slots, self._translate, slots)
        return self._translate(slots)

    def _translate(self, slots: torch.Tensor) -> torch.Tensor:
        flat = check_index("slots", slots, self._device)
        count = flat.numel()
        out = self._empty(count)
        if count:
            self._backend.translate(self._mapping, flat, out)
        return out if flat is slots else out.view(slots.shape)

    def _peers_of(self, slots: torch.Tensor) -> torch.Tensor:
        return self.translate(slots)
