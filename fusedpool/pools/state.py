"""Recurrent state slots: a working slot and a ping-pong pair of checkpoints per request."""

from typing import Literal

import numpy as np
import torch
from typing_extensions import Self

from fusedpool.kernels import layout, ops
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.ops import Index, Operation
from fusedpool.pools import mirror
from fusedpool.pools.base import Core, DeviceChoice, Pool, pool_call
from fusedpool.pools.ledger import Account
from fusedpool.runtime._native import plan_rows, plan_segments, store_rows, vector
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import MAX_ROWS, HostInts, check_count

Policy = Literal["lazy", "eager"]
STATE_OPERATIONS = ("acquire", "track", "commit", "donate", "release_states", "held", "alloc", "free", "free_segments")


def check_requests(max_requests: int, policy: Policy) -> int:
    if not isinstance(policy, str) or policy not in mirror.ACQUIRE:
        raise ValueError(f"policy must be 'lazy' or 'eager', not {policy!r}")
    return check_count("max_requests", max_requests, 1, MAX_ROWS)


class StatePool(Pool):
    """`num_slots` state slots, with ids from 1, for up to `max_requests` rows.

    An `eager` row takes both checkpoint slots up front. A `lazy` one takes one, takes the other only at a track
    boundary, and frees the old one once the new checkpoint is written.
    """

    def __init__(
        self,
        num_slots: int,
        max_requests: int,
        *,
        policy: Policy,
        device: DeviceChoice = "cpu",
        backend: BackendChoice = "auto",
    ) -> None:
        max_requests = check_requests(max_requests, policy)
        core = Core(
            {"state": check_count("num_slots", num_slots, 1, layout.MAX_ITEMS)}, STATE_OPERATIONS, device, backend
        )
        self._attach(core, max_requests, policy)

    @classmethod
    def _over(cls, core: Core, max_requests: int, policy: Policy) -> Self:
        """The state slots of a larger pool."""
        pool = cls.__new__(cls)
        pool._attach(core, max_requests, policy)
        return pool

    def _attach(self, core: Core, max_requests: int, policy: Policy) -> None:
        super().__init__(core)
        state, ring = core.state, core.state.rings[0]
        self._policy: Policy = policy
        self._account = Account(core.ledger, ring.number)
        self._view, self._donated = state.view(1, ring, Kind.STATE), state.view(1, ring, Kind.DONATED)
        self._rows = core.state_rows = mirror.StateRows(state, max_requests, eager=policy == "eager")
        self._mirror = self._rows.mirror
        core.row_claims(self._rows.entries.numel())  # one for each entry, which is more than a launch asks for

    @property
    def num_slots(self) -> int:
        return self._view.pages.capacity

    @property
    def max_requests(self) -> int:
        return len(self._mirror)

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def slots_per_request(self) -> int:
        """What `acquire` takes for a row that holds nothing."""
        return mirror.ACQUIRE[self._policy].moved(bytes(1))

    @property
    def slots(self) -> torch.Tensor:
        """[max_requests, 3] int64: working slot, ping, pong; -1 where nothing is held. Read it, but never write it."""
        return self._rows.entries

    def available(self) -> int:
        """A lower bound on the free slots; exact after `settle()`."""
        return self._account.available()

    @pool_call
    def fits(self, n: int) -> bool:
        """Whether `n` slots are free. Waits for the device only before a no that might be wrong."""
        return self._account.fits(check_count("n", n))

    @pool_call
    def needs(self, rows: HostInts) -> int:
        """How many slots `acquire(rows)` would take."""
        return mirror.ACQUIRE[self._policy].moved(plan_rows(self._device, self._mirror, rows, None, True)[1])

    @pool_call
    def acquire(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> bool:
        """Give each row a working slot and its checkpoints, less what it holds already. False if those do not fit."""
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, True)
        transition = mirror.ACQUIRE[self._policy]
        count = transition.moved(bits)
        if not self._account.fits(count):
            return False
        if count:
            self._launch_on_rows(ops.acquire, packed, copy, count, 0)
            self._account.debit(count)
            store_rows(self._mirror, packed, bits.translate(transition.after))
        return True

    @pool_call
    def track(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor | None:
        """At a track boundary: the slot for each row's next checkpoint, taken now where it has none. Or None."""
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, True)
        count = mirror.TRACK.moved(bits)
        if not self._account.fits(count):
            return None
        out = self._empty(len(bits))
        if bits:
            self._launch_on_rows(ops.track, packed, copy, count, out.data_ptr())
            self._account.debit(count)
            store_rows(self._mirror, packed, bits.translate(mirror.TRACK.after))
        return out

    @pool_call
    def commit(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Each row's tracked entry is now its newest checkpoint. A lazy pool frees the old one."""
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, True)
        if (untracked := bits.translate(mirror.IS_UNTRACKED).find(1)) >= 0:
            raise ValueError(
                f"row {memoryview(packed).cast('i')[untracked]} has no tracked checkpoint; call track first"
            )
        if bits:
            self._launch_on_rows(ops.commit, packed, copy)
            self._note_free(mirror.COMMIT[self._policy], packed, bits)

    @pool_call
    def donate(
        self, rows: HostInts, *, committed_only: bool = False, rows_device: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Take each row's newest checkpoint out of it, for a prefix cache; -1 where it has none.

        The checkpoint that `acquire` gives is unwritten unless the caller writes it. With `committed_only`, a row whose
        newest checkpoint did not come from `commit` keeps it, and gives -1.
        """
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, True)
        out, giving = self._empty(len(bits)), packed
        if committed_only and not (written := np.frombuffer(bits, np.uint8) >= mirror.WRITTEN).all():
            numbers = np.frombuffer(packed, np.int32)
            giving, copy = np.where(written, numbers, np.int32(-1)).tobytes(), None
            packed, bits = numbers[written].tobytes(), np.frombuffer(bits, np.uint8)[written].tobytes()
        if giving:
            self._launch_on_rows(ops.donate, giving, copy, out.data_ptr())
            store_rows(self._mirror, packed, bits.translate(mirror.DONATE.after))
        return out

    @pool_call
    def release(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Free all that the rows hold. Where nothing is held, nothing is done."""
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, False)
        if bits.count(0) < len(bits):
            self._launch_on_rows(ops.release_states, packed, copy, named=ops.release)
            self._note_free(mirror.RELEASE, packed, bits)

    @pool_call
    def held(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor:
        """How many slots the rows hold, counted on the device: a scalar tensor."""
        packed, bits, copy = plan_rows(self._device, self._mirror, rows, rows_device, False)
        out = self._empty(1)
        if not bits:
            return out.zero_()[0]
        self._launch_on_rows(ops.held, packed, copy, out.data_ptr())
        return out[0]

    @pool_call
    def alloc(self, num_slots: int) -> torch.Tensor | None:
        """Slots that belong to no row, like donated ones. Or None."""
        num_slots = check_count("num_slots", num_slots)
        if not self._account.fits(num_slots):
            return None
        out = self._empty(num_slots)
        if num_slots:
            self._launch(ops.alloc, self._donated, num_slots, num_slots, 0, out.data_ptr())
            self._account.debit(num_slots)
        return out

    @pool_call
    def free(self, slots: torch.Tensor, *, counted: bool = False) -> None:
        """Take donated slots back; -1 is skipped. A slot that a row still holds is a fault, and stays with its row.

        `counted` promises that every entry is a different donated slot, so that they count at once.
        """
        index, count, flat = vector(self._device, "slots", slots)
        if count and counted:
            self._launch(ops.free_segments, self._donated, plan_segments(self._device, 1, [flat])[0], named=ops.free)
            self._account.credit(count)
        elif count:
            self._account.credit(None)
            self._launch(ops.free, self._donated, index, count)

    def _launch_on_rows(
        self, op: Operation, packed: bytes, copy: Index | None, *args: int, named: Operation | None = None
    ) -> None:
        rows = copy or (self._device.upload(packed), 4)
        if copy:
            self._rows.had_copies = True
        vectors = (rows, ops.ABSENT) if "named" in op.parameters else (rows,)
        self._launch(
            op, self._view, self._rows.words(), *vectors, len(packed) // 4, *args, named=named, host_rows=not copy
        )

    def _note_free(self, transition: mirror.Transition, packed: bytes, bits: bytes) -> None:
        if count := transition.moved(bits):
            self._account.credit(count)
        store_rows(self._mirror, packed, bits.translate(transition.after))
