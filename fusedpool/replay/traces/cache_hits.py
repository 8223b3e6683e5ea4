"""Shared prefixes from a log's `cached_tokens`, which say how much of a prompt was cached but not who left it there.

A hit is matched to an earlier request by its length. The replay's own cache then has to hold that prefix until the
hit, so a pool that is too small loses hits, as the server's would.
"""

import heapq
from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.trace import Ints, Trace
from fusedpool.replay.traces.blocks import made_up_block_tokens

# A hit on a conversation's last turn ends a little before that turn did: at a page's end, or at a Mamba checkpoint.
_PAGE_SLACK, _CHECKPOINT_SLACK = 64, 256


def with_cache_hits(trace: Trace, cached: Ints, latencies: NDArray[np.float64]) -> Trace:
    """Give each request the first `cached` tokens of the earlier request that most likely left them."""
    lengths = trace.prompts + trace.outputs
    block, sources = made_up_block_tokens(lengths), _Sources(trace, latencies)
    prefixes: list[Ints] = []
    next_key = 0
    for request, (length, hit) in enumerate(zip(lengths.tolist(), cached.tolist(), strict=True)):
        keys = next_key + np.arange(length // block)
        next_key += len(keys)
        if (source := sources.find(request, hit)) is not None:
            keys[: hit // block] = prefixes[source][: hit // block]
        prefixes.append(keys)
    return replace(trace, prefixes=prefixes, block_tokens=block)


class _Sources:
    """The requests that a hit may come from. Call `find` for each request, in order of arrival."""

    def __init__(self, trace: Trace, latencies: NDArray[np.float64]) -> None:
        self._trace, self._latencies = trace, latencies
        self._running: list[tuple[float, int]] = []  # a heap of when each request was answered
        self._answered: defaultdict[int, list[int]] = defaultdict(list)  # by where a prompt or an answer ends
        self._continued: set[int] = set()
        self._last_with_hit: dict[int, int] = {}  # by the hit's length
        self._longest: list[int] = []  # each request that is longer than all after it

    def find(self, request: int, hit: int) -> int | None:
        """The conversation that ended at `hit` tokens, or else the same hit, or else the last request long enough."""
        now, source = float(self._trace.arrivals[request]), None
        while self._running and self._running[0][0] <= now:
            _, answered = heapq.heappop(self._running)
            self._answered[self._length(answered) - 1].append(answered)  # An answer's last token is never cached.
            self._answered[self._prompt(answered)].append(answered)  # A chat template may drop the answer's reasoning.
        if hit:
            source = self._last_turn(hit, _PAGE_SLACK)
            if source is None:
                source = self._last_with_hit.get(hit)
            if source is None:
                source = self._last_turn(hit, _CHECKPOINT_SLACK)
            if source is None:
                source = next((other for other in reversed(self._longest) if self._prompt(other) >= hit), None)
            self._last_with_hit[hit] = request
        heapq.heappush(self._running, (now + float(self._latencies[request]), request))
        while self._longest and self._prompt(self._longest[-1]) <= self._prompt(request):
            self._longest.pop()
        self._longest.append(request)
        return source

    def _last_turn(self, hit: int, slack: int) -> int | None:
        """The request that ends closest after `hit`, was answered last, and has no next turn yet."""
        for end in range(hit - 1, hit + slack):
            candidates = self._answered.get(end)
            while candidates:
                request = candidates.pop()
                if request not in self._continued and self._length(request) >= hit:
                    self._continued.add(request)
                    return request
        return None

    def _prompt(self, request: int) -> int:
        return int(self._trace.prompts[request])

    def _length(self, request: int) -> int:
        return int(self._trace.prompts[request] + self._trace.outputs[request])
