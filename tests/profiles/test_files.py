import gzip
import json
import os
import random
import re
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest

from fusedpool.profiles.files import summarize_paths
from fusedpool.profiles.timeline import ProfileError
from tests.profiles.samples import (
    WRITERS,
    write_nsys,
    write_rocpd,
    write_rocpd_csv,
    write_rocprof_json,
    write_rocprofv3,
    write_torch,
)

KERNELS = "Kernel_Name,Start_Timestamp,End_Timestamp\nfusedpool_free,100,130\nfusedpool_evict,200,212\n"
EVENT = '{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": 2}]}'


def change(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)
    return path


@pytest.mark.parametrize(
    "content",
    [
        KERNELS.lower().encode(),
        gzip.compress(KERNELS.encode(), mtime=0),
        KERNELS.replace("\n", "\r\n").encode("utf-8-sig"),
        KERNELS.replace(",", "\t").encode("utf-16"),
        KERNELS.replace(",", ";").replace("_T", " T").encode(),
        f"My run,,\n\n{KERNELS},,\n\n".encode(),
        f"[run 3]\n{KERNELS}".encode(),
        KERNELS.replace("\n", ",\n").replace("100", " 100.0 ").encode(),
        KERNELS.replace("130\n", "130\nKernel_Name,Start_Timestamp,End_Timestamp\n").encode(),
        b"End_Timestamp,VGPR_Count,Start_Timestamp,Kernel_Name\n130,8,100,fusedpool_free.kd\n212,8,200,fusedpool_evict",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "k.csv").write_bytes(content)
    rows = summarize_paths([tmp_path / "k.csv"]).by_kernel
    assert [(row.name, row.kernel_time_ns) for row in rows] == [("fusedpool_free", 30), ("fusedpool_evict", 12)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "is not an nsys SQLite export"),
        (KERNELS.replace("100", "8.81933E+15"), "line 2: Start_Timestamp is '8.81933E+15'"),
        (KERNELS[:-2], "line 3: End_Timestamp 21 is before"),
        (KERNELS[:-5], "line 3: the row has 2 cells"),
        (KERNELS.replace("free,", "free<1,2>,"), "line 2: the row has 4 cells"),
        (KERNELS.replace("End_", "Stop_"), "has no column End_Timestamp"),
        ("Kernel_Name,Counter_Name,Start_Timestamp,End_Timestamp\nk,SQ_WAVES,1,2\n", "holds counters"),
        (EVENT[:-9], "is not whole JSON"),
        ("[" * 100_000, "is not whole JSON"),
        ('{"events": []}', "not a torch trace"),
        (EVENT.replace('"cat": "kernel", ', ""), "a Chrome trace, but not torch.profiler's"),
        ('{"rocprofiler-sdk-tool": [{"metadata": {}}]}', "holds no trace"),
        ('{"rocprofiler-sdk-tool": [{"buffer_records": {}}]}', "has no entry 'strings'"),
        (EVENT.replace("2}", "NaN}"), "event 1: dur is nan"),
        (EVENT.replace("2}", "1e999999}"), "event 1: dur is 1E+999999"),
        (EVENT.replace("2}", "-2}"), "event 1: dur is -2"),
        ("SQLite format 3\0 and no more", "damaged SQLite file"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(ProfileError, match=f"bad.*{re.escape(cause)}"):
        summarize_paths([tmp_path / "bad"])


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DROP TABLE StringIds", "not an Nsight Systems export"),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN demangledName", "has no column demangledName"),
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET [end] = 'soon'", "to 'soon'"),
    ],
)
def test_a_bad_export_is_named_with_its_cause(tmp_path, statement, cause):
    with pytest.raises(ProfileError, match=cause):
        summarize_paths([change(write_nsys(tmp_path), statement)])


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DROP VIEW kernels", "no view named kernels"),
        ("ALTER TABLE rocpd_region DROP COLUMN stack_id", "regions has no column stack_id"),
        ("UPDATE rocpd_kernel_dispatch SET [end] = 0", "a row of kernels runs from"),
    ],
)
def test_a_bad_rocpd_database_is_named_with_its_cause(tmp_path, statement, cause):
    with pytest.raises(ProfileError, match=cause):
        summarize_paths([change(write_rocpd(tmp_path), statement)])


