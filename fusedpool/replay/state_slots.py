"""The plugin's state slots on demand, in a replay: which requests have a slot set aside for a checkpoint.

The plugin's own `CheckpointPolicy` decides that. A running request's checkpoint is counted here, but takes no slot of
the pool until the prefix cache gets it.
"""

from collections.abc import Hashable

import numpy as np

from fusedpool.admission.checkpoints import CheckpointPolicy, Prompt, sure_requests
from fusedpool.admission.counts import Refusal
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import TRACK_TOKENS, Config, Sizes
from fusedpool.replay.prefix import Prefix
from fusedpool.replay.record import Record
from fusedpool.replay.stock_budget import Candidate
from fusedpool.replay.trace import Trace
from fusedpool.replay.waiting import Waiting


class StateSlots:
    def __init__(
        self, trace: Trace, config: Config, sizes: Sizes, cache: PrefixCache, waiting: Waiting, record: Record
    ) -> None:
        self._trace, self._config, self._cache, self._waiting, self._record = trace, config, cache, waiting, record
        self._in_sessions = config.turns > 1  # A session always keeps its checkpoint.
        self._num_slots = sizes.capacities.get("state") or sizes.capacities["unified"] // config.slot_tokens
        self._stock_cap = sizes.max_running if config.unified else self._num_slots // config.stock_slots_per_row
        self._max_running = sizes.max_running
        self._sure = 0 if config.unified else sure_requests(self._num_slots, self._stock_cap)
        self._chooses_victims = not (config.unified or config.host_tokens)
        self._policy = CheckpointPolicy(config.checkpoint_grid, self._num_slots, _has_state)
        self._prompts: dict[int, Prompt] = {}  # of the requests that have arrived and not ended
        self._num_running = self._num_keeping = self._num_idle = 0
        self._running = self._chunked = Batch.of([])  # in this pass
        self._spare = self._running.ids  # indices of those whose checkpoints may be given up, the shortest first
        self._kept: list[Prefix] = []  # the cached checkpoints that are worth their slots, the best first
        self._priced = False  # whether this pass weighs checkpoints, or keeps them all
        self._is_short = False  # whether the last pass left a request waiting for a slot
        self.step = 0  # decode passes so far

    def note_arrival(self, request: int) -> None:
        if request not in self._prompts:  # Otherwise it was retracted, or comes for its next turn.
            keys = self._keys(request, int(self._trace.prompts[request]) - 1)
            self._prompts[request] = self._policy.note_arrival(keys, self.step)

    def open_pass(self, running: Batch, chunked: Batch, num_idle: int) -> None:
        """Weigh the checkpoints before an admission pass. `num_idle` sessions are between two turns."""
        self._running, self._chunked, self._num_idle = running, chunked, num_idle
        self._num_running = len(running) + len(chunked)
        num_wanted = min(self._num_running + num_idle + len(self._waiting), self._max_running)
        self._priced, self._is_short = self._is_short or num_wanted > self._stock_cap, False
        self._weigh()

    def _weigh(self) -> None:
        waiting, batch = self._waiting, self._running + self._chunked
        ids, self._kept = batch.ids.tolist(), []
        if self._priced:
            front = map(self._prompts.__getitem__, waiting.first(self._num_slots) if self._cache.is_on else ())
            kept = self._policy.reprice(self.step, [self._prompts[request] for request in ids], front, len(waiting))
            self._kept = kept if self._chooses_victims else []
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

    def is_past_stock_cap(self) -> bool:
        return self._num_running >= self._stock_cap

    def branch_len(self, request: int, cached_len: int) -> int:
        """Where the plugin stops a prefill to cache a prefix that many prompts share; or 0."""
        is_marked = self._priced or self._config.unified
        return (is_marked and self._policy.branch_point(self._prompts[request], cached_len)) or 0

    def set_aside(self, new: Candidate) -> int:
        """The slots that this request cannot have for its working state, though they are free or evictable."""
        if self._num_running < self._sure:
            return 0
        kept = len(self._kept) - (self._cache.held_by(new.request) in self._kept)
        return kept + self._num_keeping + len(self._spare) + self._is_owed(new)

    def shed_for(self, refusal: Refusal) -> bool:
        """Give up checkpoints that are not worth their slots, for a request that waits. False if there are none.

        In a pass that has not weighed the checkpoints yet, it only does that.
        """
        if not _lacks_slots(refusal):
            return False
        if not self._priced:
            self._priced = True
            self._weigh()
            return True
        count = max(round(refusal.lacking / self._config.slot_tokens), 1) if self._config.unified else refusal.lacking
        given_up, self._spare = self._spare[:count], self._spare[count:]
        self._running.checkpoints[given_up] = 0
        self._record.skipped_checkpoints += len(given_up)
        return len(given_up) > 0

    def note_start(self, new: Candidate) -> None:
        self._policy.note_start(self._prompts[new.request], new.held.start, self.step)
        self._num_running += 1
        self._num_keeping += self._is_owed(new)
        if (resumed := self._cache.held_by(new.request)) in self._kept:
            self._kept.remove(resumed)

    def _is_owed(self, new: Candidate) -> bool:
        return new.branch > new.held.length or self.keeps(new.request, new.turn.prefill_len)

    def keeps(self, request: int, length: int) -> bool:
        """Whether a request of `length` tokens has a slot set aside for its checkpoint."""
        return not self._priced or self._in_sessions or self._policy.keeps(self._prompts[request], length)

    def note_refusal(self, refusal: Refusal | None) -> None:
        """How an admission pass ended."""
        self._is_short = refusal is not None and _lacks_slots(refusal)

    def writes(self, request: int, length: int) -> bool:
        """Whether a request asks for a slot for a new checkpoint. `shed` takes back those that there is no room for."""
        return self.keeps(request, length) or not (self._is_short and self._waiting)

    def shed(self, running: Batch, num_unused: int) -> int:
        """Give up the checkpoints that `num_unused` free or evictable slots cannot hold, and return how many.

        The shortest go first. The cache's checkpoints that are worth their slots go before those that are kept.
        """
        holders = np.flatnonzero(running.checkpoints > running.starts)
        num_kept = len(self._kept) if len(running) > self._sure else 0
        if len(holders) + num_kept <= num_unused:
            return 0
        lens = running.lens[holders]
        keeps = np.array(list(map(self.keeps, running.ids[holders].tolist(), lens.tolist())), bool)
        num_shed = max(min(len(holders) + num_kept - num_unused, int((~keeps).sum())), len(holders) - num_unused)
        running.checkpoints[holders[np.lexsort((lens, keeps))[:num_shed]]] = 0
        return num_shed

    def unlock_sources(self, running: Batch) -> None:
        """Let the cache evict the checkpoints that these requests have resumed from, once they decode."""
        for request in running.ids[running.lens > running.prefill_lens].tolist():
            self._cache.unlock_state(request)

    def note_shared(self, request: int, prefix: Prefix) -> None:
        """The prefix cache has taken a running request's checkpoint at its branch."""
        self._policy.note_shared(self._prompts[request], self._key(request, prefix.end), prefix.end, prefix, self.step)

    def note_finish(self, request: int, length: int, left: Prefix | None) -> None:
        """A request has ended at `length` tokens. `left` is the prefix whose checkpoint it left in the cache."""
        if left:
            length = left.end
        elif self._cache.is_on:  # where its checkpoint would have been
            length = max(length // TRACK_TOKENS * TRACK_TOKENS, int(self._trace.prompts[request]))
            length = min(length, self._cache.named_len(request) or length)
        self._policy.note_finish(self._prompts.pop(request), self._key(request, length), length, left, self.step)

    def _keys(self, request: int, length: int) -> list[int]:
        """A key for each place within `length` tokens where a checkpoint can be, as far as the trace names them."""
        grid = self._config.checkpoint_grid
        ends = np.arange(grid, min(length, self._cache.named_len(request)) + 1, grid)
        if self._trace.prefixes is None or not len(ends):
            return []
        keys: list[int] = (self._trace.prefixes[request][(ends - 1) // self._trace.block_tokens] ^ ends << 32).tolist()
        return keys

    def _key(self, request: int, length: int) -> Hashable:
        keys = self._keys(request, length) if length <= self._cache.named_len(request) else []
        return keys[-1] if keys else ("unnamed", request)


def _lacks_slots(refusal: Refusal) -> bool:
    return refusal.pool in ("state", "unified") and refusal.lacking > 0


def _has_state(prefix: Prefix) -> bool:
    return prefix.state is not None and prefix.state.slots is not None
