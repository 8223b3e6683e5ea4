"""A small continuous-batching scheduler: prefill first, in chunks; else evict, retract if need be, and decode.

It ends for any sizes. Only a request that the empty pools can carry to its end is admitted. The cache and idle
sessions give way to it, and the longest-running one is retracted at most once, to go on without the cache, so each
other decode step brings that one closer to its end. Between two decode steps there are finitely many prefill steps,
since each takes memory or completes a turn.
"""

import math
from dataclasses import replace

import numpy as np

from fusedpool import AdmissionBudget, Holding, Quote
from fusedpool.pools.reserve import DecodeReserve, Forecast, Growing
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import Config
from fusedpool.replay.memory import Memory
from fusedpool.replay.record import Record
from fusedpool.replay.trace import BLOCK_TOKENS, Ints, Trace
from fusedpool.replay.waiting import Waiting

TRACK_TOKENS = 256  # between two checkpoints in decode; SGLang's default


class Stalled(Exception):
    """The pools refused what they must have room for, so they have lost pages."""


class Scheduler:
    def __init__(self, trace: Trace, config: Config, memory: Memory, record: Record) -> None:
        self._config, self._memory, self._record = config, memory, record
        self._waiting = Waiting(trace, config.turns)
        self._random = np.random.default_rng(0)
        self._state_pool = "unified" if config.unified else "state"
        # Where each prefill takes its checkpoint: the last page boundary within the first turn's whole blocks.
        page = memory.pool.page_size
        self._prefix_lens = trace.prompts // config.turns // BLOCK_TOKENS * BLOCK_TOKENS // page * page
        # Requests that fit only without the window pages and checkpoint that a cached prefix would pin.
        self._uncached: set[int] = set()
        reserves = config.windowed and config.decode_reserve
        self._reserve = DecodeReserve(page, config.window, 1 + config.draft_tokens) if reserves else None
        self._forecast: Forecast | None = None  # of the admission pass under way, once it is needed
        self.cache = PrefixCache(trace, config, memory)
        self.running = Batch.of([])  # only the last can be half prefilled
        self.now = 0.0

    @property
    def done(self) -> bool:
        return not self.running and not self._waiting and self._waiting.next_arrival() == math.inf

    def step(self) -> None:
        """Run one prefill or decode step, after waiting for a request if there is none."""
        if not self.running and not self._waiting and self.now < self._waiting.next_arrival():
            idle_since, self.now = self.now, self._waiting.next_arrival()
            self._record.idle(idle_since, self.now, self._memory.free())
        self._waiting.take_arrivals(self.now)
        num_tokens = self._prefill()
        if num_tokens is None and self.running:
            num_tokens = self._decode()
        if num_tokens is None:
            if self._waiting:
                raise Stalled("nothing runs, yet a request that fits the empty pools was refused")
            return  # all were rejected
        self.now += self._config.step_seconds(num_tokens)
        self._record.step(
            self.now, self._memory.free(), len(self.running), len(self._memory.idle()), len(self._waiting)
        )
        self._finish()
        self._memory.tick()

    def shut_down(self) -> None:
        """Give back what a stall left behind, balance the cache against the pools, and empty it."""
        self._release(self.running)
        self._close(list(self._memory.idle()))
        self._memory.balance(*self.cache.idle_slots())
        self.cache.clear()

    def _prefill(self) -> int | None:
        """Prefill one chunk and return its tokens, or None if nothing can start."""
        running, room = self.running, self._config.chunk_tokens
        resuming = bool(running) and running.lens[-1] < running.prefill_lens[-1]
        if not resuming and not self._waiting:
            return None
        self._memory.flush()
        first = len(running) - int(resuming)
        budget = self._budget(running.lens[:first], running.final_lens[:first])
        if resuming:
            row, held = int(running.rows[-1]), int(running.lens[-1])
            prefill_len, final_len = int(running.prefill_lens[-1]), int(running.final_lens[-1])
            quote = _quote(budget, prefill_len, final_len, held, row)
            if not (self._make_room(budget, quote) and budget.admit(quote)):
                raise Stalled("a half-prefilled request was refused the pages set aside for it")
            room -= min(prefill_len - held, room)
        self._forecast = None
        self._admit(budget, room)
        if len(self.running) == first:
            return None
        chunk = self.running[first:]
        starts = chunk.lens.copy()
        counts = np.diff((chunk.prefill_lens - starts).cumsum().clip(max=self._config.chunk_tokens), prepend=0)
        if not (
            self._memory.acquire(chunk)
            and all(self.cache.restore(chunk[index : index + 1]) for index in np.flatnonzero(chunk.starts))
            and self._memory.extend(chunk, starts + counts)
        ):
            raise Stalled("the pools refused a prefill that the budget admitted")
        prefix_lens = self._prefix_lens[chunk.ids]
        for index in np.flatnonzero((starts < prefix_lens) & (prefix_lens <= chunk.lens)):
            self._share(chunk[index : index + 1], int(prefix_lens[index]))
        return int(counts.sum())

    def _admit(self, budget: AdmissionBudget, room: int) -> None:
        """Start waiting requests, in order, for up to `room` tokens."""
        waiting = self._waiting
        admitted: list[tuple[int, Holding, int, int]] = []
        while waiting and room:
            request = waiting.head
            if reason := budget.never_fits(_quote(budget, *waiting.lens(request, last_turn=True))):
                # A prefill holds all its window pages, so kept output can outgrow the pool: then write it again.
                if not waiting.drop_output(request):
                    waiting.pop()
                    self._record.reject(request, reason)
                continue
            prefill_len, final_len = waiting.lens(request)
            holding = self._claim(budget, request, prefill_len, final_len, alone=not self.running and not admitted)
            if holding is None:
                if not self.running and not admitted and self._clear_way(request):
                    continue
                break
            if (since := waiting.pop()) is not None:
                self._record.admit(request, self.now - since, holding.start)
            admitted.append((request, holding, prefill_len, final_len))
            room -= min(prefill_len - holding.length, room)
        if admitted:
            self.running += Batch.of(admitted)

    def _claim(
        self, budget: AdmissionBudget, request: int, prefill_len: int, final_len: int, *, alone: bool
    ) -> Holding | None:
        """Debit a request and give it its session's row, or a new one with its cached prefix. None if it must wait."""
        memory = self._memory
        if request in memory.sessions:
            held = memory.idle()[request]
            quote = _quote(budget, prefill_len, final_len, held.length, held.row)
            fits = self._start(budget, quote, _growing(held.evicted or 0, held.length, prefill_len, final_len), alone)
            return memory.resume(request) if fits else None
        if not memory.free_rows:
            return None
        # At least one token is left to prefill, since the first output comes of it.
        most = 0 if request in self._uncached else min(prefill_len - 1, int(self._prefix_lens[request]))
        cached, on_device = self.cache.match(request, most)
        quote = _quote(budget, prefill_len, final_len, on_device, memory.free_rows[-1])
        if not self._start(budget, quote, _growing(on_device, on_device, prefill_len, final_len), alone):
            self.cache.let_go(request)
            return None
        return Holding(row=memory.free_rows.pop(), length=cached, start=cached, evicted=cached)

    def _start(self, budget: AdmissionBudget, quote: Quote, request: Growing, alone: bool) -> bool:
        """Debit a request, if it fits and leaves the decode reserve. One that would run alone always leaves it."""
        if not self._make_room(budget, quote):
            return False
        if self._reserve:
            if self._forecast is None:
                self._forecast = self._reserve.forecast(self.running.growing())
            reserving = replace(quote, window_tokens=self._forecast.tokens_with(request))
            if not alone and not self._make_room(budget, reserving):
                return False
            self._forecast.add(request)
        return budget.admit(quote)

    def _make_room(self, budget: AdmissionBudget, quote: Quote) -> bool:
        while pool := budget.short_of(quote):
            if not self.cache.evict(pool):
                self._record.ran_short = True
                return False
        return True

    def _clear_way(self, request: int) -> bool:
        """Nothing runs, yet `request` cannot: close a session, or bar it from the cache. False if neither helps."""
        if self._close_oldest(sparing=request):
            return True
        if request in self._uncached:
            return False
        self._uncached.add(request)
        if request in self._memory.sessions:
            self._close([request])
        return True

    def _share(self, one: Batch, end: int) -> None:
        """Take the checkpoint at `end` of a prompt, and donate it if the cache lacks that prefix."""
        request = int(one.ids[0])
        donating = request not in self._uncached and self.cache.wants(request, end)
        if self._checkpoint(one, end if donating else 0) and donating:
            self.cache.insert(one, end)
            while not self._memory.acquire(one):  # At worst, the slot that it has just donated comes back.
                if not self.cache.evict(self._state_pool):
                    raise Stalled("a request was refused a state slot in place of the one that it donated")

    def _checkpoint(self, batch: Batch, position: int = 0) -> bool:
        """False if there was no slot to write it to, so that the old checkpoint stays."""
        while not self._memory.checkpoint(batch, position):
            if len(batch) > 1:  # One free slot serves them all in turn, since each commit frees another.
                written = [self._checkpoint(batch[index : index + 1], position) for index in range(len(batch))]
                return all(written)
            if not self.cache.evict(self._state_pool):
                self._record.skipped_checkpoints += 1
                return False
        return True

    def _decode(self) -> int:
        config, memory, running = self._config, self._memory, self.running
        has_decoded = running.lens > running.prefill_lens
        evict_to = (running.lens - config.window) * has_decoded if config.windowed else None
        per_request, old_lens = 1 + config.draft_tokens, running.lens.copy()
        while not memory.decode(self.running, per_request, evict_to):
            evict_to = None
            if not self.cache.evict(memory.short_of(self.running, per_request)) and not self._close_oldest():
                self._retract_newest()
        running = self.running
        if config.draft_tokens:
            self._drop_refused_drafts()
        if config.stateful:
            (due,) = (running.lens // TRACK_TOKENS > old_lens[: len(running)] // TRACK_TOKENS).nonzero()
            if len(due):
                self._checkpoint(running[due])
        return len(running) * per_request

    def _retract_newest(self) -> None:
        request = int(self.running.ids[-1])
        if len(self.running) == 1:
            if not self.cache.holds(request):
                raise Stalled("a request that fits the empty pools cannot decode alone")
            self._uncached.add(request)
        self.running, newest = self.running[:-1], self.running[-1:]
        self._waiting.put_back(request, int(newest.lens[0]))
        self._release(newest)
        self._record.retractions += 1
        self._record.ran_short = True

    def _drop_refused_drafts(self) -> None:
        running, drafts = self.running, self._config.draft_tokens
        good = self._random.random((len(running), drafts)) < self._config.draft_accept
        accepted = good.cumprod(axis=1).sum(axis=1)  # up to the first that is wrong
        self._memory.truncate(running, np.minimum(running.lens - drafts + accepted, running.final_lens))

    def _finish(self) -> None:
        ended = self.running.lens == self.running.final_lens
        if ended.any():
            self.running, turns = self.running[~ended], self.running[ended]
            back_at = self.now + self._config.think_ms * 1e-3
            goes_on = np.array([self._waiting.end_turn(request, back_at) for request in turns.ids.tolist()])
            self._memory.park(turns[goes_on])
            self._release(turns[~goes_on], soon=bool(self.running))
            self._record.complete(turns.ids[~goes_on])

    def _release(self, batch: Batch, *, soon: bool = False) -> None:
        if batch:
            self._memory.release(batch, soon=soon)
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

    def _budget(self, lens: Ints, final_lens: Ints) -> AdmissionBudget:
        config = self._config
        return AdmissionBudget(
            self._memory.pool,
            states=self._memory.states,
            running_lens=lens,
            remaining_tokens=final_lens - lens,
            decode_tokens=1 + config.draft_tokens,
            decode_reserve=False,  # `_start` keeps one that also covers growth.
            output_ratio=config.output_ratio,
            sliding_window=config.window,
        )


def _growing(start: int, held: int, prefill_len: int, final_len: int) -> Growing:
    return Growing(start, held, prefill_len, locked=0, written=0, left=final_len - prefill_len, ignores_eos=True)


def _quote(budget: AdmissionBudget, prefill_len: int, final_len: int, held: int = 0, row: int | None = None) -> Quote:
    return budget.quote(prompt_tokens=prefill_len, max_new_tokens=final_len - prefill_len, held_tokens=held, row=row)
