"""The state pool that a server uses, which stages its calls for each request. `base.py` says when they are applied.

The server keeps a tensor for each slot. It may get that tensor before the launch that chooses the slot and writes the
id there, so the host knows a slot by a `SlotRef`, and never by its id.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np
import torch

from fusedpool.kernels import ops
from fusedpool.kernels.ops import Operation
from fusedpool.pools.audit import Array
from fusedpool.pools.base import Core, DeviceChoice, pool_call
from fusedpool.pools.entries import NO_ROW, STATE_OPERATIONS, WORKING, EntryPool, state_ring
from fusedpool.pools.selfcheck import check_backend
from fusedpool.profiles import ranges
from fusedpool.runtime._native import vector
from fusedpool.runtime.backends import BackendChoice

Entry = tuple[int, int]  # a row and a column


class SlotRef:
    """One slot, which lies in an entry of a row, or in no row as a prefix cache's slots do.

    Its id is `ids[index]`, once it is no longer `staged`.
    """

    __slots__ = ("cancelled", "column", "ids", "index", "row", "staged")

    def __init__(self, ids: torch.Tensor, index: int, staged: bool, row: int = NO_ROW, column: int = WORKING) -> None:
        self.ids, self.index = ids, index
        self.row, self.column = row, column
        self.staged = staged  # The launch that takes it is yet to come.
        self.cancelled = False  # It was given back while it was staged, so it is never taken.

    def view(self) -> torch.Tensor:
        return self.ids[self.index : self.index + 1]


class StagingStatePool(EntryPool):
    """It has a row for each item of `working`. The caller checks `available()` before it takes a slot."""

    ref_type = SlotRef

    def __init__(
        self, num_slots: int, working: torch.Tensor, *, device: DeviceChoice = "cpu", backend: BackendChoice = "auto"
    ) -> None:
        super().__init__(
            Core(state_ring(num_slots), STATE_OPERATIONS, device, backend, check_backend), len(working), working
        )
        self._claims = self._core.row_claims(self._slots.numel())
        self._refs: defaultdict[int, dict[int, SlotRef]] = defaultdict(dict)  # by row, then by column
        self._ids = self._empty(0)  # The ids of the slots that are staged will be written from its start.
        self.set_aside = 0  # slots that the caller is about to take, and that count as taken meanwhile
        self._unstage()

    def available(self) -> int:
        return self._ledger.available(0) - self.set_aside

    @pool_call
    def free_slots(self) -> torch.Tensor:
        """The free ids, in ring order. Waits for the device."""
        return self._free_ids(self._view)

    @pool_call
    def resize(self, num_slots: int) -> None:
        """`clear()`, and use only the first `num_slots` from now on."""
        self._reset(num_slots=(0, num_slots))

    def stage_take(self) -> SlotRef:
        """Take a slot that lies in no row."""
        self._reserve(1)
        self._taken.append(ref := self.ref_type(self._ids, len(self._taken), True))
        return ref

    def stage_fill(self, entries: Sequence[Entry]) -> list[SlotRef]:
        """Take a slot into each of these empty entries. Their ids will lie side by side."""
        if self._unclaimed_rows:
            for row in sorted(self._unclaimed_rows.intersection(row for row, _ in entries)):
                self._donate_rest(row)
        self._reserve(len(entries))
        ids, refs, taken = self._ids, self._refs, self._taken
        for index, (row, column) in enumerate(entries, first := len(taken)):
            refs[row][column] = ref = self.ref_type(ids, index, True, row, column)
            taken.append(ref)
        return taken[first:]

    def bind(self, ref: SlotRef, row: int, column: int) -> None:
        """Have a slot from `stage_take` go into an empty entry."""
        assert ref.staged
        if row in self._unclaimed_rows:
            self._donate_rest(row)
        ref.row, ref.column = row, column
        self._refs[row][column] = ref

    def stage_donation(self, ref: SlotRef) -> None:
        """Let a slot leave its row, and stay held."""
        entry = self._leave_row(ref)  # first, since it may apply the staged work and so start new lists
        self._donated_entries.append(entry)

    def stage_free(self, ref: SlotRef) -> None:
        if ref.row != NO_ROW:
            entry = self._leave_row(ref)
            self._freed_entries.append(entry)
        elif ref.staged:
            ref.staged, ref.cancelled = False, True
            if ref is self._taken[-1]:  # A gap would split the launch that takes the slots with no row.
                self._taken.pop()
        else:
            if not ref.cancelled:  # A cancelled slot has no id that could be freed twice.
                self.stage_free_ids(ref.view())
            return
        self._ledger.staged[0] += 1

    def stage_free_ids(self, slots: torch.Tensor) -> None:
        """Free slots that lie in no row. The caller must not overwrite `slots`."""
        if self._taken and 0 <= slots.data_ptr() - self._ids.data_ptr() < 8 * len(self._taken):
            self._apply()  # Those ids have not been written yet.
        if count := slots.numel():
            self.link.order()
            self._freed_ids.append(slots)
            self._ledger.staged[0] += count
            self._core.staged = self

    def vacate(self, row: int) -> None:
        """A request has left `row`. Any of its slots that is not freed before the next launch has gone to a cache."""
        if row in self._refs:
            if self._taken and any(ref.staged for ref in self._refs[row].values()):
                self._apply()
            self._vacated_rows.add(row)
            self._unclaimed_rows.add(row)
            self._core.staged = self

    def acquire_staged(self) -> None:
        """`apply_staged`, as requests start: the launch that fills entries is an `acquire`, and not a `track`."""
        if self._core.staged:
            self._apply(ops.acquire)

    def track(
        self, rows: torch.Tensor, columns: torch.Tensor, empty: Sequence[tuple[int, int, int]]
    ) -> tuple[torch.Tensor, list[SlotRef]]:
        """The slot in one entry of each row, in one launch. Staged frees stay staged, unless this needs them.

        The bytes of `columns` begin with an int32 for each row. `empty` has the (index in `rows`, row, column) of each
        of those entries that holds no slot. They are given slots, which are the second result.
        """
        count, ledger = len(empty), self._ledger
        needs_frees = count and (
            count > ledger.available(0) - ledger.staged[0] or any(row in self._emptied_rows for _, row, _ in empty)
        )
        if self._core.staged and (self._taken or needs_frees):
            self._apply()
        index, num_rows, _kept = vector(self.link, "rows", rows)
        out, refs = self._empty(num_rows), []
        words = self._slots.data_ptr(), self._working_address, self._max_requests
        args = ops.track, self._view, (*words, index, (columns.data_ptr(), 4), num_rows), count, out.data_ptr()
        if ranges.active:
            ranges.within("track", num_rows, self._launch, *args, claims=self._claims)
        else:
            self._launch(*args, claims=self._claims)
        if count:
            self._account.debit(count)
        for nth, row, column in empty:
            self._refs[row][column] = ref = self.ref_type(out, nth, False, row, column)
            refs.append(ref)
        return out, refs

    def _unstage(self) -> None:
        self._taken: list[SlotRef] = []
        self._reserved = False  # whether `_ids` is in use for them
        self._donated_entries: list[Entry] = []
        self._freed_entries: list[Entry] = []
        self._emptied_rows: set[int] = set()  # the rows of both
        self._vacated_rows: set[int] = set()
        self._unclaimed_rows: set[int] = set()  # those of them whose slots may yet be freed, or else are donated
        self._freed_ids: list[torch.Tensor] = []
        self._core.staged, self._ledger.staged = None, [0, 0]

    def _apply_for_forward(self) -> None:
        """A forward pass reads only entries that are held, so frees can stay staged."""
        if self._taken:
            self._apply()

    def _apply(self, fills: Operation = ops.track) -> None:
        for row in sorted(self._unclaimed_rows):
            self._donate_rest(row)
        donated, freed, vacated = self._donated_entries, self._freed_entries, self._vacated_rows
        freed_ids, taken, reserved = self._freed_ids, self._taken, self._reserved
        self._unstage()
        self.link.order()
        if donated:
            unread = self._empty(len(donated))
            self._launch_named(ops.donate, donated, unread.data_ptr())
        if committed := [(row, column) for row, column in freed if row not in vacated]:
            self._launch_named(ops.commit, committed)
        if len(committed) < len(freed):
            self._launch_named(ops.release_states, sorted([(row, column) for row, column in freed if row in vacated]))
        if freed:
            self._account.credit(len(freed))
        if freed_ids:
            if self.link.changed_stream:  # Their memory may be another stream's, which would reuse it once they go.
                self.link.keep_alive(freed_ids)
            ranges.within("free_segments", freed_ids, self._free_counted, freed_ids)
        if reserved:
            self._take(fills, taken)

    def _reserve(self, count: int) -> None:
        """Count slots as taken, and see that `_ids` has room for their ids."""
        if self._reserved and len(self._taken) + count > self._ids.numel():
            self._apply()
        if not self._reserved and self._ids.numel() < 4 * self._max_requests:
            # A cache keeps views of this for as long as it likes, so many launches share one buffer.
            self._ids = self._empty(8 * self._max_requests)
        self._ledger.staged[0] -= count
        self._core.staged, self._reserved = self, True

    def _leave_row(self, ref: SlotRef) -> Entry:
        if ref.staged:
            self._apply()
        row, ref.row = ref.row, NO_ROW
        del self._refs[row][ref.column]
        self._emptied_rows.add(row)
        self._core.staged = self
        return row, ref.column

    def _donate_rest(self, row: int) -> None:
        for ref in list(self._refs[row].values()):
            self.stage_donation(ref)
        del self._refs[row]
        self._unclaimed_rows.remove(row)

    def _take(self, fills: Operation, refs: list[SlotRef]) -> None:
        """One launch for the slots that go into entries, and one for each run of those that do not."""
        ids = self._ids
        out, self._ids = ids.data_ptr(), ids[len(refs) :]
        if count := len(refs) - [ref.row for ref in refs].count(NO_ROW):
            self._launch_named(fills, [(ref.row, ref.column) for ref in refs], count, out, claims=self._claims)
        if count < len(refs):
            for has_no_row, run in groupby([ref.row == NO_ROW and not ref.cancelled for ref in refs]):
                length = len(list(run))
                if has_no_row:
                    ranges.within("alloc", length, self._launch, ops.alloc, self._donated, length, length, 0, out)
                    count += length
                out += 8 * length
        self._account.debit(count)
        for ref in refs:
            ref.staged = False

    def _launch_named(self, op: Operation, entries: Sequence[Entry], *args: int, claims: int = 0) -> None:
        pairs = array("i", [*chain.from_iterable(entries)]).tobytes()
        ranges.within(op.name, entries, self._launch_on, op, pairs, *args, claims=claims)

    def _filled(self) -> Array:
        filled = np.zeros((self._max_requests, 3), bool)
        for row, refs in self._refs.items():
            filled[row, list(refs)] = True
        return filled

    def _forget_all(self) -> None:
        super()._forget_all()
        for ref in chain(self._taken, *(refs.values() for refs in self._refs.values())):
            ref.row, ref.staged, ref.cancelled = NO_ROW, False, True
        self._refs.clear()
        self._unstage()
