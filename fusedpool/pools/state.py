"""The state pool that embedders use. Its verbs choose each row's entries by a policy, on the host."""

from typing import Any, Literal

import numpy as np
import torch
from typing_extensions import Self

from fusedpool.kernels import ops
from fusedpool.kernels.ops import Operation
from fusedpool.pools.audit import Array
from fusedpool.pools.base import Core, DeviceChoice, pool_call
from fusedpool.pools.entries import NO_ROW, PING, PONG, STATE_OPERATIONS, EntryPool, state_ring
from fusedpool.pools.selfcheck import check_backend
from fusedpool.runtime._native import read_rows
from fusedpool.runtime.backends import BackendChoice
from fusedpool.runtime.checks import MAX_ROWS, HostInts, check_count

Policy = Literal["lazy", "eager"]

# The host's notes on a row are six flags. The first three say which entries hold a slot.
_FILLED = slice(3)
_PONG_IS_NEWEST = 3  # or else ping is the newest checkpoint
_TRACKED = 4  # `track` has given out the other entry
_COMMITTED = 5  # the newest checkpoint came from `commit`


def check_requests(max_requests: int, policy: Policy) -> int:
    if not isinstance(policy, str) or policy not in ("lazy", "eager"):
        raise ValueError(f"policy must be 'lazy' or 'eager', not {policy!r}")
    return check_count("max_requests", max_requests, 1, MAX_ROWS)


