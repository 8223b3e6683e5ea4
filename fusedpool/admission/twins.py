"""Prefills a shared prefix once, where several requests bring it before any has cached it.

The prefix cache gets a chunk only when its prefill's result is read. Until then, the other samples of that prompt and
other questions on its document would each prefill it again. Such a request is a *twin*, and the one in flight is its
*leader*. A twin waits for its leader, which costs a further prefill pass, and under overlap a decode in between.
The pass keeps a row and memory for the twin and goes on, so the twins of many leaders share that cost.

That price holds only for a scheduler with one batch under way. A wait would empty a pipeline, and put the ranks of DP
attention out of step, so those servers give no keys and have no twins.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from itertools import filterfalse, islice
from typing import Any

from fusedpool.admission.beginnings import Keys, num_common
from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.counts import Counts
from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.admission.quote import Quote

_LEAST_SAVED = 4 * TOKENS_PER_PASS  # twice what a wait costs
_NUM_COMPARED = 64  # waiting requests
_MOST_SKIPPED = 32  # passes
_LEAST_WINDOW_POOL = 3  # times a window and a chunk


def longest_leader(counts: Counts, window: int, chunk_tokens: int) -> float:
    """The longest prefill that may have a branch in its first half.

    A chunk that is cached only up to a branch keeps all its window pages through the next chunk. A small window pool
    then runs short, and decodes small batches between the chunks. That pays only if the twins skip most of a prefill.
    """
    sizes = [pool.capacity / pool.window for pool in counts.pools.values() if pool.window]
    return chunk_tokens if sizes and min(sizes) < _LEAST_WINDOW_POOL * (window + chunk_tokens) else math.inf


class _Backoff:
    """A leader may cache nothing, such as for want of a state slot, and then its twins have waited in vain.

    After one such wait, the twins of one pass start at once. After another, those of two passes, and so on.
    """

    def __init__(self) -> None:
        self._twin: Any = None  # that waits
        self._least_hit = self._num_skipped = self._num_to_skip = 0
        self._skips_pass = False

    def open_pass(self) -> None:
        self._skips_pass = False

    def begin_wait(self, twin: Any, least_hit: int) -> bool:
        """False if this pass is skipped. The wait is in vain if it ends with a hit below `least_hit`."""
        if self._num_to_skip and not self._skips_pass:
            self._num_to_skip, self._skips_pass = self._num_to_skip - 1, True
        if not self._skips_pass:
            self._twin, self._least_hit = twin, least_hit
        return not self._skips_pass

    def end_wait(self, request: Any, cached_tokens: int) -> None:
        if request == self._twin:
            doubled = min(max(2 * self._num_skipped, 1), _MOST_SKIPPED)
            self._num_to_skip = self._num_skipped = doubled if cached_tokens < self._least_hit else 0
            self._twin = None


class Twins:
    """For each admission pass call `open_pass`, then `defers` for each request.

    For a deferred request call `keeps_place`. For any other call `lets_pass`, and `note_start` if it starts.

    Args:
        keys_of: gives a key for each prefix of a request that the cache could give it. Those end every `block_tokens`.
        needs_branch: whether a twin can resume only at its leader's *branch*, the one place within a prompt where
            the cache keeps a Mamba model's state or a window model's window.
        longest_leader: as that function gives it.
    """

    def __init__(
        self, keys_of: Callable[[Any], Keys], block_tokens: int, *, needs_branch: bool, longest_leader: float = math.inf
    ) -> None:
        self._keys_of, self._block_tokens = keys_of, block_tokens
        self._needs_branch, self._longest_leader = needs_branch, longest_leader
        # Each request that is in flight or has started in this pass, with the blocks at which a twin can resume.
        self._leaders: dict[Any, range] = {}
        self._coming: set[Hashable] = set()  # the keys of those blocks
        self.waiting: dict[Any, int] = {}  # the twins that wait in this pass, each with the length it resumes at
        self._num_rows = 0  # that are left for this pass
        self._repeated = 0  # tokens, by the twins that this pass has not deferred
        self._goes_on = False  # whether a request behind the first twin's group is in sight, and could have a row
        self._backoff = _Backoff()

    def open_pass(self, is_in_flight: Callable[[Any, int], bool], num_rows: int) -> None:
        """`is_in_flight` tells whether a leader's prefill is under way, and has yet to cache so many tokens."""
        leaders, self._leaders, self._coming, self._num_rows = self._leaders, {}, set(), num_rows
        self.waiting, self._repeated = {}, 0
        self._backoff.open_pass()
        for leader, blocks in leaders.items():
            if blocks and is_in_flight(leader, blocks.stop * self._block_tokens):
                self._lead(leader, blocks)

    def defers(self, request: Any, cached_tokens: int, queue: Iterable[Any]) -> bool:
        """Whether `request` is a twin that waits for its leader.

        It waits if its group would repeat much, together with the twins that this pass has let through. Once one twin
        waits, all twins do, since that costs no further pass.
        """
        keys, first = self._keys_of(request), cached_tokens // self._block_tokens
        if self._coming.isdisjoint(keys[first:]):
            self._backoff.end_wait(request, cached_tokens)
            return False
        last = next(block for block in reversed(range(first, len(keys))) if keys[block] in self._coming)
        repeated = (last + 1) * self._block_tokens - cached_tokens
        if not self.waiting:
            front = self._front(request, queue)
            group_size = 1 + len(_sharing(keys, last, front))
            if self._repeated + repeated * min(group_size, self._num_rows) < _LEAST_SAVED:
                self._repeated += repeated
                return False
            # Half will do, since a hit can end a page early, as it does under EAGLE.
            if not self._backoff.begin_wait(request, least_hit=cached_tokens + repeated // 2):
                return False
            self._goes_on = group_size < min(self._num_rows, 1 + len(front))
        self.waiting[request] = cached_tokens + repeated
        return True

    def keeps_place(self, request: Any, budget: AdmissionBudget, quote_from: Callable[[int], Quote]) -> bool:
        """Set a row and memory aside for a deferred request. False if the pass must end at it.

        `quote_from` prices the request, given how many of its tokens are cached.
        """
        self._num_rows -= 1
        return self._goes_on and self._num_rows > 0 and budget.reserve(quote_from(self.waiting[request]))

    def lets_pass(self, num_tokens: int, room: int) -> bool:
        """Whether a prefill may go ahead of the waiting twins, in a pass that can take `room` more tokens.

        It must leave them their rows, and end in this pass. SGLang would finish a longer one before it starts them.
        """
        return not self.waiting or (self._num_rows > 0 and num_tokens <= room)

    def branch_point(self, request: Any, cached_tokens: int, queue: Iterable[Any]) -> int | None:
        """The branch for `request` at which waiting requests save the most, or None if they would save little."""
        keys, first = self._keys_of(request), cached_tokens // self._block_tokens
        if (rest := len(keys) * self._block_tokens - cached_tokens) < 1:
            return None
        sharing = _sharing(keys, first, self._front(request, queue))
        lengths = sorted(num_common(keys, others) * self._block_tokens for others in sharing)
        saved = {length: (length - cached_tokens) * (len(lengths) - bisect_left(lengths, length)) for length in lengths}
        best = max(saved, key=saved.__getitem__, default=None)
        least = TOKENS_PER_PASS if self.waiting else _LEAST_SAVED  # Beside others' waits, only the branch costs.
        if best is None or saved[best] < least:
            return None
        return best if rest <= self._longest_leader or best - cached_tokens > rest / 2 else None

    def needs_cut(self, request: Any, cached_tokens: int, length: int, queue: Iterable[Any]) -> bool:
        """Whether the twins of a Mamba request of `length` tokens can resume only if its prefill is cut at its branch.

        An uncut prefill caches the state at its last block alone. A pass has one cut, so a second leader must wait.
        """
        branch = self.branch_point(request, cached_tokens, queue)
        return branch is not None and length - branch >= self._block_tokens

    def note_start(self, request: Any, cached_tokens: int, branch: int | None) -> None:
        first, end = cached_tokens // self._block_tokens, len(self._keys_of(request))
        if self._needs_branch:
            end = min((branch or 0) // self._block_tokens, end)
            first = max(first, end - 1)
        self._lead(request, range(first, end))
        self._num_rows -= 1

    def _lead(self, request: Any, blocks: range) -> None:
        self._leaders[request] = blocks
        self._coming.update(self._keys_of(request)[blocks.start : blocks.stop])

    def _front(self, request: Any, queue: Iterable[Any]) -> list[Keys]:
        """The keys of the next requests in the queue, which also has those that this pass has started or deferred."""
        unjudged = filterfalse(self.waiting.__contains__, filterfalse(self._leaders.__contains__, queue))
        return [self._keys_of(other) for other in islice(unjudged, _NUM_COMPARED) if other != request]


def _sharing(keys: Keys, block: int, others: list[Keys]) -> list[Keys]:
    """Those of `others` that are like `keys` up to the end of `block`."""
    return [other for other in others if len(other) > block and other[block] == keys[block]]
