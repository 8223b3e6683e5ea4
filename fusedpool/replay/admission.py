"""Who may start in a replay: the plugin's admission, or SGLang's own without the decode reserve."""

import math
from functools import partial

import numpy as np

from fusedpool import AdmissionBudget, Forecaster, Quote
from fusedpool.admission.conversations import Conversations, Turn
from fusedpool.admission.counts import Request, never_fits, whole_pages
from fusedpool.admission.flat import LEAST_SHARE
from fusedpool.admission.line import Line, Waiter
from fusedpool.admission.sharing import mark_shared
from fusedpool.admission.twins import Twins, longest_leader
from fusedpool.replay import windows
from fusedpool.replay.batch import Batch
from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.eviction import Evictor
from fusedpool.replay.memory import Memory, Room
from fusedpool.replay.record import Record
from fusedpool.replay.state_slots import StateSlots
from fusedpool.replay.stock_budget import Candidate, OutputShare, StockBudget
from fusedpool.replay.trace import Ints, Trace
from fusedpool.replay.waiting import Waiting


class ReplayCounts:
    """The pools as the plugin counts them."""

    def __init__(self, config: Config, memory: Memory, evictor: Evictor) -> None:
        self.page_size, self.pools, self.slots_per_request = config.page_size, memory.shapes, memory.slots_per_request
        self.taking = Room()  # what the pools do not count: a pass's needs besides its prefills, or checkpoints
        self._evictor, self._lost = evictor, config.uncounted_tokens

    def spare(self, pool: str, wanted: int = 0) -> int:
        return self._evictor.left(self.taking)[pool] - self._lost


