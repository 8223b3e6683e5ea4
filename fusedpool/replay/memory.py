"""The pools, the table and the markers: everything that requests, sessions and the prefix cache hold."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np
import torch

from fusedpool import Holding, PoolFault, PoolStats, Sessions, WindowPool
from fusedpool.admission.counts import whole_pages
from fusedpool.replay.batch import Batch, Turn
from fusedpool.replay.config import Config, Sizes, running_limit
from fusedpool.replay.markers import Markers
from fusedpool.replay.pools import build_pools
from fusedpool.replay.prefix import Piece, Prefix
from fusedpool.replay.trace import Ints


class Room(NamedTuple):
    """Tokens of each side, and state slots."""

    full: int = 0
    window: int = 0
    slots: int = 0


class Memory:
    """Carries out the scheduler's decisions on the real pools, and keeps each `Batch` in step with them.

    No other part of the replay changes a pool.
    """

    def __init__(self, config: Config, sizes: Sizes) -> None:
        pools = build_pools(config, sizes)
        self.pool, self.states = pools.pages, pools.states
        self._wholes, self._rings, self._capacities = pools.wholes, pools.rings, sizes.capacities
        # Left unwritten, so that the host maps only the part of each row that a request reaches.
        self.table = torch.empty(sizes.max_running + 1, sizes.max_len, dtype=torch.int32, device=self.pool.device)
        self._spare_row = sizes.max_running  # for a cached prefix on its way out
        self.free_rows = list(reversed(range(running_limit(config, sizes))))
        self._config, self._slots_held = config, 0
        self._locking: set[int] = set()  # rows whose prompt's checkpoint is charged to a unified pool
        self.sessions = Sessions(self.table, self.pool, self.states)
        self.markers = Markers(pools, self.table, config.backend) if config.verify else None
        self.faults: list[str] = []
        self.pool.serve(self.table)
        # On demand, a row has only its working entry.
        self._working = self.states is not None and config.slots_on_demand
        self.slots_per_request = 1 if self._working else self.states.slots_per_request if self.states else 0
        self._rows_with_slots: set[int] = set()

    # A step

    def extend(self, batch: Batch, ends: Ints) -> bool:
        """Grow each request to `ends`, or none if they do not all fit."""
        return self._took(batch, ends, self.pool.extend(self.table, batch.rows, batch.lens, ends))

    def decode(self, batch: Batch, num_tokens: int, evict_to: Ints | None = None) -> bool:
        """Evict up to `evict_to`, then grow each request by `num_tokens`, or none if they do not all fit.

        For one token each, that and the release of finished requests are one fused step.
        """
        ends = batch.lens + num_tokens
        if evict_to is not None:
            self._queue_evictions(batch, evict_to)
        if self._config.unified:
            self.flush()
            if self.short_of(self.growth(batch, ends)):
                return False
        if num_tokens > 1:
            self.flush()
            return self.extend(batch, ends)
        slots = self.pool.step_rows(batch.rows, ends)
        return slots is not None and self._took(batch, ends, *slots)

    def evict(self, batch: Batch, ends: Ints) -> None:
        """Give up each request's whole window pages before `ends`."""
        self._queue_evictions(batch, ends)
        self.flush()

    def truncate(self, batch: Batch, lens: Ints) -> None:
        """Give back what each request holds past `lens`."""
        self._check_tokens(batch, lens)
        self._release(batch, lens)

    def release(self, batch: Batch, *, soon: bool = False) -> None:
        """Give back all that the requests hold, their rows too. With `soon`, pages wait for `decode` or `flush`."""
        self.flush()
        self._check_all(batch)
        in_session = np.array([request in self.sessions for request in batch.ids.tolist()], bool)
        if in_session.any():
            self.sessions.abort(batch[in_session].holdings())
        if plain := batch[~in_session]:
            for released in np.stack([plain.rows, plain.starts, plain.lens, plain.evicted], 1).tolist():
                self.pool.stage_release(*released)
            if not soon:
                self.flush()
            if self.states:
                self.states.release(plain.rows)
        self._free(batch.rows.tolist())

    def flush(self) -> None:
        """Release the pages that were waiting for a fused step."""
        self.pool.apply_staged()

    def tick(self) -> None:
        for pool in self._wholes:
            self._noting_faults(pool.tick)

    # State slots

    def acquire(self, batch: Batch) -> bool:
        """Give each request the state slots that it lacks, or none if they do not all fit."""
        fresh = [row for row in batch.rows.tolist() if row not in self._rows_with_slots]
        if not self.states or not (needed := len(fresh) if self._working else self.states.needs(batch.rows)):
            return True
        self._check_states(batch)
        if self.short_of(Room(slots=needed)):
            return False
        if self._working:
            self.states.acquire_working(fresh)
        elif not self.states.acquire(batch.rows):
            return False
        self._rows_with_slots.update(fresh)
        self._slots_held += needed
        if self.markers:
            self.markers.write_states(self._state_slots(batch), batch.ids)
        return True

    def checkpoint(self, batch: Batch, positions: Ints | int = 0) -> bool:
        """Write a new checkpoint for each request, or for none. One to be donated is marked with its position."""
        if not self.states:
            return True
        self._check_states(batch)
        borrowed = Room(slots=len(batch) if self._config.policy == "lazy" else 0)
        slots = None if self.short_of(borrowed) else self.states.track(batch.rows)
        if slots is None:
            return False
        if self.markers:
            self.markers.write_states(slots, batch.ids, positions)
        self.states.commit(batch.rows)
        return True

    def lock_checkpoint(self, row: int) -> bool:
        """Charge a unified pool for the checkpoint of a prompt, which SGLang keeps while the request runs."""
        if row not in self._locking and not self.short_of(Room(slots=1)):
            self._locking.add(row)
        return row in self._locking

    def unlock_checkpoint(self, row: int) -> None:
        self._locking.discard(row)

    # Sessions

    def park(self, batch: Batch) -> None:
        for request, holding in batch.holdings().items():
            self.sessions.park(request, holding)

    def idle(self) -> Mapping[int, Holding]:
        """The sessions between two turns, by request, longest idle first."""
        return cast(Mapping[int, Holding], self.sessions.idle())

    def resume(self, request: int) -> Holding:
        return self.sessions.resume(request)

    def close(self, requests: list[int]) -> None:
        """Give back all that these idle sessions hold."""
        idle = self.idle()
        batch = Batch.of([(request, idle[request], Turn()) for request in requests])
        self._check_all(batch)
        self.sessions.close(requests)
        self._free(batch.rows.tolist())

    # The prefix cache

    def donate(self, one: Batch, tail: int, end: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Part a request from its pages up to `end` and its checkpoint. Their slots are the caller's.

        On demand, the checkpoint is written now, to a slot that must be free.
        """
        self.evict(one, np.array([tail]))
        slots = self.table[one.rows[0], one.starts[0] : end].clone()
        one.starts[:] = one.evicted[:] = end
        if not (self.states and self._working):
            return slots, self.states.donate(one.rows) if self.states else None
        state_slot = self.states.alloc(1)
        self._slots_held += 1
        if self.markers and state_slot is not None:
            self.markers.write_states(state_slot, one.ids, end)
        return slots, state_slot

    def attach(self, row: int, prefix: Prefix) -> bool:
        """Put a prefix's own tokens in `row`, on fresh pages if they are on the host. False if those do not fit."""
        pages, run = prefix.pages, prefix.at(row)
        if pages.slots is not None:
            self.table[row, prefix.start : prefix.end] = pages.slots
        else:
            if isinstance(self.pool, WindowPool):
                pages.slots = self.pool.extend(self.table, run.rows, run.starts, run.lens, window_starts=run.evicted)
            else:
                pages.slots = self.pool.extend(self.table, run.rows, run.starts, run.lens)
            if pages.slots is None:
                return False
            if self.markers and pages.saved:
                self.markers.load_tokens(run, pages.saved)
            pages.saved = None
        self._check_tokens(run, run.starts)
        return True

    def restore(self, one: Batch, prefix: Prefix) -> None:
        """Copy a prefix's checkpoint, from the device or the host, into a request's working slot."""
        if self.markers and (state := prefix.state):
            working = self._state_slots(one)[:, 0]
            if state.slots is not None:
                self.markers.copy_state(working, state.slots)
            elif state.saved:
                self.markers.load_state(working, state.saved)
            self.markers.check_states(working, np.array([prefix.writer]), prefix.end)
            self.markers.write_states(working, one.ids)

    def unload(self, prefix: Prefix, piece: Piece, *, save: bool) -> None:
        """Free a prefix's pages or checkpoint on the device, with or without a copy on the host."""
        assert piece.slots is not None
        markers, saved = self.markers, []
        if piece is prefix.pages:
            # Through the table, because `release` counts a part of the window peers at once and `free_segments` cannot.
            run = prefix.at(self._spare_row)
            self.table[self._spare_row, prefix.start : prefix.end] = piece.slots
            self._check_tokens(run, run.starts)
            saved = markers.save_tokens(run) if markers and save else []
            self._release(run, run.starts)
        elif self.states:
            if markers:
                markers.check_states(piece.slots, np.array([prefix.writer]), prefix.end)
                saved = markers.save_state(piece.slots) if save else []
            self.states.free(piece.slots, counted=True)
            self._slots_held -= 1
        piece.slots, piece.saved = None, saved if save else None

    # Accounts

    def free(self) -> list[int]:
        """Per pool. Exact, because every free that is made here is one that the host can count."""
        free = [ring.available() for ring in self._rings]
        if self._config.unified:
            slot = self._config.slot_tokens
            free[0] -= self._slots_held * (slot - self.pool.page_size) + len(self._locking) * slot
        return free

    def spare(self, evictable: Room) -> Room:
        """What is free or `evictable`. Of a unified pool, all as `full` tokens."""
        free = dict(zip(self._capacities, self.free(), strict=True))
        if "unified" in free:
            return Room(free["unified"] + self._in_tokens(evictable))
        full, window, slots = evictable
        return Room(free["full"] + full, free.get("window", 0) + window, free.get("state", 0) + slots)

    def growth(self, batch: Batch, ends: Ints) -> Room:
        page = self.pool.page_size
        tokens = int((whole_pages(ends, page) - whole_pages(batch.lens, page)).sum())
        return Room(tokens, tokens * self._config.windowed)

    def short_of(self, needed: Room) -> str | None:
        """The first pool that lacks so much."""
        wants = {"full": needed.full, "window": needed.window, "state": needed.slots}
        wants["unified"] = self._in_tokens(needed)
        pools = zip(self._capacities, self.free(), strict=True)
        return next((name for name, free in pools if wants[name] > free), None)

    def stats(self) -> list[PoolStats]:
        return [pool.stats() for pool in self._wholes]

    def balance(self, slots: list[torch.Tensor], states: list[torch.Tensor]) -> None:
        """With nothing running, note a fault unless these cached slots are just what the pools lack."""
        self._noting_faults(lambda: self.sessions.check_leaks(cached_slots=slots, cached_states=states))

    def leaked(self) -> int:
        """Settle and audit the pools, which should be empty by now, and count the pages and slots that they lack."""
        for pool in self._wholes:
            self._noting_faults(pool.settle)
            self._noting_faults(pool.audit)
        return sum(abs(ring.capacity - ring.available) for stats in self.stats() for ring in stats.rings)

    def _in_tokens(self, room: Room) -> int:
        return room.full + room.window + room.slots * self._config.slot_tokens

    def _free(self, rows: list[int]) -> None:
        self.free_rows += rows
        self._locking.difference_update(rows)
        self._slots_held -= len(rows) * self.slots_per_request
        self._rows_with_slots.difference_update(rows)

    def _queue_evictions(self, batch: Batch, ends: Ints) -> None:
        ends = ends - ends % self.pool.page_size
        (due,) = (ends > batch.evicted).nonzero()
        if not len(due) or not isinstance(self.pool, WindowPool):
            return
        leaving, ends = batch[due], ends[due]
        if self.markers:
            self.markers.check_window(leaving, leaving.evicted, ends)
        batch.evicted[due] = ends
        self.pool.stage_evictions(np.stack([leaving.rows, leaving.evicted, ends], 1).tolist())

    def _took(self, batch: Batch, ends: Ints, slots: torch.Tensor | None, peers: torch.Tensor | None = None) -> bool:
        if slots is None:
            return False
        if self.markers:
            self.markers.write(batch, ends, slots, peers)
        batch.lens[:] = ends
        return True

    def _release(self, batch: Batch, lens: Ints) -> None:
        if isinstance(self.pool, WindowPool):
            self.pool.release(self.table, batch.rows, lens, batch.lens, evicted=batch.evicted)
        else:
            self.pool.release(self.table, batch.rows, lens, batch.lens)
        batch.lens[:] = lens

    def _check_all(self, batch: Batch) -> None:
        self._check_tokens(batch, batch.starts)
        self._check_states(batch)

    def _check_tokens(self, batch: Batch, starts: Ints) -> None:
        if self.markers:
            self.markers.check_full(batch, starts, batch.lens)
            self.markers.check_window(batch, np.maximum(starts, batch.evicted), batch.lens)

    def _check_states(self, batch: Batch) -> None:
        if self.markers and self.states and batch:
            self.markers.check_states(self._state_slots(batch), batch.ids)

    def _state_slots(self, batch: Batch) -> torch.Tensor:
        assert self.states
        return self.states.slots.index_select(0, torch.from_numpy(batch.rows).to(self.table.device))

    def _noting_faults(self, call: Callable[[], object]) -> None:
        try:
            call()
        except PoolFault as fault:
            self.faults.append(str(fault))
