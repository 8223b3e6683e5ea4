"""The pools, the table and the markers: everything that requests, sessions and the prefix cache hold."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch

from fusedpool import Holding, PoolFault, PoolShape, PoolStats, Sessions, WindowPool
from fusedpool.admission.counts import whole_pages
from fusedpool.replay.batch import Batch, Turn
from fusedpool.replay.config import Config, Sizes, running_limit
from fusedpool.replay.markers import Markers
from fusedpool.replay.pools import build_pools
from fusedpool.replay.prefix import Piece, Prefix
from fusedpool.replay.trace import Ints


class Stalled(Exception):
    """The pools refused what they must have room for, so they have lost pages."""


class Room(NamedTuple):
    """An amount of memory: tokens of the full pool, tokens of the window pool, and state slots."""

    full: int = 0
    window: int = 0
    slots: int = 0

    def plus(self, other: "Room") -> "Room":
        return Room(self.full + other.full, self.window + other.window, self.slots + other.slots)


class Memory:
    """Carries out the scheduler's decisions on the real pools, and keeps each `Batch` in step with them.

    No other part of the replay changes a pool.
    """

    def __init__(self, config: Config, sizes: Sizes) -> None:
        pools = build_pools(config, sizes)
        self.pool, self.states = pools.pages, pools.states
        self._wholes, self._rings = pools.wholes, pools.rings
        unified = 1, int(config.windowed), config.slot_tokens
        costs = {"full": (1, 0, 0), "window": (0, 1, 0), "state": (0, 0, 1), "unified": unified}
        self.shapes = {name: PoolShape(size, *costs[name]) for name, size in sizes.capacities.items()}
        # Left unwritten, so that the host maps only the part of each row that a request reaches.
        self.table = torch.empty(sizes.max_running + 1, sizes.max_len, dtype=torch.int32, device=self.pool.device)
        self._spare_row = sizes.max_running  # for a cached prefix on its way out
        self.free_rows = list(reversed(range(running_limit(config, sizes))))
        self._config, self._slots_held = config, 0
        self.locked_checkpoints: set[int] = set()  # rows that a unified pool is charged one more slot for
        self.sessions = Sessions(self.table, self.pool, self.states)
        self.markers = Markers(pools, self.table, config.backend) if config.verify else None
        self.faults: list[str] = []
        self.pool.serve(self.table)
        # On demand, or with no checkpoints, a row has only its working entry.
        self._working = config.stateful and (config.slots_on_demand or not config.writes_checkpoints)
        self.slots_per_request = 1 if self._working else self.states.slots_per_request if self.states else 0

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

    def leap(self, batch: Batch, lens: Ints, evicted: Ints) -> None:
        """Make each request hold what many decodes would leave it: `lens` tokens, with window pages from `evicted`."""
        self.flush()
        self.truncate(batch, batch.starts)
        slots = self._allocate_whole(replace(batch, lens=lens, evicted=evicted))
        if not self._took(batch, lens, slots):
            raise Stalled("the pools refused pages that were free")
        batch.evicted[:] = evicted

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

    def acquire(self, new: Batch) -> bool:
        """Give each new request its state slots, or none if they do not all fit."""
        if not self.states or not new:
            return True
        if self.short_of(Room(slots=len(new) * self.slots_per_request)):
            return False
        if self._working:
            self.states.acquire_working(new.rows.tolist())
        elif not self.states.acquire(new.rows):
            return False
        self._slots_held += len(new) * self.slots_per_request
        if self.markers:
            self.markers.write_states(self.markers.state_slots(new), new.ids)
        return True

    def checkpoint(self, batch: Batch) -> bool:
        """Write a new checkpoint for each request, or for none if there are too few slots."""
        assert self.states
        if self.markers:
            self.markers.check_requests(batch)
        borrowed = Room(slots=len(batch) if self._config.policy == "lazy" else 0)
        slots = None if self.short_of(borrowed) else self.states.track(batch.rows)
        if slots is None:
            return False
        if self.markers:
            self.markers.write_states(slots, batch.ids)
        self.states.commit(batch.rows)
        return True

    # Sessions

    def park(self, batch: Batch) -> None:
        """Keep what the requests hold until their next turns."""
        for request, holding in batch.holdings().items():
            self.sessions.park(request, holding)

    def idle(self) -> Mapping[int, Holding]:
        """The sessions between two turns, by request, longest idle first."""
        return cast(Mapping[int, Holding], self.sessions.idle())

    def close(self, requests: list[int]) -> None:
        """Give back all that these idle sessions hold."""
        idle = self.idle()
        batch = Batch.of([(request, idle[request], Turn()) for request in requests])
        self._check_all(batch)
        self.sessions.close(requests)
        self._free(batch.rows.tolist())

    # The prefix cache

    def give_pages(self, one: Batch, end: int) -> torch.Tensor:
        """Part a request from its pages up to `end`, and return their slots."""
        slots = self.table[one.rows[0], one.starts[0] : end].clone()
        one.starts[:], one.evicted[:] = end, np.maximum(one.evicted, end)
        return slots

    def drop_pages(self, one: Batch, prefix: Prefix) -> None:
        """Free a request's copy of a cached prefix's tokens. It goes on with the cache's pages."""
        end = prefix.end
        self.truncate(replace(one, lens=np.array([end]), evicted=np.minimum(one.evicted, end)), one.starts)
        self._put_in_row(int(one.rows[0]), prefix)
        one.starts[:], one.evicted[:] = end, np.maximum(one.evicted, end)

    def new_state(self, request: int, position: int) -> Piece:
        """A slot of the cache's own, with the request's checkpoint at `position`."""
        assert self.states
        slot = self.states.alloc(1)
        if slot is None:
            raise Stalled("the state pool refused a slot that was free")
        self._slots_held += 1
        if self.markers:
            self.markers.write_states(slot, np.array([request]), position)
        return Piece(request, slot)

    def attach(self, row: int, prefix: Prefix) -> bool:
        """Put a prefix's own tokens in `row`, on fresh pages if they are on the host. False if those do not fit."""
        pages, run = prefix.pages, prefix.at(row)
        if pages.slots is not None:
            self._put_in_row(row, prefix)
        else:
            pages.slots = self._allocate_whole(run)
            if pages.slots is None:
                return False
            if self.markers:
                self.markers.load_tokens(run, pages.saved)
        self._check_tokens(run, run.starts)
        return True

    def evict_window(self, prefix: Prefix) -> None:
        """Free a prefix's window pages, and keep its full pages."""
        run = self._put_in_row(self._spare_row, prefix)
        self.evict(run, run.lens)
        prefix.window_start = prefix.end

    def unload(self, prefix: Prefix, piece: Piece, *, save: bool) -> None:
        """Free a prefix's pages or checkpoint on the device, with or without a copy on the host."""
        assert piece.slots is not None
        markers = self.markers
        if piece is prefix.pages:
            run = self._put_in_row(self._spare_row, prefix)
            self._check_tokens(run, run.starts)
            piece.saved = markers.save_tokens(run) if markers and save else []
            self._release(run, run.starts)
        elif self.states:
            if markers:
                markers.check_states(piece.slots, np.array([piece.writer]), prefix.end)
                piece.saved = [markers.save_state(piece.slots)] if save else []
            self.states.free(piece.slots, counted=True)
            self._slots_held -= 1
        piece.slots = None

    # Accounts

    def free(self) -> list[int]:
        """The free tokens or slots of each pool. They are exact, since the host can count every free made here."""
        free = [ring.available() for ring in self._rings]
        if self._config.unified:
            slot = self._config.slot_tokens
            free[0] -= self._slots_held * (slot - self.pool.page_size) + len(self.locked_checkpoints) * slot
        return free

    def left(self, taken: Room, freed: Room) -> dict[str, int]:
        """What each pool would have free if so much were taken, and so much freed."""
        pools = zip(self.shapes.items(), self.free(), strict=True)
        return {name: free + shape.cost(*freed) - shape.cost(*taken) for (name, shape), free in pools}

    def growth(self, batch: Batch, ends: Ints) -> Room:
        """The new pages that the requests need to grow to `ends`."""
        page = self.pool.page_size
        tokens = int((whole_pages(ends, page) - whole_pages(batch.lens, page)).sum())
        return Room(tokens, tokens if self._config.windowed else 0)

    def short_of(self, needed: Room) -> str | None:
        """The name of the first pool that has less free than is `needed`, or None."""
        return next((name for name, left in self.left(needed, Room()).items() if left < 0), None)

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

    def _free(self, rows: list[int]) -> None:
        self.free_rows += rows
        self.locked_checkpoints.difference_update(rows)
        self._slots_held -= len(rows) * self.slots_per_request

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

    def _put_in_row(self, row: int, prefix: Prefix) -> Batch:
        """Cached pages are freed through the table too, where a pool counts them at once. `free_segments` cannot."""
        assert prefix.pages.slots is not None
        self.table[row, prefix.start : prefix.end] = prefix.pages.slots
        return prefix.at(row)

    def _allocate_whole(self, batch: Batch) -> torch.Tensor | None:
        """Pages for each request from `starts` to `lens`, with window pages only from `evicted` on."""
        if isinstance(self.pool, WindowPool):
            return self.pool.extend(self.table, batch.rows, batch.starts, batch.lens, window_starts=batch.evicted)
        return self.pool.extend(self.table, batch.rows, batch.starts, batch.lens)

    def _release(self, batch: Batch, lens: Ints) -> None:
        self.pool.release(self.table, batch.rows, lens, batch.lens, evicted=batch.evicted)
        batch.lens[:] = lens

    def _check_all(self, batch: Batch) -> None:
        self._check_tokens(batch, batch.starts)
        if self.markers and self.states and batch:
            self.markers.check_requests(batch)

    def _check_tokens(self, batch: Batch, starts: Ints) -> None:
        if self.markers:
            self.markers.check_tokens(batch, starts)

    def _noting_faults(self, call: Callable[[], object]) -> None:
        try:
            call()
        except PoolFault as fault:
            self.faults.append(str(fault))
