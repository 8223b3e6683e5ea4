"""What both modes of `fusedpool bench` share at the terminal: progress, failures, JSON and the form of a figure."""

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fusedpool.bench.harness import Harness, RunFailed, Spread
from fusedpool.cli._terminal import CheckFailed, print_json, progress
from fusedpool.runtime.identity import cpu_name

Row = TypeVar("Row")


class Settings(NamedTuple):
    """The options that both modes take."""

    device: torch.device
    backend: str
    repeats: int
    as_json: bool

    @property
    def hardware(self) -> str:
        if self.device.type != "cpu":
            return torch.cuda.get_device_name(self.device)
        return cpu_name() or platform.machine()

    def measure(self, rows: Sequence[tuple[str, Callable[[Harness], Row]]], *, untimed_runs: int = 0) -> list[Row]:
        """Measure each named row. If a run fails, name its row and exit with 1, before any figure is printed."""
        results = []
        with progress("measuring", len(rows) * (self.repeats + untimed_runs)) as on_run:
            harness = Harness(self.repeats, on_run)
            for name, measure_row in rows:
                try:
                    results.append(measure_row(harness))
                except RunFailed as error:
                    raise CheckFailed(f"{name}: {error}") from None
        return results

    def print_json(self, rows: Sequence[Any], **about: object) -> None:
        machine = {"device": str(self.device), "hardware": self.hardware}
        print_json({**machine, **about, "repeats": self.repeats, "rows": rows})

    def legend(self, baseline: str) -> str:
        runs = "1 timed run" if self.repeats == 1 else f"{self.repeats} timed runs"
        return f"Pairs are {baseline}/ours. Figures are medians of {runs}, with the range of a gain in brackets."


def pair_cell(baseline: Spread | float | None, ours: Spread | float | None, form: str = ",.0f") -> str:
    figures = (figure.median if isinstance(figure, Spread) else figure for figure in (baseline, ours))
    return "/".join("-" if figure is None else format(figure, form) for figure in figures)


def gain_cell(gain: Spread) -> str:
    """Rounded down, so that a miss never reads as met."""
    median, low, high = (math.floor(value * 100) / 100 for value in (gain.median, gain.low, gain.high))
    return f"{median:.2f}x ({low:.2f}-{high:.2f})"


def target_cell(target: float | None, verdict: str | None) -> str:
    return "" if target is None else f"{target:g}x {verdict}"
