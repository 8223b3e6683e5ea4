"""The measurements in `benchmarks/` still run. A comparison fails unless both of its sides do the same work."""

import json

import pytest
import torch
from typer.testing import CliRunner

from benchmarks import host_lists, markers, sessions
from benchmarks.__main__ import app
from fusedpool.bench.harness import Harness
from fusedpool.bench.operations.compare import compare
from fusedpool.bench.operations.rig import open_rig
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.profiles.timing import Effort


def run(words):
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def measure(case, *, stock=False):
    with open_rig(torch.device("cpu"), "auto", Effort(seconds=0, turns=1), stock=stock) as rig:
        return compare(case, rig, Harness(repeats=1))


def test_every_kernel_has_a_floor():
    rows = json.loads(run("floors --quick --json"))["rows"]
    assert {row["operation"] for row in rows} == set(OPERATIONS)


def test_the_gpu_path_says_that_it_is_stubbed():
    out = run("gpu_path --quick")
    assert "launch and copy stubbed out" in out and "release_states" in out


def test_a_marker_function_is_one_launch_where_a_loop_has_one_for_each_buffer():
    fill, _ = json.loads(run("markers --quick --json"))["rows"]
    assert (fill["against"], fill["baseline"]["launches"], fill["ours"]["launches"]) == ("loop", markers.NUM_BUFFERS, 1)


@pytest.mark.parametrize("case", host_lists.CASES[2::3], ids=lambda case: case.work)
def test_host_lists_hand_out_the_same_slots_with_no_launch(case):
    row = measure(case)
    assert (row.baseline.launches, row.baseline.host_syncs) == (0, 0)


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.sglang)])
def test_sessions_close_in_one_launch_for_each_pool(stock):
    if stock:
        pytest.importorskip("sglang", reason="SGLang is not installed")
    row = measure(sessions.CASES[1], stock=stock)
    assert (row.ours.launches, row.ours.host_syncs) == (2, 0)
