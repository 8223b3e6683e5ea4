"""What every pool has: rings on a device, a launcher and a ledger, and the calls that keep them in step.

Staged work
-----------
A scheduler frees and takes memory request by request, but a launch costs about as much for one request as for a batch.
So a pool can *stage* such calls: the host counts each at once, and one launch later does them all. `staged_pages.py`
and `staged_slots.py` have the calls. Until the work is *applied*, `available()` is right and the device is behind:

    who is about to look at the device                  what applies the staged work first
    an operation of the pool                            `pool_call`, by itself
    a server's decode step                              `advance`, which takes staged ranges into its own launch
    a forward pass                                      `end_step()`
    the server, to write a row of the request table     `TableWatch.before_write`
    the server, to read a table or a slot's tensor      `apply_staged()`

The pool cannot see the last three coming, so those are the calls that a server must remember. Staged work is applied
in a fixed order, whatever order it came in: evictions, frees of slots, releases and growths for pages; donations, frees
and takes for state slots. So whatever is given back is free by the time that anything is taken.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from fusedpool.kernels.layout import OPERATION_BITS, UNCLAIMED
from fusedpool.kernels.ops import WHOLE, Operation
from fusedpool.pools.alarms import Alarms
from fusedpool.pools.audit import audit_rings
from fusedpool.pools.ledger import Ledger
from fusedpool.pools.order import Order
from fusedpool.pools.rings import Rings, View
from fusedpool.pools.row_ends import RowEnds
from fusedpool.pools.stats import PoolStats, RingStats
from fusedpool.profiles import ranges
from fusedpool.runtime.backends import BackendChoice, Check, open_backend
from fusedpool.runtime.checks import check_count
from fusedpool.runtime.device import Device, Read, open_device

DeviceChoice = str | int | torch.device | Device
Method = TypeVar("Method", bound=Callable[..., Any])

_BLIND_TO_STAGED = ("tick", "clear", "resize")  # A tick looks at no page, and the others drop all staged work.


class Core:
    """Shared by all the objects of one pool, such as a window pool and its two sides.

    `check` vets a tuned table that is out of date. It runs on pools of its own, which is why it is passed in.
    """

    def __init__(
        self,
        capacities: Mapping[str, int],
        operations: Iterable[str],
        device: DeviceChoice,
        backend: BackendChoice,
        check: Check | None,
        *,
        mapped_slots: int = 0,
        block_bytes: int = 0,
        ordered: bool = False,
    ) -> None:
        self.device = opened = open_device(device)
        self.launcher = open_backend(backend, opened, (*operations, "sort_free") if ordered else operations, check)
        opened.warm()
        self.state = state = Rings(opened, capacities, mapped_slots, block_bytes)
        self.members: list[Pool] = []  # the objects that share this
        self.staged: Pool | None = None  # the one that has staged work, if any has
        self.row_ends = RowEnds(self.fetch)
        self.lock = threading.RLock()
        self.sides_apart = False  # whether callers may hold window pages that no full page maps to
        self._row_claims = 0, 0  # their address and count

        def begin_read() -> Read:
            opened.order()
            return opened.begin_read(state.readable)

        self.ledger = Ledger(list(capacities.values()), begin_read)
        self.order = Order(state, self.ledger, self.launcher) if ordered else None

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy of what the pool's stream leaves in `tensor`. This waits for the device."""
        self.ledger.host_syncs += 1
        return tensor.cpu()

    def row_claims(self, count: int) -> int:
        """The address of at least `count`, for an `ops.RowsCall`. A pool learns a table's height only from a call."""
        address, room = self._row_claims
        if count > room:
            room = max(count, 2 * room)
            address = self.state.allocate(room, torch.int32).fill_(UNCLAIMED).data_ptr()
            # In a CUDA graph the fill is only recorded, so these claims are that graph's alone.
            if not (self.device.torch_device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                self._row_claims = address, room
        return address

    def reset(self, capacities: Mapping[int, int]) -> None:
        """Free everything, and give these rings other capacities."""
        self.device.order()
        if capacities:
            self.state.resize(capacities)
        self.state.reset()
        self.ledger.reset([ring.capacity for ring in self.state.rings])
        self.sides_apart = False
        self.row_ends.forget()
        for member in self.members:
            member._forget_all()

    def recover(self) -> None:
        """A Ctrl-C may have come between two launches, or between a launch and the host's note of it."""
        try:
            self.row_ends.forget()
            self.launcher.finish()
            self.ledger.settle()
            for member in self.members:
                member._recover()
        except KeyboardInterrupt:  # Pressed again. Work left unfinished would outlive the tensors that it names.
            self.recover()


def pool_call(method: Method) -> Method:
    """A pool's operation: one thread at a time, after any staged work, safe to interrupt, and a profiler's range."""
    operation = "release_states" if method.__qualname__ == "StatePool.release" else method.__name__  # as its kernel
    ranged, sees_staged = ranges.ranged(operation, method), operation not in _BLIND_TO_STAGED

    @functools.wraps(method)
    def call(self: "Pool", *args: Any, **kwargs: Any) -> Any:
        core = self._core
        with core.lock:
            try:
                if core.staged and sees_staged:
                    core.staged._apply()
                return (ranged if ranges.active else method)(self, *args, **kwargs)
            except KeyboardInterrupt:
                core.recover()
                raise

    return cast(Method, call)


class Pool:
    """`link` carries the traffic between the host and the pool's device, and `alarms` shows faults with no read."""

    def __init__(self, core: Core) -> None:
        self._core, self._ledger, self._launcher, self._rings = core, core.ledger, core.launcher, core.state
        self.link, self._empty, self.alarms = core.device, core.device.empty, Alarms(core.state.alarms)
        core.members.append(self)

    @property
    def device(self) -> torch.device:
        return self.link.torch_device

    @pool_call
    def tick(self) -> None:
        """Call once a step: start a read of the device's counts, and credit the one begun two ticks ago.

        Raises `PoolFault` if a read has shown one; the tick is complete all the same.
        """
        self._ledger.tick()
        self._ledger.raise_fault()

    @pool_call
    def settle(self) -> None:
        """Wait for the device, so that `available()` is exact. Raises `PoolFault` for a fault not yet raised."""
        self._ledger.settle()
        self._ledger.raise_fault()

    @pool_call
    def clear(self) -> None:
        """Free everything and forget any faults. Buffers keep their addresses."""
        self._reset()

    @pool_call
    def audit(self) -> None:
        """Settle, then check every invariant. Raises `PoolFault` if one fails."""
        self.settle()
        audit_rings(self._rings)
        for member in self._core.members:
            member._audit()

    def stats(self) -> PoolStats:
        """What the host knows now. Reads nothing from the device, and credits nothing."""
        state, ledger = self._rings, self._ledger
        return PoolStats(
            backend=self._launcher.name,
            tuning=self._launcher.tuning,
            device=str(self.device),
            rings=tuple(
                RingStats(name=ring.name, capacity=ring.capacity, available=ledger.available(ring.number))
                for ring in state.rings
            ),
            steps=ledger.ticks,
            launches=self._launcher.launches,
            uploads=self.link.uploads,
            host_syncs=ledger.host_syncs,
            faults=ledger.num_faults,
            bookkeeping_bytes=state.num_bytes(),
        )

    @property
    def has_staged(self) -> bool:
        return self._core.staged is not None

    def apply_staged(self) -> None:
        """Call before anything but the pool reads what staged work changes on the device."""
        if self._core.staged:
            self._core.staged._apply()

    def end_step(self) -> int:
        """A server's `tick`, just before a forward pass. It reads nothing back, since a server watches the `alarms`.

        Returns a stamp above those of all calls so far.
        """
        if self._core.staged:
            self._core.staged._apply_for_forward()
        link, ledger = self.link, self._ledger
        link.order()
        link.changed_stream = False
        ledger.ticks += 1
        ledger.stamp += 1 << OPERATION_BITS
        return ledger.stamp

    def shares_memory_with(self, other: "Pool") -> bool:
        """Whether both are parts of one `UnifiedPool`."""
        return self._core is other._core and bool(self._rings.block_bytes)

    def _apply(self) -> None:
        """Launch all that this object has staged."""

    def _apply_for_forward(self) -> None:
        self._apply()

    def _forget_all(self) -> None:
        """The rings have just been reset."""

    def _recover(self) -> None:
        """A call was interrupted, and the device has finished whatever part of it was launched."""

    def _audit(self) -> None:
        """Check what this object keeps beside the rings."""

    def _launch(self, op: Operation, view: View, *args: Any, named: Operation | None = None, claims: int = 0) -> None:
        """Launch `op` behind the last call that changed the pool. A fault is put down to `named`, or else to `op`.

        With `claims`, from `Core.row_claims`, the kernel looks for a row that comes twice.
        """
        self.link.order()
        if self._rings.movable:
            self._rings.follow_moves()
        stamp = self._ledger.stamp | (named or op).code
        call = (WHOLE, view.address, stamp, claims) if op.claims_rows else (WHOLE, view.address, stamp)
        self._launcher.launch(op, view.weights, (call, *args))

    def _free_ids(self, view: View) -> torch.Tensor:
        self.link.order()
        head, tail = self._core.fetch(view.pages.counters).tolist()
        return view.pages.ids.roll(-(head % view.pages.capacity))[: tail - head].long()

    def _reset(self, **capacities: tuple[int, int]) -> None:
        """Each keyword is a caller's argument: a ring's number, and its capacity from now on."""
        rings = self._rings.rings
        if capacities and self._rings.block_bytes:
            raise ValueError("the pages of a UnifiedPool cannot be resized: all kinds share its blocks")
        checked = {
            number: check_count(name, capacity, 1, len(rings[number].all_ids))
            for name, (number, capacity) in capacities.items()
        }
        self._launcher.unfinished = [functools.partial(self._core.reset, checked)]
        self._launcher.finish()
