"""Every kernel compiles for the GPUs that we name, and gets its arguments from Triton's launcher, with no GPU here."""

import multiprocessing
import re
import runpy
import subprocess
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from fusedpool import WindowPool
from fusedpool.autotune import resources
from fusedpool.autotune.resources import Target
from fusedpool.autotune.space import builds
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.selfcheck import check_backend, device_state
from fusedpool.runtime.cupy_compiler import options_for, source_of
from fusedpool.tuning.settings import Setting
from tests.rig import tools
from tests.rig.fake_gpu import FakeDriver, word_names

pytestmark = pytest.mark.slow

H100, MI300X = "sm_90", "gfx942"
NVIDIA = ["sm_80", H100, "sm_100", "sm_120"]
AMD = ["gfx90a", MI300X, "gfx950"]
HIP = tools.CACHE / "hip"
# Triton takes half a minute over all the kernels. These use every shared file, and `step` is the largest.
SAMPLE = ["step", "track", "count_mismatches"]


def new_process():
    """Triton cannot compile in this one, which uses its interpreter."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), resources._start_worker)


@pytest.fixture(scope="module")
def compiler():
    """One process for all targets, since starting it takes longer than most kernels do."""
    with mock.patch.dict("os.environ", ROCM_PATH=str(HIP)), new_process() as process:
        yield process


def compiled(compiler, arch, jobs):
    for variant in {setting.variant for _, setting in jobs}:
        if variant != "hip":
            tools.package("triton" if variant == "triton" else "cupy")
        elif not (HIP / "lib" / "libhiprtc.so").exists():
            tools.missing("hipRTC (`make tools`)")
    kernels = {job: compiler.submit(resources._attempt, Target(arch), *job).result() for job in jobs}
    assert {job: error for job, error in kernels.items() if isinstance(error, str)} == {}
    return kernels


def targets(variant, archs):
    return [pytest.param(variant, arch, marks=[pytest.mark.triton] * (variant == "triton")) for arch in archs]


# hipRTC 6.3 predates gfx950.
@pytest.mark.parametrize(
    ("variant", "arch"), targets("triton", NVIDIA + AMD) + targets("cuda", NVIDIA) + targets("hip", AMD[:2])
)
def test_the_default_kernels_compile_without_spills(compiler, variant, arch):
    operations = SAMPLE if variant == "triton" and arch not in (H100, MI300X) else OPERATIONS
    kernels = compiled(compiler, arch, [(operation, Setting(variant)) for operation in operations])
    assert {job: found for job, found in kernels.items() if found.spill_bytes} == {}


@pytest.mark.parametrize(("variant", "arch"), [*targets("triton", [H100, MI300X]), ("cuda", H100), ("hip", MI300X)])
def test_the_tuners_candidates_compile_and_fit_an_h100_and_an_mi300x(compiler, variant, arch):
    """For Triton, one allocation and one free: the others of each kind share their tiles."""
    amd, operations = Target(arch).amd, ["extend", "free_segments"] if variant == "triton" else OPERATIONS
    kernels = compiled(compiler, arch, [(op, build) for op in operations for build in builds(variant, op, amd=amd)])
    # What a block may have on these: an MI300X has 512 registers a lane on each of four units, and 64 kB.
    most_registers, most_shared = (512 * 64 * 4, 64 << 10) if amd else (64 << 10, 48 << 10)
    for (operation, setting), found in kernels.items():
        assert 0 < found.registers * setting.threads <= most_registers, (operation, setting)
        assert found.shared_bytes <= most_shared, (operation, setting)
    shared = {setting.block: found.shared_bytes for (op, setting), found in kernels.items() if op == "extend"}
    assert shared[64] < shared[256]


def test_nvrtc_gives_no_warning_and_each_kernel_takes_its_words_as_one_struct():
    tools.package("cupy")
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source_of(*OPERATIONS), "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options_for(Setting("cuda"), 32), "-arch=compute_90"))
    finally:
        assert nvrtc.getProgramLog(program) == ""
    entry = r"\.entry fusedpool_(\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)"
    num_bytes = {name: int(size) for name, size in re.findall(entry, nvrtc.getPTX(program).decode())}
    assert num_bytes == {name: 8 * len(list(word_names(op.parameters))) for name, op in OPERATIONS.items()}


@pytest.mark.parametrize("arch", [MI300X, "gfx950"])
def test_clang_compiles_the_cpp_for_amd_without_spills_or_warnings(arch):
    command = [tools.program("clang-22"), "-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-O3", "-S"]
    command += [f"--offload-arch={arch}", "-include", tools.ROOT / "tests" / "rig" / "hip_stand_in.h"]
    command += [*options_for(Setting("hip"), 64), "-Wall", "-Werror", "-", "-o", "-"]
    done = subprocess.run(command, input=source_of(*OPERATIONS), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(re.findall(r"\.name: +fusedpool_(\w+)", done.stdout)) == set(OPERATIONS)
    assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", done.stdout)) == {"0"}


def compile_a_probe(operation, path):
    """The IR of a kernel with this operation's signature, which prints each word by its name."""
    from triton.backends.compiler import GPUTarget

    from fusedpool.runtime import triton_compiler

    parameters = OPERATIONS[operation].parameters
    lines = ["import triton", "import triton.language as tl", "@triton.jit"]
    lines += [f"def probe({', '.join(parameters)}, BLOCK: tl.constexpr):"]
    path.write_text("\n".join(lines + [f"    tl.device_print('{word}', {word})" for word in word_names(parameters)]))
    probe = runpy.run_path(str(path))["probe"]
    return triton_compiler.compile_for(GPUTarget("cuda", 90, 32), operation, Setting("triton"), probe).asm["ttir"]


@pytest.mark.triton
@pytest.mark.parametrize("operation", ["step", "free_segments", "track"])  # Together they take every kind of tuple.
def test_a_triton_kernel_finds_each_named_word_at_its_place_among_the_parameters(compiler, operation, tmp_path):
    tools.package("triton")
    code = compiler.submit(compile_a_probe, operation, tmp_path / "probe.py").result()
    parameters = re.findall(r"(%[\w.]+): (?:i64|!tt.ptr<i64>)", re.search(r"tt.func public .*", code)[0])
    printed = re.findall(r'tt.print " ([\w.]+): ".* : (%[\w.]+) :', code)
    assert printed == list(zip(word_names(OPERATIONS[operation].parameters), parameters, strict=True))


def serve_through_tritons_launcher(arch, folder):
    gpu = FakeDriver(pytest.MonkeyPatch(), Target(arch), folder)
    assert (difference := check_backend(gpu.open(), "triton")) is None, difference
    assert {operation for operation, _, _ in gpu.logged("launch")} == set(OPERATIONS)

    gpu.log.clear()
    gpu.switch_stream(1 << 40)
    pools = gpu.build(WindowPool, 5120, 5120, 1), WindowPool(5120, 5120, 1)
    for pool in pools:
        pool.free_segments([pool.alloc(5120)])  # A lone segment has a null pointer to the others.
    assert device_state(pools[0]) == device_state(pools[1])
    assert {(blocks > 1, stream) for _, blocks, stream in gpu.logged("launch")} == {(True, 1 << 40)}
    assert gpu.threads == {Setting.threads}


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
@pytest.mark.parametrize("arch", [H100, MI300X])
def test_tritons_own_launcher_hands_the_driver_every_word_of_every_operation(arch, tmp_path):
    """The words that reach the driver go to the host's kernels, which must then agree with the reference."""
    tools.package("triton")
    with new_process() as process:
        process.submit(serve_through_tritons_launcher, arch, tmp_path).result()
