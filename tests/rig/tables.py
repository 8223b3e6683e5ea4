"""Scratch folders for tuned tables, described GPUs, and a clock and kernels that a test can rig."""

from types import SimpleNamespace

import pytest
import torch

from fusedpool.autotune import contest, search
from fusedpool.autotune.contest import Contest
from fusedpool.profiles.timing import Timing
from fusedpool.runtime import backends, identity
from fusedpool.runtime.device import open_device
from fusedpool.tuning import files, lookup
from fusedpool.tuning.files import TunedTable, format_table
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting
from tests.rig.fake_gpu import FakeGpu

# As torch.cuda.get_device_properties names them.
H100 = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, warp_size=32)
A100 = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", major=8, minor=0, multi_processor_count=108, warp_size=32)
MI300X = SimpleNamespace(
    name="AMD Instinct MI300X",
    major=9,
    minor=4,
    gcnArchName="gfx942:sramecc+:xnack-",
    multi_processor_count=304,
    warp_size=64,
)


class Tables:
    def __init__(self, user, shipped):
        self.user, self.shipped = user, shipped

    def path(self, device=None, folder=None):
        return (folder or self.user) / identity.key_of(device or open_device("cpu")).file_name

    def write(self, operations, device=None, folder=None):
        """`operations` maps each to its buckets by back end, or to one setting for every size."""
        operations = {
            name: entry if isinstance(entry, dict) else {entry.variant: (Bucket(ANY_WORK, entry),)}
            for name, entry in operations.items()
        }
        path = self.path(device, folder)
        path.write_bytes(format_table(TunedTable(identity.key_of(device or open_device("cpu")), operations)))
        return path


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    tables = Tables(tmp_path / "user", tmp_path / "shipped")
    tables.user.mkdir()
    tables.shipped.mkdir()
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", str(tables.user))
    monkeypatch.setattr(lookup, "SHIPPED", tables.shipped)
    monkeypatch.setattr(backends, "_verdicts", {})
    return tables


DEFAULT, SHORT, LONG = (Setting("cpu", block) for block in (256, 64, 1024))


@pytest.fixture
def host_widths(monkeypatch):
    """Gives the host a choice of block widths, which change nothing, so that the tuner can be tried with no GPU."""
    real = search.candidates
    monkeypatch.setitem(files._FIELDS, "cpu", {"block": files._WIDTHS})
    monkeypatch.setattr(
        search, "candidates", lambda name, op, amd: [DEFAULT, SHORT, LONG] if name == "cpu" else real(name, op, amd=amd)
    )


def described_gpu(monkeypatch, properties, memory="meta"):
    """A stand-in with both Triton and CuPy. Its `properties` may be changed, to stand for another GPU."""
    amd = properties is MI300X
    why_unusable = backends.why_unusable
    gpu = FakeGpu(monkeypatch, "hip" if amd else "cuda", memory)
    gpu.properties = properties
    monkeypatch.setattr("fusedpool.runtime.triton_compiler._load_on", gpu._load_triton)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu.properties)
    monkeypatch.setattr(torch.version, "hip", "7.0.0" if amd else None)
    monkeypatch.setattr(
        backends,
        "why_unusable",
        lambda name, place: None if name in ("triton", gpu.variant) else why_unusable(name, place),
    )
    return gpu


def rig_clock(monkeypatch, cost, noise=0.0):
    """Score each setting as `cost(setting, size)` microseconds, on the host or as (host, device)."""

    def time(self, settings, effort):
        costs = {setting: cost(setting, self._size) for setting in settings}
        return {s: Timing(*(us if isinstance(us, tuple) else (us, 0.0)), noise) for s, us in costs.items()}

    monkeypatch.setattr(Contest, "time", time)


def plant(monkeypatch, operation, setting, replace):
    """Wherever `operation` is loaded with `setting`, give `replace(its real kernel)`."""
    real = backends.load_kernel

    def load(device, name, wanted):
        kernel = real(device, name, wanted)
        return replace(kernel) if (name, wanted) == (operation, setting) else kernel

    for module in (backends, contest):
        monkeypatch.setattr(module, "load_kernel", load)


def watch_launches(monkeypatch):
    """A list that gets (operation, setting) at each launch of a pool built from now on."""
    real, launched = backends.load_kernel, []

    def load(device, operation, setting):
        kernel = real(device, operation, setting)
        return lambda *args: (launched.append((operation, setting)), kernel(*args))[1]

    monkeypatch.setattr(backends, "load_kernel", load)
    return launched
