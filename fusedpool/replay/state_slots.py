"""The plugin's state slots on demand, in a replay: which requests have a slot set aside for a checkpoint.

A running request's checkpoint is counted here, but takes no slot of the pool until the prefix cache gets it.
"""

from collections.abc import Hashable

import numpy as np

from fusedpool.admission.checkpoints import Prompt
from fusedpool.admission.counts import Counts
from fusedpool.admission.slot_shares import SlotShares
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import TRACK_TOKENS, Config, Sizes
from fusedpool.replay.memory import Room
from fusedpool.replay.prefix import Prefix
from fusedpool.replay.record import Record
from fusedpool.replay.stock_budget import Candidate
from fusedpool.replay.trace import Trace
from fusedpool.replay.waiting import Waiting


class StateSlots(SlotShares):
    def __init__(
        self,
        trace: Trace,
        config: Config,
        sizes: Sizes,
        counts: Counts,
        cache: PrefixCache,
        waiting: Waiting,
        record: Record,
    ) -> None:
        stock_cap = sizes.max_running if config.unified else sizes.capacities["state"] // config.stock_slots_per_row
        super().__init__(
            counts, config.checkpoint_grid, _has_state, stock_cap=stock_cap, host_tier=config.host_tokens > 0
        )
        self._trace, self._config, self._cache, self._waiting, self._record = trace, config, cache, waiting, record
        self._max_running = sizes.max_running
        self._prompts: dict[int, Prompt] = {}  # of the requests that have arrived and not ended
        self._num_started = self._num_keeping = self._num_idle = 0
        self._running = self._chunked = Batch.of([])  # in this pass
        self._spare = self._running.ids  # indices of those whose checkpoints may be given up, the shortest first
        self.step = 0  # decode passes so far

    def note_arrival(self, request: int) -> None:
        if request not in self._prompts:  # Otherwise it was retracted, or comes for its next turn.
            keys = self._cache.block_keys(request, int(self._trace.prompts[request]) - 1)
            self._prompts[request] = self.policy.note_arrival(keys, self.step)

    def note_batch(self, running: Batch, chunked: Batch, num_idle: int) -> None:
        """Open an admission pass. `num_idle` sessions are between two turns."""
        self._running, self._chunked, self._num_idle, self._num_started = running, chunked, num_idle, 0
        self.open_pass(min(self._num_running() + num_idle + len(self._waiting), self._max_running))

    def _num_running(self) -> int:
        return len(self._running) + len(self._chunked) + self._num_started

    def _weigh(self) -> None:
        queue, batch = self._waiting.queue, self._running + self._chunked
        ids = batch.ids.tolist()
        if self._priced:
            front = map(self._prompts.__getitem__, queue if self._cache.is_on else ())
            self._reprice(self.step, [self._prompts[request] for request in ids], front, len(queue))
        keeps = np.array(list(map(self.keeps, ids, batch.lens.tolist())), bool)
        keeps |= (batch.branches > batch.starts) & (batch.lens <= batch.prefill_lens)
        holds = batch.checkpoints > batch.starts
        # Until a request has written a checkpoint, it keeps the cached one that it resumed from, and needs no slot.
        borrows = keeps & (batch.starts > 0) & ~holds
        self._num_keeping = int((keeps & ~borrows).sum()) + self._num_idle
        spare = np.flatnonzero((holds & ~keeps)[: len(self._running)])
        self._spare = spare[np.argsort(batch.lens[spare], kind="stable")]
        if self._priced and self._cache.is_on:
            self.unlock_sources(batch[~borrows])
        self._cache.evictor.evict_last(self._kept[::-1])

    def branch_len(self, request: int, cached_len: int) -> int:
        """Where the plugin stops a prefill to cache a prefix that many prompts share; or 0."""
        return self.branch_point(self._prompts[request], cached_len) or 0

    def set_aside(self, new: Candidate) -> int:
        """The slots that this request cannot have for its working state, though they are free or evictable."""
        self.policy.note_match(self._prompts[new.request], new.held.start)
        num_checkpoints = self._num_keeping + len(self._spare) + self._is_owed(new)
        return self._set_aside(self._num_running(), self._cache.held_by(new.request), num_checkpoints)

    def _give_up(self, count: int, *, even_kept: bool) -> bool:
        given_up, self._spare = self._spare[:count], self._spare[count:]
        self._running.checkpoints[given_up] = 0
        self._record.skipped_checkpoints += len(given_up)
        return len(given_up) > 0

    def note_start(self, new: Candidate) -> None:
        self.policy.note_start(self._prompts[new.request], new.held.start, self.step)
        self._num_started += 1
        self._num_keeping += self._is_owed(new)
        self._note_resume(self._cache.held_by(new.request))

    def _is_owed(self, new: Candidate) -> bool:
        return new.branch > new.held.length or self.keeps(new.request, new.turn.prefill_len)

    def keeps(self, request: int, length: int) -> bool:
        """Whether a request of `length` tokens has a slot set aside for its checkpoint. A session always has."""
        return not self._priced or self._config.turns > 1 or self.policy.keeps(self._prompts[request], length)

    def writes(self, request: int, length: int) -> bool:
        """Whether a request asks for a slot for a new checkpoint. `fit` takes back those that there is no room for."""
        return self.keeps(request, length) or not (self._is_short and self._waiting)

    def fit(self, running: Batch, *, for_tokens: bool = False) -> None:
        """Leave a slot free for each checkpoint of a running request, or give the checkpoint up, the shortest first.

        The cache's checkpoints that are worth their slots go before those that requests keep. `for_tokens` says that
        new tokens have taken the room, in a unified pool, so that cached pages go first.
        """
        config, holders = self._config, np.flatnonzero(running.checkpoints > running.starts)
        if for_tokens and len(holders) > self._num_unused(0):
            self.unlock_sources(running)
        num_over = len(holders) - self._num_unused(0 if for_tokens else config.uncounted_tokens)
        if (num_over_kept := num_over + self._num_kept(len(running))) > 0:
            lens = running.lens[holders]
            keeps = np.array(list(map(self.keeps, running.ids[holders].tolist(), lens.tolist())), bool)
            num_shed = max(min(num_over_kept, int((~keeps).sum())), num_over)
            running.checkpoints[holders[np.lexsort((lens, keeps))[:num_shed]]] = 0
            self._record.skipped_checkpoints += num_shed
        count = running.num_checkpoints
        self._cache.evictor.make_room(Room(count * config.slot_tokens) if for_tokens else Room(slots=count))

    def _num_unused(self, uncounted_tokens: int) -> int:
        """The state slots that are free or evictable."""
        return int(max(self._cache.evictor.left(Room())[self.pool] - uncounted_tokens, 0) // self._slot_size)

    def unlock_sources(self, running: Batch) -> None:
        """Let the cache evict the checkpoints that these requests have resumed from, once they decode."""
        for request in running.ids[running.lens > running.prefill_lens].tolist():
            self._cache.unlock_state(request)

    def note_shared(self, request: int, prefix: Prefix) -> None:
        """The prefix cache has taken a running request's checkpoint at its branch."""
        self.policy.note_shared(self._prompts[request], self._key(request, prefix.end), prefix.end, prefix, self.step)

    def note_finish(self, request: int, length: int, left: Prefix | None) -> None:
        """A request has ended at `length` tokens. `left` is the prefix whose checkpoint it left in the cache."""
        if left:
            length = left.end
        elif self._cache.is_on:  # where its checkpoint would have been
            length = max(length // TRACK_TOKENS * TRACK_TOKENS, int(self._trace.prompts[request]))
            length = min(length, self._cache.named_len(request) or length)
        self.policy.note_finish(self._prompts.pop(request), self._key(request, length), length, left, self.step)

    def _key(self, request: int, length: int) -> Hashable:
        keys = self._cache.block_keys(request, length) if length <= self._cache.named_len(request) else []
        return keys[-1] if keys else ("unnamed", request)


def _has_state(prefix: Prefix) -> bool:
    return prefix.state is not None and prefix.state.slots is not None
