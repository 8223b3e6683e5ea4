"""Builds a replay's pools, static or unified, and the buffers that `--verify` marks."""

from dataclasses import dataclass

import torch

from fusedpool import KVLayout, PagePool, StateLayout, StatePool, UnifiedPool, WindowPool
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.trace import ReplayError
from fusedpool.runtime.device import resolve_device

# The least that a token can take: one int64 each of K and V, aligned to 16 bytes.
_TOKEN = KVLayout(layers=1, heads=1, head_dim=1, dtype=torch.int64)
_TOKEN_WORDS = 4


@dataclass(frozen=True)
class Pools:
    pages: PagePool | WindowPool
    states: StatePool | None = None
    unified: UnifiedPool | None = None  # which the other two are then parts of

    @property
    def sides(self) -> list[PagePool]:
        return [self.pages.full, self.pages.window] if isinstance(self.pages, WindowPool) else [self.pages]

    @property
    def wholes(self) -> list[PagePool | WindowPool | StatePool]:
        """One handle on each pool that has a ledger of its own."""
        return [self.pages] if self.unified or not self.states else [self.pages, self.states]

    @property
    def rings(self) -> list[PagePool | StatePool]:
        """One handle on each ring, in the order of `Sizes.capacities`."""
        return [self.sides[0]] if self.unified else [*self.sides, *filter(None, [self.states])]

    def token_buffers(self) -> list[torch.Tensor]:
        """Per side, one int64 for each slot. In a unified pool these are the keys, so kinds that overlap show."""
        if self.unified:
            return [self.unified.keys(0, window=bool(side))[:, 0, 0] for side in range(len(self.sides))]
        return [self._zeros((side.num_pages + 1) * side.page_size) for side in self.sides]

    def state_buffer(self) -> torch.Tensor:
        """A row of int64 for each state slot."""
        if self.unified:
            return self.unified.state("marker")[0]
        return self._zeros(self.states.num_slots + 1 if self.states else 0, 1)

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.pages.device)


def build_pools(config: Config, sizes: Sizes) -> Pools:
    try:
        device = resolve_device(config.device)
    except ValueError as error:
        raise ReplayError(f"--device: {error}") from None
    page, backend = sizes.page_size, config.backend
    counts = {name: tokens // page for name, tokens in sizes.capacities.items()}
    if config.unified:
        # A slot takes one page's block here, and `Memory` charges the rest. Otherwise pages would have to be as large
        # as a state, which SGLang's are not.
        unified = UnifiedPool(
            (counts["unified"] + 1) * page * _TOKEN_WORDS * 8,  # Block 0 is padding.
            full=_TOKEN,
            window=_TOKEN if config.windowed else None,
            state=StateLayout(layers=1, parts={"marker": ((page * _TOKEN_WORDS,), torch.int64)}),
            max_requests=sizes.max_running,
            policy=config.policy,
            page_size=page,
            device=device,
            backend=backend,
        )
        return Pools(unified.pages, unified.states, unified)
    states = None
    if config.stateful:
        slots = sizes.capacities["state"]
        states = StatePool(slots, sizes.max_running, policy=config.policy, device=device, backend=backend)
    if config.windowed:
        return Pools(WindowPool(counts["full"], counts["window"], page, device=device, backend=backend), states)
    return Pools(PagePool(counts["full"], page, device=device, backend=backend), states)
