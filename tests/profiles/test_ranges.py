import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fusedpool import PagePool, Sessions, profile_ranges
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.profiles import ranges, sinks
from fusedpool.profiles.files import summarize_paths
from fusedpool.profiles.readers import kineto
from fusedpool.profiles.readers.text import read_json
from fusedpool.profiles.timeline import RANGE, label
from tests.profiles.calls import RANGES, make_every_call
from tests.rig.tools import ROOT, package, program

LABELS = [label(f"fusedpool.{operation}", size) for operation, size in RANGES]


@pytest.fixture
def heard(monkeypatch):
    """Each push as a label, and each pop as None."""
    events = []

    def sink(name, size):
        events.append(label(name, size))
        return lambda: events.append(None)

    monkeypatch.setattr(ranges, "open_sinks", lambda: (sink,))
    monkeypatch.setattr(ranges, "active", 0)
    return events


@pytest.fixture
def fresh_sinks(monkeypatch):
    monkeypatch.setattr(sinks, "_found", {})


@pytest.fixture(scope="module")
def listener_log(tmp_path_factory):
    """What the C library heard from a program that ran with FUSEDPOOL_PROFILE=1."""
    rocm = tmp_path_factory.mktemp("rocm")
    library, log = rocm / "lib" / "librocprofiler-sdk-roctx.so", rocm / "log"
    library.parent.mkdir()
    subprocess.run(
        [program("cc"), "-shared", "-fPIC", "-o", library, Path(__file__).with_name("listener.c")], check=True
    )
    settings = {"FUSEDPOOL_PROFILE": "1", "LISTENER_LOG": log, "NVTX_INJECTION64_PATH": library, "ROCM_PATH": rocm}
    subprocess.run([sys.executable, "-m", "tests.profiles.calls"], env=os.environ | settings, cwd=ROOT, check=True)
    return log.read_text().splitlines()


def test_the_program_of_calls_reaches_every_kernel():
    assert set(OPERATIONS) <= {operation for operation, _ in RANGES}


@pytest.mark.parametrize("library", ["roctx", "nvtx fusedpool"])
def test_the_variable_sends_every_operation_and_its_size_to_the_c_library(listener_log, library):
    if library != "roctx":
        package("nvtx")
    lines = [line.removeprefix(f"{library} ") for line in listener_log if line.startswith(library)]
    assert [line.removeprefix("push ") for line in lines if line != "pop"] == LABELS
    assert lines.count("pop") == len(LABELS)
    assert lines[-8:-4] == ["push fusedpool.audit", "push fusedpool.settle", "pop", "pop"]


def test_torchs_profiler_shows_every_operation_and_its_size(tmp_path):
    with torch.autograd.profiler.profile(use_kineto=True, record_shapes=True) as profiler, profile_ranges():
        make_every_call()
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
    found = sorted(kineto.read(path, read_json(path)), key=lambda event: event.start)
    assert [(event.name, event.size) for event in found if event.kind == RANGE] == RANGES


def test_with_no_gpu_a_read_of_a_tensor_inside_a_range_is_flagged(tmp_path):
    with torch.autograd.profiler.profile(use_kineto=True) as profiler, profile_ranges():
        ranges.within("free", None, torch.ones(1).item)
        torch.ones(1).item()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    summary = summarize_paths([tmp_path])
    assert [(row.operation, row.calls, row.expected) for row in summary.by_sync] == [("free", 1, False)]
    assert summary.other_host_syncs == 1


def test_switched_off_no_call_opens_a_range(heard):
    make_every_call()
    assert heard == []


def test_blocks_nest_cover_other_threads_and_end_on_an_error(heard):
    pool = PagePool(8)
    with pytest.raises(KeyError), profile_ranges():
        with profile_ranges():
            pool.fits(1)
        thread = threading.Thread(target=pool.fits, args=(2,))
        thread.start()
        thread.join()
        raise KeyError
    pool.fits(3)
    assert heard == ["fusedpool.fits size=1", None, "fusedpool.fits size=2", None]


@pytest.mark.parametrize("argument", [None, 1.5, -1, 1 << 70, np.array(1.0), object()], ids=lambda a: type(a).__name__)
def test_a_bad_argument_gives_the_same_outcome_and_its_range_closes(heard, argument):
    def outcome():
        try:
            return PagePool(8).alloc(argument)
        except (TypeError, ValueError) as error:
            return repr(error)

    plain = outcome()
    with profile_ranges():
        assert outcome() == plain
    assert heard == ["fusedpool.alloc", None]


def test_sizing_a_call_leaves_its_iterator_unread(heard):
    pool = PagePool(8, page_size=4)
    slots = pool.alloc(8)
    with profile_ranges():
        pool.free_segments(iter([slots]))
    assert heard == ["fusedpool.free_segments", None] and pool.available() == 32


def test_the_leak_check_is_a_range(heard):
    sessions = Sessions(torch.zeros(2, 8, dtype=torch.int32), PagePool(8))
    with profile_ranges():
        assert sessions.check_leaks()
    assert heard[0] == "fusedpool.check_leaks"


def test_threads_that_open_their_first_range_together_share_one_set_of_sinks(monkeypatch, fresh_sinks):
    barrier, found = threading.Barrier(2), []
    monkeypatch.setattr(sinks, "_nvtx", lambda: (barrier.wait(60), object()))
    threads = [threading.Thread(target=lambda: found.append(sinks.open_sinks())) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found[0] is found[1]


def test_without_the_nvtx_package_a_cuda_build_of_torch_carries_the_ranges(monkeypatch, fresh_sinks):
    pool, events = PagePool(8), []
    monkeypatch.setitem(sys.modules, "nvtx", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", events.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: events.append(None))
    with profile_ranges():
        pool.alloc(5)
    assert events == ["fusedpool.alloc size=5", None]


def test_without_the_nvtx_package_a_cpu_build_of_torch_still_runs(monkeypatch, fresh_sinks):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    with profile_ranges():
        assert len(PagePool(8).alloc(5)) == 5


def test_a_rocm_build_warns_once_if_roctx_is_missing(monkeypatch, fresh_sinks):
    pool = PagePool(8)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(sinks, "ROCTX_LIBRARY", "libabsent-roctx.so")
    with pytest.warns(UserWarning, match="install ROCm's rocprofiler-sdk") as warnings, profile_ranges():
        pool.alloc(5)
        pool.tick()
    assert len(warnings) == 1
