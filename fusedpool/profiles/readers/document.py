"""Reads the JSON files of torch and rocprofv3."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from fusedpool.profiles.readers.text import read_lines
from fusedpool.profiles.timeline import ProfileError, as_count

MAX_NUMBER = 1 << 63


def load_document(path: Path) -> Any:
    try:
        # As a float, a timestamp would lose its nanoseconds.
        return json.loads("".join(read_lines(path)), parse_float=Decimal, strict=False)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ProfileError(f"{path} is not whole JSON: {error}") from None


def as_written(value: object) -> str:
    """`value` for an error message, in which the text "7" must not look like the number."""
    return f"{value!r:.40}" if isinstance(value, str) else f"{value!s:.40}"


def whole_number(value: object) -> int | None:
    """`value` as a count, or None. A tool that rewrites a file may spell 7 as 7.0."""
    if isinstance(value, Decimal) and 0 <= value < MAX_NUMBER and value == int(value):
        return int(value)
    return as_count(value)
