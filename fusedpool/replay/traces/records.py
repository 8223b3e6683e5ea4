"""JSON objects, whose numbers stay text until a cell's parser has checked them."""

import json
from collections.abc import Iterator
from typing import Any

from fusedpool.replay.traces.lines import MAX_JSON_CHARS

Record = dict[str, Any]

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read_records(lines: Iterator[str]) -> Iterator[Record]:
    """One object a line, or indented over many."""
    for line in lines:
        text = _indented(lines) if line.rstrip() == "{" else line.strip()
        if text and not text.startswith(("#", "//", "```")):
            yield decode(text.rstrip(","))


def decode(text: str, *, whole: bool = True) -> Record:
    """The object that `text` starts with. Unless it is to be the `whole` text, anything may follow."""
    try:
        record = _DECODER.decode(text) if whole else _DECODER.raw_decode(text)[0]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"expected one JSON object a line ({getattr(error, 'msg', 'nested too deeply')})") from None
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object a line")
    return record


def part(record: Record, *path: str) -> Record:
    """The object that `path` leads to, or an empty one."""
    for key in path:
        record = inner if isinstance(inner := record.get(key), dict) else {}
    return record


def cell_of(value: object) -> str:
    return "" if value is None else str(value).strip()


def _indented(lines: Iterator[str]) -> str:
    """Only the outermost object closes at the start of a line."""
    parts, size = ["{"], 0
    for line in lines:
        parts.append(line)
        if line.startswith("}"):
            break
        if (size := size + len(line)) > MAX_JSON_CHARS:
            raise ValueError(f"the JSON object is over the limit of {MAX_JSON_CHARS:,} characters")
    return "".join(parts).rstrip()
