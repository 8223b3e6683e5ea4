"""Whether a request that fits now will still fit as everyone grows.

It starts if the forecast peak fits with a margin. The margin and the unknown make that cautious, so it also starts if
the flat charge fits, unless the traffic so far shows a retraction that would cost more than the wait.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fusedpool.admission.counts import Balance, Ints, Refusal, Request, Requests, as_table, column, whole_pages
from fusedpool.admission.flat import MOST_ASKED, FlatCharge
from fusedpool.admission.forecast import Demand, Forecast, Habits
from fusedpool.admission.forecaster import Forecaster, Slack
from fusedpool.admission.lengths import Survival

TOKENS_PER_PASS = 250  # An H100 reads a dense model's 16-bit weights in the time that it computes about so many.
_CROWD_SHARE = 16  # Requests that turn a page together may take a sixteenth of the pool for it.
_SLACK_STEPS = 64  # for which a forecast's slack is spent without a new forecast


class Outlook:
    """One admission pass's view ahead. `list_running` is called only if memory is short enough to need a forecast."""

    def __init__(
        self,
        forecaster: Forecaster,
        flat: FlatCharge,
        habits: Habits,
        list_running: Callable[[], Requests],
        *,
        step: int,
        num_waiting: int,
        crowded: bool,
    ) -> None:
        self._forecaster, self._flat, self._pools, self._habits = forecaster, flat, flat.pools, habits
        self._list_running, self._step, self._num_waiting, self._crowded = list_running, step, num_waiting, crowded
        self._admitted: list[Request] = []  # with those that only have memory reserved
        self._num_started = 0
        self._forecasts: dict[str, tuple[Forecast, int]] = {}  # with how many of the admitted it counts
        self._judged: dict[str, tuple[Request, Ints]] = {}  # the last request that each was asked about, and its sums

    def starting(self, prompt: int, held: int, output: int, written: int, ignores_eos: bool) -> Request:
        locked = prompt if self._forecaster.locks_prompts else 0
        left = max(output - 1, 0)
        return Request(
            prompt, left, held, written, ignores_eos, self._step, shared=held, window_start=held, locked=locked
        )

    def refusal(self, new: Request, balances: Sequence[Balance]) -> Refusal | None:
        if self._crowded and self._trickles():
            return Refusal(balances[0].pool, 0, for_growth=True)
        if self._trickles() and (flat := self._flat_refusal(new, balances)):
            return flat._replace(lacking=0)
        doubts, overflows = [], []
        for name, spare, *_ in balances:
            if self._is_covered(name, new):
                continue
            forecast, own = self._forecast_with(name, new, spare)
            alone, together = forecast.demand(own), forecast.demand(forecast.sums + own)
            excess = (self._with_margin(together) - spare).max(where=alone.mean > 0, initial=0)
            crowds = together.spike and self._crowds(name, spare, alone, forecast.demand(forecast.sums), together)
            if crowds or excess > 0:
                del self._forecaster.slack[name]
            if crowds:
                return Refusal(name, 0, for_growth=True)
            if excess > 0:
                doubts.append(Refusal(name, math.ceil(excess), for_growth=True))
                if lacking := self._costly_overflow(new, spare, forecast.steps, alone, together):
                    overflows.append(Refusal(name, lacking, for_growth=True))
        if not doubts or not (len(self._running) or self._admitted):
            return None
        if flat := self._flat_refusal(new, balances):
            return min(flat, doubts[0], key=lambda refusal: refusal.lacking)
        return overflows[0] if overflows else None

    def note_start(self, admitted: Request) -> None:
        self._forecaster.prefill_tokens.add(whole_pages(admitted.length - admitted.allocated, self._habits.page_size))
        self._num_started += 1
        if self._num_started == self._num_waiting:
            self._forecaster.emptied_queue = self._step

    def add(self, admitted: Request) -> None:
        slacks = self._forecaster.slack
        for name, (amount, step) in slacks.items():
            slacks[name] = Slack(amount - self._most(name, admitted), step)
        for name, (judged, own) in self._judged.items():
            forecast, num_counted = self._forecasts[name]
            if judged is admitted and num_counted == len(self._admitted):
                forecast.sums += own
                self._forecasts[name] = forecast, num_counted + 1
        self._admitted.append(admitted)

    def steps_short(self, name: str, new: Request, spare: int) -> int:
        """For how many steps the pool is expected to be too small for the most that `new` will hold."""
        forecast, own = self._forecast_with(name, new, spare)
        short = forecast.demand(forecast.sums).mean + forecast.demand(own).mean.max() > spare
        return int(forecast.steps.max(where=short, initial=0))

    def growth(self, name: str) -> int:
        """What the prefilled requests are forecast to take of a pool, beyond what they hold, in whole pages."""
        decoding = self._running[column(self._running, "allocated") >= column(self._running, "length")]
        if not len(decoding):
            return 0
        # The margin is for requests that may not end, so it cannot exceed what they take if none ends early.
        to_their_caps = decoding.copy()
        column(to_their_caps, "ignores_eos")[:] = 1
        forecast = Forecast(self._pools[name], self._habits, self._survival, self._num_steps(to_their_caps))
        likely, most = (forecast.demand(forecast.sums_of(each)) for each in (decoding, to_their_caps))
        peak = np.minimum(self._with_margin(likely), most.mean).max()
        return whole_pages(max(math.ceil(peak), 0), self._habits.page_size)

    @cached_property
    def _running(self) -> Ints:
        return as_table(self._list_running())

    @cached_property
    def _survival(self) -> Survival:
        return self._forecaster.survival(self._running)

    def _flat_refusal(self, new: Request, balances: Sequence[Balance]) -> Refusal | None:
        return self._flat.refusal(new, balances, self._running, as_table(self._admitted))

    def _is_covered(self, name: str, new: Request) -> bool:
        """Whether nothing grows in this pool, or a recent forecast left room for the most that `new` can take."""
        pool, slack = self._pools[name], self._forecaster.slack.get(name)
        if not (pool.full or pool.window):
            return True
        return slack is not None and self._step < slack.step + _SLACK_STEPS and self._most(name, new) <= slack.amount

    def _most(self, name: str, new: Request) -> float:
        """What `new` can come to hold, with the cached prefix that it pins."""
        habits = self._habits
        output = new.left if new.ignores_eos else min(new.left, MOST_ASKED)
        tokens = whole_pages(new.length + output + habits.decode_tokens, habits.page_size)
        window = min(tokens, 2 * (habits.kept_tokens + habits.page_size) + habits.decode_tokens)
        return float(self._pools[name].cost(tokens, window, habits.slots_per_request))

    def _forecast_with(self, name: str, new: Request, spare: int) -> tuple[Forecast, Ints]:
        """The pool's forecast for the running and the admitted requests, and `new`'s sums at its steps."""
        forecaster, pool, joining = self._forecaster, self._pools[name], as_table([new])
        forecast, num_counted = self._forecasts.get(name, (None, 0))
        if forecast is None or not forecast.reaches(self._num_steps(joining)):
            # It looks twice as far as `new` needs, so that the next requests seldom need a longer one.
            everyone = np.concatenate([self._running, as_table([*self._admitted, new._replace(left=2 * new.left)])])
            forecast, num_counted = Forecast(pool, self._habits, self._survival, self._num_steps(everyone)), 0
            forecast.sums += forecast.sums_of(self._running)
            forecaster.reserves[name] = self._peak(forecast)
        if uncounted := self._admitted[num_counted:]:
            forecast.sums += forecast.sums_of(as_table(uncounted))
        own = forecast.sums_of(joining)
        self._forecasts[name], self._judged[name] = (forecast, len(self._admitted)), (new, own)
        # No more than a quarter of the pool goes unjudged, so that a crowd is seen in time.
        forecaster.slack[name] = Slack(min(spare - self._peak(forecast), pool.capacity / 4), self._step)
        return forecast, own

    def _num_steps(self, requests: Ints) -> int:
        """The most that any of them is followed for."""
        left = column(requests, "left")
        return int(np.where(column(requests, "ignores_eos"), left, np.minimum(left, len(self._survival.chances))).max())

    def _with_margin(self, demand: Demand) -> NDArray[np.float64]:
        return demand.mean + self._forecaster.margin * demand.deviation

    def _peak(self, forecast: Forecast) -> int:
        return max(math.ceil(self._with_margin(forecast.demand(forecast.sums)).max()), 0)

    def _trickles(self) -> bool:
        """Whether this prefill is for those who arrived during the last. A run of such keeps everyone from decoding."""
        return not self._admitted and self._step == self._forecaster.emptied_queue + 1 and len(self._running) > 0

    def _crowds(self, name: str, spare: int, alone: Demand, others: Demand, together: Demand) -> bool:
        """Whether `new` would join many that turn a page at the same step, while others wait for that memory."""
        if together.spike <= others.spike or others.spike < self._pools[name].capacity / _CROWD_SHARE:
            return False
        return bool(others.mean.max() + (self._num_waiting - len(self._admitted)) * alone.mean.max() > spare)

    def _costly_overflow(self, new: Request, spare: int, steps: Ints, alone: Demand, together: Demand) -> int:
        """By how much the pool is likely to overflow while `new` is in it, or 0 if its retraction would be worth it.

        Until then it decodes in passes that run anyway. Afterwards all of it is prefilled again.
        """
        likely = together.shown + self._forecaster.overflow_margin * together.deviation
        overflow = (likely - spare) * (alone.shown > alone.deviation)  # The latter holds at a chance above a half.
        if overflow.max() <= 0:
            return 0
        num_decodes, num_admitted = int(steps[np.argmax(overflow > 0)]), len(self._admitted)
        batch_size = min(len(self._running) + num_admitted + 1, max(self._num_waiting - num_admitted, 1))
        price = (1 + (new.length + num_decodes) / TOKENS_PER_PASS) * self._forecaster.price_scale
        return 0 if num_decodes / batch_size > price else math.ceil(overflow.max())
