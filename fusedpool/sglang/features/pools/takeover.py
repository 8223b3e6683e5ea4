"""Replaces SGLang's allocators in two steps: all that can fail, and then a switch that cannot."""

import os
from typing import Any

from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from fusedpool.pools.base import Pool
from fusedpool.pools.entries import STATE_OPERATIONS
from fusedpool.pools.kv import PAGE_OPERATIONS, WINDOW_OPERATIONS
from fusedpool.pools.pages import PagePool
from fusedpool.pools.selfcheck import check_backend
from fusedpool.pools.window import WindowPool
from fusedpool.sglang.allocators.mamba.slots import MambaPool
from fusedpool.sglang.allocators.mamba.storage import StateAdapter
from fusedpool.sglang.allocators.pages import Adapter, PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.unpaired import UnpairedAdapter, unpaired_adapter
from fusedpool.sglang.allocators.watch import TableWatch
from fusedpool.sglang.features import Uncovered
from fusedpool.sglang.protocols import Allocator, RequestTable
from fusedpool.sglang.startup.status import BACKEND


def operations_of(allocator: Allocator) -> set[str]:
    """The kernels of the pools that would take this allocator's place. A server compiles and checks no others."""
    operations = set(WINDOW_OPERATIONS if _adapter_for(allocator) is WindowAdapter else PAGE_OPERATIONS)
    if allocator.need_sort:
        operations.add("sort_free")
    if allocator.state_slots is not None:
        operations.update(STATE_OPERATIONS)
    return operations


def checked_backend(requests: RequestTable, operations: set[str]) -> str:
    """The back end that is asked for, once its kernels for these operations have equalled the reference."""
    backend = os.environ.get(BACKEND) or "auto"
    if difference := check_backend(requests.req_to_token.device, backend, only=operations):
        raise Uncovered(f"a kernel failed its check: {difference}")
    return backend


def describe_kernels(pool: Pool) -> str:
    stats = pool.stats()
    return f"{stats.backend} back end on {stats.device}; tuning {stats.tuning}"


def _adapter_for(allocator: Allocator) -> type[Adapter]:
    if allocator.has_window_pool:
        return unpaired_adapter(allocator) or WindowAdapter
    return TokenAdapter if isinstance(allocator, TokenToKVPoolAllocator) else PagedAdapter


class Takeover:
    """Building one makes the pools and compiles their kernels. Nothing of SGLang's changes until `commit`."""

    def __init__(self, allocator: Allocator, requests: RequestTable, backend: str = "auto") -> None:
        self._allocator, self._requests = allocator, requests
        adapter, page_size = _adapter_for(allocator), allocator.page_size
        where: dict[str, Any] = {"device": requests.req_to_token.device, "backend": backend}
        kv = {**where, "ordered": allocator.need_sort}  # as a prefill or decode worker asks
        self._kv: PagePool | WindowPool
        if adapter is WindowAdapter:
            self._kv = WindowPool(allocator.size_full // page_size, allocator.size_swa // page_size, page_size, **kv)
        else:
            pool_type = adapter.pool_type if issubclass(adapter, UnpairedAdapter) else PagePool
            self._kv = pool_type(allocator.size_full // page_size, page_size, **kv)
        self._kv.serve(requests.req_to_token)
        self._states = None
        if (slots := allocator.state_slots) is not None:
            self._states = MambaPool(slots.size, requests.req_index_to_mamba_index_mapping, **where)

    def commit(self) -> None:
        allocator, requests = self._allocator, self._requests
        requests.fusedpool_watch = watch = TableWatch(self._kv, requests)
        _adapter_for(allocator).adopt(allocator, watch)
        if self._states is not None:
            StateAdapter.adopt(allocator.state, self._states, requests)
        allocator._static_kv_storage = kv_storage_of(requests, allocator)  # The adapter makes it a batching one.

    def describe(self) -> str:
        pools = " and ".join(f"{ring.capacity} {ring.name}" for ring in self._kv.stats().rings)
        states = "" if self._states is None else f", {self._states.num_slots} state slots"
        return f"{pools} pages of {self._kv.page_size}{states}; {describe_kernels(self._kv)}"
