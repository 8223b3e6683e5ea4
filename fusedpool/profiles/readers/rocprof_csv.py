"""Reads the CSV traces of rocprofv3 and `rocpd convert`. Columns differ between versions, so are found by name."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fusedpool.profiles.readers.rocprof import Span, number_in, times_in
from fusedpool.profiles.readers.text import read_lines
from fusedpool.profiles.timeline import Event, NotAProfile, ProfileError, parse_cell

_START, _END = "Start_Timestamp", "End_Timestamp"
_COLUMNS = (_START, _END, "Kernel_Name", "Direction", "Domain", "Function", "Thread_Id", "Correlation_Id", "Guid")
_TRACE_NAME = re.compile(r"(.*?)(kernel|hip_[a-z]+|marker_api|regions|memory_copy)_trace.*", re.IGNORECASE)
_HEADER_LINES = 20


def run_of(path: Path) -> tuple[Path, str]:
    """Files that were written together share a folder and the start of their names."""
    match = _TRACE_NAME.fullmatch(path.name)
    return path.resolve().parent, match[1] if match else ""


def read(path: Path) -> Iterator[Event]:
    if not path.stat().st_size:
        raise NotAProfile(f"{path} is empty")
    lines = read_lines(path)
    header_line, delimiter, header = _find_header(path, lines)
    keys = [_key(cell) for cell in header]
    columns = {name: keys.index(_key(name)) for name in _COLUMNS if _key(name) in keys}
    _check_columns(path, keys, columns)
    width = max(index for index, key in enumerate(keys) if key) + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if not "".join(cells).strip(" \t\x1a") or _key(cells[min(columns[_START], len(cells) - 1)]) == _key(_START):
                continue  # an empty row, or the header again
            if len(cells) < width or "".join(cells[len(keys) :]).strip():
                raise ValueError(f"the row has {len(cells)} cells, but the header has {width}")
            yield from _events({name: cells[index].strip() for name, index in columns.items()})
    except (ValueError, csv.Error) as error:
        raise ProfileError(f"{path}, line {header_line + reader.line_num}: {error}") from None


def _events(row: dict[str, str]) -> Iterator[Event]:
    """rocprofv3 writes a run for each process, and `rocpd convert` one run for all, with a Guid for each."""
    numbers = {name: parse_cell(cell) for name, cell in row.items()}
    start, end = times_in(numbers, _START, _END)
    link = number_in(numbers, "Correlation_Id") if "Correlation_Id" in row else None
    span = Span(start, end, row.get("Guid", "").lower(), link)
    if "Kernel_Name" in row:
        yield span.kernel(row["Kernel_Name"])
    elif "Direction" in row:
        yield span.copy()
    else:
        yield from span.region(row["Domain"], row["Function"], number_in(numbers, "Thread_Id"))


def _check_columns(path: Path, keys: list[str], columns: dict[str, int]) -> None:
    if "countername" in keys:
        raise NotAProfile(f"{path} holds counters, not a trace; run rocprofv3 with --kernel-trace")
    if twice := [name for name in columns if keys.count(_key(name)) > 1]:
        raise ProfileError(f"{path} has two columns named {twice[0]}")
    if not columns.keys() & {"Kernel_Name", "Direction", "Function"}:
        raise NotAProfile(
            f"{path} is no kernel, copy, HIP or marker trace: it has no Kernel_Name, Direction or Function"
        )
    for name in (_END, "Domain", "Thread_Id") if "Function" in columns else (_END,):
        if name not in columns:
            raise ProfileError(f"{path} has no column {name}")


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        for delimiter in ",;\t|":
            cells = line.split(delimiter)
            if _key(_START) in map(_key, cells):
                return number, delimiter, cells
    raise NotAProfile(f"{path} is not an nsys SQLite export, a torch trace or a rocprofv3 CSV with a {_START} column")


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()