class Admission:
    """What carries over from one admission pass to the next."""

    def __init__(
        self,
        trace: Trace,
        config: Config,
        sizes: Sizes,
        memory: Memory,
        cache: PrefixCache,
        waiting: Waiting,
        record: Record,
    ) -> None:
        self.config, self.sizes, self.cache, self._memory, self.waiting = config, sizes, cache, memory, waiting
        self.counts = ReplayCounts(config, memory, cache.evictor)
        self.on_demand = None
        if config.slots_on_demand:
            self.on_demand = StateSlots(trace, config, sizes, self.counts, cache, waiting, record)
        self.share = OutputShare(config)
        self.started: dict[int, int] = {}  # the step at which each running request was admitted
        # Eviction goes by a length that is a step old, and keeps the window behind a state's last checkpoint.
        kept = config.kept_tokens + 1 + (config.eviction_interval if config.stateful else 0)
        self.forecaster = Forecaster(
            conservativeness=config.conservativeness,
            kept_tokens=kept,
            locks_prompts=True,
            unlocks_prompts=not config.stateful,
        )
        self._trace, self._turns = trace, dict[int, Turn]()  # of the requests that have arrived and not ended
        self._keys: dict[int, list[int]] = {}  # of those among them that a pass has looked at
        self.twins = Twins(
            self.keys,
            config.checkpoint_grid,
            needs_branch=config.stateful or config.windowed,
            longest_leader=longest_leader(self.counts, config.window_behind, config.prefill_tokens),
        )
        self.conversations = None
        if config.decode_reserve and cache.is_on and config.turns == 1 and not config.host_tokens:
            self.conversations = Conversations(
                self.counts,
                self._turns.__getitem__,
                self._look_up,
                block_tokens=trace.block_tokens,
                window=config.window_behind,
            )
        self.line = Line(
            self.forecaster,
            self.counts,
            self._describe,
            gathered_tokens=config.prefill_tokens,
            conversations=self.conversations,
        )

    def budget(self, running: Batch, chunked: Batch, *, step: int, num_read: int) -> StockBudget:
        """For one pass. The scheduler has read the newest token of the first `num_read` running requests."""
        self.line.release()
        # Those that are not read yet were started by the step before, and are cached a step late.
        in_flight = running[num_read:] + chunked
        cached = dict(zip(in_flight.ids.tolist(), in_flight.starts.tolist(), strict=True))
        self.twins.open_pass(lambda request, length: cached.get(request, length) < length, len(self._memory.free_rows))
        self.counts.taking = Room()
        if self.on_demand:
            self.on_demand.note_batch(running, chunked, len(self._memory.idle()))
        seen_lens = running.lens + (np.arange(len(running)) < num_read)
        if self.config.decode_reserve:
            return PluginBudget(self, running, chunked, seen_lens, step)
        return StockBudget(self.config, self.sizes, self.cache.evictor, running, seen_lens, self.share.current)

    def never_fits(self, prompt: int, output: int) -> str | None:
        """Why even the empty pools cannot carry a request to its end, or None if they can."""
        config = self.config
        full = whole_pages(prompt + output + config.draft_tokens, config.page_size)
        window = windows.least_tokens(config, prompt, output) if config.windowed else 0
        return never_fits(self.counts.pools, full, window, self.counts.slots_per_request)

    def note_finish(self, batch: Batch, step: int) -> None:
        for index, request in enumerate(batch.ids.tolist()):
            turn, started = batch.turn(index), self.started.pop(request, 0)
            written, stopped = turn.final_len - turn.prompt_len, turn.final_len < turn.cap_len
            self.forecaster.note_finish(started=started, written=written, stopped=stopped, ignores_eos=turn.ignores_eos)
            self._keys.pop(request, None)
            if self.conversations:
                self.conversations.note_finish(request, written, step)
                del self._turns[request]

    def note_idle(self) -> None:
        self.share.note_idle()
        self.forecaster.note_idle()
        if self.conversations:
            self.conversations.note_idle()

    def note_queued(self, request: int, step: int) -> None:
        if self.conversations and self._trace.prefixes and request not in self._turns:
            prompt = int(self._trace.prompts[request])
            keys = self._trace.prefixes[request][: (prompt - 1) // self._trace.block_tokens].tolist()
            self._turns[request] = self.conversations.note_arrival(request, keys, prompt, self.waiting.queue, step)
        self.line.note_queued(request)
        if self.on_demand:
            self.on_demand.note_arrival(request)

    def keys(self, request: int) -> list[int]:
        if request not in self._keys:
            self._keys[request] = self.cache.block_keys(request, int(self._trace.prompts[request]) - 1)
        return self._keys[request]

    def branch_len(self, request: int, cached_len: int) -> int:
        """Where the plugin caches the state or the window of a prefix that other prompts share; or 0."""
        if not (self.on_demand or (self.config.decode_reserve and self.config.windowed and not self.config.stateful)):
            return 0
        of_earlier = self.on_demand and self.on_demand.branch_len(request, cached_len)
        return of_earlier or self.twins.branch_point(request, cached_len, self.waiting.queue) or 0

    def is_held(self, step: int, running: Batch) -> bool:
        """Whether the last refusal still stands, or free rows are being gathered."""
        if self.config.decode_reserve and not self.line.refusal:
            return self.line.gathering.waits(len(self._memory.free_rows), len(running), len(self.waiting))
        self._count_checkpoints(running)
        return self.line.is_held(step, len(running), self.waiting.queue)

    def passers(self, step: int, running: Batch) -> list[int]:
        """After a pass that admitted nobody: the requests that may pass the first in line."""
        taking = self.counts.taking
        self._count_checkpoints(running)
        passers = self.line.let_pass(step, self.waiting.queue)
        self.counts.taking = taking
        return passers

    def end_pass(self, budget: StockBudget, step: int, running: Batch) -> None:
        """Call once the admitted requests have their memory."""
        self._count_checkpoints(running)
        self.line.hold(step + bool(budget.admitted))
        if self.on_demand:
            self.on_demand.end_pass(self.line.refusal)

    def _count_checkpoints(self, running: Batch) -> None:
        self.counts.taking = Room(slots=running.num_checkpoints if self.on_demand else 0)

    def _look_up(self, request: int) -> int:
        cached_len = self.cache.match(request, self.waiting.turn(request).prefill_len - 1).cached_len
        self.cache.let_go(request)
        return cached_len

    def _describe(self, request: int) -> Waiter:
        turn = self.waiting.turn(request)
        return Waiter(turn.prefill_len - turn.prompt_len, turn.cap_len - turn.prefill_len, turn.ignores_eos)


class PluginBudget(StockBudget):
    """SGLang checks only that a prefill and the next decode can be allocated. An `AdmissionBudget` does the rest."""

    def __init__(self, admission: Admission, running: Batch, chunked: Batch, seen_lens: Ints, step: int) -> None:
        config, self._counts = admission.config, admission.counts
        super().__init__(config, admission.sizes, admission.cache.evictor, running[:0], seen_lens[:0], 0)
        self._admission, self._step = admission, step
        self.budget = AdmissionBudget(
            self._counts,
            forecaster=admission.forecaster,
            list_running=lambda: self._table(running, chunked, seen_lens),
            step=step,
            num_waiting=len(admission.waiting),
            crowded=admission.on_demand is not None and admission.on_demand.is_past_stock_cap(),
            running_lens=running.lens,
            decode_tokens=1 + config.draft_tokens,
            output_ratio=max(admission.share.current, LEAST_SHARE),
            sliding_window=config.window_behind if config.windowed else None,
        )
        self._reserved = max(self.budget.next_decode_tokens - self._page, 0)  # SGLang leaves a page of its own.
        self._window_reserved = int(self._reserved) if config.windowed else 0
        self._most_asked = 1 + config.draft_tokens
        self._anyone_runs = bool(running)

    def resume(self, chunked: Candidate) -> int | None:
        self._keep_to_grid(chunked)
        headroom = self.budget.chunk_headroom(min(chunked.rest, self.room))
        self._window_reserved += headroom
        count = super().resume(chunked)
        self._window_reserved -= headroom
        return count

    def defers(self, new: Candidate) -> bool:
        """A request also waits for a prefix that another is about to cache, for a cut, or for room on the grid."""
        twins, queue = self._admission.twins, self._admission.waiting.queue
        if twins.defers(new.request, new.held.length, queue):
            self.num_passed += twins.keeps_place(new.request, self.budget, partial(self._quote, new))
            return True
        if not twins.lets_pass(new.rest, self.room):
            return True
        finds_cut_taken = self.is_cut and new.branch and self._admission.on_demand
        if finds_cut_taken and twins.needs_cut(new.request, new.held.length, new.turn.prefill_len, queue):
            return True
        return (not self._keep_to_grid(new) and bool(self.admitted)) or super().defers(new)

    def admit(self, new: Candidate) -> int | None:
        limit, counts = self._limit(new), self._counts
        quote = self._quote(new, new.held.length, limit or self.room)
        # The quote has the state slots of a new row. A session brings its own.
        before, extra = counts.taking, new.extra._replace(slots=new.extra.slots - quote.state_slots)
        taking, on_demand = before.plus(extra), self._admission.on_demand
        while True:
            set_aside = on_demand.set_aside(new) if on_demand else 0
            counts.taking = taking._replace(slots=taking.slots + set_aside)
            refusal = self.budget.refusal(quote) if self._anyone_runs or self.admitted else None
            if not (refusal and on_demand and on_demand.shed(refusal)):
                break
        if refusal or not limit:
            self._admission.line.refuse_quote(new.request, refusal, self.budget, quote)
            counts.taking = before
            return None
        counts.taking = taking
        self.budget.debit(quote)
        self._admission.twins.note_start(new.request, new.held.length, new.branch)
        if on_demand:
            on_demand.note_start(new)
        if conversations := self._admission.conversations:
            conversations.note_start(new.request, new.rest)
        self._admission.started[new.request] = self._step
        return self._take(new, limit)

    def _debit(self, new: Candidate, count: int) -> int:
        """In static pools, a prefill that ends its prompt is charged its first decode's pages, and no spare page."""
        reserved, window_reserved, length = self._reserved, self._window_reserved, new.turn.prefill_len
        super()._debit(new, count)
        if count == new.rest and not self._config.unified:
            first_decode = self._pages(length + self._most_asked) - self._pages(length)
            self._reserved = reserved + first_decode
            self._window_reserved = window_reserved + first_decode * self._config.windowed
        return count

    def _quote(self, new: Candidate, held_tokens: int, chunk_tokens: int | None = None) -> Quote:
        turn = new.turn
        return self.budget.quote(
            prompt_tokens=turn.prefill_len,
            max_new_tokens=math.ceil((turn.cap_len - turn.prefill_len) * self._config.output_ratio),
            held_tokens=held_tokens,
            chunk_tokens=chunk_tokens,
            written_tokens=turn.prefill_len - turn.prompt_len,
            ignore_eos=turn.ignores_eos,
        )

    def _keep_to_grid(self, new: Candidate) -> bool:
        """A prefill can stop at a branch only if each chunk before it is whole blocks. False if not even one fits."""
        if not self._admission.on_demand or new.branch <= new.held.length + self.room:
            return True
        whole_blocks = self.room - self.room % self._config.checkpoint_grid
        self.room = whole_blocks or self.room
        return whole_blocks > 0

    def _table(self, running: Batch, chunked: Batch, seen_lens: Ints) -> Ints:
        """A row of `Request`'s fields for each running request."""
        batch = running + chunked
        lens = np.maximum(batch.lens, batch.prefill_lens)
        window_starts, lock_ends = self._windows(batch)
        fields = {
            "length": lens,
            "left": np.ceil((batch.cap_lens - 1 - lens) * self._config.output_ratio).astype(np.int64),
            "allocated": batch.lens,
            "written": np.append(seen_lens, chunked.prefill_lens) - batch.prompt_lens,
            "ignores_eos": batch.ignore_eos,
            "started": np.array([self._admission.started.get(request, 0) for request in batch.ids.tolist()], np.int64),
            "shared": batch.starts,
            "window_start": window_starts,
            "locked": lock_ends,
        }
        table = np.stack([fields[name] for name in Request._fields], axis=1)
        keys = map(self._admission.keys, batch.ids.tolist())
        mark_shared(table, self._admission.cache.held_tokens, keys, self._config.checkpoint_grid)
        return table

    def _windows(self, batch: Batch) -> tuple[Ints, Ints]:
        """Where each request's window pages would begin in SGLang, and where the window ends that is locked for it."""
        config, page, cache = self._config, self._page, self._admission.cache
        if not config.windowed:
            return batch.evicted, batch.locked
        is_locked = (batch.locked > 0) | np.array([cache.locks_window(request) for request in batch.ids.tolist()], bool)
        own_tokens = np.minimum(batch.prefill_lens // page * page - batch.hits, config.kept_tokens).clip(0)
        starts = np.maximum(batch.evicted + batch.locked - own_tokens * is_locked, 0)
        is_cached = (batch.lens > batch.prefill_lens) | (batch.evicted + batch.locked >= batch.lens // page * page)
        return np.where(is_cached, starts, batch.evicted), batch.prefill_lens * is_locked
