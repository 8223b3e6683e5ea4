"""Tells a log's format from its content."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from fusedpool.replay.trace import ReplayError
from fusedpool.replay.traces.aiperf import OTHER_EXPORT, aiperf_rows, is_aiperf
from fusedpool.replay.traces.benchmarks import benchmark_rows, is_benchmark
from fusedpool.replay.traces.columns import COLUMNS, Notes, Row, describe_column, find_matches, known_columns
from fusedpool.replay.traces.lines import MAX_TITLE_LINES
from fusedpool.replay.traces.records import read_records
from fusedpool.replay.traces.sglang_server import EVENT, SERVER_LINE, event_rows, is_metrics, metrics_rows
from fusedpool.replay.traces.tables import csv_rows, json_rows


def read_rows(lines: Iterator[str], notes: Notes) -> Iterator[Row]:
    """Skip any title, and read on in the format of the first header, JSON object or SGLang event."""
    closest: list[str] = []
    title: list[str] = []
    for line in islice(filter(str.strip, lines), MAX_TITLE_LINES):
        if EVENT.match(line):
            return event_rows(chain([line], lines), notes)
        if line.lstrip().startswith("{"):
            return _object_rows(chain([line], lines), notes)
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise ValueError("this is a JSON array; write one object a line, as `jq -c '.[]'` does")
        for delimiter in ",;\t|":
            header = [
                cell.strip() for cell in next(csv.reader([line[:8192]], delimiter=delimiter, skipinitialspace=True))
            ]
            if known_columns(header) == len(COLUMNS):
                return csv_rows(lines, header, delimiter, notes)
            closest = max(closest, header, key=known_columns)
        title.append(line[:256])
    if not title:
        return iter(())
    if any(map(SERVER_LINE.search, title)):
        return event_rows(lines, notes)  # A server prints any number of lines before its first request.
    if title[0].startswith("Metric,avg,"):
        raise ReplayError(OTHER_EXPORT)
    missing = [column for column, indices in zip(COLUMNS, find_matches(closest), strict=True) if not indices]
    raise ReplayError(f"found no header with {', '.join(map(describe_column, missing))}")


def _object_rows(lines: Iterator[str], notes: Notes) -> Iterator[Row]:
    rest = read_records(lines)
    first = next(rest)
    records = chain([first], rest)
    if is_metrics(first):
        return metrics_rows(records, notes)
    if known_columns(list(first)) < len(COLUMNS):
        if is_aiperf(first):
            return aiperf_rows(records, notes)
        if is_benchmark(first):
            return benchmark_rows(records, notes)
    return json_rows(records)
