"""Reads the JSON files of torch and rocprofv3, perhaps gzipped."""

import gzip
import json
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any

from fusedpool.profiles.timeline import ProfileError, as_count

GZIP_MAGIC = b"\x1f\x8b"
MAX_NUMBER = 1 << 63


def load_document(path: Path) -> Any:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(GZIP_MAGIC) else raw
        # As a float, a timestamp would lose its nanoseconds.
        return json.loads(raw.decode(json.detect_encoding(raw), "replace"), parse_float=Decimal, strict=False)
    except (OSError, EOFError, zlib.error) as error:
        raise ProfileError(f"{path} is a damaged gzip file: {error}") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ProfileError(f"{path} is not whole JSON: {error}") from None


def as_written(value: object) -> str:
    """For an error, in which the text "7" must not look like the number."""
    return f"{value!r:.40}" if isinstance(value, str) else f"{value!s:.40}"


def whole_number(value: object) -> int | None:
    """A tool that rewrites a file may spell 7 as 7.0."""
    if isinstance(value, Decimal) and 0 <= value < MAX_NUMBER and value == int(value):
        return int(value)
    return as_count(value)
