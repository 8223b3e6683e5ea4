"""The steps. Where not all can start, the earlier go first."""

import shlex
import shutil
import sys
from importlib.util import find_spec

from tests.gpu_check.engines import set_ups
from tests.gpu_check.environment import TOOLKIT, uses_archive
from tests.gpu_check.schedule import Needs, Step

# The benchmark runs no model. These settings only keep SGLang from building kernels and graphs for one.
_NO_MODEL = "--dtype bfloat16 --attention-backend triton --disable-cuda-graph --mem-fraction-static 0.5"
_PROCESS_GIB = 1  # a CUDA context, and small tensors
_TINY_ENGINE_GIB = 2.5
_COMPILERS, _TEST_WORKERS = 8, 4
_PREPARED = "build", "unpack", "compile"  # the steps that must pass before a kernel runs


def steps_for(device, machine):
    python, on = sys.executable, ["--device", device]
    fusedpool = [python, "-m", "fusedpool"]
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow"]
    graphs, folders = "tests/runtime/test_graphs.py", ["tests/kernels", "tests/runtime", "tests/pools"]
    workers = min(_TEST_WORKERS, machine.processes) if find_spec("xdist") else 1
    tests = [*pytest, *([f"-n{workers}"] if workers > 1 else []), "-k", "gpu", "--ignore", graphs, *folders]
    compilers = int(max(min(_COMPILERS, machine.processes, machine.gpu_gib / _PROCESS_GIB), 1))
    scheduler = ["--scheduler", "--set-up", "window", "--running", "64", "--repeats", "1", "--no-counts"]
    scheduler += [f"--server-flags={_NO_MODEL}"]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=TOOLKIT / "bin")

    no_gpu = "it needs a GPU" if device == "cpu" else None
    no_tests = no_gpu or (None if find_spec("pytest") and find_spec("hypothesis") else "it needs pytest and hypothesis")
    no_archive = no_gpu or (None if uses_archive() else "there is no packed SGLang, or no need of one")
    no_sglang = None if find_spec("sglang") or not no_archive else "SGLang is not installed; see `make gpu-pack`"
    no_shim = no_gpu and not find_spec("sgl_cpu_shim") and "on a CPU it needs `make test-sglang`'s environment"

    def own(module, *args):
        return [python, "-m", f"tests.gpu_check.{module}", *map(str, args)]

    def beside_others(processes=1):
        return (Needs(processes, processes * _PROCESS_GIB),)

    def kernel_step(name, seconds, command, processes=1, **options):
        return Step(name, seconds, command, beside_others(processes), _PREPARED, **options)

    def engine_step(name, seconds, module, stages, on_cpu):
        skip = no_sglang or no_shim or (None if on_cpu else no_gpu)
        return Step(name, seconds, own(module, device, name), stages, ("build", "unpack"), skip, sglang=True)

    def tokens(name, check):
        return engine_step(name, 300, "engines.tokens", (Needs(1, _TINY_ENGINE_GIB),), check.runs_on_cpu)

    def race(name, race):
        gib = 2 * race.engine_gib
        stages = Needs(2), Needs(2, gib), Needs(2, gib, alone=True)  # importing; loading and warming up; the rounds
        return engine_step(name, 420, "engines.race", stages, race.on_cpu)

    def sanitized(tool):
        command = [sanitizer or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *fusedpool, "doctor", *on]
        skip = no_gpu or (None if sanitizer else "compute-sanitizer is not installed")
        # torch's caching allocator would hide an access that strays into a neighbouring tensor.
        return kernel_step(tool, 150, command, skip=skip, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def in_spare_time(name, seconds, command, **options):
        return Step(name, seconds, command, (Needs(alone=True),), _PREPARED, spare=True, **options)

    tune = [own("precompile", device, "all", compilers), [*fusedpool, "tune", "--quick", *on]]
    return [
        Step("build", 120, [python, "setup.py", "-q", "build_ext", "--inplace"]),
        Step("unpack", 120, own("pack", "unpack"), skip=no_archive),
        Step("compile", 150, own("precompile", device, "default", compilers), beside_others(compilers), ("build",)),
        *(tokens(name, check) for name, check in set_ups.CHECKS.items()),
        *(race(name, set_up) for name, set_up in set_ups.RACES.items()),
        kernel_step("tests", 240, tests, workers, skip=no_tests),
        kernel_step("doctor", 150, [*fusedpool, "doctor", *on]),
        sanitized("memcheck"),
        sanitized("racecheck"),
        kernel_step("streams", 120, own("streams", device)),
        kernel_step("graphs", 120, [*pytest, graphs], skip=no_tests),
        in_spare_time("bench", 120, [*fusedpool, "bench", "--quick", *on]),
        in_spare_time("scheduler", 300, [*fusedpool, "bench", *scheduler, *on], skip=no_sglang, sglang=True),
        in_spare_time("tune", 540, ["sh", "-c", " && ".join(map(shlex.join, tune))]),
    ]
