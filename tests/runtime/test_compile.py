"""Every kernel compiles for the GPUs that we name, with no GPU here."""

import re
import subprocess
import sys

import pytest

from fusedpool.autotune.resources import Target, compile_all
from fusedpool.autotune.space import builds
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.runtime.cupy_compiler import options_for, source_of
from fusedpool.tuning.settings import Setting
from tests.rig import tools

NVIDIA = ["sm_80", "sm_90", "sm_100", "sm_120"]
AMD = ["gfx90a", "gfx942", "gfx950"]
RIG = tools.ROOT / "tests" / "rig"


def run(command, **options):
    done = subprocess.run(command, capture_output=True, cwd=tools.ROOT, **options)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout


def compiled(target, jobs):
    kernels = dict(zip(jobs, compile_all(target, jobs), strict=True))
    assert {job: error for job, error in kernels.items() if isinstance(error, str)} == {}
    return kernels


def hip_prefix():
    if not (tools.CACHE / "hip" / "lib" / "libhiprtc.so").exists():
        tools.missing("hipRTC (`make tools`)")
    return tools.CACHE / "hip"


@pytest.mark.triton
@pytest.mark.parametrize("arch", NVIDIA + AMD)
def test_triton_kernels_compile_without_spills(arch):
    tools.package("triton")
    kernels = compiled(Target(arch), [(operation, Setting("triton")) for operation in OPERATIONS])
    assert {job: found for job, found in kernels.items() if found.spill_bytes} == {}


@pytest.mark.parametrize(
    ("arch", "variant"),
    [
        pytest.param("sm_90", "triton", marks=pytest.mark.triton),
        pytest.param("gfx942", "triton", marks=pytest.mark.triton),
        ("sm_90", "cuda"),
        ("gfx942", "hip"),
    ],
)
def test_every_candidate_for_an_h100_and_an_mi300x_compiles_and_fits(arch, variant, monkeypatch):
    if variant == "hip":
        monkeypatch.setenv("ROCM_PATH", str(hip_prefix()))
    else:
        tools.package("triton" if variant == "triton" else "cupy")
    target = Target(arch)
    kernels = compiled(target, [(op, build) for op in OPERATIONS for build in builds(variant, op, amd=target.amd)])
    # What a block may have on these: an MI300X has 512 registers a lane on each of four units, and 64 kB.
    most_registers, most_shared = (512 * 64 * 4, 64 << 10) if target.amd else (64 << 10, 48 << 10)
    for (operation, setting), found in kernels.items():
        assert 0 < found.registers * setting.threads <= most_registers, (operation, setting)
        assert found.shared_bytes <= most_shared, (operation, setting)
    shared = {setting.block: found.shared_bytes for (op, setting), found in kernels.items() if op == "release"}
    assert shared[64] < shared[256]


@pytest.mark.parametrize("arch", NVIDIA)
def test_cpp_kernels_compile_with_nvrtc_without_spills(arch):
    tools.package("cupy")
    from cupy_backends.cuda.libs import nvrtc

    for operation in OPERATIONS:
        program = nvrtc.createProgram(source_of(operation), "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, (*options_for(Setting("cuda"), 32), f"-arch={arch}", "--ptxas-options=-v"))
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        log = nvrtc.getProgramLog(program)
        assert "warning" not in log
        assert "0 bytes stack frame, 0 bytes spill stores" in log, log
        assert f"fusedpool_{operation}".encode() in nvrtc.getCUBIN(program)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])  # hipRTC 6.3 predates gfx950.
def test_cpp_kernels_compile_with_hiprtc(arch):
    prefix = hip_prefix()
    options = [*options_for(Setting("hip"), 64), f"--offload-arch={arch}"]
    command = [sys.executable, RIG / "compile_hiprtc.py", prefix / "lib" / "libhiprtc.so", *options]
    code = run(command, input=source_of("kernels").encode())
    assert [op for op in OPERATIONS if f"fusedpool_{op}.kd".encode() not in code] == []


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_cpp_kernels_compile_with_clang_for_amd_without_spills(arch):
    command = [tools.program("clang-22"), "-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-O3", "-S"]
    command += [f"--offload-arch={arch}", "-include", RIG / "hip_stand_in.h", *options_for(Setting("hip"), 64)]
    assembly = run([*command, "-Wall", "-Werror", "-", "-o", "-"], input=source_of("kernels").encode()).decode()
    assert set(re.findall(r"\.name: +fusedpool_(\w+)", assembly)) == set(OPERATIONS)
    assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", assembly)) == {"0"}
