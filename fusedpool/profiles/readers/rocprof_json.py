"""Reads what `rocprofv3 --output-format json` writes: records of numbers, and the tables that name them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusedpool.profiles.readers.document import as_written, whole_number
from fusedpool.profiles.readers.rocprof import add_kernel, add_region
from fusedpool.profiles.timeline import Copy, NotAProfile, ProfileError, Timeline

_ROOT = "rocprofiler-sdk-tool"


def is_rocprof_json(document: Any) -> bool:
    return isinstance(document, dict) and _ROOT in document


def read_rocprof_json(path: Path, document: Any) -> list[Timeline]:
    """One timeline for each process."""
    try:
        timelines = [_timeline(process) for process in document[_ROOT] if "buffer_records" in process]
    except KeyError as error:
        raise ProfileError(f"{path} is rocprofv3's JSON, but it has no entry {error!s:.40}") from None
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise ProfileError(f"{path} is not as rocprofv3 wrote it: {error}") from None
    if not any(timeline.events() for timeline in timelines):
        raise NotAProfile(f"{path} is rocprofv3's JSON, but holds no trace; run rocprofv3 with --kernel-trace")
    return timelines


def _timeline(process: Any) -> Timeline:
    timeline, strings, records = Timeline(), process["strings"], process["buffer_records"]
    # The numbers of kinds and operations change between releases, so each file carries its own tables.
    kinds = dict(enumerate(strings["buffer_records"]))
    messages = {entry["key"]: entry["value"] for entry in strings.get("marker_api", ())}
    for group, texts in (("hip_api", {}), ("marker_api", messages)):
        for record, start, end, link in _spans(records, group):
            kind = kinds[record["kind"]]
            name = texts.get(link) or kind["operations"][_number(record, "operation")]
            add_region(timeline, str(kind["kind"]), str(name), start, end, _number(record, "thread_id"), link)

    symbols = {symbol["kernel_id"]: symbol for symbol in process.get("kernel_symbols", ())}
    for record, start, end, link in _spans(records, "kernel_dispatch"):
        symbol = symbols[record["dispatch_info"]["kernel_id"]]
        add_kernel(timeline, str(symbol.get("formatted_kernel_name") or symbol["kernel_name"]), start, end, link)

    for record, start, end, link in _spans(records, "memory_copy"):
        timeline.copies.append(Copy(start, end, link or None, whole_number(record.get("bytes")), False))
    return timeline


def _spans(records: Any, group: str) -> Iterator[tuple[Any, int, int, int]]:
    for record in records.get(group, ()):
        start, end = _number(record, "start_timestamp"), _number(record, "end_timestamp")
        if end < start:
            raise ValueError(f"a record of {group} runs from {start} to {end}")
        yield record, start, end, _number(record["correlation_id"], "internal")


def _number(record: Any, key: str) -> int:
    if (number := whole_number(record[key])) is None:
        raise ValueError(f"{key} is {as_written(record[key])}, not a whole number")
    return number
