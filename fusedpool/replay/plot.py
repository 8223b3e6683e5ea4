"""The `--plot` picture. Importing this module imports matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray

from fusedpool.replay.report import Report, Timeline
from fusedpool.replay.trace import ReplayError

_MAX_POINTS = 1500  # about one per pixel
# From the Okabe-Ito palette, which stays distinct under colour blindness.
_COLORS = {
    "full": "#0072B2",
    "unified": "#0072B2",
    "window": "#E69F00",
    "state": "#CC79A7",
    "running": "#009E73",
    "waiting": "#777777",
    "retractions": "#D55E00",
}


def check_plot_path(path: Path) -> None:
    """Refuse now what `save_plot` would refuse after the replay."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf", "raw", "rgba"}:
        raise ReplayError(f"--plot {path}: the name must end in a picture type such as .png, .svg or .pdf")
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise ReplayError(f"--plot {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    except OSError as error:
        raise ReplayError(f"--plot {path}: {error.strerror}") from None


def save_plot(runs: Sequence[tuple[Report, Timeline]], path: Path) -> None:
    try:
        draw(*runs).savefig(path, dpi=100)
    except OSError as error:
        raise ReplayError(f"cannot write {path}: {error.strerror or error}") from None


def draw(*runs: tuple[Report, Timeline]) -> Figure:
    """Pool usage, requests and retractions, over modelled time. Replays of one trace go side by side, on one scale."""
    figure = Figure(figsize=(6 + 4 * len(runs), 6.4), layout="constrained")
    grid = figure.subplots(3, len(runs), sharex=True, sharey="row", height_ratios=(3, 2, 1.3), squeeze=False)
    for column, (report, timeline) in zip(grid.T, runs, strict=True):
        _draw_run(column, report, timeline)

    usage, requests, retractions = grid[:, 0]
    usage.set(ylabel="pool usage", ylim=(0, 1.04), xlim=(0, max(report.modelled_seconds for report, _ in runs) or 1))
    usage.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, label in ((requests, "requests"), (retractions, "retractions")):
        axes.set(ylabel=label, ylim=(0, max(axes.get_ylim()[1], 1) * 1.05))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.align_ylabels()
    figure.suptitle(_title(runs[0][0]), x=0.01, ha="left", fontweight="bold", parse_math=False)
    return figure


def _draw_run(column: Sequence[Axes], report: Report, timeline: Timeline) -> None:
    usage, requests, retractions = column
    seconds = timeline["seconds"]
    for name, peak in report.peak_usage.items():
        label = f"{name}: {report.size_of(name)}, peak {peak:.0%}"
        _line(usage, seconds, timeline[name], name, label)
    for name in ("running", "waiting"):
        _line(requests, seconds, timeline[name], name, f"{name}: peak {timeline[name].max(initial=0):,.0f}")
    _line(retractions, seconds, timeline["retractions"], "retractions", f"{report.retractions:,} in all")
    retractions.set_xlabel("modelled time (s)")
    usage.set_title(
        f"{report.admission}: {report.steps:,} steps, {report.retractions:,} retractions", loc="left", pad=24
    )
    for axes in column:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#E6E6E6")
        axes.set_axisbelow(True)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0, borderpad=0.1)


def _title(report: Report) -> str:
    name = Path(report.printable_trace).name
    parts = [name if len(name) <= 44 else f"...{name[-41:]}", report.model, f"page {report.page_size:,}"]
    if report.policy:
        parts.append(report.policy)
    if report.window is not None:
        parts.append(f"window {report.window:,}")
    return ", ".join(parts)


def _line(axes: Axes, seconds: NDArray[np.float64], values: NDArray[np.float64], name: str, label: str) -> None:
    if len(seconds) > _MAX_POINTS:
        # Each stretch of time shows its highest value, since peaks are what size a pool. An idle one has no
        # samples, so the sample that ends the gap is kept on its own.
        stretches = (seconds * (_MAX_POINTS / (seconds[-1] or 1))).astype(np.int64)
        gaps = np.diff(stretches, prepend=-1)
        after_gap = np.flatnonzero(gaps > 1)
        firsts = np.union1d(np.flatnonzero(gaps), after_gap[after_gap + 1 < len(seconds)] + 1)
        seconds, values = np.maximum.reduceat(seconds, firsts), np.maximum.reduceat(values, firsts)
    # A sample describes the step that ends at its time.
    seconds, values = np.append(0, seconds), np.append(values[:1] if len(values) else 0, values)
    axes.plot(seconds, values, drawstyle="steps-pre", color=_COLORS[name], linewidth=1.2, label=label, clip_on=False)
    axes.fill_between(seconds, values, step="pre", color=_COLORS[name], alpha=0.12, linewidth=0)
