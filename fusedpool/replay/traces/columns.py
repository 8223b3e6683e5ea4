"""The columns of a trace, under the names that logs give them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

# Azure's, Mooncake's and BurstGPT's names, then common others.
COLUMNS = {
    "arrival time": ("timestamp", "arrival_time"),
    "prompt length": ("ContextTokens", "input_length", "Request tokens", "input_tokens", "prompt_tokens"),
    "output length": ("GeneratedTokens", "output_length", "Response tokens", "output_tokens", "completion_tokens"),
}
# Vidur's, LLMServingSim's, Splitwise's and others. These count only where a file has none of the names above.
_RARER = (
    ("arrived_at", "arrival", "arrival_timestamp", "request_received_ts"),
    ("num_prefill_tokens", "input_toks", "input_len", "prompt_len", "prompt_length", "prompt_size"),
    ("num_decode_tokens", "output_toks", "output_len", "token_size"),
)
# By the field of `Row` that each fills. Where a row has several of a field's columns, the first with a value counts.
_OPTIONAL = {
    "cap": ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens"),
    "cached": ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"),
    "session": ("session_id",),
    "delay": ("delay", "delay_ms"),
}
# The public traces, by the keys of their required columns.
_SOURCES = {
    ("timestamp", "inputlength", "outputlength"): "Mooncake",
    ("timestamp", "requesttokens", "responsetokens"): "BurstGPT",
    ("arrivedat", "numprefilltokens", "numdecodetokens"): "Vidur",
    ("arrivaltimestamp", "promptsize", "tokensize"): "Splitwise",
}
# Without a break before it, a last "s" is a plural.
_UNIT = re.compile(
    r"(?:(?P<ns>ns|nanos|nanoseconds)|(?P<us>[u\N{GREEK SMALL LETTER MU}]s|micros|microseconds)"
    r"|(?P<ms>ms|millis|milliseconds)|(?P<s>(?<=[\W_])s|secs?|seconds))\W*$",
    re.IGNORECASE,
)

HIDDEN = "hidden"  # the cell of a limit that a request may have set, but that its log leaves out

# Warnings for the end of a read. Each counts the requests that it is about, and that count replaces its {}.
Notes = Counter[str]


class Layout(NamedTuple):
    """What a file's column names say about its requests."""

    arrival: str  # the three required columns, as the file spells them
    prompt: str
    output: str
    unit: str | None = None  # of arrivals, where the file or its format leaves no doubt
    source: str | None = None  # the public trace that has these columns
    rival: str | None = None  # another column that could be the arrival time


class Row(NamedTuple):
    """One request, as the text of its cells."""

    layout: Layout
    arrival: str
    prompt: str
    output: str
    decimal: str | None = "."  # the file's decimal mark, if its format tells
    cap: str | None = None  # None if the row has no such column
    cached: str = ""
    session: str = ""
    delay: str = ""  # milliseconds after the answer to the session's last turn
    latency: float = 0.0  # seconds from arrival to the last token
    hash_ids: object = None


class Columns(NamedTuple):
    """Where each field is among a file's columns."""

    layout: Layout
    arrival: int | None  # A session's later turns need none.
    prompt: int
    output: int
    optional: dict[str, list[int]]
    hash_ids: int | None

    def row(self, cells: Sequence[str], decimal: str | None, hash_ids: object) -> Row:
        optional: dict[str, Any] = {
            field: next((cells[index] for index in indices if cells[index]), "")
            for field, indices in self.optional.items()
        }
        arrival = "" if self.arrival is None else cells[self.arrival]
        return Row(self.layout, arrival, cells[self.prompt], cells[self.output], decimal, hash_ids=hash_ids, **optional)


@lru_cache(maxsize=16)
def find_columns(names: tuple[str, ...]) -> Columns:
    keys = [key_of(name) for name in names]
    optional = {
        field: indices
        for field, spellings in _OPTIONAL.items()
        if (indices := [keys.index(key) for key in map(key_of, spellings) if key in keys])
    }
    matches = find_matches(names)
    for column, indices in zip(COLUMNS, matches, strict=True):
        if not indices and not (column == "arrival time" and "session" in optional):
            raise ValueError(f"missing {describe_column(column)}")
        if len(indices) > 1:
            raise ValueError(f"both {names[indices[0]]!r} and {names[indices[1]]!r} give the {column}; keep one")
    arrivals, (prompt,), (output,) = matches
    arrival = arrivals[0] if arrivals else None
    arrival_name = "timestamp" if arrival is None else names[arrival]
    source = _SOURCES.get((key_of(arrival_name), keys[prompt], keys[output]))
    layout = Layout(
        arrival_name,
        names[prompt],
        names[output],
        unit=_split_unit(arrival_name)[1],
        source="Bailian" if source == "Mooncake" and {"chatid", "parentchatid"} <= set(keys) else source,
        rival=next((names[index] for index in _timed(names) if index != arrival), None),
    )
    return Columns(layout, arrival, prompt, output, optional, keys.index("hashids") if "hashids" in keys else None)


def find_matches(names: Sequence[str]) -> list[list[int]]:
    """For each of `COLUMNS`, the indices of the names that could give it."""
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
