"""What every pool has: device state, a back end and a ledger, and the verbs that keep them in step."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from fusedpool.kernels._guard import Guarded, as_method
from fusedpool.kernels.backends import BackendChoice, open_backend
from fusedpool.kernels.device import Device, Read, open_device
from fusedpool.kernels.interrupts import uninterrupted
from fusedpool.kernels.layout import OPERATION_CODES
from fusedpool.kernels.state import PoolState
from fusedpool.pools.audit import audit_rings
from fusedpool.pools.ledger import Ledger
from fusedpool.pools.stats import PoolStats, RingStats
from fusedpool.profiles import ranges

DeviceChoice = str | int | torch.device | Device
Method = TypeVar("Method", bound=Callable[..., Any])


class Core:
    """Shared by all the faces of one pool, such as a window pool and its two sides."""

    def __init__(
        self,
        capacities: Mapping[str, int],
        operations: Iterable[str],
        device: DeviceChoice,
        backend: BackendChoice,
        *,
        mapped_slots: int = 0,
        block_bytes: int = 0,
    ) -> None:
        self.device = opened = open_device(device)
        self.backend = open_backend(backend, opened, operations)
        opened.warm()
        self.ring_names = tuple(capacities)
        sizes = tuple(capacities.values())
        self.state = state = PoolState(opened, sizes, mapped_slots=mapped_slots, block_bytes=block_bytes)
        self.audits: list[Callable[[Core], None]] = []  # each face's own invariants
        self.resets: list[Callable[[], None]] = []  # and what it keeps besides the shared state
        self.recoveries: list[Callable[[], None]] = []  # and how it relearns that after a Ctrl-C
        self.lock = threading.RLock()
        self.sides_apart = False  # whether callers may hold window pages that no full page maps to

        def begin_read() -> Read:
            opened.order()
            return opened.begin_read(state.readable)

        self.ledger = Ledger(sizes, begin_read)

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy of what the pool's stream leaves in `tensor`. This waits for the device."""
        self.ledger.host_syncs += 1
        return tensor.cpu()

    def recover(self) -> None:
        """An interrupt may have come between a launch and the host's note of it, so ask the device."""
        with uninterrupted():
            self.ledger.settle()
            for recovery in self.recoveries:
                recovery()


def verb(method: Method) -> Method:
    """A public call on a pool: one thread at a time, safe to interrupt, and a named range when profiling."""
    operation = "release_states" if method.__qualname__ == "StatePool.release" else method.__name__  # as its kernel
    guarded = Guarded(method, ranges.ranged(operation, method), ranges)
    return cast(Method, as_method(functools.update_wrapper(guarded, method)))


class Pool:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ledger = core.ledger
        self._backend = core.backend
        self._device = core.device.torch_device
        self._empty = core.device.empty

    @property
    def device(self) -> torch.device:
        return self._device

    @verb
    def tick(self) -> None:
        """Call once a step: start a read of the device's counts, and credit the one begun two ticks ago.

        Raises `PoolFault` if a read has shown one; the tick is complete all the same.
        """
        self._ledger.tick()
        self._ledger.raise_fault()

    @verb
    def settle(self) -> None:
        """Wait for the device, so that `available()` is exact. Raises `PoolFault` for a fault not yet raised."""
        self._ledger.settle()
        self._ledger.raise_fault()

    @verb
    def clear(self) -> None:
        """Free everything and forget any faults. Buffers keep their addresses."""
        core = self._core
        with uninterrupted():
            core.device.order()
            core.state.reset()
            core.ledger.reset()
            core.sides_apart = False
            for reset in core.resets:
                reset()

    @verb
    def audit(self) -> None:
        """Settle, then check every invariant. Raises `PoolFault` if one fails."""
        self.settle()
        audit_rings(self._core.state, self._core.ring_names)
        for check in self._core.audits:
            check(self._core)

    def stats(self) -> PoolStats:
        """What the host knows now. Reads nothing from the device, and credits nothing."""
        core, ledger = self._core, self._ledger
        return PoolStats(
            backend=core.backend.name,
            tuning=core.backend.tuning,
            device=str(self._device),
            rings=tuple(
                RingStats(name=name, capacity=ring.capacity, available=ledger.available(ring.number))
                for name, ring in zip(core.ring_names, core.state.rings, strict=True)
            ),
            steps=ledger.step,
            launches=core.backend.launches,
            uploads=core.device.uploads,
            host_syncs=ledger.host_syncs,
            faults=ledger.num_faults,
            bookkeeping_bytes=core.state.num_bytes(),
        )

    def _begin(self, operation: str) -> int:
        """Order a call that changes the pool behind the last one, and return its stamp."""
        self._core.device.order()
        return self._ledger.stamp | OPERATION_CODES[operation]
