"""Whether prefills may still be cut in two, to cache the state at a prefix that others share.

That is the only way for a Mamba server with no checkpoint buffer, and each cut costs a further pass. It is in vain if
the state is evicted before anyone resumes from it. So cuts are paid for from an account, which their hits fill.
"""

from collections import OrderedDict
from collections.abc import Hashable

from fusedpool.admission.beginnings import Keys, remember
from fusedpool.admission.outlook import TOKENS_PER_PASS

_PRICE = 2 * TOKENS_PER_PASS  # the further pass, and the pass that the cut ends early
_FIRST_BALANCE, _MOST_BALANCE = 4 * _PRICE, 32 * _PRICE
_MOST_REPAID = 4 * _PRICE  # by one cut, or a system prompt's hits would pay for any number that are in vain
_SHARE_TO_TRY = 0.01  # of all prefilled tokens, so that cuts start again when the traffic changes
_REMEMBERED = 1 << 10


class Cuts:
    """The account, in tokens. A key names a whole prefix, and prefixes end every `block_tokens`."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._balance: float = _FIRST_BALANCE
        self._made: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()  # what a hit saves, and may still repay

    def can_pay(self) -> bool:
        return self._balance >= _PRICE

    def note_start(self, keys: Keys, cached_tokens: int, prefilled_tokens: int, cut: int | None) -> None:
        """A request resumes after `cached_tokens`, and its prefill is cut after `cut` tokens of its prompt, if any."""
        earned = _SHARE_TO_TRY * prefilled_tokens
        if (hit := self._key(keys, cached_tokens)) in self._made:
            saved, left = self._made[hit]
            earned += min(saved, left)
            self._made[hit] = saved, max(left - saved, 0)
        self._balance = min(self._balance + earned, _MOST_BALANCE)
        if cut:
            self._balance -= _PRICE
            remember(self._made, self._key(keys, cut), (cut - cached_tokens, _MOST_REPAID), _REMEMBERED)

    def _key(self, keys: Keys, length: int) -> Hashable | None:
        blocks, beyond = divmod(length, self._block_tokens)
        return keys[blocks - 1] if 0 < blocks <= len(keys) and not beyond else None
