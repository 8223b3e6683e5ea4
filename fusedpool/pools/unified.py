"""Full pages, window pages and state slots cut from one byte buffer."""

from collections.abc import Mapping

import torch

from fusedpool.kernels.layout import Kind, cdiv
from fusedpool.pools import blocks
from fusedpool.pools.base import Core, DeviceChoice, Pool, pool_call
from fusedpool.pools.blocks import KVLayout, Record, StateLayout
from fusedpool.pools.entries import STATE_OPERATIONS
from fusedpool.pools.kv import PAGE_OPERATIONS, WINDOW_OPERATIONS, check_pages
from fusedpool.pools.pages import PagePool
from fusedpool.pools.selfcheck import check_backend
from fusedpool.pools.state import Policy, StatePool, check_requests
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import check_count


class UnifiedPool(Pool):
    """Up to `num_bytes` of equal blocks in one ring. A block is a full page, a window page or a state slot.

    `pages` and `states` have the calls of the static pools. What one frees serves the other at once. A block is zeroed
    by the launch that takes it; with `zero_blocks=False`, only if it changes kind. Unless given, `page_size` is the
    multiple of `page_multiple` that wastes least.
    """

    def __init__(
        self,
        num_bytes: int,
        *,
        full: KVLayout,
        state: StateLayout,
        window: KVLayout | None = None,
        max_requests: int,
        policy: Policy,
        page_size: int | None = None,
        page_multiple: int = 1,
        zero_blocks: bool = True,
        device: DeviceChoice = "cpu",
        backend: BackendChoice = "auto",
    ) -> None:
        max_requests = check_requests(max_requests, policy)
        layouts = {"full": full} if window is None else {"full": full, "window": window}
        if not all(isinstance(layout, KVLayout) for layout in layouts.values()) or not isinstance(state, StateLayout):
            raise TypeError("full and window must be KVLayouts, and state a StateLayout")
        sides, state_record = [Record.of(layout) for layout in layouts.values()], Record.of(state)
        if page_size is None:
            page_size = blocks.best_page_size(sides, state_record, check_count("page_multiple", page_multiple, 1))
        page_size = check_count("page_size", page_size, 1)
        stride = blocks.token_stride(sides, state_record, page_size)
        block_bytes = stride * page_size
        num_blocks = check_count("num_bytes", num_bytes) // block_bytes - 1
        if num_blocks < 1:
            raise ValueError(f"num_bytes is {num_bytes}, but one block and the padding block take {2 * block_bytes}")

        core = Core(
            {"unified": check_pages("the number of blocks", num_blocks, page_size)},
            {*(PAGE_OPERATIONS if window is None else WINDOW_OPERATIONS), *STATE_OPERATIONS},
            device,
            backend,
            check_backend,
            mapped_slots=0 if window is None else (num_blocks + 1) * page_size,
            block_bytes=block_bytes,
        )
        super().__init__(core)
        core.state.clears_all = bool(zero_blocks)
        self._pages: PagePool | WindowPool
        if window is None:
            self._pages = PagePool._over(core, core.state.view(page_size, core.state.rings[0], Kind.FULL))
        else:
            self._pages = WindowPool._over(core, page_size)
        self._states = StatePool._over(core, max_requests, policy)
        self._waste = dict(zip([*layouts, "state"], blocks.waste(sides, state_record, page_size), strict=True))
        memory = core.state.memory
        assert memory is not None
        self._memory = memory
        with torch.inference_mode(False):
            self._kv = [{name: side.view(memory, stride, name) for name in side.parts} for side in sides]
            self._parts = {name: state_record.view(memory, block_bytes, name) for name in state_record.parts}

    @property
    def pages(self) -> PagePool | WindowPool:
        return self._pages

    @property
    def states(self) -> StatePool:
        return self._states

    @property
    def page_size(self) -> int:
        return self._pages.page_size

    @property
    def num_blocks(self) -> int:
        """Not counting block 0, which pads."""
        return self._states.num_slots

    @property
    def block_bytes(self) -> int:
        return self._core.state.block_bytes

    @property
    def waste(self) -> Mapping[str, float]:
        """The share of a block that each kind leaves unused."""
        return dict(self._waste)

    @property
    def buffer(self) -> torch.Tensor:
        """All the bytes, the padding block first."""
        return self._memory

    def available(self) -> int:
        """A lower bound on the tokens that fit, were all free blocks to become pages."""
        return self._pages.available()

    @pool_call
    def fits(self, n: int, *, window_tokens: int | None = None, state_slots: int = 0) -> bool:
        """Whether `n` tokens and the rest fit together. With a window side, `window_tokens` is `n` unless given."""
        windowed = len(self._kv) > 1
        num_tokens = check_count("n", n)
        if window_tokens is None:
            window_tokens = num_tokens if windowed else 0
        window_tokens = check_count("window_tokens", window_tokens)
        if window_tokens and not windowed:
            raise ValueError("this pool has no window side")
        num_pages = cdiv(num_tokens, self.page_size) + cdiv(window_tokens, self.page_size)
        return self._ledger.fits(0, num_pages + check_count("state_slots", state_slots))

    def keys(self, layer: int, *, window: bool = False) -> torch.Tensor:
        """[slots, heads, head_dim], a view of the buffer. Each side counts its own layers from 0."""
        return self._layer("keys", layer, window)

    def values(self, layer: int, *, window: bool = False) -> torch.Tensor:
        """Like `keys`."""
        return self._layer("values", layer, window)

    def state(self, name: str) -> torch.Tensor:
        """[layers, slots, *shape] of one part of the state, a view of the buffer."""
        if name not in self._parts:
            raise ValueError(f"the state has no part {name!r}, only {', '.join(map(repr, self._parts))}")
        return self._parts[name]

    def _layer(self, name: str, layer: int, window: bool) -> torch.Tensor:
        if window and len(self._kv) == 1:
            raise ValueError("this pool has no window side")
        layers = self._kv[bool(window)][name]
        return layers[check_count("layer", layer, 0, len(layers) - 1)]
