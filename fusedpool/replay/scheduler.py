"""SGLang's scheduler in small. Each step is a prefill if any request can start, and otherwise a decode.

A replay ends at any pool sizes. Only a request that the empty pools can carry to its end is admitted. Once it runs
alone, the cache and idle sessions give way to it, and it is retracted at most once more, to go on without the cache. A
retracted request keeps its output, so each decode brings the end closer, and each prefill takes memory or ends a turn.
"""

import math

import numpy as np

from fusedpool import Holding
from fusedpool.replay import windows
from fusedpool.replay.admission import Admission
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import Config, Sizes, running_limit
from fusedpool.replay.leap import QUIET_STEPS, leap
from fusedpool.replay.memory import Memory, Room, Stalled
from fusedpool.replay.record import Record
from fusedpool.replay.results import Results
from fusedpool.replay.stock_budget import Candidate, StockBudget
from fusedpool.replay.trace import Bools, Ints, Trace
from fusedpool.replay.waiting import Waiting


class Scheduler:
    def __init__(self, trace: Trace, config: Config, sizes: Sizes, memory: Memory, record: Record) -> None:
        self._trace, self._config, self._memory, self._record = trace, config, memory, record
        self._waiting = Waiting(trace, config, sizes)
        self.cache = cache = PrefixCache(trace, config, memory)
        self._admission = Admission(trace, config, sizes, memory, cache, self._waiting, record)
        self._on_demand = self._admission.on_demand
        self._results = Results(config, memory, cache, self._on_demand, record)
        self._random = np.random.default_rng(0)
        self._slots_limit_rows = running_limit(config, sizes) < sizes.max_running
        self._is_full = False  # After a refusal, stock SGLang admits nobody until a request leaves.
        self._num_started = 0  # by the step before, or 0 if that was a decode
        self._last_prefill = -1  # its step
        self._last_change = 0  # the last step at which a request started or left
        self._first_busy = 0
        self.running = self._chunked = self._nobody = Batch.of([])  # `_chunked` is the one that is half prefilled.
        self.now = 0.0

    @property
    def done(self) -> bool:
        return self._is_idle and self._waiting.next_arrival() == math.inf

    @property
    def busy_with(self) -> range:
        """The requests that have arrived since nothing was held or waiting."""
        return range(self._first_busy, self._waiting.num_due)

    @property
    def _is_idle(self) -> bool:
        return not (self.running or self._chunked or self._waiting)

    def step(self) -> None:
        """Run one prefill or decode, if there is one. An idle server first waits for the next request.

        SGLang plans a step while the one before runs. So a request leaves, and a prompt is cached, a step late.
        """
        self._take_arrivals()
        running, follows_prefill = self.running, self._last_prefill == self._record.steps
        running.over[:] = running.lens >= running.final_lens - 1
        anyone_over, num_before = running.over.any(), len(running)
        num_tokens = self._prefill(num_read=num_before - self._num_started if follows_prefill else 0)
        prefilled = num_tokens is not None
        if not prefilled and anyone_over:
            # A request that stops by itself is decoded once more, since its last token is not known yet.
            stops = (running.final_lens < running.cap_lens) & (running.lens < running.final_lens)
            self._finish(running.over * ~stops)
        if not prefilled and self.running:
            num_tokens = self._decode(lag=int(not follows_prefill))
        if num_tokens is None:
            return
        self._advance(1, num_tokens)
        if follows_prefill:
            self._results.cache_prompts(self.running[:num_before])
        if prefilled:
            self._last_prefill = self._last_change = self._record.steps
            if self._chunked:
                self._results.cache_prompts(self._chunked)
        if anyone_over:
            self._finish(self.running.over)
        self._memory.tick()
        if self._record.steps >= self._last_change + QUIET_STEPS:
            self._leap()

    def shut_down(self) -> None:
        """Give back what a stall left behind, balance the cache against the pools, and empty the cache."""
        self._release(self.running + self._chunked)
        self._close(list(self._memory.idle()))
        self._memory.flush()
        self._memory.balance(*self.cache.evictor.idle_slots())
        self.cache.clear()

    def _take_arrivals(self) -> None:
        if self._is_idle and self.now < self._waiting.next_arrival():
            idle_since, self.now = self.now, self._waiting.next_arrival()
            self._record.idle(idle_since, self.now, self._memory.free())
            self._admission.note_idle()
            if not self._memory.idle():
                self._first_busy = self._waiting.num_due
        for request in self._waiting.take_arrivals(self.now):
            self._admission.note_queued(request, self._record.steps)

    def _advance(self, num_steps: int, num_tokens: int) -> None:
        """Move the clock over steps that each compute `num_tokens`."""
        self.now += num_steps * self._config.step_seconds(num_tokens)
        self._record.steps += num_steps
        self._record.computed_tokens += num_steps * num_tokens
        num_running, num_idle = len(self.running) + len(self._chunked), len(self._memory.idle())
        self._record.step(self.now, self._memory.free(), num_running, num_idle, len(self._waiting))

    # Prefill

    def _prefill(self, num_read: int) -> int | None:
        """Prefill one chunk and return its tokens, or None if nothing can start. `num_read` is as in `budget`."""
        waiting, admission, step = self._waiting, self._admission, self._record.steps
        if not self._chunked and (self._is_full or not waiting or (self.running and not self._has_row(waiting.head))):
            return None
        self._memory.flush()
        if not self._chunked and admission.is_held(step, self.running):
            return None
        budget = admission.budget(self.running, self._chunked, step=step, num_read=num_read)
        if self._chunked and not self._resume(budget):
            return None
        with waiting.in_order(admission.line.order(step, waiting.queue, is_idle=not (self.running or self._chunked))):
            self._admit(budget)
        self._record.ran_short |= admission.line.head_yields
        if admission.twins.waiting:
            admission.line.release()  # A refusal behind them must not hold them back.
        for request in () if budget.admitted else admission.passers(step, self.running):
            if self._never_fits(request):
                continue
            if not (budget.room and self._has_row(request) and self._claim(budget, request, alone=False)):
                break
        num_tokens = self._start(budget) if budget.admitted else None
        admission.end_pass(budget, step, self.running)
        return num_tokens

    def _resume(self, budget: StockBudget) -> bool:
        """Debit the next chunk of the half-prefilled request. False if it must wait, or has been retracted."""

        def candidate() -> Candidate:
            ((request, held),) = self._chunked.holdings().items()
            return Candidate(request, held, self._chunked.turn(0), Room(), int(self._chunked.branches[0]))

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
        while (place := budget.num_passed) < len(waiting) and budget.room and not self._is_full:
            if not self._admission.line.takes(request := waiting.queue[place]):
                break
            alone = not self.running and not budget.admitted
            if reason := self._never_fits(request):
                waiting.pop(request)
                waiting.note_answer(request, self.now)
                self._record.reject(request, reason)
            elif self._has_row(request) and self._claim(budget, request, alone=alone):
                if budget.spent:
                    self._refuse()
                    break
            elif budget.num_passed > place:
                continue
            elif alone:
                self._clear_way(request)
            else:
                break

    def _never_fits(self, request: int) -> str | None:
        return self._admission.never_fits(int(self._trace.prompts[request]), int(self._trace.outputs[request]))

    def _has_row(self, request: int) -> bool:
        if self._memory.free_rows or request in self._memory.sessions:
            return True
        self._record.ran_short |= self._slots_limit_rows
        return False

    def _claim(self, budget: StockBudget, request: int, *, alone: bool) -> bool:
        """Debit a waiting request, and give it its session's row or a new one. False if it must wait."""
        memory = self._memory
        in_session = request in memory.sessions
        if in_session:
            new = Candidate(request, memory.idle()[request], self._waiting.turn(request), Room())
        else:
            new = self._new_candidate(request)
        starts = not budget.defers(new)
        if starts and budget.admit(new) is None:
            self._refuse()
            starts = alone and budget.force(new) is not None
        if not starts:
            if not in_session:
                self.cache.let_go(request)
            return False
        if in_session:
            memory.sessions.resume(request)
        else:
            memory.free_rows.pop()
        if (arrival := self._waiting.pop(request)) is not None:
            self._record.admit(request, self.now - arrival, new.held.start)
        return True

    def _new_candidate(self, request: int) -> Candidate:
        """The request in a free row, with its cached prefix. One token is left to prefill, for the first output."""
        config, memory, turn = self._config, self._memory, self._waiting.turn(request)
        cached_len, branch, load = self.cache.match(request, turn.prefill_len - 1)
        if config.stateful:
            branch = branch // config.checkpoint_grid * config.checkpoint_grid
        if branch <= cached_len:
            branch = self._admission.branch_len(request, cached_len)
        held = Holding(row=memory.free_rows[-1], length=cached_len, start=cached_len, evicted=cached_len)
        return Candidate(request, held, turn, load._replace(slots=memory.slots_per_request), branch)

    def _refuse(self) -> None:
        self._record.ran_short = True
        self._is_full = bool(self.running) and not (self._config.windowed or self._config.decode_reserve)

    def _clear_way(self, request: int) -> None:
        """Nothing runs, yet `request` cannot start: close a session, or bar the request from the cache."""
        if self._close_oldest(sparing=request):
            return
        if request in self._memory.sessions:
            self._close([request])
        elif request in self.cache.barred:
            raise Stalled("nothing runs, yet a request that fits the empty pools was refused")
        else:
            self.cache.barred.add(request)

    def _start(self, budget: StockBudget) -> int:
        """Allocate for the requests that were admitted, and return their tokens."""
        memory, candidates = self._memory, [new for new, _ in budget.admitted]
        chunk = Batch.of([(new.request, new.held, new.turn) for new in candidates])
        chunk.hits[:], chunk.branches[:] = chunk.starts, [new.branch for new in candidates]
        is_new = np.array([request not in memory.sessions for request in chunk.ids.tolist()])
        if self._chunked:
            chunk.hits[0], chunk.checkpoints[0], is_new[0] = self._chunked.hits[0], self._chunked.checkpoints[0], False
        starts, counts = chunk.lens.copy(), np.array([count for _, count in budget.admitted])
        self.cache.evictor.make_room(budget.taken)
        if not (
            memory.acquire(chunk[is_new])
            and all(self.cache.restore(chunk[index : index + 1]) for index in np.flatnonzero(chunk.hits * is_new))
            and memory.extend(chunk, starts + counts)
        ):
            raise Stalled("the pools refused a prefill that the budget admitted")
        self._results.note_prefill(chunk, starts)
        self._chunked = self._nobody
        if (is_cut := chunk.lens < chunk.prefill_lens).any():
            chunk, self._chunked, self._is_full = chunk[~is_cut], chunk[is_cut], False
        self.running += chunk
        self._num_started = len(chunk)
        if self._on_demand:
            self._on_demand.fit(self.running)
        return int(counts.sum())

    # Decode

    def _decode(self, lag: int) -> int | None:
        """Return the tokens of a decode, or None if all were retracted. `lag` is as in `windows.evictable`."""
        config, memory, retractions = self._config, self._memory, self._record.retractions
        per_request = 1 + config.draft_tokens
        due = windows.due(config, self.running, lag) if config.windowed else None
        if not memory.decode(self.running, per_request, due):
            self._decode_at_any_cost(per_request, lag)
        if not (running := self.running):
            return None
        self._admission.share.note_decode(running, retracted=self._record.retractions > retractions)
        old_lens = running.lens - per_request
        if config.draft_tokens:
            good = self._random.random((len(running), config.draft_tokens)) < config.draft_accept
            accepted = good.cumprod(axis=1).sum(axis=1)  # up to the first that is wrong
            memory.truncate(running, np.minimum(old_lens + 1 + accepted, running.final_lens))
        self._results.note_decode(running, old_lens)
        return len(running) * per_request

    def _leap(self) -> None:
        self._last_change = self._record.steps
        if self.running and not self._chunked:
            seconds = self._waiting.next_arrival() - self.now
            if num_steps := leap(self._config, self._memory, self.cache.evictor, self.running, seconds):
                self._advance(num_steps, len(self.running) * (1 + self._config.draft_tokens))

    def _decode_at_any_cost(self, per_request: int, lag: int) -> None:
        """Give up the cache, window pages that are not due yet, locked prompts, idle sessions and then requests."""
        config, memory = self._config, self._memory

        def decodes() -> bool:
            has_room = self.cache.evictor.make_room(memory.growth(self.running, self.running.lens + per_request))
            return has_room and memory.decode(self.running, per_request)

        def decodes_after_early_eviction() -> bool:
            if config.windowed:
                running = self.running
                memory.evict(running, windows.evictable(config, running, lag) * (running.lens > running.prefill_lens))
            return decodes()

        memory.flush()
        if decodes() or decodes_after_early_eviction():
            return
        if config.windowed and not config.stateful:  # The plugin does this before anyone is retracted.
            num_decoded = self.running.lens - self.running.prefill_lens
            self._unlock_prompts(self.running, num_decoded >= config.window_behind)
        if config.unified and self._on_demand:
            self._on_demand.unlock_sources(self.running)
        while not decodes_after_early_eviction():
            running = self.running
            if self._close_oldest():
                continue
            if len(running) > 1:
                # The least output goes first, then the longest prompt, then the newest.
                indices = np.arange(len(running))
                goes = indices == np.lexsort((-indices, -running.prompt_lens, running.lens - running.prompt_lens))[0]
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

    def _unlock_prompts(self, batch: Batch, which: Bools) -> None:
        """Let go of the windows of prompts that decoding has left behind."""
        batch.locked[which] = 0
        for request in batch.ids[which].tolist():
            self.cache.unlock_window(request)

    def _keep_only_window(self, alone: Batch) -> None:
        """SGLang would be stuck by now, or abort the request. Its pools are sized so that this does not happen."""
        alone.locked[:] = 0
        self._unlock_prompts(alone, alone.lens - alone.starts >= self._config.window_behind)
        self._memory.evict(alone, alone.lens - self._config.window_behind)
        self._memory.locked_checkpoints.discard(int(alone.rows[0]))
        self.cache.unlock_state(int(alone.ids[0]))

    # Leaving

    def _retract_last_resort(self) -> None:
        alone = self.running + self._chunked
        if not self.cache.held_by(request := int(alone.ids[0])):
            raise Stalled("a request that fits the empty pools cannot go on alone")
        self.cache.barred.add(request)
        self.running = self._chunked = self._nobody
        self._retract(alone)

    def _retract(self, one: Batch) -> None:
        self._waiting.put_back(int(one.ids[0]), int(max(one.lens[0], one.prefill_lens[0])))
        self._release(one)
        self._admission.note_queued(int(one.ids[0]), self._record.steps)
        self._admission.forecaster.note_retraction()
        self._record.retractions += 1
        self._record.ran_short = True

    def _finish(self, is_over: Ints) -> None:
        """End the turns of these running requests. One with a next turn idles in its session, and the others leave."""
        if not is_over.any():
            return
        self.running, ended = self.running[is_over == 0], self.running[is_over > 0]
        self._admission.note_finish(ended, self._record.steps)
        self._is_full, self._last_change = False, self._record.steps
        back_at = self.now + self._config.think_ms * 1e-3
        goes_on = np.array([self._waiting.end_turn(request, back_at) for request in ended.ids.tolist()])
        self._memory.park(ended[goes_on])
        if completed := ended[~goes_on]:
            self._results.release(completed, soon=bool(self.running))
            self._record.complete(completed.ids)
        for request in completed.ids.tolist():
            self._waiting.note_answer(request, self.now)

    def _release(self, batch: Batch) -> None:
        """Give back all that unfinished requests hold. Nothing more of them is cached."""
        if batch:
            self._memory.release(batch)
            self._is_full, self._last_change = False, self._record.steps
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
