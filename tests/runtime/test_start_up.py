"""A cold start builds only the kernels that its pools have, and each once for all the processes that share a cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from fusedpool import PagePool, StatePool
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.bands import BAND_OPERATIONS
from fusedpool.pools.entries import STATE_OPERATIONS
from fusedpool.pools.kv import PAGE_OPERATIONS, WINDOW_OPERATIONS
from fusedpool.pools.selfcheck import check_backend
from fusedpool.runtime import backends, turns
from fusedpool.runtime.device import Device
from fusedpool.runtime.launcher import Launcher
from fusedpool.runtime.markers import MARKER_OPERATIONS
from fusedpool.tuning.settings import default_buckets
from tests.rig.fake_gpu import FakeGpu

SET_UPS = {
    "dense": {*PAGE_OPERATIONS},
    "disaggregated": {*PAGE_OPERATIONS, "sort_free"},
    "swa": {*WINDOW_OPERATIONS},
    "mamba": {*PAGE_OPERATIONS, *STATE_OPERATIONS},
    "mamba-swa": {*WINDOW_OPERATIONS, *STATE_OPERATIONS},
    "unified": {*BAND_OPERATIONS},
    "states": {*STATE_OPERATIONS},
    "markers": {*MARKER_OPERATIONS},
}


def host_backend(loaded, idle=None):
    """The host's kernels, of which the one named `idle` does nothing."""

    def load(device, operation, setting):
        loaded.add(operation)
        return (lambda *args: None) if operation == idle else backends.load_kernel(device, operation, setting)

    return lambda device, names: Launcher("cpu", device, {name: default_buckets("cpu", name) for name in names}, load)


@pytest.mark.parametrize("operations", SET_UPS.values(), ids=SET_UPS)
def test_the_check_of_a_set_up_loads_no_other_kernel_and_catches_each_of_its_own(operations):
    loaded = set()
    assert check_backend("cpu", host_backend(loaded), only=operations) is None
    assert loaded == operations
    for idle in sorted(operations):
        assert check_backend("cpu", host_backend(set(), idle), only=operations) == f"{idle} differs from the reference"


def test_a_kernel_that_writes_nothing_is_caught_in_the_memory_that_the_last_check_left(monkeypatch):
    made, open_device = [], Device.__init__

    def reusing(device, *args):
        open_device(device, *args)
        empty = device.empty
        device.empty = lambda *args, **options: next(supply) if again else keep(empty(*args, **options))

    def keep(tensor):
        made.append(tensor)
        return tensor

    monkeypatch.setattr(Device, "__init__", reusing)
    again, supply = False, iter(made)
    assert check_backend("cpu", host_backend(set()), only=WINDOW_OPERATIONS) is None
    again = True  # Each tensor is now the one that was made at the same point before.
    assert check_backend("cpu", host_backend(set(), "translate"), only=WINDOW_OPERATIONS).startswith("translate")


def test_operations_that_make_no_whole_pool_are_still_checked():
    loaded = set()
    assert check_backend("cpu", host_backend(loaded), only=["evict"]) is None and loaded == set(OPERATIONS)


def test_ranks_that_start_together_share_the_work_and_build_each_kernel_once(tmp_path):
    cache, builders, all_building = set(), {}, threading.Barrier(4, timeout=20)

    def rank(number):
        loaded = []

        def build(operation):
            if operation not in cache:
                is_first = not any(number in ranks for ranks in builders.values())
                builders.setdefault(operation, []).append(number)
                if is_first:
                    all_building.wait()
                cache.add(operation)
            loaded.append(operation)

        turns.build_in_turns(tmp_path, PAGE_OPERATIONS, build)
        return sorted(loaded)

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(rank, range(4))) == [sorted(PAGE_OPERATIONS)] * 4
    assert [len(ranks) for ranks in builders.values()] == [1] * len(PAGE_OPERATIONS)


def test_a_gpu_pool_leaves_till_last_what_another_process_holds_and_outlasts_a_stopped_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)
    gpu = FakeGpu(monkeypatch, "cuda", "meta")
    with FileLock(tmp_path / "fusedpool-alloc.lock"):
        gpu.build(PagePool, 4)
    order = list(dict.fromkeys(operation for operation, _ in gpu.compiled))
    assert (order[0], order[-1]) == ("extend", "alloc")


def test_a_cache_that_takes_no_locks_does_not_stop_a_pool(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    gpu = FakeGpu(monkeypatch, "cuda", "meta")
    gpu.build(StatePool, 4, 2, policy="lazy")
    assert {operation for operation, _ in gpu.compiled} == set(STATE_OPERATIONS)


def test_a_kernel_that_fails_to_build_is_raised_and_frees_its_lock(tmp_path):
    def build(operation):
        raise OSError("no compiler")

    with pytest.raises(OSError, match="no compiler") as _kept_alive:
        turns.build_in_turns(tmp_path, ["alloc"], build)
    FileLock(tmp_path / "fusedpool-alloc.lock").acquire(0)
