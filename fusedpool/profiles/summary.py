"""Adds timelines up, per operation and per kernel, and finds the host syncs inside fusedpool's ranges."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from fusedpool.profiles.timeline import Call, Range, Timeline

# These operations always wait for the device. `fits` and allocations may wait before they refuse, which gets a warning.
WAITING_OPERATIONS = ("tick", "settle", "audit", "free_pages", "resize", "check_leaks")

_MIXED = (
    "several processes use the same correlation ids, so some of their work belongs to no operation;"
    " summarize the files that the profiler wrote, under their own names"
)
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

    def add(self, timeline: Timeline) -> None:
        self._warnings |= timeline.warnings
        self._add_ranges(timeline)
        self._total.api_calls += len(timeline.calls)
        self._total.api_time_ns += sum(call.end - call.start for call in timeline.calls)
        index = _RangeIndex(timeline.ranges)
        launches = self._launches(timeline)
        self._add_kernels(timeline, launches, index)
        self._add_copies(timeline, launches, index)
        for call in _waits(timeline):
            self._add_sync(call, index.operation_of(call))

    def summary(self, tool: str, files: list[str]) -> Summary:
        total = self._total
        total.tool, total.files, total.warnings = tool, files, sorted(self._warnings)
        for name, count in self._size_counts.items():
            self._operations[name].mean_size = self._size_sums[name] / count
        total.by_operation = sorted(self._operations.values(), key=lambda row: (-row.host_time_ns, row.name))
        total.by_kernel = sorted(self._kernels.values(), key=lambda row: (-row.kernel_time_ns, row.name))
        total.by_sync = sorted(self._syncs.values(), key=lambda row: (row.expected, -row.host_time_ns))
        return total

    def _launches(self, timeline: Timeline) -> dict[Hashable, Call]:
        """Calls by their links. A link that two threads share is from two processes, and is left out as ambiguous."""
        launches = {call.link: call for call in timeline.calls if call.link is not None}
        shared = {call.link for call in timeline.calls if launches.get(call.link, call).thread != call.thread}
        if shared and any(work.link in shared for kind in (timeline.kernels, timeline.copies) for work in kind):
            self._warnings.add(_MIXED)
        return {link: call for link, call in launches.items() if link not in shared}

    def _add_ranges(self, timeline: Timeline) -> None:
        self._total.ranges += len(timeline.ranges)
        self._total.other_ranges += len(timeline.other_ranges)
        for name, start, end, _, size in timeline.ranges:
            row = self._operations.get(name) or self._operations.setdefault(name, OperationRow(name))
            row.calls += 1
            row.host_time_ns += end - start
            if size is not None:
                self._size_sums[name] += size
                self._size_counts[name] += 1

    def _add_kernels(self, timeline: Timeline, launches: dict[Hashable, Call], index: "_RangeIndex") -> None:
        sharing = Counter(kernel.link for kernel in timeline.kernels)  # One call launches all of a graph's kernels.
        for name, start, end, link in timeline.kernels:
            duration = end - start
            self._total.kernels += 1
            self._total.kernel_time_ns += duration
            row = self._kernels.get(name) or self._kernels.setdefault(name, KernelRow(name))
            row.calls += 1
            row.kernel_time_ns += duration
            if (launch := launches.get(link)) is None:
                self._total.kernels_without_launch += 1
                continue
            row.host_time_ns += (launch.end - launch.start) // sharing[link]
            if operation := index.operation_of(launch):
                self._operations[operation].kernels += 1
                self._operations[operation].kernel_time_ns += duration

    def _add_copies(self, timeline: Timeline, launches: dict[Hashable, Call], index: "_RangeIndex") -> None:
        total = self._total
        for start, end, link, num_bytes, _ in timeline.copies:
            duration = end - start
            total.copies += 1
            total.copy_time_ns += duration
            total.copy_bytes = None if total.copy_bytes is None or num_bytes is None else total.copy_bytes + num_bytes
            if link in launches and (operation := index.operation_of(launches[link])):
                self._operations[operation].copies += 1
                self._operations[operation].copy_time_ns += duration

    def _add_sync(self, call: Call, operation: str | None) -> None:
        if operation is None:
            self._total.other_host_syncs += 1
            return
        self._total.host_syncs += 1
        self._operations[operation].host_syncs += 1
        name = _VERSION.sub("", call.name)
        row = self._syncs.setdefault(
            (operation, name), SyncRow(operation, name, operation in WAITING_OPERATIONS, call.start)
        )
        row.calls += 1
        row.host_time_ns += call.end - call.start
        row.first_start_ns = min(row.first_start_ns, call.start)


def _waits(timeline: Timeline) -> Iterator[Call]:
    """The calls that hold the host until the device has caught up. A call inside another is the same wait."""
    pageable = {copy.link for copy in timeline.copies if copy.to_pageable and copy.link is not None}
    waits = [call for call in timeline.calls if _blocks(call.name) or call.link in pageable] + timeline.reads
    waiting_until: dict[Hashable, int] = {}
    for call in sorted(waits, key=lambda call: (call.start, -call.end)):
        if call.start >= waiting_until.get(call.thread, call.start):
            waiting_until[call.thread] = call.end
            yield call


@lru_cache(maxsize=1024)
def _blocks(name: str) -> bool:
    return bool(_BLOCKING.fullmatch(_VERSION.sub("", name)))


class _RangeIndex:
    """Each thread's ranges, flattened to the moments at which its innermost one changes."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._moments: dict[Hashable, list[int]] = defaultdict(list)
        self._operations: dict[Hashable, list[str | None]] = defaultdict(list)
        stacks: dict[Hashable, list[Range]] = defaultdict(list)
        for entered in sorted(ranges, key=lambda entry: (entry.start, -entry.end)):
            self._leave(stacks[entered.thread], entered.start)
            stacks[entered.thread].append(entered)
            self._note(entered.thread, entered.start, entered.operation)
        for stack in stacks.values():
            self._leave(stack, max(entry.end for entry in stack))

    def operation_of(self, call: Call) -> str | None:
        index = bisect_right(self._moments[call.thread], call.start)
        return self._operations[call.thread][index - 1] if index else None

    def _leave(self, stack: list[Range], now: int) -> None:
        while stack and stack[-1].end <= now:
            left = stack.pop()
            # Ranges nest, but rounded timestamps can let an inner one outlast its parent.
            moment = max(left.end, self._moments[left.thread][-1])
            self._note(left.thread, moment, stack[-1].operation if stack else None)

    def _note(self, thread: Hashable, moment: int, operation: str | None) -> None:
        self._moments[thread].append(moment)
        self._operations[thread].append(operation)
