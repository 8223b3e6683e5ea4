"""Token counts, timestamps and hash ids, as programs and spreadsheets spell them.

A cell's parser raises `ValueError` with the end of a sentence that begins with the column and its value.
"""

import hashlib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from typing import TypeVar

import dateutil.parser  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from fusedpool.replay.trace import MAX_TOKENS, NO_LIMIT, Ints

_SPACERS = " '_\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([.,{_SPACERS}])\d{{3}}(?:\1\d{{3}})*(?:(?!\1)[.,](\d+))?")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_MONTH = "(?:JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]{0,6}"
_TIME = r"(?:,?[ T]+\d[\d:.,]{0,24}(?: ?[AP]M)?)? ?(?:Z|UTC|GMT|[+-][01]\d(?::?[0-5]\d)?)?"
# dateutil reads almost any text as a date. These forms have a whole date, and a zone that it reads rightly.
_CLEAR_DATE = re.compile(
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{8}}|(?:[A-Z]+,? )?(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{4}}){_TIME}"
)
_YEAR_LAST = re.compile(rf"\d\d?([-/.])\d\d?\1\d{{4}}{_TIME}")
_NO_LIMIT = re.compile(
    r"|[-\N{MINUS SIGN}][\d.,]*|[\d.,]+-|\([\d.,]+\)|0+(?:[.,]0*)?|none|null|nan|n/?a|inf(?:inity)?|unlimited",
    re.IGNORECASE,
)
_NO_PREFIXES = np.zeros(0, np.int64)
_AMBIGUOUS = "could have a decimal mark or a thousands separator; write numbers like 4000 or 12.345"

_Value = TypeVar("_Value")


def parse_cell(parser: Callable[[str, str | None], _Value], name: str, cell: str, decimal: str | None) -> _Value:
    """What `parser` makes of a cell of the column `name`, or the whole sentence that says why it cannot."""
    try:
        return parser(cell, decimal)
    except ValueError as error:
        if cell:
            name += f" {cell[:40]!r}..." if len(cell) > 40 else f" {cell!r}"
        raise ValueError(f"{name} {error}") from None


def parse_tokens(cell: str, decimal: str | None) -> int:
    """A token count. `decimal` is the file's decimal mark, or None where its format does not tell."""
    if cell.isascii() and cell.isdigit() and len(cell) < 16:
        count: float | None = int(cell)
    else:
        if not cell:
            raise ValueError("is empty")
        grouped = _GROUPED.fullmatch(cell)
        # 4,808 is no whole number unless the comma groups thousands; 4,000 reads either way.
        if grouped and grouped[1] in ".," and decimal is None:
            if cell[-4:] == f"{grouped[1]}000" and cell.count(grouped[1]) == 1:
                raise ValueError(_AMBIGUOUS)
            decimal = "," if grouped[1] == "." else "."
        count = _parse_number(cell, decimal)
    if count is None or count < 0 or (math.isfinite(count) and count % 1):
        raise ValueError("is not a whole number of tokens, 0 or more")
    if count > MAX_TOKENS:
        raise ValueError(f"is over the limit of {MAX_TOKENS:,} tokens")
    return int(count)


def parse_cap(cell: str, decimal: str | None) -> int:
    """A limit on the output. Clients ask for none with an empty cell, a word, 0, or a negative or huge number."""
    if _NO_LIMIT.fullmatch(cell) or (_parse_number(cell, decimal or ".") or 0) > MAX_TOKENS:
        return NO_LIMIT
    return parse_tokens(cell, decimal)


def parse_delay(cell: str, decimal: str | None) -> float:
    """A pause in seconds, from milliseconds."""
    number = _parse_number(cell, decimal)
    if number is None or not 0 <= number < 1e15:
        raise ValueError("is not a number of milliseconds, 0 or more")
    return number * 1e-3


def parse_time(cell: str, decimal: str | None) -> tuple[float, bool]:
    """A timestamp, and whether it is a date (so in seconds) rather than a number in some unit."""
    if not cell:
        raise ValueError("is empty")
    number = _parse_number(cell, decimal)
    if number is not None:
        if abs(number) > 1e20:
            raise ValueError("is too large for a timestamp")
        return number, False
    moment = _parse_date(cell)
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp(), True


def parse_prefixes(hash_ids: object, most: int) -> Ints:
    """Keys for up to `most` blocks. A key covers all the earlier blocks too, which a file's own ids need not do."""
    if hash_ids is None:
        return _NO_PREFIXES
    # Numbers arrive as their text.
    if not isinstance(hash_ids, list) or not all(isinstance(block, str) for block in hash_ids):
        raise ValueError("hash_ids is not a list of numbers or strings")
    digest, ids = hashlib.blake2b(digest_size=8), []
    for block in hash_ids[:most]:
        digest.update(repr(block).encode())
        ids.append(digest.digest())
    return np.frombuffer(b"".join(ids), np.int64)


def _parse_date(cell: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(cell)  # many times faster than dateutil
    text, readings = cell.upper(), set[datetime]()
    with suppress(ValueError, OverflowError):
        if _CLEAR_DATE.fullmatch(text):
            readings = {dateutil.parser.parse(text)}
        elif match := _YEAR_LAST.fullmatch(text):  # With points, the day always comes first.
            readings = {dateutil.parser.parse(text, dayfirst=dayfirst) for dayfirst in (True, match[1] == ".")}
    if not readings:
        raise ValueError("is neither a number nor an ISO 8601 time such as 2023-11-16 18:17:03.98")
    if len(readings) > 1:
        raise ValueError("could start with the day or with the month; write times like 2023-11-16 18:17:03.98")
    return readings.pop()


def _parse_number(cell: str, decimal: str | None) -> float | None:
    if grouped := _GROUPED.fullmatch(cell):
        mark = grouped[1]
        could_be_decimal = mark in ".," and cell.count(mark) == 1 and grouped[2] is None
        if could_be_decimal and decimal is None and mark == ",":
            raise ValueError(_AMBIGUOUS)
        if not could_be_decimal or (decimal is not None and mark != decimal):
            cell = cell.replace(mark, "")
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
