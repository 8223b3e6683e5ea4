"""The columns that a trace must have, under the names that logs give them."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# Azure's, Mooncake's and BurstGPT's names, then common others.
COLUMNS = {
    "arrival time": ("timestamp", "arrival_time"),
    "prompt length": ("ContextTokens", "input_length", "Request tokens", "input_tokens", "prompt_tokens"),
    "output length": ("GeneratedTokens", "output_length", "Response tokens", "output_tokens", "completion_tokens"),
}


class Row(NamedTuple):
    names: Sequence[str]  # of arrival, prompt and output, as the file spells them
    cells: Sequence[str]
    decimal: str | None
    hash_ids: object = None


@lru_cache(maxsize=16)
def find_columns(names: tuple[str, ...]) -> tuple[int, ...]:
    """Where arrival, prompt and output are among `names`."""
    matches = find_matches(names)
    for column, indices in zip(COLUMNS, matches, strict=True):
        if not indices:
            raise ValueError(f"missing {describe_column(column)}")
        if len(indices) > 1:
            raise ValueError(f"both {names[indices[0]]!r} and {names[indices[1]]!r} give the {column}; keep one")
    return tuple(indices[0] for indices in matches)


def find_matches(names: Sequence[str]) -> list[list[int]]:
    keys = [key_of(name) for name in names]
    known = [set(map(key_of, spellings)) for spellings in COLUMNS.values()]
    return [[index for index, key in enumerate(keys) if key in spellings] for spellings in known]


def known_columns(names: Sequence[str]) -> int:
    return sum(map(bool, find_matches(names)))


def describe_column(column: str) -> str:
    return f"the {column} ({' or '.join(COLUMNS[column][:3])})"


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
