"""fusedpool's own pools, as the counts that admission reads."""

from collections.abc import Mapping

from fusedpool.admission.counts import PoolShape
from fusedpool.pools.pages import PagePool
from fusedpool.pools.state import StatePool
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool


class PoolCounts:
    """Kinds that share their memory are one pool, "unified", in which a state slot takes a page's block."""

    def __init__(self, pool: PagePool | WindowPool | UnifiedPool, states: StatePool | None, *, rings: bool) -> None:
        if isinstance(pool, UnifiedPool):
            if states is not None and states is not pool.states:
                raise ValueError("a UnifiedPool has its own state slots; leave `states` out")
            states = pool.states
            pool = pool.pages
        if not isinstance(states, StatePool | None):
            raise TypeError(f"states must be a StatePool, not {type(states).__name__}")
        self.states, self.page_size = states, pool.page_size
        self.slots_per_request = 0 if states is None else states.slots_per_request
        full = pool.full if isinstance(pool, WindowPool) else pool
        window = pool.window if isinstance(pool, WindowPool) and not rings else None
        # Asked of the parts, so that a unified pool that is passed piecemeal is still judged jointly.
        states_share = states is not None and states.shares_memory_with(pool)
        window_shares = window is not None and window.shares_memory_with(full)

        name = "unified" if window_shares or states_share else "full"
        slot_tokens = self.page_size if states_share else 0
        pools = {name: PoolShape(full.num_pages * self.page_size, full=1, window=int(window_shares), slot=slot_tokens)}
        self._parts: dict[str, PagePool | StatePool] = {name: full}
        if window is not None and not window_shares:
            pools["window"], self._parts["window"] = PoolShape(window.num_pages * self.page_size, window=1), window
        if states is not None and not states_share:
            pools["state"], self._parts["state"] = PoolShape(states.num_slots, slot=1), states
        self.pools: Mapping[str, PoolShape] = pools

    def spare(self, pool: str, wanted: int) -> int:
        part = self._parts[pool]
        part.fits(wanted)  # If the host's count falls short, this adds the frees that only the device knows of.
        return part.available()
