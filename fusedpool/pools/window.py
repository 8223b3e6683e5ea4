"""Full-attention pages, each with a sliding-window peer that can be given up early."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from fusedpool.kernels import ops
from fusedpool.kernels.layout import Kind
from fusedpool.pools.audit import audit_mapping
from fusedpool.pools.base import Core, DeviceChoice, pool_call
from fusedpool.pools.kv import PAGE_OPERATIONS, check_pages, part_of
from fusedpool.pools.pages import PagePool
from fusedpool.pools.staged_pages import StagingPool
from fusedpool.profiles import ranges
from fusedpool.runtime._native import DECODE, EVICT, RELEASE, vector
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import HostInts, check_count

WINDOW_OPERATIONS = (*PAGE_OPERATIONS, "evict", "evict_segments", "free_window", "remap", "translate")


class _OneSide(PagePool):
    def _launch(self, *args: Any, **kwargs: Any) -> None:
        self._core.sides_apart = True
        super()._launch(*args, **kwargs)


class WindowPool(StagingPool):
    """The calls of `PagePool` on both sides at once. Slots are full slots; `translate` gives their window slots.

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
        ordered: bool = False,
    ) -> None:
        page_size = check_count("page_size", page_size, 1)
        capacities = {
            "full": check_pages("full_pages", full_pages, page_size),
            "window": check_pages("window_pages", window_pages, page_size),
        }
        mapped_slots = (capacities["full"] + 1) * page_size
        core = Core(capacities, WINDOW_OPERATIONS, device, backend, mapped_slots=mapped_slots, ordered=ordered)
        self._attach(core, page_size)

    @classmethod
    def _over(cls, core: Core, page_size: int) -> Self:
        """The KV pages of a larger pool."""
        pool = cls.__new__(cls)
        pool._attach(core, page_size)
        return pool

    def _attach(self, core: Core, page_size: int) -> None:
        state = core.state
        full, window = state.rings[0], state.rings[-1]
        super().__init__(core, state.view(page_size, full, Kind.FULL, window, mapped=True))
        assert state.mapping is not None
        self._mapping = state.mapping
        self._full = _OneSide._over(core, state.view(page_size, full, Kind.FULL, mapped=True))
        self._window = _OneSide._over(core, state.view(page_size, window, Kind.WINDOW))
        self.sides = self._full, self._window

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

    @pool_call
    def resize(self, full_pages: int, window_pages: int) -> None:
        """`clear()`, and use only the first so many pages from now on: at most as many as the pool was built with."""
        self._reset(window_pages=(self._window._ring, window_pages), full_pages=(0, full_pages))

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
        columns = rows, old_lens, new_lens, window_starts
        return self._extend(table, columns, rows_device, old_lens_device, new_lens_device, window_starts_device)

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
        columns = old_lens, new_lens, window_starts
        return self._append(columns, last_slots, old_lens_device, new_lens_device, window_starts_device)

    @pool_call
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
        frees = part_of(RELEASE, release, takes_evicted=True), part_of(EVICT, evict)
        evicted = release[-1] if release and len(release) == 4 else None
        return self._step(table, *frees, (DECODE, rows, new_lens), counts_peers=evicted is not None)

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

        `evicted` gives each row's eviction point, so that its peers count at once and not two ticks later.
        """
        copies = rows_device, starts_device, ends_device
        self._release(table, rows, starts, ends, evicted, *copies, counts_peers=evicted is not None)

    @pool_call
    def free_segments(self, tensors: Iterable[torch.Tensor], *, peers_live: bool = False) -> None:
        """Free runs of slots that each begin a page, and the window peers that they still have.

        Pass `peers_live` if no peer was evicted. The peers then count at once.
        """
        self._free_runs(ops.free_segments, tensors, peers_live)

    @pool_call
    def evict(
        self,
        table: torch.Tensor,
        rows: HostInts | None,
        starts: HostInts,
        ends: HostInts,
        *,
        rows_device: torch.Tensor | None = None,
        starts_device: torch.Tensor | None = None,
        ends_device: torch.Tensor | None = None,
    ) -> None:
        """Free the window peers of pages `floor(start / P)` up to `floor(end / P)` of each row."""
        self._evict(table, rows, starts, ends, rows_device, starts_device, ends_device)

    @pool_call
    def evict_segments(self, tensors: Iterable[torch.Tensor]) -> None:
        """Free the window peers of runs of slots that each begin a page. They count at once."""
        self._free_runs(ops.evict_segments, tensors)

    @pool_call
    def free_window(self, slots: torch.Tensor) -> None:
        """Free the window peer of each page that `slots` touch, where it still has one."""
        self._free_slots(ops.free_window, slots)

    @pool_call
    def remap(self, slots: torch.Tensor, window_slots: torch.Tensor) -> None:
        """Point each page that `slots` touch at the page of the matching window slot, or at nothing for a 0.

        No other page may map to that window page; only `audit()` can tell if one does.
        A former peer stays held: free it first with `free_window`, or afterwards through `window`.
        """
        index, count, _kept = vector(self.link, "slots", slots)
        window_index, window_count, _also_kept = vector(self.link, "window_slots", window_slots)
        if count != window_count:
            raise ValueError(f"window_slots has {window_count} entries, but slots has {count}")
        if count:
            self._core.sides_apart = True
            self._launch(ops.remap, self._view, index, window_index, count)

    def translate(self, slots: torch.Tensor) -> torch.Tensor:
        """The window slots of `slots`, in the same shape: 0 where evicted, -1 for -1. Orders no streams."""
        self.apply_staged()
        return ranges.within("translate", slots, self._peers_of, slots)

    def _audit(self) -> None:
        audit_mapping(self._rings, self._view, allow_unmapped=self._core.sides_apart)

    def _peers_of(self, slots: torch.Tensor) -> torch.Tensor:
        index, count, flat = vector(self.link, "slots", slots)
        out = self._empty(count)
        if count:
            args = self._mapping.data_ptr(), self._mapping.numel() - 1, index, count, out.data_ptr()
            self._launcher.launch(ops.translate, self._view.weights, args)
        return out if flat is slots else out.view(slots.shape)
