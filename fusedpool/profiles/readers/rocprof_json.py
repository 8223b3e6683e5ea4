"""Reads what `rocprofv3 --output-format json` writes: records of numbers, and the tables that name them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusedpool.profiles.readers.rocprof import Span, number_in, times_in
from fusedpool.profiles.timeline import Event, NotAProfile, ProfileError

_ROOT = "rocprofiler-sdk-tool"


def recognizes(document: Any) -> bool:
    return isinstance(document, dict) and _ROOT in document


def read(path: Path, document: Any) -> list[Event]:
    events: list[Event] = []
    try:
        for index, process in enumerate(document[_ROOT]):
            if "buffer_records" in process:
                events += _events(index, process)
    except KeyError as error:
        raise ProfileError(f"{path} is rocprofv3's JSON, but it has no entry {error!s:.40}") from None
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise ProfileError(f"{path} has a bad record: {error}") from None
    if not events:
        raise NotAProfile(f"{path} is rocprofv3's JSON, but holds no trace; run rocprofv3 with --kernel-trace")
    return events


def _events(index: int, process: Any) -> Iterator[Event]:
    def spans(group: str) -> Iterator[tuple[Span, Any]]:
        for record in process["buffer_records"].get(group, ()):
            link = number_in(record["correlation_id"], "internal")
            yield Span(*times_in(record, "start_timestamp", "end_timestamp"), index, link), record

    # The numbers of kinds and operations change between releases, so each file carries its own tables.
    kinds = dict(enumerate(process["strings"]["buffer_records"]))
    messages = {entry["key"]: entry["value"] for entry in process["strings"].get("marker_api", ())}
    for group, texts in (("hip_api", {}), ("marker_api", messages)):
        for span, record in spans(group):
            kind = kinds[record["kind"]]
            name = texts.get(span.link) or kind["operations"][number_in(record, "operation")]
            yield from span.region(str(kind["kind"]), str(name), number_in(record, "thread_id"))

    symbols = {symbol["kernel_id"]: symbol for symbol in process.get("kernel_symbols", ())}
    for span, record in spans("kernel_dispatch"):
        symbol = symbols[record["dispatch_info"]["kernel_id"]]
        yield span.kernel(str(symbol.get("formatted_kernel_name") or symbol["kernel_name"]))

    for span, record in spans("memory_copy"):
        yield span.copy(record.get("bytes"))
