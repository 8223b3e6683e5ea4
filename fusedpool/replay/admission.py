"""Who may start, as SGLang 1.0.1 decides it under the plugin.

A new request is charged all that it asks for, and a running one a share of what it may still write. That share falls
for as long as nobody is retracted. Requests with `ignore_eos` have known ends, so they are followed to those.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusedpool import Holding
from fusedpool.pools.reserve import DecodeReserve, Forecast, Growing
from fusedpool.replay import windows
from fusedpool.replay.batch import Batch, Turn
from fusedpool.replay.config import Config, Sizes, whole_pages
from fusedpool.replay.memory import Room
from fusedpool.replay.trace import Ints

_MOST_CHARGED = 4096  # output tokens of one request
_FIRST_SHARE, _LAST_SHARE, _DECAY_STEPS = 0.7, 0.7 * 0.14, 600
_STEPS_AFTER_RETRACTION = 20  # that the share then leaves room for
_STEPS_BETWEEN_LOOKS = 8  # at a request that the decode reserve has refused


class Candidate(NamedTuple):
    request: int
    held: Holding
    turn: Turn
    extra: Room  # what it takes besides its prefill: state slots, and a prefix from the host

    @property
    def rest(self) -> int:
        return self.turn.prefill_len - self.held.length


class Admission:
    """What carries over from one admission pass to the next. `spare` tells what is free or evictable."""

    def __init__(self, config: Config, sizes: Sizes, spare: Callable[[], Room]) -> None:
        self.config, self.capacities, self.spare = config, sizes.capacities, spare
        self.share = _FIRST_SHARE
        reserves = config.windowed and config.decode_reserve
        # Eviction goes by a length that is a step old.
        kept, ahead = config.kept_tokens + 1, 1 + config.draft_tokens
        self.reserve = DecodeReserve(config.page_size, kept, ahead) if reserves else None
        self.refused: tuple[int, int, int] | None = None

    def never_fits(self, prompt: int, output: int, slots: int) -> str | None:
        """Why even the empty pools cannot carry a request to its end, or None if they can."""
        config = self.config
        full = whole_pages(prompt + output + config.draft_tokens, config.page_size)
        window = windows.least_tokens(config, prompt, output) if config.windowed else 0
        needs = {"full": full, "window": window, "state": slots, "unified": full + window + slots * config.slot_tokens}
        for name, size in self.capacities.items():
            if needs[name] > size:
                unit = "slots" if name == "state" else "tokens"
                return f"needs {needs[name]:,} {unit} of the {name} pool, which holds {size:,}"
        return None

    def note_idle(self) -> None:
        self.share = _FIRST_SHARE

    def note_decode(self, running: Batch, *, retracted: bool) -> None:
        if retracted:
            written, asked = (running.lens - running.prompt_lens).sum(), (running.cap_lens - running.prompt_lens).sum()
            self.share = min(float(written + _STEPS_AFTER_RETRACTION * len(running)) / float(asked + 1), 1)
        else:
            self.share = max(self.share - (_FIRST_SHARE - _LAST_SHARE) / _DECAY_STEPS, _LAST_SHARE)

    def note_finish(self, batch: Batch) -> None:
        for turn in map(batch.turn, range(len(batch) if self.reserve else 0)):
            if self.reserve and not turn.ignores_eos and turn.final_len > turn.prompt_len:
                self.reserve.note_finish(turn.final_len - turn.prompt_len, stopped=turn.final_len < turn.cap_len)


class Budget:
    """One admission pass. `resume` and `admit` give the tokens that a request prefills now, or None if it must wait.

    The scheduler has read the newest token of the first `num_read` running requests. The rest are in a forward pass.
    """

    def __init__(self, admission: Admission, running: Batch, step: int, num_read: int) -> None:
        self._admission, self._running, self._step = admission, running, step
        self._config = config = admission.config
        self._page = config.page_size
        self.room = config.prefill_tokens
        self.admitted: list[tuple[Candidate, int]] = []
        self.taken = Room()  # by those, in this step; a page each beyond their chunks is only `_promised`
        self._seen_lens = running.lens + (np.arange(len(running)) < num_read)
        expected = np.minimum(running.cap_lens - self._seen_lens, _MOST_CHARGED) * config.output_ratio
        known = float(expected @ running.ignore_eos)
        self._guessed = (float(expected.sum()) - known) * admission.share  # the output of those that may stop early
        self._promised = known + self._guessed  # of the full pool, beyond `taken`
        self._window_promised = 0
        self._forecast: Forecast | None = None
        self._num_forecast = 0

    @property
    def spent(self) -> bool:
        full, window = self._left(Room())
        return full <= self._promised or window <= 0

    def resume(self, chunked: Candidate) -> int | None:
        """The next chunk leaves the running requests their share, though the rest of the prompt was not set aside."""
        full, window = self._left(chunked.extra)
        if self._config.unified:  # Here it was, and the chunk waits until it fits whole.
            fits = (self._pages(min(chunked.rest, self.room)) + self._page) * (1 + self._config.windowed) <= full
            limit = self.room * fits
        else:
            limit = int(min(self.room, full - self._promised, window - self._page))
        return self._debit(chunked, min(limit, chunked.rest)) if limit > 0 else None

    def admit(self, new: Candidate) -> int | None:
        config, page = self._config, self._page
        full, window = self._left(new.extra)
        charge = (self._pages(new.rest) if config.unified else new.rest) + self._output(new) + page
        if config.unified:
            # SGLang's buffer is some pages and one request's slots, so it ends short of this pool's last page.
            lacking = -(config.slots_per_row * config.slot_tokens) % page
            fits = self._pages(math.ceil(charge + self._promised)) <= full - lacking
        elif new.turn.ignores_eos:
            fits = self._outputs_fit(new, full)
        else:
            fits = charge < full - self._promised
        if not fits:
            return None
        limit = self.room
        if config.windowed:
            window -= charge * config.unified
            limit = self._window_limit(new, window)
            if not limit or not self._leaves_reserve(new, window):
                return None
        return self._debit(new, new.rest if self._pages(new.rest) <= limit else limit // page * page)

    def force(self, alone: Candidate) -> int | None:
        """With nothing else running, a request starts on whatever memory there is, SGLang's margins aside."""
        config, length = self._config, alone.held.length
        full, window = self._left(alone.extra)
        needed = self._pages(alone.turn.final_len + config.draft_tokens) - self._pages(length)
        limit = min(self.room, window - needed * config.unified) // self._page * self._page + -length % self._page
        if needed > full or limit < min(alone.rest, 1):
            return None
        return self._debit(alone, min(alone.rest, int(limit)))

    def _left(self, extra: Room) -> tuple[float, float]:
        """The tokens of each side that this pass has not taken, once `extra` is. Minus infinity if slots are short."""
        config = self._config
        spare = self._admission.spare()
        full, window, slots = (has - taken - more for has, taken, more in zip(spare, self.taken, extra, strict=True))
        if config.unified:
            full += window - self._window_promised + slots * config.slot_tokens
            return full, full - self._promised if config.windowed else math.inf
        return full if slots >= 0 else -math.inf, window - self._window_promised if config.windowed else math.inf

    def _outputs_fit(self, new: Candidate, full: float) -> bool:
        """Whether the pool lasts while the requests with known ends finish one by one, and give their pages back."""
        running, page = self._running, self._page
        full -= self._pages(new.rest) + page + sum(page + self._pages(c.rest - count) for c, count in self.admitted)
        joining = [candidate for candidate, _ in self.admitted if candidate.turn.ignores_eos] + [new]
        known = running.ignore_eos > 0
        left = (running.cap_lens - self._seen_lens)[known]
        left = np.append(left, [other.turn.cap_len - other.turn.prefill_len for other in joining])
        ratio = self._config.output_ratio
        if self._guessed + int(left.sum() + len(left)) * ratio < full:
            return True
        held = (self._seen_lens - running.starts)[known]
        held = np.append(held, [other.turn.prefill_len - other.held.start for other in joining])
        order = np.argsort(left, kind="stable")
        left, held = left[order], (held * (left > 0))[order]
        stages = (left + 1) * np.arange(len(left), 0, -1) * (left > 0) - (held.cumsum() - held)
        return self._guessed + max(int(stages.max()), 0) * ratio < full

    def _window_limit(self, new: Candidate, left: float) -> int:
        """The longest chunk that the window pool allows. Only one that could never fit is cut shorter."""
        needed = self._window_charge(min(self._pages(new.rest), self.room), self._pages(new.rest) + self._asked(new))
        if needed < left:
            return self.room
        if needed < self._admission.capacities.get("window", math.inf):
            return 0
        return min(self.room, max(int(left - self._window_charge(0, self._asked(new))), 0) // self._page * self._page)

    def _window_charge(self, chunk: int, total: int) -> int:
        behind = self._config.window - 1  # SGLang's window leaves out the token that attends.
        return max(chunk - behind, 0) + min(total, behind) + self._page

    def _leaves_reserve(self, new: Candidate, left: float) -> bool:
        admission, running, config = self._admission, self._running, self._config
        if not admission.reserve or not (running or self.admitted):
            return True
        asked = new.request, len(running), self._step // _STEPS_BETWEEN_LOOKS
        if asked == admission.refused:
            return False
        # No forecast comes to this much, and making one costs more than the rest of a step.
        most = config.kept_tokens + 2 * self._page + config.draft_tokens + 1
        if self._pages(new.rest) + 3 * most * (len(running) + len(self.admitted) + 1) <= left:
            return True
        if self._forecast is None:
            self._forecast = admission.reserve.forecast(self._growing())
        for other, _ in self.admitted[self._num_forecast :]:
            self._forecast.add(self._starting(other))
        self._num_forecast = len(self.admitted)
        if self._forecast.tokens_with(self._starting(new)) <= left:
            return True
        admission.refused = asked
        return False

    def _growing(self) -> Ints:
        running = self._running
        lens, locks = running.lens, running.locked > 0
        lock = np.minimum(running.prefill_lens // self._page * self._page, self._config.kept_tokens)
        starts = np.maximum(running.evicted + running.locked - lock * locks, 0)
        cached = (lens > running.prefill_lens) | (running.evicted + running.locked >= lens // self._page * self._page)
        starts = np.where(cached, starts, running.evicted)
        written, left = self._seen_lens - running.prompt_lens, running.cap_lens - 1 - lens
        return np.stack([starts, lens, lens, running.prefill_lens * locks, written, left, running.ignore_eos], axis=1)

    def _starting(self, new: Candidate) -> Growing:
        length, turn = new.turn.prefill_len, new.turn
        held = max(new.held.length, length - self._config.prefill_tokens - self._config.kept_tokens - 1)
        written, left = length - turn.prompt_len, turn.cap_len - 1 - length
        return Growing(held, held, length, length, written, left, turn.ignores_eos)

    def _debit(self, new: Candidate, count: int) -> int:
        config, turn, pages = self._config, new.turn, self._pages(count)
        asked = min(turn.cap_len - turn.prompt_len, _MOST_CHARGED)
        output, whole = asked * config.output_ratio, count == new.rest
        self._promised += self._page + (output + self._pages(new.rest - count) if whole or config.unified else 0)
        self._guessed += 0 if turn.ignores_eos else output
        if config.windowed and not self._admission.reserve:  # SGLang's own guess at growth, for this pass only
            self._window_promised += self._window_charge(pages, pages + asked * whole) - pages
        fresh = self._pages(new.held.length + count) - self._pages(new.held.length)
        self.taken = Room(*map(sum, zip(self.taken, new.extra, (fresh, fresh * config.windowed, 0), strict=True)))
        self.room = max(self.room - pages, 0) * whole  # Only one request can be half prefilled.
        self.admitted.append((new, count))
        return count

    def _asked(self, new: Candidate) -> int:
        return min(new.turn.cap_len - new.turn.prefill_len, _MOST_CHARGED)

    def _output(self, new: Candidate) -> float:
        return self._asked(new) * self._config.output_ratio

    def _pages(self, num_tokens: int) -> int:
        return whole_pages(num_tokens, self._page)
