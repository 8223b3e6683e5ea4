"""Reads a `torch.profiler` trace, as its Kineto library writes it: Chrome's JSON format, perhaps gzipped."""

import gzip
import json
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any

from fusedpool.profiles.timeline import Call, Copy, Kernel, NotAProfile, ProfileError, Timeline, as_count

GZIP_MAGIC = b"\x1f\x8b"
_CALLS = ("cuda_runtime", "cuda_driver")  # HIP's calls go by these names too
_READS = {
    f"aten::{name}"
    for name in ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal")
}
_MAX_NUMBER = 1 << 63


def read_kineto(path: Path) -> Timeline:
    timeline = Timeline()
    for number, event in enumerate(_events(path), 1):
        try:
            _add(event, timeline)
        except ValueError as error:
            raise ProfileError(f"{path}, event {number}: {error}") from None
    if timeline.calls:
        timeline.reads.clear()  # The calls show which of them really waited.
    return timeline


def _events(path: Path) -> list[Any]:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(GZIP_MAGIC) else raw
        # As a float, a timestamp would lose its nanoseconds.
        trace = json.loads(raw.decode(json.detect_encoding(raw), "replace"), parse_float=Decimal, strict=False)
    except (OSError, EOFError, zlib.error) as error:
        raise ProfileError(f"{path} is a damaged gzip file: {error}") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ProfileError(f"{path} is not whole JSON, as a torch trace is: {error}") from None
    events = trace.get("traceEvents") if isinstance(trace, dict) else trace
    if not isinstance(events, list) or (events is trace and not any(type(e) is dict and "ph" in e for e in events)):
        raise NotAProfile(f"{path} is JSON, but not a torch trace: it has no list of traceEvents")
    return events


def _add(event: object, timeline: Timeline) -> None:
    if not isinstance(event, dict):
        raise ValueError(f"{event!r:.40} is not an object")
    if event.get("ph") != "X":
        return
    name, category = str(event.get("name", "")), str(event.get("cat", "")).lower()
    # A range's shadow on the GPU's row, of category `gpu_user_annotation`, would count it twice.
    is_range = category == "user_annotation"
    if not (is_range or name in _READS or category in ("kernel", "gpu_memcpy", *_CALLS)):
        return
    start, duration = _nanoseconds(event, "ts"), _nanoseconds(event, "dur")
    if duration < 0:
        raise ValueError(f"dur is {event['dur']}, which is negative")
    args = event["args"] if isinstance(event.get("args"), dict) else {}
    thread, link = (str(event.get("pid")), str(event.get("tid"))), _count(args.get("correlation"))
    if is_range:
        timeline.add_range(name, start, start + duration, thread, _size(args.get("Concrete Inputs")))
    elif category == "kernel":
        timeline.kernels.append(Kernel(name, duration, link))
    elif category == "gpu_memcpy":
        timeline.copies.append(Copy(duration, link, _count(args.get("bytes")), "Device -> Pageable" in name))
    elif category in _CALLS:
        timeline.calls.append(Call(name, start, start + duration, thread, link))
    else:
        timeline.reads.append(Call(name, start, start + duration, thread, None))


def _count(value: object) -> int | None:
    """A tool that rewrites a trace may spell 7 as 7.0."""
    if isinstance(value, Decimal) and 0 <= value < _MAX_NUMBER and value == int(value):
        return int(value)
    return as_count(value)


def _size(inputs: object) -> int | None:
    """A range's one argument, which torch writes as text."""
    text = str(inputs[0]) if isinstance(inputs, list) and inputs else ""
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _nanoseconds(event: dict[str, Any], key: str) -> int:
    value: Any = event.get(key)
    if type(value) not in (int, Decimal) or not -_MAX_NUMBER < value < _MAX_NUMBER:
        raise ValueError(f"{key} is {value!s:.40}, not a number of microseconds")
    return round(Decimal(value) * 1000)
