"""The queue: requests that have arrived, been retracted, or come back for their next turn."""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from fusedpool.replay.batch import Turn
from fusedpool.replay.config import Config, Sizes
from fusedpool.replay.trace import NO_LIMIT, Trace


class Waiting:
    """A first-in first-out queue of request ids, and the requests that are still to come.

    With `--turns`, each request comes several times. Each turn brings an equal share of its prompt and of its output.
    """

    def __init__(self, trace: Trace, config: Config, sizes: Sizes) -> None:
        self._trace, self._num_turns, self._caps = trace, config.turns, config.caps(trace)
        # SGLang cuts a request without a limit at the end of the context, or of the pool less a page and a token.
        self._longest_len = min(config.context_tokens or sizes.most_tokens, sizes.most_tokens - config.page_size - 1)
        self.num_due = 0  # the requests whose time in the trace has come
        self.queue: deque[int] = deque()
        self._returning: list[tuple[float, int]] = []  # a heap of when each next turn comes
        self._followers: dict[int, int] = {}  # the request that waits for each answer
        if trace.follows is not None:
            self._followers = {last: request for request, last in enumerate(trace.follows.tolist()) if last >= 0}
        self._turn_numbers: dict[int, int] = {}  # of the requests that are past their first turn
        self._arrival_times: dict[int, float] = {}  # of the turns that have yet to start
        self._kept_lens: dict[int, int] = {}  # of retracted requests, which prefill their output again

    def __len__(self) -> int:
        return len(self.queue)

    @property
    def head(self) -> int:
        return self.queue[0]

    @contextmanager
    def in_order(self, order: list[int] | None) -> Iterator[None]:
        """Put the queue in this order, if any, for one pass. Those that stay then have their old places again."""
        if order is None:
            yield
            return
        places, self.queue = self.queue, deque(order)
        yield
        self.queue = deque(filter(set(self.queue).__contains__, places))

    def next_arrival(self) -> float:
        """When the next request or turn comes; infinity if none will, or none before a request ends."""
        arrivals, follows = self._trace.arrivals, self._trace.follows
        while follows is not None and self.num_due < len(arrivals) and follows[self.num_due] >= 0:
            self.num_due += 1  # `note_answer` sends a follower.
        new = float(arrivals[self.num_due]) if self.num_due < len(arrivals) else math.inf
        return min(new, self._returning[0][0]) if self._returning else new

    def take_arrivals(self, now: float) -> Iterator[int]:
        """Those that have come by `now`, each just before it joins the queue."""
        while (arrival := self.next_arrival()) <= now:
            if self._returning and self._returning[0][0] == arrival:
                _, request = heapq.heappop(self._returning)
            else:
                request, self.num_due = self.num_due, self.num_due + 1
            self._arrival_times[request] = arrival
            yield request
            self.queue.append(request)

    def turn(self, request: int) -> Turn:
        """What the request has to do next."""
        number, num_turns, cap = self._turn_numbers.get(request, 1), self._num_turns, int(self._caps[request])
        prompt, output = int(self._trace.prompts[request]) * number // num_turns, int(self._trace.outputs[request])
        prompt_len, final_len = prompt + output * (number - 1) // num_turns, prompt + output * number // num_turns
        cap_len = self._longest_len if cap == NO_LIMIT else prompt_len + cap
        return Turn(
            prompt_len=prompt_len,
            prefill_len=max(prompt_len, self._kept_lens.get(request, 0)),
            final_len=final_len,
            cap_len=max(cap_len, final_len),  # A request that wrote more than the cap must have asked for more.
            ignores_eos=not cap,
        )

    def pop(self, request: int) -> float | None:
        """Take a request out of the queue. Return when its turn came, or None if the turn had started before."""
        self.queue.remove(request)
        self._kept_lens.pop(request, None)
        return self._arrival_times.pop(request, None)

    def put_back(self, request: int, length: int) -> None:
        """Queue a retracted request, which had `length` tokens."""
        self._kept_lens[request] = length
        self.queue.append(request)

    def end_turn(self, request: int, back_at: float) -> bool:
        """Whether the request has another turn, which then comes at `back_at`."""
        number = self._turn_numbers.pop(request, 1)
        if number < self._num_turns:
            self._turn_numbers[request] = number + 1
            heapq.heappush(self._returning, (back_at, request))
        return number < self._num_turns

    def note_answer(self, request: int, now: float) -> None:
        """A request was completed or rejected, so the client sends the request that follows it, if any."""
        if (follower := self._followers.pop(request, None)) is not None:
            assert self._trace.delays is not None
            arrival = max(self._trace.arrivals[follower], now + self._trace.delays[follower])
            heapq.heappush(self._returning, (float(arrival), follower))
