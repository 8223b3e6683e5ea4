"""The steps, the most telling first, since the deadline takes the last."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.gpu_check.runner import Step

# The benchmark runs no model. These settings only keep SGLang from building kernels and graphs for one.
_NO_MODEL = ["dtype=bfloat16", "attention_backend=triton", "disable_cuda_graph=true", "mem_fraction_static=0.5"]


def steps_for(device):
    python, on = sys.executable, ["--device", device]
    fusedpool = [python, "-m", "fusedpool"]
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow"]
    graphs, folders = "tests/runtime/test_graphs.py", ["tests/kernels", "tests/runtime", "tests/pools"]
    no_gpu = "it needs a GPU" if device == "cpu" else None
    no_sglang = None if find_spec("sglang") else "SGLang is not installed"
    no_tests = no_gpu or (None if find_spec("pytest") and find_spec("hypothesis") else "it needs pytest and hypothesis")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    scheduler = ["--scheduler", "--set-up", "window", "--running", "64", "--repeats", "1", "--no-counts"]
    scheduler += [f"--engine-arg={setting}" for setting in _NO_MODEL]

    def engine(set_up, skip=None):
        no_shim = no_gpu and not find_spec("sgl_cpu_shim") and "on a CPU it needs `make test-sglang`'s environment"
        return Step(set_up, 180, [python, "-m", "tests.gpu_check.engine", device, set_up], no_sglang or no_shim or skip)

    def sanitized(tool):
        command = [sanitizer or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *fusedpool, "doctor", *on]
        skip = no_gpu or (None if sanitizer else "compute-sanitizer is not installed")
        # torch's caching allocator would hide an access that strays into a neighbouring tensor.
        return Step(tool, 90, command, skip, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    return [
        Step("build", 120, [python, "setup.py", "-q", "build_ext", "--inplace"], vital=True),
        Step("doctor", 150, [*fusedpool, "doctor", *on]),
        Step("streams", 60, [python, "-m", "tests.gpu_check.streams", device]),
        engine("window"),
        Step("scheduler", 180, [*fusedpool, "bench", *scheduler, *on], no_sglang),
        engine("mamba"),
        engine("unified-window", no_gpu),
        Step("bench", 90, [*fusedpool, "bench", "--quick", *on]),
        sanitized("memcheck"),
        sanitized("racecheck"),
        Step("tune", 240, [*fusedpool, "tune", "--quick", *on]),
        Step("graphs", 60, [*pytest, graphs], no_tests),
        Step("tests", 180, [*pytest, "-k", "gpu", "--ignore", graphs, *folders], no_tests),
    ]
