"""Every kernel compiles for the GPUs that we name, with no GPU here."""

import json
import os
import re
import subprocess
import sys

import pytest

from fusedpool.kernels.cupy_build import options_for, source_of
from fusedpool.kernels.layout import OPERATIONS
from fusedpool.kernels.settings import Setting
from tests.rig import tools

NVIDIA = ["sm_80", "sm_90", "sm_100", "sm_120"]
AMD = ["gfx90a", "gfx942", "gfx950"]
RIG = tools.ROOT / "tests" / "rig"


def run(command, **options):
    done = subprocess.run(command, capture_output=True, cwd=tools.ROOT, **options)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout


@pytest.mark.triton
@pytest.mark.parametrize("arch", NVIDIA + AMD)
def test_triton_kernels_compile_without_spills(arch):
    tools.package("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    spills = json.loads(run([sys.executable, "-m", "tests.rig.compile_triton", arch], env=env))
    assert spills == {f"fusedpool_{operation}": [0, 0] for operation in OPERATIONS}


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
    prefix = tools.CACHE / "hip"
    if not (prefix / "lib" / "libhiprtc.so").exists():
        tools.missing("hipRTC (`make tools`)")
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
