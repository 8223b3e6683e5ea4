"""What rocprofv3's records mean, in whichever of its three formats they come."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from fusedpool.profiles.readers.text import as_written
from fusedpool.profiles.timeline import CALL, COPY, KERNEL, Event, as_count, range_event


class Span(NamedTuple):
    """What every record has. A link of 0 is no link."""

    start: int
    end: int
    process: Hashable
    link: Hashable

    def region(self, domain: str, name: str, thread: Hashable) -> Iterator[Event]:
        """A span on a host thread: a HIP call, a range, or a call to another library, which is left out."""
        start, end, process, link = self
        if domain.upper().startswith("HIP"):
            yield Event(CALL, name, start, end, thread, link or None, process=process)
        elif domain.upper().startswith("MARKER_CORE") and end > start and name != "roctxGetThreadId":
            yield range_event(name, start, end, thread, None, process)  # A mark has no length, and is left out.

    def kernel(self, name: str) -> Event:
        name = name.removesuffix(".kd")
        return Event(KERNEL, name, self.start, self.end, link=self.link or None, process=self.process)

    def copy(self, num_bytes: object = None) -> Event:
        size = as_count(num_bytes)
        return Event(COPY, "", self.start, self.end, link=self.link or None, size=size, process=self.process)


def times_in(record: Any, start_key: str, end_key: str) -> tuple[int, int]:
    start, end = number_in(record, start_key), number_in(record, end_key)
    if end < start:
        raise ValueError(f"{end_key} {end} is before {start_key} {start}")
    return start, end


def number_in(record: Any, key: str) -> int:
    if (number := as_count(record[key])) is None:
        raise ValueError(f"{key} is {as_written(record[key])}, not a whole number; use the file as rocprofv3 wrote it")
    return number
