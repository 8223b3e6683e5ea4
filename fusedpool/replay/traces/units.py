"""The unit of timestamps that are plain numbers."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.trace import ReplayError
from fusedpool.replay.traces.columns import Layout, Notes

TimeUnit = Literal["d", "s", "ms", "us", "ns"]
_SECONDS_PER_UNIT = {"d": 86_400.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GUESSES = {"d": "a spreadsheet's day numbers", "s": "seconds", "ms": "milliseconds"}

_UNIX_TIMES = 9e8, 4.2e9  # 1998 to 2103
_DAY_NUMBERS = 43831, 51136  # 2020 to 2040, as spreadsheets count days
_MONTH_DAYS = 31
# Requests a second. Mooncake's conversation trace has 3.4, and seconds that are taken for ms give 1,000 times too many.
_HIGH_RATE = 50


def seconds_from_first(times: NDArray[np.float64], unit: str) -> NDArray[np.float64]:
    """Rounded, so that spelling does not change the replay: to microseconds, or to a spreadsheet's milliseconds."""
    seconds: NDArray[np.float64] = (times - np.nanmin(times)) * _SECONDS_PER_UNIT[unit]
    return seconds.round(3 if unit == "d" else 6)


def infer_unit(times: NDArray[np.float64], layout: Layout, notes: Notes) -> str:
    """From the column's name, the times' size, or the trace that has such columns. What is a guess gets a note."""
    if layout.unit:
        return layout.unit
    first, last = float(times.min()), float(times.max())
    for unit in ("s", "ms", "us", "ns"):
        seconds = _SECONDS_PER_UNIT[unit]
        if _UNIX_TIMES[0] <= first * seconds and last * seconds <= _UNIX_TIMES[1]:
            return unit
    # Many traces borrow Mooncake's names, and not all its unit. Its own times are whole ms; Bailian's have fractions.
    has_fractions = bool((times % 1).any())
    too_fast_for_ms = (len(times) - 1) > _HIGH_RATE * (last - first) * 1e-3
    could_be_days = has_fractions and _DAY_NUMBERS[0] <= first and last <= _DAY_NUMBERS[1]
    match layout.source:
        case _ if could_be_days and last - first <= _MONTH_DAYS:
            unit, is_sure = "d", False
        case None if could_be_days:
            raise ReplayError(
                f"timestamps from {first} to {last} are ambiguous; pass --time-unit d for a spreadsheet's day numbers, "
                "or --time-unit s for seconds"
            )
        case "Mooncake":
            unit = "s" if has_fractions and too_fast_for_ms else "ms"
            is_sure = not has_fractions and not too_fast_for_ms
        case "Bailian":
            unit, is_sure = "s", has_fractions or too_fast_for_ms
        case source:
            unit, is_sure = "s", source is not None
    if not is_sure and last > first:
        name, span = _GUESSES[unit], (last - first) * _SECONDS_PER_UNIT[unit]
        notes[f"reading timestamps as {name}, so arrivals span {span:,.6g} s; if they are not, pass --time-unit"] += 1
    return unit
