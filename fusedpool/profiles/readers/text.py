"""Turns a profile's bytes into text or JSON."""

import json
import os
from collections.abc import Iterator
from decimal import Decimal
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any

from xopen import xopen

from fusedpool.profiles.timeline import ProfileError

_LONGEST_LINE = 1 << 20


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file that may be compressed. A longer line than `_LONGEST_LINE` comes in pieces."""
    # A file that is opened by its descriptor has no name, so xopen goes by the content and not by a wrong suffix.
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        try:
            with BufferedReader(xopen(file, "rb", threads=0)) as stream:  # type: ignore[type-var]
                text = TextIOWrapper(stream, json.detect_encoding(stream.peek()), "replace", newline="")
                yield from iter(lambda: text.readline(_LONGEST_LINE), "")
        except Exception as error:  # Each kind of compression has errors of its own.
            raise ProfileError(f"{path} is damaged or cut short: {error}") from None


def read_json(path: Path) -> Any:
    try:
        # As a float, a timestamp would lose its nanoseconds.
        return json.loads("".join(read_lines(path)), parse_float=Decimal, strict=False)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ProfileError(f"{path} is not whole JSON: {error}") from None


def as_written(value: object) -> str:
    """`value` for an error message, in which the text "7" must not look like the number."""
    return f"{value!r:.40}" if isinstance(value, str) else f"{value!s:.40}"
