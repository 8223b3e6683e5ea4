"""What is covered of unified memory, and its takeover in two steps: all that can fail, and a switch that cannot."""

from typing import Any

from sglang.srt.mem_cache.kv.alloc.band import FloatBand

from fusedpool.runtime.backends import BackendChoice
from fusedpool.sglang.allocators.unified.bands import EndBand, MiddleBand
from fusedpool.sglang.allocators.unified.chain import ChainAdapter
from fusedpool.sglang.allocators.unified.pool import ChainPool
from fusedpool.sglang.allocators.unified.storage import ChainStorage, WatchedTable
from fusedpool.sglang.allocators.watch import TableWatch
from fusedpool.sglang.features import Uncovered
from fusedpool.sglang.features.pools.coverage import check_classes
from fusedpool.sglang.protocols import RequestTable

_COVERED_CLASSES = {"ChainAllocator", "KVStorage", "RequestTable", "Band", "FloatBand"}


def check_chain(chain: Any, requests: RequestTable) -> None:
    check_classes((chain,), _COVERED_CLASSES)
    check_classes((chain.storage, requests, *chain.members), _COVERED_CLASSES)
    if chain.request_allocators:
        raise Uncovered("unified memory with speculative decoding is not covered")
    if any(band._zero_pages_on_alloc and band.entry_bytes_per_page % 8 for band in chain.members):
        raise Uncovered("a page of unified memory is not a whole number of 8-byte words")


class ChainTakeover:
    """Building one compiles the kernels. Nothing of SGLang's changes until `commit`."""

    def __init__(self, chain: Any, requests: RequestTable, backend: BackendChoice = "auto") -> None:
        self._chain, self._requests = chain, requests
        self._pool = pool = ChainPool(chain, requests.req_to_token, backend)
        self._tables = [
            pool.band(
                band.ids.virtual_to_physical[:-1],  # Each table ends in a sentinel.
                band.ids.physical_to_virtual[:-1],
                band.page_size,
                band.entry_bytes_per_page * band._zero_pages_on_alloc,
            )
            for band in chain.members
        ]
        states = None if chain.state is None else chain.state.pool
        all_zeros = states is not None and not any(part.reset_value for part in states.extra_parts)
        self._clear_states = pool.zeroer(chain.state.pool._entry_words) if all_zeros else None

    def commit(self) -> None:
        chain, requests = self._chain, self._requests
        chain.pool = self._pool
        chain.watch = requests.watch = TableWatch(self._pool, requests)
        for band, tables in zip(chain.members, self._tables, strict=True):
            band.tables, band.__class__ = tables, MiddleBand if isinstance(band, FloatBand) else EndBand
            band.adopt_lists()
        chain.token_bands = (chain.full_attn_allocator, *chain.window_allocators.values())
        chain.__class__, chain.storage.__class__, requests.__class__ = ChainAdapter, ChainStorage, WatchedTable
        if chain.state is not None:
            chain.state.slots._take = chain.alloc_state_slots  # It was bound to the stock method.
            chain.state.slots.pool = chain.pool
        if self._clear_states is not None:
            chain.state.pool.clear_slots = self._clear_states

    def describe(self) -> str:
        chain, stats = self._chain, self._pool.stats()
        bands = ", ".join(band.sub_pool_name for band in chain.members)
        return (
            f"unified memory of {chain.arena.total_bytes} bytes ({bands}), pages of {chain.page_size}; "
            f"{stats.backend} back end on {stats.device}; tuning {stats.tuning}"
        )
