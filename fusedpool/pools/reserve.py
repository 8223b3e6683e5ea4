"""The decode reserve: the window pages that admission must leave for requests to grow into.

A request grows until it ends, or until its window slides and it evicts as fast as it grows. The reserve is the peak of
that growth over the coming steps, less what the requests that end first give back. Only the next decode and the length
of an `ignore_eos` request are certain. Clients ask for far more tokens than they use, so when any other request ends is
learnt from those before it, and no growth is assumed beyond what the traffic has shown.

Sums are of integers, so that ranks on different CPUs agree.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_REMEMBERED = 512  # finished requests
_SURE = 256  # a chance of 1, in fixed point


class Growing(NamedTuple):
    """A request that runs or is about to. Lengths count tokens from the start of its prompt."""

    start: int  # it holds the window pages from here...
    allocated: int  # ...to here
    length: int  # once it is prefilled
    locked: int  # a prefix cache keeps the window that ends here, until the request's own has left it; or 0
    written: int  # output tokens so far
    left: int  # decodes, at most
    ignores_eos: bool


Requests = Sequence[Growing] | Ints  # an array has a row for each, with the same fields


class DecodeReserve:
    """`kept_tokens` is how far behind its newest token a request keeps its window pages."""

    def __init__(self, page_size: int, kept_tokens: int, decode_tokens: int = 1) -> None:
        self.page_size, self.kept_tokens, self.decode_tokens = page_size, kept_tokens, decode_tokens
        self._finished: deque[int] = deque(maxlen=_REMEMBERED)  # output lengths; negative where one was cut short
        # The steps ahead that are looked at: each at first and then an eighth apart, until every window slides.
        steps = [0]
        while steps[-1] < kept_tokens + page_size:
            steps.append(steps[-1] + 1 + steps[-1] // 8)
        self.steps = np.array(steps)
        # Each stands for those since the one before: it has their last size, and the chance of reaching the one
        # before, as a request's pages come back a step after its last.
        self.first_steps = np.array([0, *steps[:-1]])

    def note_finish(self, written: int, *, stopped: bool) -> None:
        """A request that could have stopped early has ended: by itself if `stopped`, else at its cap or by an abort."""
        self._finished.append(written if stopped else -written)

    def forecast(self, running: Requests) -> "Forecast":
        columns = _columns(running)
        *_, written, _, certain = columns
        return Forecast(self, self._survival(written[certain == 0]), columns)

    def _survival(self, ages: Ints) -> NDArray[np.float64]:
        """The share of requests that go on past each output length, by Kaplan and Meier's estimate."""
        finished = np.array(self._finished, np.int64)
        seen = np.concatenate([np.abs(finished), ages])
        size = int(seen.max(initial=0)) + 1
        reached = np.bincount(seen, minlength=size)[::-1].cumsum()[::-1]
        stopped = np.bincount(finished[finished > 0], minlength=size)
        # One more request is taken to have gone on, so that a few early stops do not speak for all.
        return np.cumprod(1 - stopped / (reached + 1))


class Forecast:
    """For one admission pass: the window pages that a set of requests will take, at each of the coming steps."""

    def __init__(self, reserve: DecodeReserve, survival: NDArray[np.float64], running: Ints) -> None:
        self._reserve, self._survival = reserve, survival
        self._moments = self._growth(running)

    def add(self, admitted: Growing) -> None:
        """Count in a request's growth. Its prompt's pages are the caller's to set aside."""
        self._moments += self._growth(_columns([admitted._replace(allocated=admitted.length)]))

    def tokens_with(self, *joining: Growing) -> int:
        """How many tokens of the window pool must be free, for these to join: their prompts and everyone's growth."""
        moments = self._moments + self._growth(_columns(joining)) if joining else self._moments
        mean, variance, spike = moments[0], moments[1], moments[2:].max(0)
        peak = (mean + spike + np.sqrt(variance)).max()  # A wider margin costs more forward passes than it saves.
        return max(math.ceil(peak / _SURE), 0) * self._reserve.page_size

    def _growth(self, requests: Ints) -> Ints:
        """[2 + page size, steps]: the pages that they hold, beyond those that they hold now.

        The rows are the mean, the variance, and then the spikes: a sliding window may take its next page just before
        it gives up its last, between two steps that are looked at. Requests in the same place in a page spike at once.
        """
        reserve, survival, known = self._reserve, self._survival, len(self._survival) - 1
        page_size, kept = reserve.page_size, reserve.kept_tokens
        start, allocated, length, locked, written, left, certain = requests

        decodes = np.where(certain, left, np.minimum(left, known - written))
        grown = length + np.minimum(reserve.steps, np.maximum(decodes - 1, 0))  # before each step's decode
        first_kept = np.where(grown - kept >= locked, grown, locked) - kept
        first_kept[:, 0] = 0  # Nothing is evicted before a request's second decode.
        end = np.maximum(grown + reserve.decode_tokens * (left > 0), allocated)
        first_page = np.maximum(start, first_kept) // page_size
        pages = -(-end // page_size) - first_page
        widest = (kept + reserve.decode_tokens - 2) // page_size + 2
        spikes = (pages < widest) & (np.diff(first_page, prepend=first_page[:, :1]) > 0)

        going_on = survival[np.minimum(written + reserve.first_steps, known)] / survival[np.minimum(written, known)]
        chance = (np.where(certain, 1, going_on) * _SURE).astype(np.int64) * (reserve.first_steps < np.maximum(left, 1))
        expected, held = pages * chance, -(-allocated // page_size) - start // page_size
        mean, variance = expected.sum(0) - held.sum() * _SURE, (expected * pages * (_SURE - chance)).sum(0)
        cells = length % page_size * len(mean) + np.arange(len(mean))
        by_place = np.bincount(cells.ravel(), (spikes * chance).ravel(), page_size * len(mean))
        return np.vstack([mean, variance, by_place.astype(np.int64).reshape(page_size, -1)])


def _columns(requests: Requests) -> Ints:
    """[fields, requests, 1], to broadcast against the steps."""
    return np.asarray(requests, np.int64).reshape(-1, len(Growing._fields)).T[..., None]
