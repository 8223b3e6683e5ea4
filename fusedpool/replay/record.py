"""What the scheduler notes down as it goes."""

from array import array

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.trace import Ints, Trace


class Record:
    def __init__(self, trace: Trace, pool_tokens: dict[str, int], *, keep_timeline: bool = False) -> None:
        self._trace, self._pool_tokens = trace, pool_tokens
        self._least_free = list(pool_tokens.values())
        self._samples = array("d") if keep_timeline else None
        self.waits = np.full(len(trace), np.nan)  # seconds from arrival to first admission
        self.steps = self.retractions = self.peak_running = 0
        self.completed = self.input_tokens = self.output_tokens = self.rejected = 0
        self.first_rejection: str | None = None

    def step(self, now: float, free_tokens: list[int], running: int, waiting: int) -> None:
        """Note a step that ends at `now`, before its finished requests leave."""
        self.steps += 1
        self.peak_running = max(self.peak_running, running)
        self._least_free = list(map(min, self._least_free, free_tokens))
        self._sample(now, free_tokens, running, waiting)

    def idle(self, start: float, end: float, free_tokens: list[int]) -> None:
        self._sample(start, free_tokens, 0, 0)
        self._sample(end, free_tokens, 0, 0)

    def admit(self, request: int, now: float) -> None:
        if np.isnan(self.waits[request]):
            self.waits[request] = now - self._trace.arrivals[request]

    def complete(self, requests: Ints) -> None:
        self.completed += len(requests)
        self.input_tokens += int(self._trace.prompts[requests].sum())
        self.output_tokens += int(self._trace.outputs[requests].sum())

    def reject(self, request: int, reason: str) -> None:
        self.rejected += 1
        if self.first_rejection is None:
            prompt, output = self._trace.prompts[request], self._trace.outputs[request]
            self.first_rejection = f"a request of {prompt:,} prompt and {output:,} output tokens {reason}"

    def peak_usage(self) -> dict[str, float]:
        pools = zip(self._pool_tokens.items(), self._least_free, strict=True)
        return {name: (size - free) / size for (name, size), free in pools}

    def timeline(self) -> dict[str, NDArray[np.float64]]:
        """Per sample: `seconds`, `running`, `waiting`, `retractions` so far, and each pool's usage under its name."""
        names = ["seconds", "running", "waiting", "retractions", *self._pool_tokens]
        columns = dict(zip(names, np.array(self._samples or ()).reshape(-1, len(names)).T, strict=True))
        return columns | {name: 1 - columns[name] / size for name, size in self._pool_tokens.items()}

    def _sample(self, now: float, free_tokens: list[int], running: int, waiting: int) -> None:
        if self._samples is not None:
            self._samples.extend((now, running, waiting, self.retractions, *free_tokens))
