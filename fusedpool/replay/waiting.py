"""The queue: requests that have arrived, been retracted, or come back for their next turn."""

import heapq
import math
from collections import deque
from itertools import islice

from fusedpool.replay.batch import Turn
from fusedpool.replay.config import Config
from fusedpool.replay.trace import Trace


class Waiting:
    """First in, first out. Each request is split into turns, which bring equal shares of its prompt and its output."""

    def __init__(self, trace: Trace, config: Config) -> None:
        self._trace, self._turns, self._caps = trace, config.turns, config.caps(trace)
        self.arrived = 0
        self._queue: deque[int] = deque()
        self._thinking: list[tuple[float, int]] = []  # a heap of when each comes back
        self._turn: dict[int, int] = {}  # of those past their first
        self._since: dict[int, float] = {}  # of turns that have yet to start
        self._kept_lens: dict[int, int] = {}  # of retracted requests, which prefill their output again

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def head(self) -> int:
        return self._queue[0]

    def first(self, count: int) -> list[int]:
        return list(islice(self._queue, count))

    def next_arrival(self) -> float:
        """When the next request or turn comes; infinity if none will."""
        arrivals = self._trace.arrivals
        new = float(arrivals[self.arrived]) if self.arrived < len(arrivals) else math.inf
        return min(new, self._thinking[0][0]) if self._thinking else new

    def take_arrivals(self, now: float) -> None:
        while (since := self.next_arrival()) <= now:
            if self._thinking and self._thinking[0][0] == since:
                request = heapq.heappop(self._thinking)[1]
            else:
                request, self.arrived = self.arrived, self.arrived + 1
            self._since[request] = since
            self._queue.append(request)

    def turn(self, request: int) -> Turn:
        turn, turns, cap = self._turn.get(request, 1), self._turns, int(self._caps[request])
        prompt, output = int(self._trace.prompts[request]) * turn // turns, int(self._trace.outputs[request])
        prompt_len, final_len = prompt + output * (turn - 1) // turns, prompt + output * turn // turns
        prefill_len = max(prompt_len, self._kept_lens.get(request, 0))
        # A request that wrote more than the cap must have asked for more.
        return Turn(prompt_len, prefill_len, final_len, max(prompt_len + cap, final_len), not cap)

    def pop(self, request: int) -> float | None:
        """Take a request away. Return when its turn came, or None if it had started before."""
        self._queue.remove(request)
        self._kept_lens.pop(request, None)
        return self._since.pop(request, None)

    def put_back(self, request: int, length: int) -> None:
        self._kept_lens[request] = length
        self._queue.append(request)

    def end_turn(self, request: int, back_at: float) -> bool:
        """Whether another turn follows, which then comes at `back_at`."""
        turn = self._turn.pop(request, 1)
        if turn < self._turns:
            self._turn[request] = turn + 1
            heapq.heappush(self._thinking, (back_at, request))
        return turn < self._turns
