"""Several ranks in one file, and one run in several files."""

import gzip
import json
import shutil
from dataclasses import astuple, replace
from itertools import combinations

import pytest

from fusedpool.profiles.files import summarize_paths
from tests.profiles.samples import WRITERS, merge, write_rocprofv3, write_torch


def figures(*paths):
    """A float holds these timestamps to 2 ns, so a merge may move a start."""
    summary = summarize_paths(paths)
    syncs = [replace(row, first_start_ns=0) for row in summary.by_sync]
    return astuple(replace(summary, files=[], warnings=[], by_sync=syncs))


@pytest.fixture
def ranks(tmp_path):
    return sorted(write_torch(tmp_path).iterdir())


def test_a_merged_trace_gives_each_kernel_to_its_own_rank(ranks):
    assert figures(merge(ranks)) == figures(*ranks)


def test_ranks_on_two_machines_may_have_the_same_process_and_thread_ids(ranks):
    ranks[1].write_text(ranks[1].read_text().replace('"pid": 2, "tid": 21', '"pid": 1, "tid": 11'))
    assert figures(merge(ranks)) == figures(*ranks)


@pytest.mark.parametrize("name", ["a.json.gz", "z.json.gz"])
def test_a_merged_trace_beside_some_or_all_of_its_ranks_counts_once(ranks, tmp_path, name):
    merged = merge(ranks).rename(tmp_path / name)
    assert figures(tmp_path) == figures(merged, ranks[1]) == figures(*ranks)
    (warning,) = summarize_paths([tmp_path]).warnings
    assert name in warning and "counted once" in warning


@pytest.mark.parametrize("name", ["a.json.gz", "z.json.gz"])
def test_a_rank_that_was_merged_from_two_stages_counts_once(ranks, tmp_path, name):
    merged = merge(ranks, "[TP00] {pid}").rename(tmp_path / name)
    for summary in (summarize_paths([tmp_path]), summarize_paths([merged, ranks[0]])):
        assert (summary.kernels, summary.ranges, summary.other_ranges, summary.api_calls) == (5, 5, 1, 11)


def test_ranks_that_were_merged_with_no_labels_are_not_guessed_at(ranks):
    summary = summarize_paths([merge(ranks, "{pid}")])
    assert {row.name: row.kernel_time_ns for row in summary.by_operation if row.kernels} == {"evict": 101}
    assert summary.kernels == 5 and "same correlation ids" in summary.warnings[0]


@pytest.mark.parametrize("formats", [*combinations([name for name in WRITERS if name.startswith("rocprofv3")], 2)])
def test_a_run_in_two_of_rocprofv3s_formats_counts_once_from_the_fuller(tmp_path, formats):
    *_, fuller = [WRITERS[name](tmp_path) for name in formats]
    summary = summarize_paths([tmp_path])
    assert (summary.kernels, summary.kernels_without_launch, summary.ranges, summary.api_calls) == (5, 1, 5, 11)
    assert figures(tmp_path) == figures(fuller)


def test_an_unzipped_copy_counts_once(ranks, tmp_path):
    (tmp_path / "rank.json.gz").write_bytes(gzip.compress(ranks[0].read_bytes()))
    assert figures(tmp_path) == figures(*ranks)


def test_a_second_download_of_a_csv_counts_once(tmp_path):
    before = figures(write_rocprofv3(tmp_path))
    shutil.copy(tmp_path / "host" / "1_kernel_trace.csv", tmp_path / "host" / "1_kernel_trace (1).csv")
    assert figures(tmp_path) == before


def test_ranks_in_step_are_not_repeats(tmp_path):
    same = [{"ph": "X", "cat": "kernel", "ts": start, "dur": 1} for start in range(20)]
    for rank in (1, 2):
        (tmp_path / f"{rank}.json").write_text(json.dumps([*same, same[0] | {"ts": 50, "dur": rank}]))
    summary = summarize_paths([tmp_path])
    assert (summary.kernels, summary.warnings) == (42, [])
