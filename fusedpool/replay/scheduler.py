"""A small continuous-batching scheduler: prefill first, in chunks; else evict, retract if need be, and decode.

It ends for any sizes. Only a request that the empty pools can carry to its end is admitted, and the oldest running
one is never retracted, so each decode step brings that one closer to its end. Between two decode steps there are
finitely many prefill steps, since each takes memory or completes a request.
"""

from collections import deque

import numpy as np

from fusedpool import AdmissionBudget, Quote
from fusedpool.replay.batch import Batch
from fusedpool.replay.config import Config
from fusedpool.replay.memory import Memory
from fusedpool.replay.record import Record
from fusedpool.replay.trace import Ints, Trace


class Stalled(Exception):
    """The pools refused what they must have room for, so they have lost pages."""


class Scheduler:
    def __init__(self, trace: Trace, config: Config, memory: Memory, record: Record) -> None:
        self._trace, self._config, self._memory, self._record = trace, config, memory, record
        self._arrived = 0
        self._waiting: deque[int] = deque()
        self._kept_outputs: dict[int, int] = {}  # of retracted requests, which prefill them again
        self._random = np.random.default_rng(0)
        self.running = Batch.start([], [], [], [])  # only the last can be half prefilled
        self.now = 0.0

    @property
    def done(self) -> bool:
        return self._arrived == len(self._trace) and not self._waiting and not self.running

    def step(self) -> None:
        """Run one prefill or decode step, after waiting for a request if there is none."""
        self._take_arrivals()
        num_tokens = self._prefill()
        if num_tokens is None and self.running:
            num_tokens = self._decode()
        if num_tokens is None:
            if self._waiting:
                raise Stalled("nothing runs, yet a request that fits the empty pools was refused")
            return  # all were rejected
        self.now += self._config.step_seconds(num_tokens)
        self._record.step(self.now, self._memory.free_tokens(), len(self.running), len(self._waiting))
        self._finish()
        self._memory.tick()

    def _take_arrivals(self) -> None:
        arrivals = self._trace.arrivals
        if self._arrived == len(arrivals):
            return
        if not self.running and not self._waiting and self.now < arrivals[self._arrived]:
            idle_since, self.now = self.now, float(arrivals[self._arrived])
            self._record.idle(idle_since, self.now, self._memory.free_tokens())
        if arrivals[self._arrived] <= self.now:
            arrived = int(arrivals.searchsorted(self.now, "right"))
            self._waiting.extend(range(self._arrived, arrived))
            self._arrived = arrived

    def _prefill(self) -> int | None:
        """Prefill one chunk and return its tokens, or None if nothing can start."""
        running, room = self.running, self._config.chunk_tokens
        resuming = bool(running) and running.lens[-1] < running.prefill_lens[-1]
        if not resuming and not (self._waiting and self._memory.free_rows):
            return None
        first = len(running) - int(resuming)
        budget = self._budget(running.lens[:first], running.final_lens[:first])
        ends = []
        if resuming:
            held, prefill_len, final_len = (
                int(a[-1]) for a in (running.lens, running.prefill_lens, running.final_lens)
            )
            if not budget.admit(self._quote(budget, prefill_len, final_len, room, held)):
                raise Stalled("a half-prefilled request was refused the pages set aside for it")
            ends.append(min(prefill_len, held + room))
            room -= ends[0] - held
        ends += self._admit(budget, room)
        if not ends:
            return None
        chunk = self.running[first:]
        num_tokens = sum(ends) - int(chunk.lens.sum())
        if not self._memory.extend(chunk, np.array(ends)):
            raise Stalled("the pools refused a prefill that the budget admitted")
        return num_tokens

    def _admit(self, budget: AdmissionBudget, room: int) -> list[int]:
        """Start waiting requests, in order, for up to `room` tokens. Return where each one's first chunk ends."""
        ids, rows, prefill_lens, final_lens, ends = [], [], [], [], []
        while self._waiting and room and self._memory.free_rows:
            request = self._waiting[0]
            prompt = int(self._trace.prompts[request])
            final_len = prompt + int(self._trace.outputs[request])
            prefill_len = prompt + self._kept_outputs.get(request, 0)
            quote = self._quote(budget, prefill_len, final_len, room)
            if reason := budget.never_fits(quote):
                # A prefill holds all its window pages, so kept output can outgrow the pool: then write it again.
                if not self._kept_outputs.pop(request, 0):
                    self._record.reject(self._waiting.popleft(), reason)
                continue
            if not budget.admit(quote):
                break
            self._kept_outputs.pop(request, None)
            self._record.admit(request, self.now)
            ids.append(self._waiting.popleft())
            rows.append(self._memory.free_rows.pop())
            prefill_lens.append(prefill_len)
            final_lens.append(final_len)
            ends.append(min(prefill_len, room))
            room -= ends[-1]
        if ids:
            self.running += Batch.start(ids, rows, prefill_lens, final_lens)
        return ends

    def _decode(self) -> int:
        config, running = self._config, self.running
        if config.windowed:
            has_decoded = running.lens > running.prefill_lens
            self._memory.evict(running, (running.lens - config.window) * has_decoded)
        per_request = 1 + config.draft_tokens
        while not self._memory.decode(self.running, per_request):
            self._retract_newest()
        if config.draft_tokens:
            self._drop_refused_drafts()
        return len(self.running) * per_request

    def _retract_newest(self) -> None:
        if len(self.running) == 1:
            raise Stalled("a request that fits the empty pools cannot decode alone")
        self.running, newest = self.running[:-1], self.running[-1:]
        request = int(newest.ids[0])
        self._kept_outputs[request] = int(newest.lens[0] - self._trace.prompts[request])
        self._waiting.appendleft(request)
        self._memory.release(newest)
        self._record.retractions += 1

    def _drop_refused_drafts(self) -> None:
        running, drafts = self.running, self._config.draft_tokens
        good = self._random.random((len(running), drafts)) < self._config.draft_accept
        accepted = good.cumprod(axis=1).sum(axis=1)  # up to the first that is wrong
        self._memory.truncate(running, np.minimum(running.lens - drafts + accepted, running.final_lens))

    def _finish(self) -> None:
        complete = self.running.lens == self.running.final_lens
        if complete.any():
            self.running, finished = self.running[~complete], self.running[complete]
            self._memory.release(finished)
            self._record.complete(finished.ids)

    def _budget(self, lens: Ints, final_lens: Ints) -> AdmissionBudget:
        config = self._config
        return AdmissionBudget(
            self._memory.pool,
            running_lens=lens,
            remaining_tokens=final_lens - lens,
            decode_tokens=1 + config.draft_tokens,
            decode_reserve=config.decode_reserve,
            output_ratio=config.output_ratio,
            sliding_window=config.window,
        )

    @staticmethod
    def _quote(budget: AdmissionBudget, prefill_len: int, final_len: int, room: int, held: int = 0) -> Quote:
        return budget.quote(
            prompt_tokens=prefill_len, max_new_tokens=final_len - prefill_len, held_tokens=held, chunk_tokens=room
        )
