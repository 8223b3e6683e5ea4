"""Who may start, as SGLang 1.0.1 decides it.

A new request is charged all that it asks for, and a running one a share of what it may still write. That share falls
for as long as nobody is retracted. Requests with `ignore_eos` have known ends, so they are followed to those.
"""

import math
from typing import NamedTuple

import numpy as np

from fusedpool import Holding
from fusedpool.admission.counts import whole_pages
from fusedpool.admission.flat import DP_ATTENTION_SCALE, MOST_ASKED
from fusedpool.replay.batch import Batch, Turn
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.eviction import Evictor
from fusedpool.replay.memory import Room
from fusedpool.replay.trace import Ints

_FIRST_SHARE, _LAST_OF_FIRST, _DECAY_STEPS = 0.7, 0.14, 600
_STEPS_AFTER_RETRACTION = 20  # that the share then leaves room for


class Candidate(NamedTuple):
    """A request that is about to start, or to go on with its prefill."""

    request: int
    held: Holding
    turn: Turn
    extra: Room  # what it takes besides its prefill: state slots, and a prefix from the host
    branch: int = 0  # as in `Batch.branches`

    @property
    def rest(self) -> int:
        """The tokens that it has yet to prefill."""
        return self.turn.prefill_len - self.held.length


class OutputShare:
    """SGLang's `new_token_ratio`: the share of what a running request may still write that it is charged."""

    def __init__(self, config: Config) -> None:
        scale = config.conservativeness * (DP_ATTENTION_SCALE if config.dp_attention else 1)
        self.current = self._first = min(_FIRST_SHARE * scale, 1)
        self._last = self._first * _LAST_OF_FIRST

    def note_idle(self) -> None:
        self.current = self._first

    def note_decode(self, running: Batch, *, retracted: bool) -> None:
        if retracted:
            written, asked = (running.lens - running.prompt_lens).sum(), (running.cap_lens - running.prompt_lens).sum()
            self.current = min(float(written + _STEPS_AFTER_RETRACTION * len(running)) / float(asked + 1), 1)
        else:
            self.current = max(self.current - (self._first - self._last) / _DECAY_STEPS, self._last)