@pytest.mark.parametrize(
    ("sound", "damaged", "cause"),
    [
        ('"end_timestamp": 88', '"end_timestamp": 8', r"end_timestamp \d+ is before start_timestamp"),
        ('"thread_id": 11', '"thread_id": "11"', "thread_id is '11', not a whole number"),
        ('"thread_id": 11', '"thread_id": "main"', "thread_id is 'main', not a whole number"),
        ('"kernel_id": 0, "kernel_name"', '"kernel_id": 9, "kernel_name"', "has no entry 0"),
    ],
)
def test_bad_rocprofv3_json_is_named_with_its_cause(tmp_path, sound, damaged, cause):
    path = write_rocprof_json(tmp_path)
    path.write_text(path.read_text().replace(sound, damaged))
    with pytest.raises(ProfileError, match=cause):
        summarize_paths([path])


def test_a_rocpd_region_may_have_its_text_as_its_name(tmp_path):
    before = summarize_paths([write_rocpd(tmp_path)])
    statement = "UPDATE rocpd_region SET name = coalesce(json_extract(extdata, '$.message'), name), extdata = NULL"
    assert summarize_paths([change(tmp_path / "1_results.db", statement)]) == before and before.ranges == 5


def test_converted_ranges_that_have_lost_their_names_are_reported(tmp_path):
    regions = write_rocpd_csv(tmp_path) / "out_regions_trace.csv"
    regions.write_text(re.sub(r'fusedpool[^"]*', "roctxThreadRangeA", regions.read_text()))
    (warning,) = summarize_paths([tmp_path]).warnings
    assert "summarize the .db" in warning
    write_rocpd(tmp_path)
    both = summarize_paths([tmp_path])
    assert (both.ranges, both.other_ranges, len(both.warnings)) == (5, 1, 1) and "repeats" in both.warnings[0]


def test_an_export_that_has_whole_graphs_in_place_of_their_kernels_says_so(tmp_path):
    statement = "CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT 1 AS start, 2 AS [end]"
    (warning,) = summarize_paths([change(write_nsys(tmp_path), statement)]).warnings
    assert "--cuda-graph-trace=node" in warning


def test_a_ranges_size_follows_any_kind_of_space(tmp_path):
    header = "Domain,Function,Thread_Id,Start_Timestamp,End_Timestamp"
    (tmp_path / "m.csv").write_bytes(f"{header}\nMARKER_CORE_API,fusedpool.free\xa0size=7,1,2,3".encode())
    assert [(row.name, row.mean_size) for row in summarize_paths([tmp_path]).by_operation] == [("free", 7)]


def test_a_torch_trace_reads_the_same_with_a_point_in_its_whole_numbers(tmp_path):
    trace = write_torch(tmp_path) / "torch-1.json"
    plain = summarize_paths([trace])
    trace.write_text(re.sub(r'("(?:correlation|bytes)": \d+)', r"\1.0", trace.read_text()))
    assert summarize_paths([trace]) == plain and (plain.kernels_without_launch, plain.copy_bytes) == (1, 72)


def test_an_export_may_lack_a_table(tmp_path):
    summary = summarize_paths([change(write_nsys(tmp_path), "DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL")])
    assert (summary.kernels, summary.ranges) == (0, 5)


def test_nsys_and_torch_tell_a_copy_to_pageable_memory(tmp_path):
    export = change(write_nsys(tmp_path), "UPDATE CUPTI_ACTIVITY_KIND_MEMCPY SET copyKind = 2, dstKind = 0")
    trace = write_torch(tmp_path) / "torch-1.json"
    trace.write_text(trace.read_text().replace("HtoD (Pinned -> Device)", "DtoH (Device -> Pageable)"))
    for path in (export, trace):
        assert ("evict", "cudaMemcpyAsync") in [(row.operation, row.call) for row in summarize_paths([path]).by_sync]


