"""The plugin's state slots on demand, in a replay: which requests have a slot set aside for a checkpoint.

A replay writes only the checkpoints that its prefix cache can name. Admission still counts a slot for each request
that the plugin would let keep one.
"""

from collections.abc import Hashable, Sequence

from fusedpool.admission.checkpoints import CheckpointPolicy, Prompt, sure_requests
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.prefix import Prefix
from fusedpool.replay.trace import Ints, Trace
from fusedpool.replay.waiting import Waiting


class StateSlots:
    def __init__(
        self, trace: Trace, config: Config, sizes: Sizes, cache: PrefixCache, waiting: Waiting, prefix_lens: Ints
    ) -> None:
        """`prefix_lens` tells where each prompt's checkpoint is taken."""
        self._trace, self._cache, self._waiting, self._prefix_lens = trace, cache, waiting, prefix_lens
        self._keys = trace.prefixes if config.caches(trace) else None
        self._in_sessions = config.turns > 1  # A session always keeps its checkpoint.
        self._num_slots = sizes.capacities.get("state") or sizes.capacities["unified"] // config.slot_tokens
        self._stock_cap = sizes.max_running if config.unified else self._num_slots // config.stock_slots_per_row
        self._most = sizes.max_running
        self._sure = 0 if config.unified else sure_requests(self._num_slots, self._stock_cap)
        self._chooses_victims = not (config.unified or config.host_tokens)
        self._policy = CheckpointPolicy(trace.block_tokens, self._num_slots, cache.has_state)
        self._prompts: dict[int, Prompt] = {}  # of the requests that have arrived and not ended
        self._num_running = self._num_keeping = 0
        self._kept: list[Prefix] = []
        self._priced = False
        self.step = 0  # decode passes so far

    def note_arrivals(self, requests: list[int]) -> None:
        for request in requests:
            self._prompts[request] = self._policy.note_arrival(self._keys_of(request), self.step)

    def open_pass(self, running: Batch, num_idle: int) -> None:
        """`num_idle` sessions are between two turns."""
        waiting, ids = self._waiting, running.ids.tolist()
        self._num_running, self._kept = len(ids), []
        self._priced = not self._sure or min(len(ids) + num_idle + len(waiting), self._most) > self._stock_cap
        if self._priced:
            front = map(self._prompts.__getitem__, waiting.first(self._num_slots) if self._keys is not None else ())
            kept = self._policy.reprice(self.step, [self._prompts[request] for request in ids], front, len(waiting))
            self._kept = kept if self._chooses_victims else []
        keeping = [
            request for request, length in zip(ids, running.lens.tolist(), strict=True) if self.keeps(request, length)
        ]
        self._num_keeping = len(keeping) + num_idle
        if self._priced and self._chooses_victims:
            self._cache.evict_last([*reversed(self._kept), *filter(None, map(self._cache.held_by, keeping))])

    def is_past_stock_cap(self) -> bool:
        return self._num_running >= self._stock_cap

    def set_aside(self, request: int, length: int) -> int:
        """The slots that are not to be had for this request's working state, though they are free or evictable."""
        if self._num_running < self._sure:
            return 0
        kept = len(self._kept) - (self._cache.held_by(request) in self._kept)
        return kept + self._num_keeping + self.keeps(request, length)

    def note_start(self, request: int, length: int) -> None:
        self._policy.note_start(self._prompts[request], 0, self.step)
        self._num_running += 1
        self._num_keeping += self.keeps(request, length)
        if (resumed := self._cache.held_by(request)) in self._kept:
            self._kept.remove(resumed)

    def keeps(self, request: int, length: int) -> bool:
        return not self._priced or self._in_sessions or self._policy.keeps(self._prompts[request], length)

    def writes(self, request: int, length: int, num_unused: int) -> bool:
        """Whether a request writes its checkpoint, where so many slots are free or evictable."""
        if self.keeps(request, length):
            return num_unused > 0
        return not self._waiting and num_unused > len(self._kept) + self._num_keeping

    def note_finish(self, batch: Batch) -> None:
        """Call while the prefix cache still knows what the requests hold."""
        for request, length in zip(batch.ids.tolist(), batch.lens.tolist(), strict=True):
            prompt = self._prompts.pop(request)
            key: Hashable = ("unnamed", request)
            if count := min(int(self._prefix_lens[request]) // self._trace.block_tokens, len(prompt.keys)):
                key, length = prompt.keys[count - 1], count * self._trace.block_tokens
            held = self._cache.held_by(request)
            handle = held if held and held.key == key else None
            self._policy.note_finish(prompt, key, length, handle, self.step)

    def _keys_of(self, request: int) -> Sequence[Hashable]:
        if self._keys is None:
            return ()
        keys: list[int] = self._keys[request][: self._prefix_lens[request] // self._trace.block_tokens].tolist()
        return keys
