"""Full-attention pages, each with a sliding-window peer that can be given up early."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from fusedpool.kernels import ops
from fusedpool.kernels.layout import Kind
from fusedpool.pools.audit import audit_mapping
from fusedpool.pools.base import Core, DeviceChoice, pool_call
from fusedpool.pools.kv import WINDOW_OPERATIONS, check_pages, part_of
from fusedpool.pools.pages import PagePool
from fusedpool.pools.selfcheck import check_backend
from fusedpool.pools.staged_pages import StagingPool
from fusedpool.profiles import ranges
from fusedpool.runtime._native import DECODE, EVICT, RELEASE
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import HostInts, check_count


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
        core = Core(
            capacities, WINDOW_OPERATIONS, device, backend, check_backend, mapped_slots=mapped_slots, ordered=ordered
        )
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
        self._remap(slots, window_slots)

    def translate(self, slots: torch.Tensor) -> torch.Tensor:
        """The window slots of `slots`, in the same shape: 0 where evicted, -1 for -1. Orders no streams."""
        self.apply_staged()
        return ranges.within("translate", slots, self._peers_of, slots)

    def _audit(self) -> None:
        audit_mapping(self._rings, self._view, allow_unmapped=self._core.sides_apart)
