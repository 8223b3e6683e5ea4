"""Gathering: a full server lets several requests end, and then fills all their places in one prefill.

A prefill costs a forward pass however few requests it starts. With g places to a prefill, each request costs 1/g of a
pass. Meanwhile the empty places make decodes smaller: in a batch of B with outputs of L tokens, that costs each request
g * L / (2 * B * B) of a pass.
"""

from fusedpool.admission.forecaster import Forecaster

_MOST_STEPS = 16
_PATIENCE = 3  # times the mean interval between two finishes
_MOST_SKIPPED = 32


class Gathering:
    """`most_tokens` is what one pass can prefill. To gather requests beyond that would save no pass."""

    def __init__(self, forecaster: Forecaster, most_tokens: int) -> None:
        self._output_tokens, self._prefill_tokens = forecaster.output_tokens, forecaster.prefill_tokens
        self._most_tokens = most_tokens
        self._places_at_start = self._num_places = 0  # that were free when this gathering began, and are now
        self._num_steps = self._quiet_steps = 0  # since it began, and since the last place came free
        # After a gathering that gained no place, the next is skipped. After another such, the next two, and so on.
        self._backoff = self._num_to_skip = 0

    def waits(self, num_places: int, num_running: int, num_waiting: int) -> bool:
        """Whether to leave so many places in the batch empty for this step. Each call counts as a step."""
        if not num_places or not self._is_worth(num_places, num_running, num_waiting):
            return False
        if self._num_to_skip:
            self._num_to_skip -= 1
            return False
        self._quiet_steps = 0 if num_places > self._num_places else self._quiet_steps + 1
        self._places_at_start = self._places_at_start or num_places
        self._num_places = num_places
        self._num_steps += 1
        # The running requests may be far longer than those that have ended, and then no place is about to come free.
        # Under overlap, one step may be quiet only because its result is late.
        is_overdue = (self._quiet_steps - 1) * num_running > _PATIENCE * self._output_tokens.value
        if num_places > self._places_at_start:
            self._backoff = 0
        elif is_overdue:
            self._num_to_skip = self._backoff = min(max(2 * self._backoff, 1), _MOST_SKIPPED)
        return not is_overdue and self._num_steps <= _MOST_STEPS

    def _is_worth(self, num_places: int, num_running: int, num_waiting: int) -> bool:
        """Whether one more place in a prefill saves twice the work that it loses.

        From g to g + 1, each request saves 1 / (g * (g + 1)) of a pass, and loses L / (2 * B * B). The factor of two
        allows for prefills that are bound by compute, which save less than a pass.
        """
        more = num_places + 1
        if more > num_waiting or more * self._prefill_tokens.value > self._most_tokens:
            return False
        return 0 < num_places * more * self._output_tokens.value < num_running**2

    def end(self) -> None:
        """A pass has looked at the queue."""
        self._places_at_start = self._num_places = self._num_steps = 0
