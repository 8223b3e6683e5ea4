"""The queue: requests that have arrived, been retracted, or come back for their next turn."""

import heapq
import math

from fusedpool.replay.trace import Trace


class Waiting:
    """Oldest request first. Each is split into `turns`, which bring equal shares of its prompt and its output."""

    def __init__(self, trace: Trace, turns: int) -> None:
        self._trace, self._turns = trace, turns
        self._arrived = 0
        self._heap: list[int] = []
        self._thinking: list[tuple[float, int]] = []  # a heap of when each comes back
        self._turn: dict[int, int] = {}  # of those past their first
        self._since: dict[int, float] = {}  # of turns that have yet to start
        self._kept_lens: dict[int, int] = {}  # of retracted requests, which prefill their output again

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def head(self) -> int:
        return self._heap[0]

    def next_arrival(self) -> float:
        """When the next request or turn comes; infinity if none will."""
        arrivals = self._trace.arrivals
        new = float(arrivals[self._arrived]) if self._arrived < len(arrivals) else math.inf
        return min(new, self._thinking[0][0]) if self._thinking else new

    def take_arrivals(self, now: float) -> None:
        while (since := self.next_arrival()) <= now:
            if self._thinking and self._thinking[0][0] == since:
                request = heapq.heappop(self._thinking)[1]
            else:
                request, self._arrived = self._arrived, self._arrived + 1
            self._since[request] = since
            heapq.heappush(self._heap, request)

    def lens(self, request: int, *, last_turn: bool = False) -> tuple[int, int]:
        """The request's length when its turn's prefill ends, and when the turn does."""
        turns = self._turns
        turn = turns if last_turn else self._turn.get(request, 1)
        prompt, output = int(self._trace.prompts[request]) * turn // turns, int(self._trace.outputs[request])
        prefill_len = prompt + output * (turn - 1) // turns
        return max(prefill_len, self._kept_lens.get(request, 0)), prompt + output * turn // turns

    def pop(self) -> float | None:
        """Take the head away. Return when its turn came, or None if it had started before."""
        request = heapq.heappop(self._heap)
        self.drop_output(request)
        return self._since.pop(request, None)

    def put_back(self, request: int, length: int) -> None:
        self._kept_lens[request] = length
        heapq.heappush(self._heap, request)

    def drop_output(self, request: int) -> bool:
        """Make a retracted request start its turn over. False if it is not one."""
        return self._kept_lens.pop(request, None) is not None

    def end_turn(self, request: int, back_at: float) -> bool:
        """Whether another turn follows, which then comes at `back_at`."""
        turn = self._turn.pop(request, 1)
        if turn < self._turns:
            self._turn[request] = turn + 1
            heapq.heappush(self._thinking, (back_at, request))
        return turn < self._turns
