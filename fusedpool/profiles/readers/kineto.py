"""Reads a `torch.profiler` trace, as its Kineto library writes it: Chrome's JSON format."""

from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from typing import Any

from fusedpool.profiles.readers.document import MAX_NUMBER, as_written, whole_number
from fusedpool.profiles.timeline import PREFIX, Call, Copy, Kernel, NotAProfile, ProfileError, Timeline

# Categories, in lower case. The last of several is what older releases wrote. HIP's calls go by CUDA's names.
_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
_COPIES = ("gpu_memcpy", "memcpy")
_OPERATORS = ("cpu_op", "operator")
_COUNTED = {*_CALLS, *_COPIES, "kernel", "user_annotation"}
_KNOWN = {*_COUNTED, *_OPERATORS, "trace", "python_function"}
_READS = {
    f"aten::{name}"
    for name in ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal")
}


def is_kineto(document: Any) -> bool:
    if isinstance(document, list):
        return any(isinstance(event, dict) and "ph" in event for event in document)
    return isinstance(document, dict) and isinstance(document.get("traceEvents"), list)


def read_kineto(path: Path, document: Any) -> list[Timeline]:
    """One timeline for each rank, since every rank numbers its calls alike."""
    ranks: dict[str, Timeline] = defaultdict(Timeline)
    categories = set()
    for number, event in enumerate(document["traceEvents"] if isinstance(document, dict) else document, 1):
        try:
            if not isinstance(event, dict):
                raise ValueError(f"{event!r:.40} is not an object")
            if event.get("ph") == "X":
                categories.add(category := str(event.get("cat", "")).lower())
                _add(event, category, ranks)
        except ValueError as error:
            raise ProfileError(f"{path}, event {number}: {error}") from None
    if categories and not categories & _KNOWN:
        raise NotAProfile(f"{path} is a Chrome trace, but not torch.profiler's: no event has one of its categories")
    for timeline in ranks.values():
        if timeline.calls:
            timeline.reads.clear()  # The calls show which of them really waited.
    return list(ranks.values())


def _add(event: dict[str, Any], category: str, ranks: dict[str, Timeline]) -> None:
    name = str(event.get("name", ""))
    # Older releases file a range as an operator. Its shadow on the GPU's row, `gpu_user_annotation`, is left out.
    is_range = category == "user_annotation" or (category in _OPERATORS and name.startswith(PREFIX))
    if not (is_range or category in _COUNTED or name in _READS):
        return
    start, duration = _nanoseconds(event, "ts"), _nanoseconds(event, "dur")
    if duration < 0:
        raise ValueError(f"dur is {event['dur']}, which is negative")
    args = event["args"] if isinstance(event.get("args"), dict) else {}
    rank, _, pid = str(event.get("pid")).rpartition("] ")  # SGLang's merged trace has pids like "[TP01-DP00] 901".
    timeline, end = ranks[rank], start + duration
    thread, link = (pid, str(event.get("tid"))), whole_number(args.get("correlation"))
    if is_range:
        timeline.add_range(name, start, end, thread, _size(args.get("Concrete Inputs")))
    elif category == "kernel":
        timeline.kernels.append(Kernel(name, start, end, link))
    elif category in _COPIES:
        timeline.copies.append(Copy(start, end, link, whole_number(args.get("bytes")), "Device -> Pageable" in name))
    elif category in _CALLS:
        timeline.calls.append(Call(name, start, end, thread, link))
    else:
        timeline.reads.append(Call(name, start, end, thread, None))


def _size(inputs: object) -> int | None:
    """A range's one argument, which torch writes as text."""
    text = str(inputs[0]) if isinstance(inputs, list) and inputs else ""
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _nanoseconds(event: dict[str, Any], key: str) -> int:
    value: Any = event.get(key)
    if type(value) not in (int, Decimal) or not -MAX_NUMBER < value < MAX_NUMBER:
        raise ValueError(f"{key} is {as_written(value)}, not a number of microseconds")
    return round(Decimal(value) * 1000)
