"""The columns of a trace, under the names that logs give them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# Azure's, Mooncake's and BurstGPT's names, then common others.
COLUMNS = {
    "arrival time": ("timestamp", "arrival_time"),
    "prompt length": ("ContextTokens", "input_length", "Request tokens", "input_tokens", "prompt_tokens"),
    "output length": ("GeneratedTokens", "output_length", "Response tokens", "output_tokens", "completion_tokens"),
}
# Vidur's, LLMServingSim's and others. These count only where a file has none of the names above.
_RARER = (
    ("arrived_at", "arrival", "request_received_ts"),
    ("num_prefill_tokens", "input_toks", "input_len", "prompt_len", "prompt_length"),
    ("num_decode_tokens", "output_toks", "output_len"),
)
_CAPS = ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens")
# Without a break before it, a last "s" is a plural.
_UNIT = re.compile(
    r"(?:(?P<ns>ns|nanos|nanoseconds)|(?P<us>[u\N{GREEK SMALL LETTER MU}]s|micros|microseconds)"
    r"|(?P<ms>ms|millis|milliseconds)|(?P<s>(?<=[\W_])s|secs?|seconds))\W*$",
    re.IGNORECASE,
)

Notes = Counter[str]  # Warnings for the end of a read, each with how many requests it is about, to fill its {}.


class Layout(NamedTuple):
    names: Sequence[str]  # of arrival, prompt and output, as the file spells them
    unit: str | None = None  # of arrivals, where the file or its format leaves no doubt
    source: str | None = None  # the public trace that has these columns
    rival: str | None = None  # another column that could be the arrival time


class Row(NamedTuple):
    layout: Layout
    cells: Sequence[str]
    decimal: str | None = "."
    cap: str = ""
    hash_ids: object = None


class Columns(NamedTuple):
    """Where each field is among a file's names."""

    layout: Layout
    required: Sequence[int]
    caps: Sequence[int]
    hash_ids: int | None


@lru_cache(maxsize=16)
def find_columns(names: tuple[str, ...]) -> Columns:
    matches = find_matches(names)
    for column, indices in zip(COLUMNS, matches, strict=True):
        if not indices:
            raise ValueError(f"missing {describe_column(column)}")
        if len(indices) > 1:
            raise ValueError(f"both {names[indices[0]]!r} and {names[indices[1]]!r} give the {column}; keep one")
    required = [indices[0] for indices in matches]
    keys = [key_of(name) for name in names]
    source = _source_of([keys[index] for index in required], keys)
    rival = next((names[index] for index in _timed(names) if index != required[0]), None)
    layout = Layout([names[index] for index in required], _split_unit(names[required[0]])[1], source, rival)
    caps = [keys.index(key) for key in map(key_of, _CAPS) if key in keys]
    return Columns(layout, required, caps, keys.index("hashids") if "hashids" in keys else None)


def find_matches(names: Sequence[str]) -> list[list[int]]:
    keys = [key_of(name) for name in names]
    times, prompts, outputs = (
        _among(keys, usual) or _among(keys, rarer) for usual, rarer in zip(COLUMNS.values(), _RARER, strict=True)
    )
    return [times or _timed(names), prompts, outputs]


def known_columns(names: Sequence[str]) -> int:
    return sum(map(bool, find_matches(names)))


def describe_column(column: str) -> str:
    return f"the {column} ({' or '.join(COLUMNS[column][:3])})"


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _among(keys: Sequence[str], spellings: Sequence[str]) -> list[int]:
    known = set(map(key_of, spellings))
    return [index for index, key in enumerate(keys) if key in known]


def _timed(names: Sequence[str]) -> list[int]:
    """Every column that is named as an arrival time is, with or without a unit."""
    return _among([key_of(_split_unit(name)[0]) for name in names], COLUMNS["arrival time"] + _RARER[0])


def _split_unit(name: str) -> tuple[str, str | None]:
    """`arrival_time_ns` is an arrival time in ns."""
    match = _UNIT.search(name, max(len(name) - 16, 0))
    return (name[: match.start()], match.lastgroup) if match else (name, None)


def _source_of(required: list[str], keys: list[str]) -> str | None:
    match required:
        case ["timestamp", "inputlength", "outputlength"]:
            return "Bailian" if {"chatid", "parentchatid"} <= set(keys) else "Mooncake"
        case ["timestamp", "requesttokens", "responsetokens"]:
            return "BurstGPT"
        case ["arrivedat", "numprefilltokens", "numdecodetokens"]:
            return "Vidur"
    return None
