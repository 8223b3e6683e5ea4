"""Azure, BurstGPT and Mooncake traces, as CSV or JSON lines, however they were saved."""

import codecs
import csv
import gzip
import io
import re
import sys
import warnings
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from fusedpool.replay.trace import MAX_REQUESTS, Ints, ReplayError, Trace
from fusedpool.replay.traces.cells import parse_prefixes, parse_time, parse_tokens
from fusedpool.replay.traces.columns import COLUMNS, Row, describe_column, find_matches, key_of, known_columns
from fusedpool.replay.traces.delimited import csv_rows
from fusedpool.replay.traces.json_lines import json_rows

MAX_LINE_CHARS = 1 << 20
MAX_TITLE_LINES = 100

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

# The unit of timestamps that count from the start of the trace, by Mooncake's and BurstGPT's columns.
_RELATIVE_UNITS: dict[tuple[str, ...], str] = {
    ("timestamp", "inputlength", "outputlength"): "ms",
    ("timestamp", "requesttokens", "responsetokens"): "s",
}
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class _Lines:
    """A file's lines, counted, and never longer than the limit."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(MAX_LINE_CHARS + 1):
            self.number += 1
            if "\0" in line:
                raise ValueError("this is not a text file; save the trace as CSV or JSON lines")
            if len(line) > MAX_LINE_CHARS:
                raise ValueError(f"the line is over the limit of {MAX_LINE_CHARS:,} characters")
            if self.number > 2 * MAX_REQUESTS + MAX_TITLE_LINES:
                raise ValueError(f"the file is too long for the limit of {MAX_REQUESTS:,} requests")
            yield line.lstrip("\N{BYTE ORDER MARK}")  # joined files keep theirs


def read_trace(path: str, *, limit: int | None = None, time_unit: str | None = None) -> Trace:
    """Read `path`, or standard input for "-", and keep the `limit` requests that arrive first."""
    name = "standard input" if path == "-" else path
    times, prompts, outputs = array("d"), array("q"), array("q")
    prefixes: list[Ints] = []
    dated = False
    columns: Sequence[str] = ()
    try:
        with _open_text(path) as text:
            lines = _Lines(text)
            try:
                for row in _rows(iter(lines)):
                    if len(times) == MAX_REQUESTS:
                        raise ValueError(f"the trace is over the limit of {MAX_REQUESTS:,} requests")
                    time, is_date, prompt, output, blocks = _parse(row)
                    if times and is_date != dated:
                        raise ValueError(f"{row.names[0]} mixes dates and plain numbers")
                    dated, columns = is_date, row.names
                    times.append(time)
                    prompts.append(prompt)
                    outputs.append(output)
                    prefixes.append(blocks)
            except ReplayError as error:
                raise ReplayError(f"{name}: {error}") from None
            except (ValueError, csv.Error) as error:
                raise ReplayError(f"{name}, line {lines.number}: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ReplayError(f"{name}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise ReplayError(f"cannot read {name}: {error.strerror or error}") from None
    if not times:
        raise ReplayError(f"{name}: the file holds no requests")

    unit = "s" if dated else time_unit or _guess_unit(name, min(times), columns)
    # Whole microseconds, so that spelling does not change the replay.
    arrivals = np.round((np.asarray(times) - min(times)) * SECONDS_PER_UNIT[unit], 6)
    return _in_order(Trace(name, arrivals, np.asarray(prompts), np.asarray(outputs)), prefixes, limit)


def _in_order(trace: Trace, prefixes: list[Ints], limit: int | None) -> Trace:
    # Ties go by size, then by content, so that row order does not change the replay.
    kept = np.argsort(trace.arrivals, kind="stable")[:limit]
    contents = np.fromiter((blocks[-1] if len(blocks) else 0 for blocks in prefixes), np.int64)
    order = kept[np.lexsort((contents[kept], trace.outputs[kept], trace.prompts[kept], trace.arrivals[kept]))]
    ordered = [prefixes[index] for index in order] if contents.any() else None
    return Trace(trace.name, trace.arrivals[order], trace.prompts[order], trace.outputs[order], ordered)


def _guess_unit(name: str, earliest: float, columns: Sequence[str]) -> str:
    # Unix times since 1998 are told apart by size alone.
    for unit, seconds in reversed(SECONDS_PER_UNIT.items()):
        if earliest * seconds >= 9e8:
            return unit
    if known := _RELATIVE_UNITS.get(tuple(map(key_of, columns))):
        return known
    warnings.warn(f"{name}: reading timestamps as seconds; if they are not, pass --time-unit", stacklevel=3)
    return "s"


@contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        head, stream = _peek(stream)
        if head.startswith(b"\x1f\x8b"):
            head, stream = _peek(gzip.GzipFile(fileobj=stream))
        encoding = next((name for marks, name in _ENCODINGS if head.startswith(marks)), "utf-8-sig")
        # Only digits and column names matter, so text in another code page may turn to question marks.
        yield io.TextIOWrapper(stream, encoding, errors="replace")


def _peek(stream: Any) -> tuple[bytes, Any]:
    """The first bytes, and a stream that still starts with them. A pipe cannot seek, and may peek short."""
    head = stream.read(4)
    return head, io.BufferedReader(_Joined(head, stream))


class _Joined(io.RawIOBase):
    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))


def _rows(lines: Iterator[str]) -> Iterator[Row]:
    """Skip any title, and read on in the format of the first header or JSON object."""
    closest: list[str] = []
    is_empty = True
    for line in islice(filter(str.strip, lines), MAX_TITLE_LINES):
        is_empty = False
        if line.lstrip().startswith("{"):
            return json_rows(chain([line], lines))
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise ValueError("this is a JSON array; write one object a line, as `jq -c '.[]'` does")
        for delimiter in ",;\t|":
            header = [
                cell.strip() for cell in next(csv.reader([line[:8192]], delimiter=delimiter, skipinitialspace=True))
            ]
            if known_columns(header) == len(COLUMNS):
                return csv_rows(lines, header, delimiter)
            closest = max(closest, header, key=known_columns)
    if is_empty:
        return iter(())
    missing = [column for column, indices in zip(COLUMNS, find_matches(closest), strict=True) if not indices]
    raise ReplayError(f"found no header with {', '.join(map(describe_column, missing))}")


def _parse(row: Row) -> tuple[float, bool, int, int, Ints]:
    values: list[Any] = []
    for parser, name, cell in zip((parse_time, parse_tokens, parse_tokens), row.names, row.cells, strict=True):
        try:
            values.append(parser(cell, row.decimal))
        except ValueError as error:
            shown = f" {cell[:40]!r}{'...' * (len(cell) > 40)}" if cell else ""
            raise ValueError(f"{name}{shown} {error}") from None
    (time, is_date), prompt, output = values
    try:
        return time, is_date, prompt, output, parse_prefixes(row.hash_ids, prompt)
    except ValueError as error:
        raise ValueError(f"hash_ids {error}") from None
