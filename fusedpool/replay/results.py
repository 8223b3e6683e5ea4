"""What SGLang does with a step's results: it writes Mamba checkpoints, and hands tokens to the prefix cache.

A model without state slots caches each chunk of a prompt once it is prefilled, and the output when the request ends.
A Mamba model caches tokens only up to a checkpoint. It does that when the request ends, and sooner at a **branch**: the
end of a prefix that other requests share, and that has no checkpoint yet.
"""

import numpy as np

from fusedpool.replay import windows
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import TRACK_TOKENS, Config
from fusedpool.replay.memory import Memory, Room
from fusedpool.replay.prefix import Prefix
from fusedpool.replay.record import Record
from fusedpool.replay.state_slots import StateSlots
from fusedpool.replay.trace import Bools, Ints


class Results:
    def __init__(
        self, config: Config, memory: Memory, cache: PrefixCache, on_demand: StateSlots | None, record: Record
    ) -> None:
        self._config, self._memory, self._cache, self._record = config, memory, cache, record
        self._on_demand = on_demand

    def note_prefill(self, chunk: Batch, starts: Ints) -> None:
        """The requests of `chunk` are being prefilled from `starts`."""
        config, grid = self._config, self._config.checkpoint_grid
        self._cache.note_together(chunk.ids.tolist())
        if config.windowed:
            windows.lock_prompts(config, chunk, starts)
        if config.writes_checkpoints:
            # A chunk writes one checkpoint, the last that it can. A branch has it instead if a later chunk writes one.
            ends = starts + (chunk.lens - starts) // grid * grid
            ends -= ends % config.page_size
            at_branch = (starts < chunk.branches) & (chunk.branches < ends) & ((chunk.branches - starts) % grid == 0)
            ends = np.where(at_branch & (chunk.prefill_lens - chunk.lens >= grid), chunk.branches, ends)
            self._write_checkpoints(chunk, ends, ends > starts)

    def note_decode(self, running: Batch, old_lens: Ints) -> None:
        if not self._config.writes_checkpoints:
            return
        ends = running.lens // TRACK_TOKENS * TRACK_TOKENS
        is_due = ends > old_lens
        self._write_checkpoints(running, ends, is_due)
        if on_demand := self._on_demand:
            on_demand.step += 1
            if is_due.any() or (self._config.unified and self._cache.is_on):
                on_demand.fit(running, for_tokens=not is_due.any())

    def cache_prompts(self, batch: Batch) -> None:
        """Cache what the requests have prefilled, and free the window pages that have left their windows."""
        config, memory = self._config, self._memory
        prefilled = np.minimum(batch.lens, batch.prefill_lens)
        whole_pages = prefilled // config.page_size * config.page_size
        is_due = batch.starts < (np.minimum(batch.checkpoints, whole_pages) if config.stateful else whole_pages)
        if config.stateful and not config.windowed:  # With a window, SGLang caches each of a prompt's checkpoints.
            is_due &= batch.checkpoints == batch.branches
        for index in np.flatnonzero(is_due) if self._cache.is_on else ():
            if config.stateful:
                self._cache_checkpoint(batch[index : index + 1])
            else:
                self._cache_pages(batch[index : index + 1], int(prefilled[index]))
        if config.windowed:
            batch.locked[:] = np.minimum(batch.locked, np.maximum(whole_pages - batch.starts, 0))
            memory.evict(batch, windows.evictable(config, batch) * (batch.lens <= batch.prefill_lens + 1))
        if config.unified and config.windowed and not self._on_demand:  # The cache keeps a prompt's checkpoint locked.
            for row in batch.rows[prefilled >= config.checkpoint_grid].tolist():
                if row not in memory.locked_checkpoints and self._cache.evictor.make_room(Room(slots=1)):
                    memory.locked_checkpoints.add(row)

    def release(self, batch: Batch, *, soon: bool) -> None:
        """Cache what finished requests have computed, and give back the rest. `soon` is as in `Memory.release`."""
        cache, left = self._cache, dict[int, Prefix | None]()
        for index, request in enumerate(batch.ids.tolist()) if cache.is_on else ():
            one = batch[index : index + 1]
            if self._config.stateful:
                # With no checkpoint of its own, it leaves the one that it resumed from, if that is still there.
                resumed = held if (held := cache.held_by(request)) and held.state else None
                left[request] = cache.insert(one, self._checkpoint_len(one)) or resumed
            else:
                computed = max(one.final_lens[0] - 1, one.prompt_lens[0])  # The last output token has no slot.
                self._cache_pages(one, int(min(one.lens[0], computed)))
        self._memory.release(batch, soon=soon)
        for request, length in zip(batch.ids.tolist(), batch.lens.tolist(), strict=True):
            if prefix := left.get(request):
                cache.add_state(prefix, request)  # in a slot that the request has just given back
            if self._on_demand:
                self._on_demand.note_finish(request, length, prefix)
            cache.let_go(request)

    def _cache_pages(self, one: Batch, end: int) -> None:
        """Each insert keeps the window that ends there, so a later prompt can resume at any of these places."""
        for stop in sorted({int(one.branches[0]), self._cache.stand_in_len(int(one.ids[0])), end}):
            if stop <= end:
                self._cache.insert(one, stop)

    def _cache_checkpoint(self, one: Batch) -> None:
        """The request runs on, so the cache's checkpoint takes one more slot."""
        request, cache = int(one.ids[0]), self._cache
        if not cache.evictor.make_room(Room(slots=1)):
            return
        if prefix := cache.insert(one, self._checkpoint_len(one)):
            cache.add_state(prefix, request)
            if self._on_demand and prefix.end == one.branches[0]:
                self._on_demand.note_shared(request, prefix)

    def _checkpoint_len(self, one: Batch) -> int:
        """A checkpoint past the trace's keys could never be matched, so one at the last key may stand in for it."""
        checkpoint, stand_in = int(one.checkpoints[0]), self._cache.stand_in_len(int(one.ids[0]))
        return stand_in if one.starts[0] < stand_in < checkpoint else checkpoint

    def _write_checkpoints(self, batch: Batch, ends: Ints, is_due: Bools) -> None:
        """A request that finds no slot for its new checkpoint keeps its old one."""
        (due,) = is_due.nonzero()
        if not len(due):
            return
        if self._on_demand:
            is_sure = (batch.checkpoints > batch.starts) | (ends == batch.branches)
            written = [
                index
                for index in due
                if is_sure[index] or self._on_demand.writes(int(batch.ids[index]), int(batch.lens[index]))
            ]
        elif self._memory.checkpoint(batch[due]):
            written = list(due)
        else:  # One free slot serves them all in turn, since each new checkpoint frees the old one.
            written = [index for index in due if self._write_checkpoint(batch[index : index + 1])]
        batch.checkpoints[written] = ends[written]
        self._record.skipped_checkpoints += len(due) - len(written)

    def _write_checkpoint(self, one: Batch) -> bool:
        return self._cache.evictor.make_room(Room(slots=1)) and self._memory.checkpoint(one)
