"""Reads an Nsight Systems SQLite export."""

from collections.abc import Iterator

from fusedpool.profiles.readers.database import Database
from fusedpool.profiles.timeline import CALL, COPY, GRAPH, KERNEL, Event, as_count, range_event

_RANGE_TYPES = (59, 60)  # push and pop; start and end
_DEVICE_TO_HOST, _PAGEABLE = 2, 0
_THREAD_BITS = 24  # the low bits of a global id; the rest name the process


def recognizes(database: Database) -> bool:
    return "StringIds" in database.tables


def read(database: Database) -> Iterator[Event]:
    strings = {key: str(text) for key, text in database.rows("StringIds", ("id", "value"))}
    columns = ("correlationId", "globalPid")
    for start, end, name, number, owner in database.spans("CUPTI_ACTIVITY_KIND_KERNEL", ("demangledName",), columns):
        yield Event(KERNEL, strings.get(name, "unnamed"), start, end, link=_link(owner, number))

    for start, end, num_bytes, kind, destination, number, owner in database.spans(
        "CUPTI_ACTIVITY_KIND_MEMCPY", (), ("bytes", "copyKind", "dstKind", *columns)
    ):
        to_pageable = (kind, destination) == (_DEVICE_TO_HOST, _PAGEABLE)
        yield Event(COPY, "", start, end, link=_link(owner, number), size=as_count(num_bytes), to_pageable=to_pageable)

    # This table holds the driver's calls too, which is how Triton and CuPy launch.
    for start, end, name, thread, number in database.spans(
        "CUPTI_ACTIVITY_KIND_RUNTIME", ("nameId", "globalTid"), ("correlationId",)
    ):
        yield Event(CALL, strings.get(name, "unnamed"), start, end, thread, _link(thread, number))

    # A mark has no end, and nor has a range that was still open when the capture stopped.
    for start, end, kind, thread, text, text_id, payload in database.spans(
        "NVTX_EVENTS", ("eventType", "globalTid"), ("text", "textId", "int64Value"), may_be_open=True
    ):
        if kind in _RANGE_TYPES:
            yield range_event(str(text or strings.get(text_id, "")), start, end, thread, payload)

    for start, end in database.spans("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", ()):
        yield Event(GRAPH, "", start, end)


def _link(global_id: object, correlation: object) -> tuple[int, object] | None:
    """What joins work to its launch: the process and the call's number, since each process numbers its own calls."""
    return (global_id >> _THREAD_BITS, correlation) if isinstance(global_id, int) and correlation else None
