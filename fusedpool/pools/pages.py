"""KV pages of one kind."""

from collections.abc import Sequence

import torch
from typing_extensions import Self

from fusedpool.kernels.layout import Kind
from fusedpool.pools.base import Core, DeviceChoice, pool_call
from fusedpool.pools.kv import PAGE_OPERATIONS, check_pages, part_of
from fusedpool.pools.rings import View
from fusedpool.pools.selfcheck import check_backend
from fusedpool.pools.staged_pages import StagingPool
from fusedpool.runtime._native import DECODE, RELEASE
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import HostInts, check_count


class PagePool(StagingPool):
    """`num_pages` pages of `page_size` slots. Page ids run from 1, and a slot is `page * page_size + offset`.

    An `ordered` pool hands out pages by ascending id, not oldest first.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int = 16,
        *,
        device: DeviceChoice = "cpu",
        backend: BackendChoice = "auto",
        ordered: bool = False,
    ) -> None:
        page_size = check_count("page_size", page_size, 1)
        capacities = {"full": check_pages("num_pages", num_pages, page_size)}
        core = Core(capacities, PAGE_OPERATIONS, device, backend, check_backend, ordered=ordered)
        super().__init__(core, core.state.view(page_size, core.state.rings[0], Kind.FULL))

    @classmethod
    def _over(cls, core: Core, view: View) -> Self:
        """One side of a larger pool."""
        pool = cls.__new__(cls)
        StagingPool.__init__(pool, core, view)
        return pool

    @property
    def num_pages(self) -> int:
        return self._view.pages.capacity

    @pool_call
    def resize(self, num_pages: int) -> None:
        """`clear()`, and use only the first `num_pages` from now on: at most as many as the pool was built with."""
        self._reset(num_pages=(self._ring, num_pages))

    @pool_call
    def step(
        self, table: torch.Tensor, rows: HostInts, new_lens: HostInts, *, release: Sequence[HostInts] | None = None
    ) -> torch.Tensor | None:
        """`release(table, *release)` and then `decode`, in one upload and launch. It releases even on None."""
        outs = self._step(table, part_of(RELEASE, release), None, (DECODE, rows, new_lens))
        return None if outs is None else outs[0]

    @pool_call
    def free_pages(self) -> torch.Tensor:
        """The free page ids, in ring order. Waits for the device, and credits nothing."""
        return self._free_ids(self._view)
