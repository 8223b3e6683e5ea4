import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import astuple

import pytest

from fusedpool.profiles.files import summarize_paths
from fusedpool.profiles.summary import Tally
from fusedpool.profiles.timeline import CALL, COPY, KERNEL, RANGE, Event
from tests.profiles.samples import ORIGIN, WRITERS, shared_sample


@pytest.fixture(params=WRITERS)
def summary(request, tmp_path):
    summary = summarize_paths([WRITERS[request.param](tmp_path)])
    assert (summary.tool, summary.warnings) == (request.param.split()[0], [])
    return summary


FREE = Event(RANGE, "free", 0, 9, thread=1)


def add_up(*events):
    tally = Tally()
    tally.add(list(events))
    return tally.summary("", [])


def test_totals_count_every_process(summary):
    assert (summary.kernels, summary.kernel_time_ns, summary.kernels_without_launch) == (5, 2581, 1)
    assert (summary.copies, summary.copy_time_ns) == (2, 123)
    assert summary.copy_bytes == (None if summary.files[0].endswith(".csv") else 72)
    assert (summary.ranges, summary.other_ranges, summary.api_calls, summary.api_time_ns) == (5, 1, 11, 2012)


def test_work_belongs_to_the_innermost_range_of_the_thread_that_launched_it(summary):
    assert [astuple(row) for row in summary.by_operation] == [
        ("audit", 1, None, 4000, 0, 0, 1, 100, 1),
        ("evict", 2, 192, 1500, 2, 404, 1, 23, 0),
        ("settle", 1, None, 1000, 0, 0, 0, 0, 1),
        ("free", 1, 7, 900, 1, 77, 0, 0, 1),
    ]


def test_a_kernels_host_time_is_that_of_its_own_processs_launches(summary):
    assert [astuple(row) for row in summary.by_kernel] == [
        ("gemm<float, 8>(int, int)", 2, 70, 2100),
        ("fusedpool_evict", 2, 90, 404),
        ("fusedpool_free", 1, 11, 77),
    ]


def test_every_sync_inside_a_range_is_flagged_and_the_unexpected_come_first(summary):
    api = "hip" if summary.tool == "rocprofv3" else "cuda"
    assert [astuple(row) for row in summary.by_sync] == [
        ("free", f"{api}StreamSynchronize", False, ORIGIN + 1300, 1, 501),
        ("settle", f"{api}EventSynchronize", True, ORIGIN + 5100, 1, 800),
        ("audit", f"{api}Memcpy", True, ORIGIN + 7000, 1, 300),
    ]
    assert (summary.host_syncs, summary.other_host_syncs) == (3, 2)


def test_only_calls_that_hold_the_host_are_syncs():
    waits = "cuCtxSynchronize cuMemcpyDtoH_v2 cudaStreamSynchronize_ptsz_v7000 hipMemcpyWithStream hipFree cudaFreeHost"
    others = "cuMemcpyHtoDAsync_v2 cudaFreeAsync cudaEventQuery hipStreamWaitEvent cuLaunchKernelEx hipEventRecord"
    for name in f"{waits} {others}".split():
        summary = add_up(FREE, Event(CALL, name, 1, 2, thread=1))
        assert summary.host_syncs == (name in waits.split()), name


def test_an_async_copy_to_pageable_memory_is_a_sync():
    calls = [Event(CALL, "cudaMemcpyAsync", 1, 2, 1, "pinned"), Event(CALL, "cudaMemcpyAsync", 3, 7, 1, "pageable")]
    copies = [Event(COPY, "", 8, 9, link="pinned"), Event(COPY, "", 4, 5, link="pageable", to_pageable=True)]
    (row,) = add_up(FREE, *calls, *copies).by_sync
    assert (row.calls, row.host_time_ns) == (1, 4)


def test_the_drivers_half_of_a_wait_is_not_a_second_sync():
    summary = add_up(FREE, Event(CALL, "cuStreamSynchronize", 2, 6, 1), Event(CALL, "cudaStreamSynchronize", 1, 7, 1))
    assert [row.call for row in summary.by_sync] == ["cudaStreamSynchronize"]


def test_a_graphs_kernels_share_its_launch_time():
    kernels = [Event(KERNEL, name, start, start + 1, link=5) for start, name in enumerate("aab", 91)]
    summary = add_up(Event(CALL, "cudaGraphLaunch", 0, 90, 1, 5), *kernels)
    assert [(row.name, row.host_time_ns) for row in summary.by_kernel] == [("a", 60), ("b", 30)]


def test_the_nsight_sample():
    path = shared_sample("nsys_h100_2gpu.sqlite")
    summary = summarize_paths([path])
    assert (summary.kernels, summary.kernel_time_ns) == (3442, 44_829_522)
    assert (summary.kernels - summary.kernels_without_launch, summary.copies) == (1632, 904)
    assert (summary.ranges, summary.other_ranges, summary.other_host_syncs) == (0, 16782, 8)
    launch_times = """
        SELECT value, SUM(r.end - r.start) FROM CUPTI_ACTIVITY_KIND_KERNEL k JOIN StringIds ON id = demangledName
        JOIN CUPTI_ACTIVITY_KIND_RUNTIME r ON r.correlationId = k.correlationId AND globalPid >> 24 = globalTid >> 24
        GROUP BY value"""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        expected = Counter(dict(database.execute(launch_times)))
    assert Counter({row.name: row.host_time_ns for row in summary.by_kernel}) == expected


def test_the_rocprofv3_samples():
    kinds = "kernel", "memory_copy", "hip_runtime", "marker_api"
    summary = summarize_paths([shared_sample(f"rocprofv3_{kind}_trace.csv") for kind in kinds])
    assert (summary.kernels, summary.kernel_time_ns) == (7, 795_453)
    assert [row.calls for row in summary.by_kernel] == [4, 2, 1]
    assert (summary.copies, summary.copy_time_ns) == (2, 1_145_680)
    assert (summary.api_calls, summary.api_time_ns, summary.other_host_syncs) == (8, 972_177_644, 4)
    assert (summary.ranges, summary.other_ranges) == (0, 3)
