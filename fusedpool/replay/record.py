"""What the scheduler notes down as it goes."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.trace import Ints, Trace


@dataclass(kw_only=True)
class Tally:
    """The counts that a report gives as they stand."""

    completed: int = 0
    rejected: int = 0
    first_rejection: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    retractions: int = 0
    peak_running: int = 0
    peak_rows: int = 0
    skipped_checkpoints: int = 0
    closed_sessions: int = 0
    ran_short: bool = False  # whether memory ever held a request back


class Record(Tally):
    def __init__(self, trace: Trace, capacities: dict[str, int], *, keep_timeline: bool = False) -> None:
        super().__init__()
        self._trace, self._capacities = trace, capacities
        self._least_free = list(capacities.values())
        self._samples = array("d") if keep_timeline else None
        self.waits = np.full(len(trace), np.nan)  # seconds in the queue, of each request's slowest turn
        self.longest_wait = 0.0
        self.cached_tokens = self.computed_tokens = 0
        self._running_seconds = self._now = 0.0

    def step(self, now: float, free: list[int], running: int, idle: int, waiting: int) -> None:
        """Note a step that ends at `now`, before its finished requests leave. `idle` counts sessions between turns."""
        self._running_seconds += running * (now - self._now)
        self._now = now
        self.peak_running = max(self.peak_running, running)
        self.peak_rows = max(self.peak_rows, running + idle)
        self._least_free = list(map(min, self._least_free, free))
        self._sample(now, free, running, waiting)

    def idle(self, start: float, end: float, free: list[int]) -> None:
        self._now = end
        self._sample(start, free, 0, 0)
        self._sample(end, free, 0, 0)

    def admit(self, request: int, wait: float, cached_tokens: int) -> None:
        """Note a turn's first admission."""
        if np.isnan(self.waits[request]):
            self.cached_tokens += cached_tokens
        self.waits[request] = np.fmax(self.waits[request], wait)
        self.longest_wait = max(self.longest_wait, round(wait, 6))  # as the report rounds it

    def complete(self, requests: Ints) -> None:
        self.completed += len(requests)
        self.input_tokens += int(self._trace.prompts[requests].sum())
        self.output_tokens += int(self._trace.outputs[requests].sum())

    def reject(self, request: int, reason: str) -> None:
        self.rejected += 1
        if self.first_rejection is None:
            prompt, output = self._trace.prompts[request], self._trace.outputs[request]
            self.first_rejection = f"a request of {prompt:,} prompt and {output:,} output tokens {reason}"

    def mean_running(self) -> float:
        return self._running_seconds / self._now if self._now else 0.0

    def peak_usage(self) -> dict[str, float]:
        pools = zip(self._capacities.items(), self._least_free, strict=True)
        return {name: (size - free) / size for (name, size), free in pools}

    def timeline(self) -> dict[str, NDArray[np.float64]]:
        """Per sample: `seconds`, `running`, `waiting`, `retractions` so far, and each pool's usage under its name."""
        names = ["seconds", "running", "waiting", "retractions", *self._capacities]
        columns = dict(zip(names, np.array(self._samples or ()).reshape(-1, len(names)).T, strict=True))
        return columns | {name: 1 - columns[name] / size for name, size in self._capacities.items()}

    def _sample(self, now: float, free: list[int], running: int, waiting: int) -> None:
        if self._samples is not None:
            self._samples.extend((now, running, waiting, self.retractions, *free))
