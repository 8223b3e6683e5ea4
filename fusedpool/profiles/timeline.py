"""What a profile holds, whichever tool wrote it. Times are in nanoseconds."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PREFIX = "fusedpool."
_LABEL = re.compile(r"fusedpool\.([\w.]+)(?:\s+size=([0-9]{1,19})\b)?(?:\s.*)?", re.DOTALL)


class ProfileError(Exception):
    """A profile cannot be taken or read. The message is one line that says why."""


class NotAProfile(ProfileError):
    """A file is sound, but of another kind. In a folder, it is passed over."""


class Range(NamedTuple):
    operation: str
    start: int
    end: int
    thread: Hashable
    size: int | None


class Call(NamedTuple):
    """A call from the host to CUDA or HIP."""

    name: str
    start: int
    end: int
    thread: Hashable
    link: Hashable  # shared with the work that it started; None if unknown


class Kernel(NamedTuple):
    name: str
    start: int
    end: int
    link: Hashable


class Copy(NamedTuple):
    start: int
    end: int
    link: Hashable
    num_bytes: int | None
    to_pageable: bool  # from the device to unpinned memory, which holds the host even in an `Async` call


Event = Range | Call | Kernel | Copy


@dataclass(slots=True)
class Timeline:
    """Events whose threads and links can be compared with each other."""

    ranges: list[Range] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    reads: list[Call] = field(default_factory=list)  # torch operators that bring a tensor's values to the host
    other_ranges: list[Range] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)  # of what the profile is known to lack

    def add_range(self, text: str, start: int, end: int, thread: Hashable, size: object = None) -> None:
        if match := _LABEL.fullmatch(text):
            self.ranges.append(Range(match[1], start, end, thread, int(match[2]) if match[2] else as_count(size)))
        else:
            self.other_ranges.append(Range("", start, end, thread, None))

    def events(self) -> list[Event]:
        return [event for kind in self._kinds() for event in kind]

    def keep(self, wanted: Callable[[Event], bool]) -> None:
        for kind in self._kinds():
            kind[:] = filter(wanted, kind)

    def drop_duplicates(self) -> None:
        for kind in self._kinds():
            kind[:] = dict.fromkeys(kind)

    def _kinds(self) -> tuple[list[Any], ...]:
        return self.ranges, self.other_ranges, self.calls, self.kernels, self.copies, self.reads


def label(name: str, size: int | None) -> str:
    """A range's text, for the libraries that take nothing but text."""
    return name if size is None else f"{name} size={size}"


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 63 else None
