"""Which settings a pool gets, on the host and on described GPUs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fusedpool import BackendError, PagePool, StatePool
from fusedpool.pools.kv import PAGE_OPERATIONS
from fusedpool.runtime import backends, identity
from fusedpool.tuning import lookup
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting
from tests.rig import tools
from tests.rig.tables import A100, H100, LONG, MI300X, SHORT, described_gpu, watch_launches

pytestmark = pytest.mark.usefixtures("host_widths")


@pytest.fixture
def make_gpu(monkeypatch):
    tools.package("triton")
    return lambda properties: described_gpu(monkeypatch, properties)


def test_each_operation_comes_from_the_users_table_then_the_shipped_one_then_the_default(tables, monkeypatch):
    user = tables.write({"free": SHORT})
    shipped = tables.write({"free": LONG, "free_segments": LONG}, folder=tables.shipped)
    launched = watch_launches(monkeypatch)
    pool = PagePool(8, 1)
    slots = pool.alloc(2)
    pool.free(slots[:1])
    pool.free_segments([slots[1:]])
    assert launched == [("alloc", Setting("cpu")), ("free", SHORT), ("free_segments", LONG)]
    assert pool.stats().tuning == f"{shipped}, {user}"


def test_a_table_from_another_release_is_checked_only_for_the_pools_own_kernels(tables, monkeypatch):
    tables.write({"free": SHORT, "evict": SHORT, "donate": SHORT}, folder=tables.shipped)
    monkeypatch.setattr(identity, "_source_hash", lambda: "newer")
    launched = watch_launches(monkeypatch)
    assert "shipped" in PagePool(4).stats().tuning
    assert {operation for operation, setting in launched if setting.variant == "cpu"} == set(PAGE_OPERATIONS)


def test_a_table_with_none_of_a_pools_operations_is_not_named(tables):
    tables.write({"evict": SHORT})
    assert StatePool(4, 1, policy="lazy").stats().tuning == "default"


def test_the_folder_is_the_variable_then_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", "~/mine")
    assert lookup.user_folder() == tmp_path / "mine"
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert lookup.user_folder() == tmp_path / "xdg" / "fusedpool" / "tuned"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert lookup.user_folder().is_relative_to(tmp_path)


@pytest.mark.parametrize("source", ["csrc/free.h", "triton/free.py", "csrc/cpu/take.h", "ops.py"])
def test_the_hash_follows_each_kind_of_kernel_source(monkeypatch, tmp_path, source):
    monkeypatch.setattr(identity, "_KERNELS", tmp_path)
    (tmp_path / source).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / source).write_text("one")
    before = identity._source_hash.__wrapped__()
    (tmp_path / source).write_text("two")
    assert identity._source_hash.__wrapped__() != before


@pytest.mark.parametrize(
    ("properties", "cpp", "other", "name"),
    [
        (H100, "cuda", "hip", "nvidia-h100-80gb-hbm3-sm_90-132.json"),
        (MI300X, "hip", "cuda", "amd-instinct-mi300x-gfx942-304.json"),
    ],
)
def test_a_described_gpu_gets_its_own_variant_warp_width_and_table(
    make_gpu, tables, monkeypatch, properties, cpp, other, name
):
    gpu = make_gpu(properties)
    assert PagePool(4, device=gpu.open()).stats().backend == "triton"
    with pytest.raises(BackendError, match="needs an"):
        PagePool(4, device=gpu.open(), backend=other)

    small, large, named = Setting(cpp, 64, 64), Setting("triton", 512, spread=True), Setting(cpp, 128, 128)
    entry = {"auto": (Bucket(100, small), Bucket(ANY_WORK, large)), cpp: (Bucket(ANY_WORK, named),)}
    path = tables.write({"alloc": entry}, gpu.open())
    launched = watch_launches(monkeypatch)
    pool = PagePool(4096, 1, device=gpu.open())
    pool.alloc(100), pool.alloc(101), pool.alloc(2048)
    assert [setting for _, setting in launched] == [small, large, large, large]
    assert gpu.logged("launch")[-1][:2] == ("alloc", 4)
    assert ("alloc", ("-std=c++17", "-DFP_THREADS=64", f"-DFP_WARP={properties.warp_size}")) in gpu.compiled
    assert (pool.stats().backend, pool.stats().tuning, path.name) == (f"triton+{cpp}", str(path), name)

    launched.clear()
    for backend in (cpp, "triton"):
        PagePool(4, 1, device=gpu.open(), backend=backend).alloc(1)
    assert [setting for _, setting in launched] == [named, Setting("triton")]


def test_auto_keeps_to_the_variants_that_can_run(make_gpu, tables, monkeypatch):
    gpu, narrow = make_gpu(H100), Setting("triton", 64, 64)
    entry = {"auto": (Bucket(ANY_WORK, Setting("cuda")),), "triton": (Bucket(ANY_WORK, narrow),)}
    tables.write({"alloc": entry}, gpu.open())
    monkeypatch.setattr(backends, "why_unusable", lambda name, place: "no CuPy" if name == "cuda" else None)
    launched = watch_launches(monkeypatch)
    PagePool(4, device=gpu.open()).alloc(1)
    assert launched == [("alloc", narrow)]


def test_pools_on_two_different_gpus_in_one_process_each_get_their_own_table(make_gpu, tables, monkeypatch):
    gpu, settings, pools = make_gpu(H100), [Setting("triton", 64, 64), Setting("triton", 1024, 1024)], []
    launched = watch_launches(monkeypatch)
    for gpu.properties, setting in zip((H100, A100), settings, strict=True):
        tables.write({"alloc": setting}, gpu.open())
    for gpu.properties in (H100, A100):
        pools.append(PagePool(4, device=gpu.open()))
    for pool in pools:
        pool.alloc(1)
    assert [setting for _, setting in launched] == settings
    assert "h100" in pools[0].stats().tuning and "a100" in pools[1].stats().tuning


def test_another_toolkit_or_triton_makes_a_gpus_table_stale(make_gpu, tables, monkeypatch):
    gpu = make_gpu(MI300X)
    tables.write({"alloc": Setting("triton", 64, 64)}, gpu.open())
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.1.0")
        assert "rocm 7.1.0" in lookup.find_tables(identity.key_of(gpu.open()))[0].status
    monkeypatch.setattr(identity, "version_of", lambda module: "9.9")
    assert "triton 9.9" in lookup.find_tables(identity.key_of(gpu.open()))[0].status


@pytest.mark.parametrize(("name", "table"), [("NVIDIA H200", "h200"), (H100.name, "h100-80gb-hbm3")])
def test_a_shipped_table_serves_with_no_warning_whatever_its_compiler(make_gpu, monkeypatch, recwarn, name, table):
    monkeypatch.setattr(lookup, "SHIPPED", Path(lookup.__file__).parent / "shipped")
    monkeypatch.setattr(backends, "_first_failure", lambda *args: None)  # This GPU runs nothing.
    gpu = make_gpu(SimpleNamespace(**vars(H100) | {"name": name}))
    assert PagePool(4, device=gpu.open()).stats().tuning.endswith(f"shipped/nvidia-{table}-sm_90-132.json")
    assert not [warning for warning in recwarn if "tuned table" in str(warning.message)]
