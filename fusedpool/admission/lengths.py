"""How long outputs are, learnt from the requests that have ended and those that still run."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedpool.admission.counts import Ints

_REMEMBERED = 1024  # requests that have ended
_WITNESSES = 256  # requests that speak for each length
_TAIL_DELAY = 64  # tokens, so that the very first stops do not set the pace
_BLOCK = 64  # Requests are superseded this many at a time.


class Survival(NamedTuple):
    chances: NDArray[np.float64]  # by output length, that a request goes on past it; the last is 0
    shown: int  # the longest output since the server was last idle


class OutputLengths:
    """Kaplan and Meier's estimate. To follow shifts, each length goes by the newest requests that got so far."""

    def __init__(self) -> None:
        self._ended: deque[tuple[int, int, bool]] = deque(maxlen=_REMEMBERED)
        self._shown = 0

    def note_finish(self, started: int, written: int, *, stopped: bool) -> None:
        self._ended.append((started, written, stopped))
        self._shown = max(self._shown, written)

    def note_idle(self) -> None:
        self._shown = 0

    def survival(self, started: Ints, written: Ints, unseen_tokens: int) -> Survival:
        """Given the running requests. Outputs are followed for `unseen_tokens` past the longest so far."""
        running = np.stack([started, written, np.zeros_like(started)], axis=1)
        seen = np.concatenate([np.array(self._ended, np.int64).reshape(-1, 3), running])
        _, lengths, stopped = seen[np.argsort(-seen[:, 0], kind="stable")].T
        counts_after = _superseded_up_to(lengths)
        counted = lengths > counts_after
        lengths, stopped, counts_after = lengths[counted], stopped[counted], counts_after[counted]
        longest = int(lengths.max(initial=0))
        size = longest + 1
        witnesses = (np.bincount(lengths, minlength=size) - np.bincount(counts_after, minlength=size))[::-1].cumsum()
        # One more request is taken to have gone on, so that a few early stops do not speak for all.
        chances = np.cumprod(1 - np.bincount(lengths[stopped > 0], minlength=size) / (witnesses[::-1] + 1))
        # Past the longest output, as many are taken to stop at each doubling of the length as stopped in the last.
        stopping = 1 - chances[-1] / chances[longest // 2]
        tail = chances[-1] * np.cumprod(1 - stopping / (np.arange(unseen_tokens) + size + _TAIL_DELAY))
        return Survival(np.concatenate([chances, tail, [0]]), max(self._shown, int(written.max(initial=0))))


def _superseded_up_to(lengths: Ints) -> Ints:
    """For each request, newest first: the length that enough newer ones have reached."""
    reached = np.zeros_like(lengths)
    for start in range(_WITNESSES, len(lengths), _BLOCK):
        reached[start:] = np.partition(lengths[:start], -_WITNESSES)[-_WITNESSES]
    return reached