class StockBudget:
    """One admission pass. `resume` and `admit` give the tokens that a request prefills now, or None if it must wait.

    `seen_lens` count the tokens that the scheduler has read.
    """

    def __init__(
        self, config: Config, sizes: Sizes, evictor: Evictor, running: Batch, seen_lens: Ints, share: float
    ) -> None:
        self._config, self._sizes, self._evictor = config, sizes, evictor
        self._running, self._seen_lens = running, seen_lens
        self._page = config.page_size
        self.room = config.prefill_tokens  # the tokens that this step may still prefill
        self.admitted: list[tuple[Candidate, int]] = []  # each with the tokens that it prefills now
        self.num_passed = 0  # the first in the queue, which stay there while the pass goes on
        self.is_cut = False  # whether one of those stays half prefilled
        self.taken = Room()  # Memory that admitted requests take now. Their spare pages count in `_reserved`.
        expected = np.minimum(running.cap_lens - self._seen_lens, MOST_ASKED) * config.output_ratio
        known = float(expected @ running.ignore_eos)
        self._guessed = (float(expected.sum()) - known) * share  # the output of those that may stop early
        self._reserved = known + self._guessed  # tokens of the full pool that are set aside, beyond `taken`
        self._window_reserved = 0
        self._most_asked = MOST_ASKED  # of a new request's output, the most that it is charged for

    @property
    def spent(self) -> bool:
        """Whether the admitted requests have left no memory for another."""
        full, window = self._left(Room())
        return full <= self._reserved or window <= 0

    def resume(self, chunked: Candidate) -> int | None:
        """Debit the next chunk of a half-prefilled request. The chunk leaves the running requests their share."""
        full, window = self._left(chunked.extra)
        if self._config.unified:  # A unified pool has set the whole prompt aside, and cuts no chunk short.
            fits = (self._pages(min(chunked.rest, self.room)) + self._page) * (1 + self._config.windowed) <= full
            limit = self.room if fits else 0
        else:
            limit = int(min(self.room, full - self._reserved, window - self._page))
        return self._debit(chunked, min(limit, self._to_branch(chunked, limit))) if limit > 0 else None

    def defers(self, new: Candidate) -> bool:
        """Ask before `admit`: whether `new` is left for the next pass, whatever is free."""
        return self.is_cut and self._pages(new.rest) > self.room  # Only one request can be half prefilled.

    def admit(self, new: Candidate) -> int | None:
        return self._take(new, limit) if (limit := self._limit(new)) else None

    def _limit(self, new: Candidate) -> int:
        """The longest chunk that `new` may start with, or 0."""
        config, page = self._config, self._page
        full, window = self._left(new.extra)
        charge = (self._pages(new.rest) if config.unified else new.rest) + self._asked(new) * config.output_ratio + page
        if config.unified:
            fits = self._pages(math.ceil(charge + self._reserved)) <= full - config.unified_shortfall
        elif new.turn.ignores_eos and not config.decode_reserve:
            fits = self._outputs_fit(new, full)
        else:
            fits = charge < full - self._reserved
        if not fits:
            return 0
        limit = self._window_limit(new, window - charge * config.unified) if config.windowed else self.room
        return 0 if self.is_cut and limit < self._pages(new.rest) else limit

    def _take(self, new: Candidate, limit: int) -> int:
        count = new.rest if self._pages(new.rest) <= limit else limit // self._page * self._page
        return self._debit(new, min(count, self._to_branch(new, limit)))

    def _to_branch(self, new: Candidate, limit: int) -> int:
        """A prefill writes one Mamba checkpoint. So it stops at a branch, if it would also reach the prompt's last."""
        grid, count = self._config.checkpoint_grid, new.branch - new.held.length
        is_ahead = 0 < count <= new.rest - grid and count % grid == 0
        stops = self._config.stateful and is_ahead and new.rest - limit < grid and not self.is_cut
        return count if stops else new.rest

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
        left = self._evictor.left(self.taken.plus(extra))
        if "unified" in left:
            full = left["unified"] - self._window_reserved
            return full, full - self._reserved if self._config.windowed else math.inf
        has_slots = left.get("state", 0) >= 0
        return left["full"] if has_slots else -math.inf, left.get("window", math.inf) - self._window_reserved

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
        if needed < self._sizes.capacities.get("window", math.inf):
            return 0
        return min(self.room, max(int(left - self._window_charge(0, self._asked(new))), 0) // self._page * self._page)

    def _window_charge(self, chunk: int, total: int) -> int:
        behind = self._config.window_behind
        return max(chunk - behind, 0) + min(total, behind) + self._page

    def _debit(self, new: Candidate, count: int) -> int:
        config, turn, pages = self._config, new.turn, self._pages(count)
        asked = min(turn.cap_len - turn.prompt_len, self._most_asked)  # with any output from before a retraction
        output, whole = asked * config.output_ratio, count == new.rest
        pays_all = whole or config.unified or (config.stateful and new.held.length + count == new.branch)
        self._reserved += self._page + (output + self._pages(new.rest - count) if pays_all else 0)
        self._guessed += 0 if turn.ignores_eos else output
        if config.windowed:  # SGLang's own guess at growth, for this pass only
            self._window_reserved += self._window_charge(pages, pages + asked * whole) - pages
        fresh = self._pages(new.held.length + count) - self._pages(new.held.length)
        self.taken = self.taken.plus(new.extra).plus(Room(fresh, fresh if config.windowed else 0))
        self.room, self.is_cut = max(self.room - pages, 0), self.is_cut or not whole
        self.admitted.append((new, count))
        return count

    def _asked(self, new: Candidate) -> int:
        """The output that must fit for a request to be admitted."""
        return min(new.turn.cap_len - new.turn.prefill_len, self._most_asked)

    def _pages(self, num_tokens: int) -> int:
        return whole_pages(num_tokens, self._page)