class StatePool(EntryPool):
    """`num_slots` state slots, with ids from 1, for up to `max_requests` rows.

    An `eager` row takes both checkpoint slots up front. A `lazy` one takes one, takes the other only at a track
    boundary, and frees the old one once the new checkpoint is written.

    `rows_device` is not read: each call uploads its rows together with the entries that it has chosen.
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
        self._attach(
            Core(state_ring(num_slots), STATE_OPERATIONS, device, backend, check_backend), max_requests, policy
        )

    @classmethod
    def _over(cls, core: Core, max_requests: int, policy: Policy) -> Self:
        """The state slots of a larger pool."""
        pool = cls.__new__(cls)
        pool._attach(core, max_requests, policy)
        return pool

    def _attach(self, core: Core, max_requests: int, policy: Policy) -> None:
        super().__init__(core, max_requests)
        self._policy: Policy = policy
        self._notes = np.zeros((max_requests, 6), bool)
        self._unfinished: tuple[Array, Array] | None = None  # the running call's rows, and its notes on them

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def slots_per_request(self) -> int:
        """What `acquire` takes for a row that holds nothing."""
        return 2 if self._policy == "lazy" else 3

    @pool_call
    def needs(self, rows: HostInts) -> int:
        """How many slots `acquire(rows)` would take."""
        _, notes = self._look_up(rows)
        return int(np.count_nonzero(self._missing(notes)))

    @pool_call
    def acquire(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> bool:
        """Give each row a working slot and its checkpoints, less what it holds already. False if those do not fit."""
        numbers, notes = self._look_up(rows)
        return self._fill(ops.acquire, numbers, notes, *self._missing(notes).nonzero()) is not None

    @pool_call
    def acquire_working(self, rows: HostInts) -> bool:
        """`acquire` with no checkpoints, as under a server that takes those on demand."""
        numbers, notes = self._look_up(rows)
        return self._fill(ops.acquire, numbers, notes, *(~notes[:, :PING]).nonzero()) is not None

    @pool_call
    def track(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor | None:
        """At a track boundary: the slot for each row's next checkpoint, taken now where it has none. Or None."""
        numbers, notes = self._look_up(rows)
        notes[:, _TRACKED] = True
        return self._fill(ops.track, numbers, notes, np.arange(len(numbers)), PONG - notes[:, _PONG_IS_NEWEST])

    @pool_call
    def commit(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Each row's tracked entry is now its newest checkpoint. A lazy pool frees the old one."""
        numbers, notes = self._look_up(rows)
        if not notes[:, _TRACKED].all():
            raise ValueError(f"row {numbers[notes[:, _TRACKED].argmin()]} has no tracked checkpoint; call track first")
        old = np.arange(len(numbers)), PING + notes[:, _PONG_IS_NEWEST]
        notes[:, _PONG_IS_NEWEST] ^= True
        notes[:, _TRACKED], notes[:, _COMMITTED] = False, True
        if self._policy == "lazy":
            self._free_entries(ops.commit, numbers, notes, *old)
        else:
            self._notes[numbers] = notes

    @pool_call
    def donate(
        self, rows: HostInts, *, committed_only: bool = False, rows_device: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Take each row's newest checkpoint out of it, for a prefix cache; -1 where it has none.

        The checkpoint that `acquire` gives is unwritten unless the caller writes it. With `committed_only`, a row whose
        newest checkpoint did not come from `commit` keeps it, and gives -1.
        """
        numbers, notes = self._look_up(rows)
        out, newest = self._empty(len(numbers)), PING + notes[:, _PONG_IS_NEWEST]
        gives = notes[:, _COMMITTED] | (not committed_only)
        notes[gives, newest[gives]] = notes[:, _COMMITTED] = False
        self._change(ops.donate, numbers, notes, _pairs(np.where(gives, numbers, NO_ROW), newest), out.data_ptr())
        return out

    @pool_call
    def release(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> None:
        """Free all that the rows hold. Where nothing is held, nothing is done."""
        numbers, notes = self._look_up(rows, distinct=False)
        notes[:, _PONG_IS_NEWEST:] = False
        self._free_entries(ops.release_states, numbers, notes, *notes.nonzero())

    @pool_call
    def held(self, rows: HostInts, *, rows_device: torch.Tensor | None = None) -> torch.Tensor:
        """How many slots the rows hold, counted on the device: a scalar tensor."""
        numbers, _ = self._look_up(rows, distinct=False)
        out = self._empty(1)
        if not len(numbers):
            return out.zero_()[0]
        self._launch_on(ops.held, _pairs(numbers.repeat(3), np.arange(3 * len(numbers)) % 3), out.data_ptr())
        return out[0]

    def _look_up(self, rows: HostInts, *, distinct: bool = True) -> tuple[Array, Array]:
        """The rows' numbers, and a copy of the notes on them."""
        numbers = np.frombuffer(read_rows(rows, self._max_requests, distinct), np.int64)
        return numbers, self._notes.take(numbers, 0)

    def _missing(self, notes: Array) -> Array:
        missing = ~notes[:, _FILLED]
        if self._policy == "lazy":
            has_none, is_pong = missing[:, PING] & missing[:, PONG], notes[:, _PONG_IS_NEWEST]
            missing[:, PING], missing[:, PONG] = has_none & ~is_pong, has_none & is_pong
        return missing

    def _fill(self, op: Operation, rows: Array, notes: Array, items: Array, columns: Array) -> torch.Tensor | None:
        """Give a slot to each of these entries of `rows[items]` that lacks one. What they then hold, or None."""
        count = len(items) - int(np.count_nonzero(notes[items, columns]))
        if not self._account.fits(count):
            return None
        out, notes[items, columns] = self._empty(len(items)), True
        self._change(op, rows, notes, _pairs(rows[items], columns), count, out.data_ptr())
        if len(items):
            self._account.debit(count)
        return out

    def _free_entries(self, op: Operation, rows: Array, notes: Array, items: Array, columns: Array) -> None:
        count = int(np.count_nonzero(notes[items, columns]))
        notes[items, columns] = False
        self._change(op, rows, notes, _pairs(rows[items], columns))
        if count:
            self._account.credit(count)

    def _change(self, op: Operation, rows: Array, notes: Array, pairs: bytes, *args: Any) -> None:
        """Launch `op`, after which `notes` are true of `rows`."""
        self._unfinished = rows, notes
        if pairs:
            self._launch_on(op, pairs, *args)
        self._notes[rows], self._unfinished = notes, None

    def _recover(self) -> None:
        if self._unfinished:
            rows, notes = self._unfinished
            if np.array_equal(self._slots.cpu().numpy()[rows] > 0, notes[:, _FILLED]):  # The launch was made.
                self._notes[rows] = notes
            self._unfinished = None

    def _filled(self) -> Array:
        return self._notes[:, _FILLED]

    def _forget_all(self) -> None:
        super()._forget_all()
        self._notes[:] = False


def _pairs(rows: Array, columns: Array) -> bytes:
    return np.array((rows, columns), np.int32).T.tobytes()