def test_an_export_is_opened_read_only_whatever_its_name(tmp_path, monkeypatch):
    path, connect, refusals = write_nsys(tmp_path, "it's 100%41 ?mode=rwc#.sqlite"), sqlite3.connect, []

    def connect_and_write(*args, **kwargs):
        database = connect(*args, **kwargs)
        with pytest.raises(sqlite3.OperationalError) as refusal:
            database.execute("DELETE FROM StringIds")
        refusals.append(refusal)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_and_write)
    assert summarize_paths([path]).kernels == 5
    assert refusals[0].match("readonly") and list(tmp_path.iterdir()) == [path]


def test_a_gzipped_trace_is_read_and_a_cut_one_refused(tmp_path):
    path, packed = tmp_path / "rank0.trace.json.gz", gzip.compress(EVENT.encode())
    path.write_bytes(packed)
    assert summarize_paths([tmp_path]).kernel_time_ns == 2000
    path.write_bytes(packed[:-12])
    with pytest.raises(ProfileError, match="damaged or cut short"):
        summarize_paths([tmp_path])


def test_a_file_named_twice_counts_once(tmp_path):
    kernels = write_rocprofv3(tmp_path) / "host" / ".." / "host" / "1_kernel_trace.csv"
    assert summarize_paths([tmp_path, kernels, kernels]).kernels == 5


def test_a_named_file_that_is_no_profile_is_refused_though_its_folder_is_named_too(tmp_path):
    agents = write_rocprofv3(tmp_path) / "host" / "1_agent_info.csv"
    with pytest.raises(ProfileError, match=r"1_agent_info\.csv is not"):
        summarize_paths([agents, tmp_path])


def test_two_tools_files_are_not_added_together(tmp_path):
    write_nsys(write_torch(tmp_path))
    with pytest.raises(ProfileError, match=r"from nsys and .* from torch"):
        summarize_paths([tmp_path])


def test_what_is_no_profile_says_what_to_do(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "r.nsys-rep").write_text("NVIDIA")
    (tmp_path / "loop").symlink_to("loop")
    causes = {"pipe": "save the", "r.nsys-rep": "nsys export", "gone": "No such file", ".": "holds no", "loop": "links"}
    (tmp_path / "r.pftrace").touch()
    causes["r.pftrace"] = "--output-format rocpd"
    for name, cause in causes.items():
        with pytest.raises(ProfileError, match=cause):
            summarize_paths([tmp_path / name])


@pytest.mark.parametrize("tool", WRITERS)
def test_a_damaged_profile_gives_a_summary_or_a_profile_error_and_nothing_else(tmp_path, tool):
    WRITERS[tool](tmp_path)
    files, chance, refused = sorted(file for file in tmp_path.rglob("*") if file.is_file()), random.Random(5), 0
    values = [b"null", b"[]", b"{}", b'"x"', b"true", b"-1", b"1e400", b"9" * 5000, b"", b'"', b"\0", b"\xff", b"\n"]
    trials = int(os.environ.get("FUZZ_TRIALS", 150))
    for _ in range(trials):
        file = chance.choice(files)
        sound = file.read_bytes()
        damaged = bytearray(sound)
        for _ in range(chance.randint(1, 3)):
            place, words = chance.randrange(len(damaged) + 1), re.finditer(rb'"[^"]*"|[\d.]+', bytes(damaged))
            if (roll := chance.random()) < 0.1:
                del damaged[place:]
            elif roll < 0.4 or file.suffix in (".sqlite", ".db"):
                damaged[place : place + 1] = chance.randbytes(1)
            else:
                damaged[slice(*chance.choice([word.span() for word in words] or [(0, 0)]))] = chance.choice(values)
        file.write_bytes(damaged)
        try:
            summary = summarize_paths([tmp_path])
            assert json.dumps(asdict(summary), allow_nan=False)
            assert summary.kernel_time_ns == sum(row.kernel_time_ns for row in summary.by_kernel) >= 0
        except ProfileError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        file.write_bytes(sound)
    assert 0 < refused < trials
