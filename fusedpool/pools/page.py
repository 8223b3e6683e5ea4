"""KV pages of one kind."""

from collections.abc import Sequence
from typing import Self

import torch

from fusedpool.kernels.arguments import HostInts, check_count
from fusedpool.kernels.backends import BackendChoice
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.state import Side, View
from fusedpool.pools.base import Core, DeviceChoice, verb
from fusedpool.pools.paged import PAGE_OPERATIONS, PagedPool, check_pages


class PagePool(PagedPool):
    """`num_pages` pages of `page_size` slots. Page ids run from 1, and a slot is `page * page_size + offset`.

    Keywords that end in `_device` take device copies of the host sequences; with all of them, nothing is uploaded.
    """

    def __init__(
        self, num_pages: int, page_size: int = 16, *, device: DeviceChoice = "cpu", backend: BackendChoice = "auto"
    ) -> None:
        page_size = check_count("page_size", page_size, 1)
        core = Core({"full": check_pages("num_pages", num_pages, page_size)}, PAGE_OPERATIONS, device, backend)
        super().__init__(core, core.state.view(page_size, Side(core.state.rings[0], Kind.FULL)))

    @classmethod
    def _over(cls, core: Core, view: View) -> Self:
        """One side of a larger pool."""
        pool = cls.__new__(cls)
        PagedPool.__init__(pool, core, view)
        return pool

    @property
    def num_pages(self) -> int:
        return self._view.main.ring.capacity

    @verb
    def extend(
        self,
        table: torch.Tensor,
        rows: HostInts,
        old_lens: HostInts,
        new_lens: HostInts,
        *,
        rows_device: torch.Tensor | None = None,
        old_lens_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Grow each row, filling its partial page first, and write the table. The new slots row by row, or None."""
        return self._extend(table, rows, old_lens, new_lens, None, (rows_device, old_lens_device, new_lens_device))

    @verb
    def append(
        self,
        last_slots: torch.Tensor,
        old_lens: HostInts,
        new_lens: HostInts,
        *,
        old_lens_device: torch.Tensor | None = None,
        new_lens_device: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """`extend` with no table. A row's last slot is read only where its old length ends inside a page."""
        return self._append(last_slots, old_lens, new_lens, None, (old_lens_device, new_lens_device))

    @verb
    def step(
        self, table: torch.Tensor, rows: HostInts, new_lens: HostInts, *, release: Sequence[HostInts] | None = None
    ) -> torch.Tensor | None:
        """`release(table, *release)` and then `decode`, in one upload and launch. It releases even on None."""
        outs = self._step(table, rows, new_lens, release, None)
        return None if outs is None else outs[0]

    @verb
    def free_pages(self) -> torch.Tensor:
        """The free page ids, in the order that they will be handed out. Waits for the device, and credits nothing."""
        core, ring = self._core, self._view.main.ring
        core.device.order()
        head, tail = core.fetch(core.state.control[2 * ring.number : 2 * ring.number + 2]).tolist()
        return ring.ids.roll(-(head % ring.capacity))[: tail - head].long()

    @verb
    def release(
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
        """Free pages `ceil(start / P)` up to `ceil(end / P)` of each row: a finish, a retraction or a rollback."""
        self._release(table, rows, starts, ends, None, (rows_device, starts_device, ends_device))
