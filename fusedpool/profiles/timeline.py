"""What a profile holds, whichever tool wrote it: a timeline of events for each process. Times are in nanoseconds."""

import re
from collections.abc import Hashable
from decimal import Decimal
from typing import NamedTuple

PREFIX = "fusedpool."
MAX_NUMBER = 1 << 63
_LABEL = re.compile(r"fusedpool\.([\w.]+)(?:\s+size=([0-9]{1,19})\b)?(?:\s.*)?", re.DOTALL)
_DIGITS = re.compile(r"([0-9]{1,20})(\.0+)?")

# The kinds of event. The first four are on a host thread, and the others on the device.
RANGE = "range"  # one of fusedpool's, whose name is the operation
OTHER_RANGE = "other range"
CALL = "call"  # to CUDA or HIP
READ = "read"  # a torch operator that brings a tensor's values to the host
KERNEL = "kernel"
COPY = "copy"
GRAPH = "graph"  # a whole CUDA graph, recorded in place of its kernels


class ProfileError(Exception):
    """A profile cannot be taken or read. The message is one line that says why."""


class NotAProfile(ProfileError):
    """A file is sound, but of another kind. In a folder, it is passed over."""


class Event(NamedTuple):
    kind: str
    name: str
    start: int
    end: int
    thread: Hashable = None
    link: Hashable = None  # joins a call to the work that it started; None if unknown
    size: int | None = None  # a range's size, or a copy's bytes
    to_pageable: bool = False  # A copy from the device to unpinned memory holds the host, even in an `Async` call.
    process: Hashable = None  # Threads and links can be compared only within one process.

    @property
    def duration(self) -> int:
        return self.end - self.start


def label(name: str, size: int | None) -> str:
    """A range's text, for the libraries that take nothing but text."""
    return name if size is None else f"{name} size={size}"


def range_event(text: str, start: int, end: int, thread: Hashable, size: object, process: Hashable = None) -> Event:
    """A range, whose size is in its label or else in `size`."""
    if match := _LABEL.fullmatch(text):
        size = int(match[2]) if match[2] else as_count(size)
        return Event(RANGE, match[1], start, end, thread, size=size, process=process)
    return Event(OTHER_RANGE, text, start, end, thread, process=process)


def as_count(value: object) -> int | None:
    """`value` as a count, or None. A tool that rewrites a file may spell 7 as 7.0."""
    if isinstance(value, int | Decimal) and not isinstance(value, bool) and 0 <= value < MAX_NUMBER:
        return int(value) if value == int(value) else None
    return None


def parse_cell(text: str) -> int | str:
    """The whole number that `text` spells in full, or else `text`."""
    return int(match[1]) if (match := _DIGITS.fullmatch(text)) else text
