"""Adds timelines up, per operation and per kernel, and finds the host syncs inside fusedpool's ranges."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from fusedpool.profiles.timeline import CALL, COPY, GRAPH, KERNEL, OTHER_RANGE, RANGE, READ, Event

# These operations always wait for the device. `fits` and allocations may wait before they refuse, which gets a warning.
WAITING_OPERATIONS = ("tick", "settle", "audit", "free_pages", "resize", "check_leaks")

_MIXED = (
    "several processes use the same correlation ids, so some of their work belongs to no operation;"
    " summarize the files that the profiler wrote, under their own names"
)
_WHOLE_GRAPHS = "the kernels inside CUDA graphs are not in the profile; run nsys with --cuda-graph-trace=node"
_NAMES_LOST = "the ranges have lost their names, as they do in the CSVs of an older `rocpd convert`; summarize the .db"
_UNNAMED = ("roctxThreadRangeA", "roctxProcessRangeA")
_VERSION = re.compile(r"(_v\d+|_ptsz|_ptds|_spt)+$")
_BLOCKING = re.compile(
    r"(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy(?!.*Async)\w*|(Mem|Host)?Free(Host)?)"
)


@dataclass(slots=True)
class OperationRow:
    name: str
    calls: int = 0
    mean_size: float | None = None
    host_time_ns: int = 0
    kernels: int = 0
    kernel_time_ns: int = 0
    copies: int = 0
    copy_time_ns: int = 0
    host_syncs: int = 0


@dataclass(slots=True)
class KernelRow:
    name: str
    calls: int = 0
    host_time_ns: int = 0  # in the calls that launched it
    kernel_time_ns: int = 0


@dataclass(slots=True)
class SyncRow:
    operation: str
    call: str
    expected: bool
    first_start_ns: int
    calls: int = 0
    host_time_ns: int = 0


@dataclass(slots=True)
class Summary:
    tool: str = ""
    files: list[str] = field(default_factory=list)
    kernels: int = 0
    kernel_time_ns: int = 0
    kernels_without_launch: int = 0
    copies: int = 0
    copy_time_ns: int = 0
    copy_bytes: int | None = 0  # None if the tool leaves any size out
    api_calls: int = 0
    api_time_ns: int = 0
    ranges: int = 0
    other_ranges: int = 0
    host_syncs: int = 0  # inside fusedpool's ranges
    other_host_syncs: int = 0
    by_operation: list[OperationRow] = field(default_factory=list)
    by_kernel: list[KernelRow] = field(default_factory=list)
    by_sync: list[SyncRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Tally:
    """Kernels, copies and syncs count towards the innermost range that was open on the thread that asked for them."""

    def __init__(self) -> None:
        self._total = Summary()
        self._operations: dict[str, OperationRow] = {}
        self._kernels: dict[str, KernelRow] = {}
        self._syncs: dict[tuple[str, str], SyncRow] = {}
        self._warnings: set[str] = set()
        self._size_sums, self._size_counts = Counter[str](), Counter[str]()

    def add(self, timeline: list[Event]) -> None:
        """`timeline` has the events of one process."""
        events: defaultdict[str, list[Event]] = defaultdict(list)
        for event in timeline:
            events[event.kind].append(event)
        self._add_totals(events)
        for entered in events[RANGE]:
            self._add_range(entered)
        launches = self._launches(events[CALL], events[KERNEL] + events[COPY])
        operation_of = _innermost_ranges(events[RANGE], events[CALL] + events[READ])
        rows = {link: self._operations[operation_of[call]] for link, call in launches.items() if call in operation_of}
        self._add_kernels(events[KERNEL], launches, rows)
        for copy in events[COPY]:
            if row := rows.get(copy.link):
                row.copies += 1
                row.copy_time_ns += copy.duration
        for call in _waits(events):
            self._add_sync(call, operation_of.get(call))

    def summary(self, tool: str, files: list[str]) -> Summary:
        total = self._total
        total.tool, total.files, total.warnings = tool, files, sorted(self._warnings)
        total.by_operation = sorted(self._operations.values(), key=lambda row: (-row.host_time_ns, row.name))
        total.by_kernel = sorted(self._kernels.values(), key=lambda row: (-row.kernel_time_ns, row.name))
        total.by_sync = sorted(self._syncs.values(), key=lambda row: (row.expected, -row.host_time_ns))
        return total

    def _add_totals(self, events: dict[str, list[Event]]) -> None:
        total = self._total
        total.ranges += len(events[RANGE])
        total.other_ranges += len(events[OTHER_RANGE])
        total.api_calls += len(events[CALL])
        total.api_time_ns += sum(call.duration for call in events[CALL])
        total.kernels += len(events[KERNEL])
        total.kernel_time_ns += sum(kernel.duration for kernel in events[KERNEL])
        total.copies += len(events[COPY])
        total.copy_time_ns += sum(copy.duration for copy in events[COPY])
        for copy in events[COPY]:
            total.copy_bytes = None if total.copy_bytes is None or copy.size is None else total.copy_bytes + copy.size
        if events[GRAPH]:
            self._warnings.add(_WHOLE_GRAPHS)
        if any(entered.name in _UNNAMED for entered in events[OTHER_RANGE]):
            self._warnings.add(_NAMES_LOST)

    def _launches(self, calls: list[Event], work: list[Event]) -> dict[Hashable, Event]:
        """Calls by their links. A link that two threads share is from two processes, and is left out as ambiguous."""
        launches = {call.link: call for call in calls if call.link is not None}
        shared = {call.link for call in calls if launches.get(call.link, call).thread != call.thread}
        if any(event.link in shared for event in work):
            self._warnings.add(_MIXED)
        return {link: call for link, call in launches.items() if link not in shared}

    def _add_range(self, entered: Event) -> None:
        row = self._operations.setdefault(entered.name, OperationRow(entered.name))
        row.calls += 1
        row.host_time_ns += entered.duration
        if entered.size is not None:
            self._size_sums[row.name] += entered.size
            self._size_counts[row.name] += 1
            row.mean_size = self._size_sums[row.name] / self._size_counts[row.name]

    def _add_kernels(
        self, kernels: list[Event], launches: dict[Hashable, Event], operations: dict[Hashable, OperationRow]
    ) -> None:
        sharing = Counter(kernel.link for kernel in kernels)  # One call launches all of a graph's kernels.
        for kernel in kernels:
            row = self._kernels.setdefault(kernel.name, KernelRow(kernel.name))
            row.calls += 1
            row.kernel_time_ns += kernel.duration
            if launch := launches.get(kernel.link):
                row.host_time_ns += launch.duration // sharing[kernel.link]
            else:
                self._total.kernels_without_launch += 1
            if operation := operations.get(kernel.link):
                operation.kernels += 1
                operation.kernel_time_ns += kernel.duration

    def _add_sync(self, call: Event, operation: str | None) -> None:
        if operation is None:
            self._total.other_host_syncs += 1
            return
        self._total.host_syncs += 1
        self._operations[operation].host_syncs += 1
        name, expected = _VERSION.sub("", call.name), operation in WAITING_OPERATIONS
        row = self._syncs.setdefault((operation, name), SyncRow(operation, name, expected, call.start))
        row.calls += 1
        row.host_time_ns += call.duration
        row.first_start_ns = min(row.first_start_ns, call.start)


def _innermost_ranges(ranges: list[Event], calls: list[Event]) -> dict[Event, str]:
    """For each call that began inside a range of its own thread, the innermost such range's operation."""
    operations = {}
    stacks: defaultdict[Hashable, list[Event]] = defaultdict(list)
    for event in sorted(ranges + calls, key=lambda event: (event.start, event.kind != RANGE, -event.end)):
        stack = stacks[event.thread]
        while stack and stack[-1].end <= event.start:
            stack.pop()
        if event.kind == RANGE:
            stack.append(event)
        elif stack:
            operations[event] = stack[-1].name
    return operations


def _waits(events: dict[str, list[Event]]) -> Iterator[Event]:
    """The calls that hold the host until the device has caught up. A call inside another is the same wait."""
    pageable = {copy.link for copy in events[COPY] if copy.to_pageable and copy.link is not None}
    blocking = [call for call in events[CALL] if _blocks(call.name) or call.link in pageable]
    waits = blocking if events[CALL] else events[READ]  # With no GPU, the reads are what would have waited.
    waiting_until: dict[Hashable, int] = {}
    for call in sorted(waits, key=lambda call: (call.start, -call.end)):
        if call.start >= waiting_until.get(call.thread, call.start):
            waiting_until[call.thread] = call.end
            yield call


@lru_cache(maxsize=1024)
def _blocks(name: str) -> bool:
    return bool(_BLOCKING.fullmatch(_VERSION.sub("", name)))
