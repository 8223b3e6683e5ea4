"""Prefills a shared prefix once, where several requests bring it before any has cached it.

The prefix cache gets a prompt only when its prefill's result is read. Until then, the other samples of that prompt and
other questions on its document would each prefill it again. Such a request is a *twin*, and the one in flight is its
*leader*. A twin waits for its leader, which costs a further prefill pass, and under overlap a decode in between.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from itertools import filterfalse, islice
from typing import Any

from fusedpool.admission.beginnings import Keys, num_common
from fusedpool.admission.outlook import TOKENS_PER_PASS

_LEAST_SAVED = 4 * TOKENS_PER_PASS  # twice what a wait costs
_NUM_COMPARED = 64  # waiting requests
_MOST_SKIPPED = 32


class Twins:
    """For each admission pass call `open_pass`, then `waits` for each request, and `note_start` if it starts.

    Args:
        keys_of: gives a key for each prefix of a request that the cache could give it. Those end every `block_tokens`.
        needs_branch: whether a twin can resume only at its leader's *branch*, the one place within a prompt where
            the cache keeps a Mamba model's state or a window model's window.
    """

    def __init__(self, keys_of: Callable[[Any], Keys], block_tokens: int, *, needs_branch: bool) -> None:
        self._keys_of, self._block_tokens, self._needs_branch = keys_of, block_tokens, needs_branch
        self._leaders: dict[Any, range] = {}  # with the blocks after which each will cache its prefix
        self._coming: set[Hashable] = set()  # the keys of those prefixes
        self._awaited: tuple[Any, int] | None = None  # the twin that waits, and the least hit that is worth it
        # A leader may cache nothing, such as for want of a state slot. After a wait in vain, the twins of one pass
        # start at once. After another, those of two passes, and so on.
        self._backoff = self._num_to_skip = 0
        self._skips_pass = False

    def open_pass(self, is_in_flight: Callable[[Any, int], bool]) -> None:
        """`is_in_flight` tells whether a leader's prefill is under way, and has yet to cache so many tokens."""
        leaders, self._leaders, self._coming, self._skips_pass = self._leaders, {}, set(), False
        for leader, blocks in leaders.items():
            if blocks and is_in_flight(leader, blocks.stop * self._block_tokens):
                self._lead(leader, blocks)

    def waits(self, request: Any, cached_tokens: int, queue: Iterable[Any]) -> bool:
        """Whether the pass should end before `request`, since it and its waiting twins would repeat much."""
        keys, first = self._keys_of(request), cached_tokens // self._block_tokens
        if self._coming.isdisjoint(keys[first:]):
            self._note_outcome(request, cached_tokens)
            return False
        last = next(block for block in reversed(range(first, len(keys))) if keys[block] in self._coming)
        length = (last + 1) * self._block_tokens
        num_twins = 1 + len(self._sharing(request, last, queue))
        if self._skips_pass or (length - cached_tokens) * num_twins < _LEAST_SAVED:
            return False
        if self._num_to_skip:
            self._num_to_skip, self._skips_pass = self._num_to_skip - 1, True
            return False
        self._awaited = request, (cached_tokens + length) // 2
        return True

    def branch_point(self, request: Any, cached_tokens: int, queue: Iterable[Any]) -> int | None:
        """The branch for `request` at which waiting requests save the most, or None if they would save little."""
        keys, first = self._keys_of(request), cached_tokens // self._block_tokens
        if first >= len(keys):
            return None
        sharing = self._sharing(request, first, queue)
        lengths = sorted(num_common(keys, others) * self._block_tokens for others in sharing)
        saved = {length: (length - cached_tokens) * (len(lengths) - bisect_left(lengths, length)) for length in lengths}
        best = max(saved, key=saved.__getitem__, default=None)
        return best if best and saved[best] >= _LEAST_SAVED else None

    def note_start(self, request: Any, cached_tokens: int, branch: int | None) -> None:
        first, end = cached_tokens // self._block_tokens, len(self._keys_of(request))
        if self._needs_branch:
            end = min((branch or 0) // self._block_tokens, end)
            first = max(first, end - 1)
        self._lead(request, range(first, end))

    def _lead(self, request: Any, blocks: range) -> None:
        self._leaders[request] = blocks
        self._coming.update(self._keys_of(request)[blocks.start : blocks.stop])

    def _sharing(self, request: Any, block: int, queue: Iterable[Any]) -> list[Keys]:
        """The keys of other waiting requests that are like `request` up to the end of `block`."""
        front = islice(filterfalse(self._leaders.__contains__, queue), _NUM_COMPARED)
        key, waiting = self._keys_of(request)[block], (self._keys_of(other) for other in front if other != request)
        return [keys for keys in waiting if len(keys) > block and keys[block] == key]

    def _note_outcome(self, request: Any, cached_tokens: int) -> None:
        if self._awaited and self._awaited[0] == request:
            is_in_vain, self._awaited = cached_tokens < self._awaited[1], None
            self._num_to_skip = self._backoff = min(max(2 * self._backoff, 1), _MOST_SKIPPED) if is_in_vain else 0
