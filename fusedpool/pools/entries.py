"""Slots for recurrent (Mamba) state. Each row has three entries that hold them: its working slot, ping and pong.

Every kernel works on entries that the host names. `state.py` chooses them by a policy, for those who embed the pools.
`staged_slots.py` takes them from a server, which keeps its own ping-pong order.
"""

from typing import Any

import torch

from fusedpool.kernels import layout, ops
from fusedpool.kernels.layout import Kind
from fusedpool.kernels.ops import Operation
from fusedpool.pools.audit import Array, audit_entries
from fusedpool.pools.base import Core, Pool, pool_call
from fusedpool.pools.ledger import Account
from fusedpool.runtime._native import plan_segments, vector
from fusedpool.runtime.checks import check_count

STATE_OPERATIONS = ("acquire", "track", "commit", "donate", "release_states", "held", "alloc", "free", "free_segments")
WORKING, PING, PONG = range(3)  # the columns of a row
NO_ROW, NO_COLUMN = -1, 3  # Each names no entry.


def state_ring(num_slots: int) -> dict[str, int]:
    """The capacities of a `Core` that has only state slots."""
    return {"state": check_count("num_slots", num_slots, 1, layout.MAX_ITEMS)}


class EntryPool(Pool):
    """`working` is a server's own int32 vector, which is to get a copy of each row's working slot."""

    def __init__(self, core: Core, max_requests: int, working: torch.Tensor | None = None) -> None:
        super().__init__(core)
        state, ring = core.state, core.state.rings[0]
        self._account = Account(core.ledger, ring.number)
        self._view, self._donated = state.view(1, ring, Kind.STATE), state.view(1, ring, Kind.DONATED)
        self._max_requests, self._working = max_requests, working
        self._working_address = 0 if working is None else working.data_ptr()
        with torch.inference_mode(False):
            self._slots = state.entries = state.allocate(3 * max_requests, torch.int64).view(max_requests, 3)
        EntryPool._forget_all(self)

    @property
    def num_slots(self) -> int:
        return self._view.pages.capacity

    @property
    def max_requests(self) -> int:
        return self._max_requests

    @property
    def slots(self) -> torch.Tensor:
        """[max_requests, 3] int64: working slot, ping, pong; -1 where nothing is held. Read it, but never write it."""
        return self._slots

    def available(self) -> int:
        """A lower bound on the free slots; exact after `settle()`."""
        return self._ledger.available(0)

    @pool_call
    def fits(self, n: int) -> bool:
        """Whether `n` slots are free. Waits for the device only before a no that might be wrong."""
        return self._account.fits(check_count("n", n))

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

        Pass `counted` if every item is a different donated slot. They then count at once.
        """
        index, count, flat = vector(self.link, "slots", slots)
        if count and counted:
            self._free_counted([flat], named=ops.free)
        elif count:
            self._account.credit(None)
            self._launch(ops.free, self._donated, index, count)

    def _free_counted(self, tensors: list[torch.Tensor], named: Operation | None = None) -> None:
        segments, _kept = plan_segments(self.link, 1, tensors)
        self._launch(ops.free_segments, self._donated, segments, named=named)
        self._account.credit(segments.num_pages)

    def _launch_on(self, op: Operation, pairs: bytes, *args: Any, claims: int = 0) -> None:
        """`pairs` are the row and the column of each entry, as int32."""
        address = self.link.upload(pairs)
        # Callers can reach the slots, and may have moved them.
        words = self._slots.data_ptr(), self._working_address, self._max_requests
        entries = *words, (address, 8), (address + 4, 8), len(pairs) // 8
        named = ops.release if op is ops.release_states else None
        self._launch(op, self._view, entries, *args, named=named, claims=claims)

    def _filled(self) -> Array:
        """[max_requests, 3]: the entries that hold a slot, as far as the host knows."""
        raise NotImplementedError

    def _forget_all(self) -> None:
        self._slots.fill_(-1 if self._working is None else 0)

    def _audit(self) -> None:
        audit_entries(self._slots.cpu().numpy(), self._filled(), self._view.pages)
