"""Reads a `torch.profiler` trace, as its Kineto library writes it: Chrome's JSON format."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from fusedpool.profiles import timeline
from fusedpool.profiles.readers.text import as_written
from fusedpool.profiles.timeline import CALL, COPY, KERNEL, RANGE, READ, Event, NotAProfile, ProfileError, as_count

# By category, in lower case. The last of several is what older releases wrote. HIP's calls go by CUDA's names.
_KINDS = {
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), CALL),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), COPY),
    "kernel": KERNEL,
    "user_annotation": RANGE,  # A range's shadow on the GPU's row, `gpu_user_annotation`, is left out.
}
_OPERATORS = ("cpu_op", "operator")
_KNOWN = {*_KINDS, *_OPERATORS, "trace", "python_function"}
_READS = {
    f"aten::{name}"
    for name in ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal")
}


def recognizes(document: Any) -> bool:
    if isinstance(document, list):
        return any(isinstance(entry, dict) and "ph" in entry for entry in document)
    return isinstance(document, dict) and isinstance(document.get("traceEvents"), list)


def read(path: Path, document: Any) -> Iterator[Event]:
    categories = set()
    for number, entry in enumerate(document["traceEvents"] if isinstance(document, dict) else document, 1):
        try:
            if not isinstance(entry, dict):
                raise ValueError(f"{entry!r:.40} is not an object")
            if entry.get("ph") == "X":
                category, name = str(entry.get("cat", "")).lower(), str(entry.get("name", ""))
                categories.add(category)
                if kind := _kind_of(category, name):
                    yield _event(kind, name, entry)
        except ValueError as error:
            raise ProfileError(f"{path}, event {number}: {error}") from None
    if categories and not categories & _KNOWN:
        raise NotAProfile(f"{path} is a Chrome trace, but not torch.profiler's: no event has one of its categories")


def _kind_of(category: str, name: str) -> str | None:
    if category in _OPERATORS and name.startswith(timeline.PREFIX):  # Older releases file a range as an operator.
        return RANGE
    return _KINDS.get(category, READ if name in _READS else None)


def _event(kind: str, name: str, entry: dict[str, Any]) -> Event:
    start = _nanoseconds(entry, "ts")
    if (end := start + _nanoseconds(entry, "dur")) < start:
        raise ValueError(f"dur is {entry['dur']}, which is negative")
    args = entry["args"] if isinstance(entry.get("args"), dict) else {}
    rank, _, pid = str(entry.get("pid")).rpartition("] ")  # SGLang's merged trace has pids like "[TP01-DP00] 901".
    thread = None if kind in (KERNEL, COPY) else (pid, str(entry.get("tid")))
    if kind == RANGE:
        inputs = args.get("Concrete Inputs")  # The size is a range's one argument, which torch writes as text.
        size = timeline.parse_cell(str(inputs[0])) if isinstance(inputs, list) and inputs else None
        return timeline.range_event(name, start, end, thread, size, rank)
    link, num_bytes = as_count(args.get("correlation")), as_count(args.get("bytes"))
    return Event(kind, name, start, end, thread, link, num_bytes, "Device -> Pageable" in name, rank)


def _nanoseconds(entry: dict[str, Any], key: str) -> int:
    value: Any = entry.get(key)
    if type(value) not in (int, Decimal) or not -timeline.MAX_NUMBER < value < timeline.MAX_NUMBER:
        raise ValueError(f"{key} is {as_written(value)}, not a number of microseconds")
    return round(Decimal(value) * 1000)
