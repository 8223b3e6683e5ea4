"""Reads the CSV traces of rocprofv3 and `rocpd convert`. Columns differ between versions, so are found by name."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fusedpool.profiles.readers.rocprof import add_kernel, add_region
from fusedpool.profiles.readers.text import read_lines
from fusedpool.profiles.timeline import Copy, NotAProfile, ProfileError, Timeline

_START, _END = "Start_Timestamp", "End_Timestamp"
_COLUMNS = (_START, _END, "Kernel_Name", "Direction", "Domain", "Function", "Thread_Id", "Correlation_Id", "Guid")
_TRACE_NAME = re.compile(r"(.*?)(kernel|hip_[a-z]+|marker_api|regions|memory_copy)_trace.*", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"([0-9]{1,20})(\.0+)?")
_HEADER_LINES = 20


def run_of(path: Path) -> tuple[Path, str]:
    """Files that were written together share a folder and the start of their names."""
    match = _TRACE_NAME.fullmatch(path.name)
    return path.resolve().parent, match[1] if match else ""


def read_rocprof_csv(path: Path, processes: defaultdict[str, Timeline]) -> None:
    """Add one file to its run. rocprofv3 writes a run for each process, and `rocpd convert` one for all, by Guid."""
    if not path.stat().st_size:
        raise NotAProfile(f"{path} is empty")
    for line, row in _rows(path, read_lines(path)):
        try:
            _add(row, processes[row.get("Guid", "").lower()])
        except ValueError as error:
            raise ProfileError(f"{path}, line {line}: {error}") from None
    for timeline in processes.values():
        timeline.drop_duplicates()  # A copy such as "out_kernel_trace (1).csv" joins its original's run.


def _add(row: dict[str, str], timeline: Timeline) -> None:
    start, end = _number(row, _START), _number(row, _END)
    if end < start:
        raise ValueError(f"{_END} {end} is before {_START} {start}")
    link = (_number(row, "Correlation_Id") or None) if "Correlation_Id" in row else None
    if "Kernel_Name" in row:
        add_kernel(timeline, row["Kernel_Name"], start, end, link)
    elif "Direction" in row:
        timeline.copies.append(Copy(start, end, link, None, False))
    else:
        add_region(timeline, row["Domain"], row["Function"], start, end, _number(row, "Thread_Id"), link)


def _number(row: dict[str, str], column: str) -> int:
    if match := _WHOLE_NUMBER.fullmatch(row[column]):
        return int(match[1])
    raise ValueError(f"{column} is {row[column]!r:.40}, not a whole number; use the file as rocprofv3 wrote it")


def _rows(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, str]]]:
    header_line, delimiter, header = _find_header(path, lines)
    keys = [_key(cell) for cell in header]
    columns = {name: keys.index(_key(name)) for name in _COLUMNS if _key(name) in keys}
    _check_columns(path, keys, columns)
    width = max(index for index, key in enumerate(keys) if key) + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if not "".join(cells).strip(" \t\x1a") or _key(cells[min(columns[_START], len(cells) - 1)]) == _key(_START):
                continue  # an empty row, or the header again
            if len(cells) < width or "".join(cells[len(keys) :]).strip():
                raise ProfileError(f"{path}, line {line}: the row has {len(cells)} cells, but the header has {width}")
            yield line, {name: cells[index].strip() for name, index in columns.items()}
    except csv.Error as error:
        raise ProfileError(f"{path}, line {header_line + reader.line_num}: {error}") from None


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
