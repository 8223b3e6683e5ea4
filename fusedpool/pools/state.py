"""Recurrent state slots: a working slot and a ping-pong pair of checkpoints per request."""

from functools import partial
from typing import Literal, Self

import numpy as np
import numpy.typing as npt
import torch

from fusedpool.kernels import layout
from fusedpool.kernels._planner import translate_rows
from fusedpool.kernels.arguments import HostInts, StateRows, check_count, check_index, plan_rows, plan_segments
from fusedpool.kernels.backends import BackendChoice
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.state import Entries, Ring, Side
from fusedpool.pools import mirror
from fusedpool.pools.audit import audit_entries
from fusedpool.pools.base import Core, DeviceChoice, Pool, verb
from fusedpool.pools.ledger import Account

Policy = Literal["lazy", "eager"]
STATE_OPERATIONS = ("acquire", "track", "commit", "donate", "release_states", "held", "alloc", "free", "free_segments")
MAX_REQUESTS = 1 << 24


def check_requests(max_requests: int, policy: Policy) -> int:
    if not isinstance(policy, str) or policy not in mirror.ACQUIRE:
        raise ValueError(f"policy must be 'lazy' or 'eager', not {policy!r}")
    return check_count("max_requests", max_requests, 1, MAX_REQUESTS)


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
        self._view = state.view(1, Side(ring, Kind.STATE))
        self._donated = state.view(1, Side(ring, Kind.DONATED))
        with torch.inference_mode(False):
            slots = state.allocate(3 * max_requests, torch.int64).view(max_requests, 3)
        self._entries = Entries(slots, state.allocate(max_requests, torch.int32), policy == "eager")
        self._mirror = bytearray(max_requests)
        bits = np.frombuffer(self._mirror, np.uint8)
        core.resets.append(partial(_reset, self._entries, bits))
        core.audits.append(partial(_audit, self._entries, bits, ring))
        core.recoveries.append(partial(_relearn, self._entries, bits))
        core.resets[-1]()

    @property
    def num_slots(self) -> int:
        return self._view.main.ring.capacity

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
        return self._entries.slots

    def available(self) -> int:
        """A lower bound on the free slots; exact after `settle()`."""
        return self._account.available()

    @verb
    def fits(self, n: int) -> bool:
        """Whether `n` slots are free. Waits for the device only before a no that might be wrong."""
        return self._account.fits(check_count("n", n))

    @verb
    def needs(self, rows: HostInts) -> int:
        """How many slots `acquire(rows)` would take."""
        return mirror.ACQUIRE[self._policy].moved(plan_rows(self._mirror, self._device, rows, None, distinct=True).bits)

    @verb
    def acquire(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> bool:
        """Give each row a working slot and its checkpoints, less what it holds already. False if those do not fit."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=True)
        transition = mirror.ACQUIRE[self._policy]
        count = transition.moved(planned.bits)
        if not self._account.fits(count):
            return False
        if count:
            self._backend.acquire(self._view, self._begin("acquire"), self._entries, planned, count)
            self._account.debit(count)
            translate_rows(self._mirror, planned.packed, transition.after)
        return True

    @verb
    def track(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor | None:
        """At a track boundary: the slot for each row's next checkpoint, taken now where it has none. Or None."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=True)
        count = mirror.TRACK.moved(planned.bits)
        if not self._account.fits(count):
            return None
        out = self._empty(planned.num_rows)
        if planned.num_rows:
            self._backend.track(self._view, self._begin("track"), self._entries, planned, count, out)
            self._account.debit(count)
            translate_rows(self._mirror, planned.packed, mirror.TRACK.after)
        return out

    @verb
    def commit(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Each row's tracked entry is now its newest checkpoint. A lazy pool frees the old one."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=True)
        if not planned.num_rows:
            return
        if (untracked := planned.bits.translate(mirror.IS_UNTRACKED).find(1)) >= 0:
            row = memoryview(planned.packed).cast("i")[untracked]
            raise ValueError(f"row {row} has no tracked checkpoint; call track first")
        self._backend.commit(self._view, self._begin("commit"), self._entries, planned)
        self._note_free(mirror.COMMIT[self._policy], planned)

    @verb
    def donate(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor:
        """Take each row's newest checkpoint out of it, for a prefix cache; -1 where it has none."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=True)
        out = self._empty(planned.num_rows)
        if planned.num_rows:
            self._backend.donate(self._view, self._begin("donate"), self._entries, planned, out)
            translate_rows(self._mirror, planned.packed, mirror.DONATE.after)
        return out

    @verb
    def release(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Free all that the rows hold. Where nothing is held, nothing is done."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=False)
        if planned.bits.count(0) < planned.num_rows:
            self._backend.release_states(self._view, self._begin("release"), self._entries, planned)
            self._note_free(mirror.RELEASE, planned)

    @verb
    def held(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor:
        """How many slots the rows hold, counted on the device: a scalar tensor."""
        planned = plan_rows(self._mirror, self._device, rows, rows_device, distinct=False)
        out = self._empty(1)
        if not planned.num_rows:
            return out.zero_()[0]
        self._backend.held(self._view, self._begin("held"), self._entries, planned, out)
        return out[0]

    @verb
    def alloc(self, num_slots: int) -> torch.Tensor | None:
        """Slots that belong to no row, like donated ones. Or None."""
        num_slots = check_count("num_slots", num_slots)
        if not self._account.fits(num_slots):
            return None
        out = self._empty(num_slots)
        if num_slots:
            self._backend.alloc(self._donated, self._begin("alloc"), num_slots, out)
            self._account.debit(num_slots)
        return out

    @verb
    def free(self, slots: torch.Tensor, *, counted: bool = False) -> None:
        """Take donated slots back; -1 is skipped. A slot that a row still holds is a fault, and stays with its row.

        `counted` promises that every entry is a different donated slot, so that they count at once.
        """
        slots = check_index("slots", slots, self._device)
        count = slots.numel()
        if count and counted:
            self._backend.free_segments(self._donated, self._begin("free"), plan_segments((slots,), 1, self._device))
            self._account.credit(count)
        elif count:
            self._account.doubt()
            self._backend.free(self._donated, self._begin("free"), slots)

    def _note_free(self, transition: mirror.Transition, planned: StateRows) -> None:
        if count := transition.moved(planned.bits):
            self._account.credit(count)
        translate_rows(self._mirror, planned.packed, transition.after)


def _reset(entries: Entries, bits: npt.NDArray[np.uint8]) -> None:
    entries.slots.fill_(-1)
    entries.newest.zero_()
    bits[:] = 0


def _audit(entries: Entries, bits: npt.NDArray[np.uint8], ring: Ring, _: Core) -> None:
    slots = entries.slots.cpu().numpy()
    differing = np.flatnonzero(mirror.bits_of(slots, entries.newest.cpu().numpy()) != bits & (mirror.TRACKED - 1))
    audit_entries(slots, ring, differing)


def _relearn(entries: Entries, bits: npt.NDArray[np.uint8]) -> None:
    actual = mirror.bits_of(entries.slots.cpu().numpy(), entries.newest.cpu().numpy())
    np.copyto(bits, actual, where=actual != bits & (mirror.TRACKED - 1))
