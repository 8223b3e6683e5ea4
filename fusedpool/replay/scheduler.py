"""SGLang's scheduler in small: prefill first, in chunks; else evict, retract if need be, and decode.

It ends for any sizes. Only a request that the empty pools can carry to its end is admitted. Once it is alone, the cache
and idle sessions give way to it, and it is retracted at most once more, to go on without the cache. A retracted request
keeps its output, so each decode brings the end closer, and each prefill between two takes memory or ends a turn.
"""

import itertools
import math

import numpy as np

from fusedpool import Holding
from fusedpool.replay import windows
from fusedpool.replay.admission import Admission
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import TRACK_TOKENS, Config, Sizes, running_limit
from fusedpool.replay.memory import Memory, Room
from fusedpool.replay.record import Record
from fusedpool.replay.state_slots import StateSlots
from fusedpool.replay.stock_budget import Candidate, StockBudget
from fusedpool.replay.trace import Ints, Trace
from fusedpool.replay.waiting import Waiting

_CHECKPOINT_GRID = 64  # SGLang takes no checkpoint of a shorter prompt.


class Stalled(Exception):
    """The pools refused what they must have room for, so they have lost pages."""


class Scheduler:
    def __init__(self, trace: Trace, config: Config, sizes: Sizes, memory: Memory, record: Record) -> None:
        self._trace, self._config, self._memory, self._record = trace, config, memory, record
        self._waiting = Waiting(trace, config, sizes)
        self.cache = PrefixCache(trace, config, memory)
        self._slots = memory.slots_per_request
        self._admission = Admission(
            config, sizes, lambda: memory.spare(self.cache.evictable()), self._waiting, len(trace), self._slots
        )
        self._random = np.random.default_rng(0)
        self._state_pool = "unified" if config.unified else "state"
        self._slots_limit_rows = running_limit(config, sizes) < sizes.max_running
        # Where each prefill takes its checkpoint: the last page boundary within the first turn's whole blocks.
        page, block = config.page_size, trace.block_tokens
        self._prefix_lens = trace.prompts // config.turns // block * block // page * page
        on_demand = config.slots_on_demand and StateSlots(
            trace, config, sizes, self.cache, self._waiting, self._prefix_lens
        )
        self._on_demand = self._admission.on_demand = on_demand or None
        # Requests that fit only without the window pages and checkpoint that a cached prefix would pin.
        self._uncached: set[int] = set()
        self._full = False  # After a refusal, SGLang admits nobody until a request leaves, but for window models.
        self._just_prefilled = False
        self._num_started = 0  # by the last prefill
        self._first_busy = 0
        self.running = self._chunked = self._nobody = Batch.of([])  # `_chunked` is the one that is half prefilled.
        self.now = 0.0

    @property
    def done(self) -> bool:
        return self._idle and self._waiting.next_arrival() == math.inf

    @property
    def busy_with(self) -> range:
        """The requests that have arrived since nothing was held or waiting."""
        return range(self._first_busy, self._waiting.num_due)

    @property
    def _idle(self) -> bool:
        return not (self.running or self._chunked or self._waiting)

    def step(self) -> None:
        """Run one prefill or decode step, if there is one, after waiting for a request if there is none.

        SGLang plans a step while the one before runs. So a request leaves, and a prompt's window pages go, a step late.
        """
        memory, running = self._memory, self.running
        if self._idle and self.now < self._waiting.next_arrival():
            idle_since, self.now = self.now, self._waiting.next_arrival()
            self._record.idle(idle_since, self.now, memory.free())
            self._admission.share.note_idle()
            self._first_busy = self._first_busy if memory.idle() else self._waiting.num_due
        arrivals = self._waiting.take_arrivals(self.now)
        if self._on_demand:
            self._on_demand.note_arrivals(arrivals)
        running.over[:] = running.lens >= running.final_lens - 1
        anyone_over, num_before = running.over.any(), len(running)
        num_tokens = self._prefill()
        prefilled = num_tokens is not None
        if not prefilled and anyone_over:
            # Only one that stops by itself is decoded once more, since its last token is not known yet.
            stops = (running.final_lens < running.cap_lens) & (running.lens < running.final_lens)
            self._finish(running.over * ~stops)
        if not prefilled and self.running:
            num_tokens = self._decode()
        if num_tokens is None:
            return
        self.now += self._config.step_seconds(num_tokens)
        num_running = len(self.running) + len(self._chunked)
        self._record.step(self.now, num_tokens, memory.free(), num_running, len(memory.idle()), len(self._waiting))
        if self._just_prefilled:
            self._cache_prompts(self.running[:num_before])
        if prefilled and self._chunked:
            self._cache_prompts(self._chunked)
        self._just_prefilled = prefilled
        if anyone_over:
            self._finish(self.running.over)
        memory.tick()

    def shut_down(self) -> None:
        """Give back what a stall left behind, balance the cache against the pools, and empty it."""
        self._release(self.running + self._chunked)
        self._close(list(self._memory.idle()))
        self._memory.flush()
        self._memory.balance(*self.cache.idle_slots())
        self.cache.clear()

    def _prefill(self) -> int | None:
        """Prefill one chunk and return its tokens, or None if nothing can start."""
        waiting, admission = self._waiting, self._admission
        if not (self.running or self._chunked):
            admission.forecaster.note_idle()
        if not self._chunked and (self._full or not waiting or (self.running and not self._has_row(waiting.head))):
            return None
        self._memory.flush()
        num_read, step = (len(self.running) - self._num_started) * self._just_prefilled, self._record.steps
        if not self._chunked and admission.is_held(step, len(self.running)):
            return None
        if self._on_demand:
            self._on_demand.open_pass(self.running + self._chunked, len(self._memory.idle()))
        budget = admission.budget(self.running, self._chunked, step=step, num_read=num_read)
        if self._chunked and not self._resume(budget):
            return None
        self._admit(budget)
        for request in itertools.filterfalse(self._never_fits, admission.passers(budget, step)):
            if not (budget.room and self._has_row(request) and self._claim(budget, request, alone=False)):
                break
            self._note_start(budget)
        num_tokens = self._start(budget) if budget.admitted else None
        admission.end_pass(budget, step)
        return num_tokens

    def _start(self, budget: StockBudget) -> int:
        """Allocate for the requests that were admitted, and return their tokens."""
        chunk = Batch.of([(new.request, new.held, new.turn) for new, _ in budget.admitted])
        starts, counts = chunk.lens.copy(), np.array([count for _, count in budget.admitted])
        while (pool := self._memory.short_of(budget.taken)) and self.cache.evict(pool):
            pass
        if not (
            self._memory.acquire(chunk)
            and all(self.cache.restore(chunk[index : index + 1]) for index in np.flatnonzero(chunk.starts))
            and self._memory.extend(chunk, starts + counts)
        ):
            raise Stalled("the pools refused a prefill that the budget admitted")
        prefix_lens = self._prefix_lens[chunk.ids]
        for index in np.flatnonzero((starts < prefix_lens) & (prefix_lens <= chunk.lens)):
            self._share(chunk[index : index + 1], int(prefix_lens[index]))
        if self._config.windowed:
            windows.lock_prompts(self._config, chunk, starts)
        self._chunked = self._nobody
        if chunk.lens[-1] < chunk.prefill_lens[-1]:
            chunk, self._chunked, self._full = chunk[:-1], chunk[-1:], False
        self.running += chunk
        self._num_started = len(chunk)
        return int(counts.sum())

    def _resume(self, budget: StockBudget) -> bool:
        """Debit the next chunk of the half-prefilled request. False if it must wait, or has been retracted."""

        def candidate() -> Candidate:
            (held,) = self._chunked.holdings().values()
            return Candidate(int(self._chunked.ids[0]), held, self._chunked.turn(0), Room())

        if budget.resume(candidate()) is not None:
            return True
        self._record.ran_short = True
        if self.running:
            return False
        self._keep_only_window(self._chunked)
        while budget.force(candidate()) is None:
            if not self._close_oldest(sparing=candidate().request):
                self._retract_last_resort()
                return False
        return True

    def _admit(self, budget: StockBudget) -> None:
        """Start waiting requests, in order, while the chunk has room."""
        waiting = self._waiting
        while waiting and budget.room and not self._full:
            request, alone = waiting.head, not self.running and not budget.admitted
            if reason := self._never_fits(request):
                waiting.pop(request)
                self._record.reject(request, reason)
                waiting.note_answer(request, self.now)
            elif self._has_row(request) and self._claim(budget, request, alone=alone):
                self._note_start(budget)
                if budget.spent:
                    self._refuse()
                    break
            elif alone:
                self._clear_way(request)
            else:
                break

    def _never_fits(self, request: int) -> str | None:
        return self._admission.never_fits(int(self._trace.prompts[request]), int(self._trace.outputs[request]))

    def _note_start(self, budget: StockBudget) -> None:
        new, _ = budget.admitted[-1]
        if (since := self._waiting.pop(new.request)) is not None:
            self._record.admit(new.request, self.now - since, new.held.start)

    def _has_row(self, request: int) -> bool:
        if self._memory.free_rows or request in self._memory.sessions:
            return True
        self._record.ran_short |= self._slots_limit_rows
        return False

    def _claim(self, budget: StockBudget, request: int, *, alone: bool) -> bool:
        """Debit a request, and give it its session's row, or a new one with its cached prefix."""
        memory, turn = self._memory, self._waiting.turn(request)
        if in_session := request in memory.sessions:
            held, extra = memory.idle()[request], Room()
        else:
            # At least one token is left to prefill, since the first output comes of it.
            most = 0 if request in self._uncached else min(turn.prefill_len - 1, int(self._prefix_lens[request]))
            cached, extra = self.cache.match(request, most)
            held = Holding(row=memory.free_rows[-1], length=cached, start=cached, evicted=cached)
            extra = extra._replace(slots=self._slots)
        new = Candidate(request, held, turn, extra)
        if budget.admit(new) is None:
            self._refuse()
            if not alone or budget.force(new) is None:
                if not in_session:
                    self.cache.let_go(request)
                return False
        if in_session:
            memory.resume(request)
        else:
            memory.free_rows.pop()
        return True

    def _refuse(self) -> None:
        self._record.ran_short = True
        self._full = bool(self.running) and not (self._config.windowed or self._config.decode_reserve)

    def _clear_way(self, request: int) -> None:
        """Nothing runs, yet `request` cannot: close a session, or bar it from the cache."""
        if self._close_oldest(sparing=request):
            return
        if request in self._memory.sessions:
            self._close([request])
        elif request in self._uncached:
            raise Stalled("nothing runs, yet a request that fits the empty pools was refused")
        else:
            self._uncached.add(request)

    def _cache_prompts(self, batch: Batch) -> None:
        """What SGLang's prefix cache does with a prefill's result: it frees window pages, and locks a checkpoint."""
        config, memory = self._config, self._memory
        if config.windowed:
            memory.evict(batch, windows.evictable(config, batch) * (batch.lens <= batch.prefill_lens + 1))
        if (
            config.unified and config.windowed and not self._on_demand
        ):  # Without a window, it takes none until the request ends.
            grid = math.lcm(_CHECKPOINT_GRID, config.page_size)
            for row in batch.rows[np.minimum(batch.lens, batch.prefill_lens) >= grid].tolist():
                while not memory.lock_checkpoint(row) and self.cache.evict("unified"):
                    pass

    def _share(self, one: Batch, end: int) -> None:
        """Take the checkpoint at `end` of a prompt, and donate it if the cache lacks that prefix."""
        request = int(one.ids[0])
        donating = request not in self._uncached and self.cache.wants(request, end)
        if self._on_demand:
            if self._checkpoint(one) and donating and self._frees_slot():
                self.cache.insert(one, end)
        elif self._checkpoint(one, end if donating else 0) and donating:
            self.cache.insert(one, end)
            while not self._memory.acquire(one):  # At worst, the slot that it has just donated comes back.
                if not self.cache.evict(self._state_pool):
                    raise Stalled("a request was refused a state slot in place of the one that it donated")

    def _checkpoint(self, batch: Batch, position: int = 0) -> bool:
        """False if there was no slot to write it to, so that the old checkpoint stays."""
        if self._on_demand:
            spare = self._memory.spare(self.cache.evictable())
            num_unused = spare.full // self._config.slot_tokens if self._config.unified else spare.slots
            pairs = zip(batch.ids.tolist(), batch.lens.tolist(), strict=True)
            num_skipped = sum(not self._on_demand.writes(request, length, num_unused) for request, length in pairs)
            self._record.skipped_checkpoints += num_skipped
            return not num_skipped
        while not self._memory.checkpoint(batch, position):
            if len(batch) > 1:  # One free slot serves them all in turn, since each commit frees another.
                written = [self._checkpoint(batch[index : index + 1], position) for index in range(len(batch))]
                return all(written)
            if not self.cache.evict(self._state_pool):
                self._record.skipped_checkpoints += 1
                return False
        return True

    def _frees_slot(self) -> bool:
        while self._memory.short_of(Room(slots=1)):
            if not self.cache.evict(self._state_pool):
                return False
        return True

    def _decode(self) -> int | None:
        config, memory, retractions = self._config, self._memory, self._record.retractions
        per_request = 1 + config.draft_tokens
        if not memory.decode(self.running, per_request, windows.due(config, self.running) if config.windowed else None):
            self._decode_at_any_cost(per_request)
        if not (running := self.running):
            return None
        self._admission.share.note_decode(running, retracted=self._record.retractions > retractions)
        old_lens = running.lens - per_request
        if config.draft_tokens:
            good = self._random.random((len(running), config.draft_tokens)) < config.draft_accept
            accepted = good.cumprod(axis=1).sum(axis=1)  # up to the first that is wrong
            memory.truncate(running, np.minimum(old_lens + 1 + accepted, running.final_lens))
        if self._on_demand:
            self._on_demand.step += 1
        if config.stateful:
            (due,) = (running.lens // TRACK_TOKENS > old_lens // TRACK_TOKENS).nonzero()
            if len(due):
                self._checkpoint(running[due])
        return len(running) * per_request

    def _decode_at_any_cost(self, per_request: int) -> None:
        """Give up the cache, window pages that are not due yet, locked prompts, idle sessions and then requests."""
        config, memory = self._config, self._memory

        def decodes() -> bool:
            while not memory.decode(self.running, per_request):
                pool = memory.short_of(memory.growth(self.running, self.running.lens + per_request))
                if pool is None or not self.cache.evict(pool):
                    return False
            return True

        def evicts_early() -> bool:
            running = self.running
            memory.evict(running, windows.evictable(config, running) * (running.lens > running.prefill_lens))
            return decodes()

        if decodes() or (config.windowed and evicts_early()):
            return
        windows.unlock_prompts(config, self.running)
        while not (evicts_early() if config.windowed else decodes()):
            running = self.running
            if self._close_oldest():
                continue
            if len(running) > 1:
                # The least output goes first, then the longest prompt, then the newest.
                places = np.arange(len(running))
                goes = places == np.lexsort((-places, -running.prompt_lens, running.lens - running.prompt_lens))[0]
                self.running = running[~goes]
                self._retract(running[goes])
            elif self._chunked:
                self._retract(self._chunked)
                self._chunked = self._nobody
            else:
                self._keep_only_window(running)
                if not decodes():
                    self._retract_last_resort()
                return

    def _keep_only_window(self, alone: Batch) -> None:
        """SGLang would be stuck by now, or abort the request. Its pools are sized so that this does not happen."""
        alone.locked[:] = 0
        self._memory.evict(alone, alone.lens - self._config.window)
        self._memory.unlock_checkpoint(int(alone.rows[0]))

    def _retract_last_resort(self) -> None:
        alone = self.running + self._chunked
        if not self.cache.held_by(request := int(alone.ids[0])):
            raise Stalled("a request that fits the empty pools cannot go on alone")
        self._uncached.add(request)
        self.running = self._chunked = self._nobody
        self._retract(alone)

    def _retract(self, one: Batch) -> None:
        self._waiting.put_back(int(one.ids[0]), int(max(one.lens[0], one.prefill_lens[0])))
        self._release(one)
        self._admission.forecaster.note_retraction()
        self._record.retractions += 1
        self._record.ran_short = True

    def _finish(self, ended: Ints) -> None:
        if not ended.any():
            return
        self.running, turns = self.running[ended == 0], self.running[ended > 0]
        self._admission.note_finish(turns)
        self._full = False
        back_at = self.now + self._config.think_ms * 1e-3
        goes_on = np.array([self._waiting.end_turn(request, back_at) for request in turns.ids.tolist()])
        if goes_on.any():
            self._memory.park(turns[goes_on])
            turns = turns[~goes_on]
        if self._on_demand:
            self._on_demand.note_finish(turns)
        self._release(turns, soon=bool(self.running))
        self._record.complete(turns.ids)
        for request in turns.ids.tolist():
            self._waiting.note_answer(request, self.now)

    def _release(self, batch: Batch, *, soon: bool = False) -> None:
        if batch:
            self._memory.release(batch, soon=soon)
            self._full = False
        for request in batch.ids.tolist():
            self.cache.let_go(request)

    def _close_oldest(self, sparing: int | None = None) -> bool:
        oldest = next((request for request in self._memory.idle() if request != sparing), None)
        if oldest is not None:
            self._close([oldest])
        return oldest is not None

    def _close(self, requests: list[int]) -> None:
        """Close idle sessions early. The next turn of each prefills all its context again."""
        if requests:
            self._memory.close(requests)
        for request in requests:
            self.cache.let_go(request)
        self._record.closed_sessions += len(requests)
