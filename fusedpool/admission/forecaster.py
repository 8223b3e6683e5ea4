"""What admission learns, and keeps from one pass to the next."""

import math
from typing import NamedTuple

from fusedpool.admission.counts import Ints, column
from fusedpool.admission.lengths import OutputLengths, Survival

_DEVIATIONS = 1.5
_UNSEEN_TOKENS = 640  # by which an output is taken to exceed the longest so far; SGLang's own guess falls to 400
_MOST_UNSEEN_TOKENS = 1 << 16
_ALLOWED_RETRACTIONS = 1 / 50  # of the requests that end
_MOST_DEBT = 8
_AVERAGED = 64  # requests


class Slack(NamedTuple):
    """What a forecast left unused of a pool, less all that the requests admitted since can come to hold."""

    amount: float
    step: int


class RecentMean:
    """The mean of about the newest `_AVERAGED` values, or 0 before the first."""

    def __init__(self) -> None:
        self.value, self._count = 0.0, 0

    def add(self, value: int) -> None:
        self._count = min(self._count + 1, _AVERAGED)
        self.value += (value - self.value) / self._count


class Forecaster:
    """Learns how long outputs are. Keep one for each scheduler, and tell it of each finish, retraction and idle spell.

    Args:
        conservativeness: scales the forecast's margin, and how far outputs are taken to exceed the longest so far.
        kept_tokens: how far behind its newest token a request keeps its window pages, if not just the window.
        locks_prompts: whether a prefix cache keeps the last window of a running request's prompt.
        unlocks_prompts: whether it lets that go, when memory is short, once the request's own window has left it.
    """

    def __init__(
        self,
        *,
        conservativeness: float = 1.0,
        kept_tokens: int | None = None,
        locks_prompts: bool = False,
        unlocks_prompts: bool = True,
    ) -> None:
        if not 0 <= conservativeness < math.inf:
            raise ValueError(f"conservativeness must be 0 or more, not {conservativeness}")
        self.kept_tokens, self.locks_prompts, self.unlocks_prompts = kept_tokens, locks_prompts, unlocks_prompts
        self._conservativeness, self._lengths = conservativeness, OutputLengths()
        self._survival: Survival | None = None  # the last that was estimated
        self.num_finished = 0
        self.output_tokens, self.prefill_tokens = RecentMean(), RecentMean()  # of a request
        self._debt = 0.0  # retractions beyond the allowed share
        self.emptied_queue = -2  # the last step that admitted all who waited
        self.slack: dict[str, Slack] = {}  # by pool
        self.reserves: dict[str, int] = {}  # by pool: what the last forecast left for the running requests

    def note_finish(self, *, started: int, written: int, stopped: bool, ignores_eos: bool = False) -> None:
        """A request that was admitted at step `started` has ended: by itself if `stopped`, else cut short."""
        self.num_finished += 1
        self.output_tokens.add(written)
        self._debt = max(self._debt - _ALLOWED_RETRACTIONS, 0)
        if written and not ignores_eos:
            self._lengths.note_finish(started, written, stopped=stopped)

    def note_retraction(self) -> None:
        """While more than one request in fifty is retracted, the margin widens and a retraction is priced higher."""
        self._debt = min(self._debt + 1, _MOST_DEBT)

    def note_idle(self) -> None:
        """Nothing runs or waits. The next requests may be of another kind, so old lengths hold nobody back."""
        self._lengths.note_idle()
        self.slack.clear()
        self.reserves.clear()

    @property
    def margin(self) -> float:
        """Standard deviations above the mean that must fit, for a request to start on the forecast alone."""
        return _DEVIATIONS * self._conservativeness * (1 + self._debt / _MOST_DEBT)

    @property
    def overflow_margin(self) -> float:
        """Standard deviations above the mean at which an overflow is taken to be likely."""
        return self._debt / _MOST_DEBT / 2

    @property
    def price_scale(self) -> float:
        """By how much a retraction is priced above its work."""
        return 1 + self._debt / 2

    def survival(self, running: Ints) -> Survival:
        open_ended = running[column(running, "ignores_eos") == 0]
        unseen = min(round(_UNSEEN_TOKENS * self._conservativeness), _MOST_UNSEEN_TOKENS)
        self._survival = self._lengths.survival(column(open_ended, "started"), column(open_ended, "written"), unseen)
        return self._survival

    def ends_within(self, num_steps: int, *, written: int, left: int, ignores_eos: bool) -> bool:
        """Whether a request is sure to end so soon, or three in four like it have."""
        if left <= num_steps or ignores_eos or self._survival is None:
            return left <= num_steps
        chances, shown = self._survival
        last = min(shown, len(chances) - 2)
        return bool(chances[min(written + num_steps, last)] <= chances[min(written, last)] / 4)
