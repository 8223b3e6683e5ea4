"""What the worker is asked to run, and what comes back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.bench.counting import total
from fusedpool.bench.harness import SIDES
from fusedpool.bench.placement import WORK
from fusedpool.bench.scheduler.set_ups import Request

# A step is of the first kind that fits it.
KINDS = (
    "prefill",
    "decode after finishes",
    "decode after a prefill",
    "decode with evictions",
    "decode at checkpoints",
    "decode",
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of each side."""

    server: Mapping[str, Any]
    configs: Mapping[str, Mapping[str, Any]]  # models to write, by the server argument that takes the path
    requests: Sequence[Request]
    counting: bool = False  # whether the run counts GPU work; if not, it is timed
    first: str = SIDES[0]  # the side that takes the first turn


@dataclass
class StepCounts:
    """The GPU work of all steps of one kind."""

    steps: int = 0
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(WORK, 0))
    most: dict[str, int] = field(default_factory=lambda: dict.fromkeys(WORK, 0))  # in one step
    sources: dict[str, int] = field(default_factory=dict)  # the totals again, by the kernel or line that caused them

    def add_step(self, counts: Counter[tuple[str, str]]) -> None:
        self.steps += 1
        for work in WORK:
            self.totals[work] += total(counts, work)
            self.most[work] = max(self.most[work], total(counts, work))
        for (work, source), count in counts.items():
            key = f"{work}: {source}"
            self.sources[key] = self.sources.get(key, 0) + count

    def mean(self, work: str) -> float:
        return self.totals[work] / self.steps if self.steps else 0


@dataclass(kw_only=True)
class Load:
    """What a scheduler did. Times are in forward passes."""

    passes: int = 0
    prefills: int = 0
    prefilled_tokens: int = 0
    decoded: int = 0  # requests, summed over the decode passes
    waited: float = 0  # before a first token, summed over the requests
    worst_wait: float = 0
    latency: float = 0  # before a last token, summed likewise
    queued_decodes: int = 0  # decode passes at which somebody waited
    queued_running: int = 0  # requests, summed over those
    queued_occupancy: float = 0  # their tokens over the full-attention pool, summed likewise

    @property
    def work(self) -> float:
        return self.passes + (self.prefilled_tokens + self.decoded) / TOKENS_PER_PASS


@dataclass(kw_only=True)
class Run:
    load: Load
    step_ns: int  # over all steps
    memory_ns: int
    counts: dict[str, StepCounts]  # by kind of step
    charged: dict[str, int] = field(default_factory=dict)  # calls to the driver that a CPU paid for, by kind
    pools: dict[str, Any] = field(default_factory=dict)  # what the server built
    retractions: int = 0
    outputs: list[int] = field(default_factory=list)  # tokens, of each request
