import hashlib
import os
import subprocess
import sys
import sysconfig

import pytest

from fusedpool.kernels.ops import OPERATIONS, cpp_entries
from tests.rig import tools

PACKAGE = tools.ROOT / "fusedpool"


def build_sanitized(compiler):
    entries = cpp_entries(OPERATIONS.values())
    command = [compiler, "-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-fsanitize=address"]
    command += ['-DFP_BLOCK_HEADER="cpu/block.h"', PACKAGE / "runtime" / "native" / "module.cpp"]
    sources = [path.read_bytes() for path in sorted([*PACKAGE.rglob("*.h"), *PACKAGE.rglob("*.cpp")])]
    key = hashlib.sha256(repr((command, entries, sources, sys.version)).encode()).hexdigest()[:16]
    folder = tools.CACHE / "asan" / key
    if not (folder / "_native.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "entries.h").write_text(entries)
        includes = folder, PACKAGE / "kernels" / "csrc", tools.ROOT / "third_party", sysconfig.get_path("include")
        subprocess.run([*command, *(f"-I{each}" for each in includes), "-o", folder / "new.so"], check=True)
        (folder / "new.so").replace(folder / "_native.so")
    return folder / "_native.so"


@pytest.mark.slow
def test_no_argument_crashes_the_native_module_or_writes_out_of_bounds():
    compiler = tools.program("g++")
    tools.package("hypothesis")
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
        "PYTHONMALLOC": "malloc",
    }
    command = ["setarch", "-R", sys.executable, "-m", "tests.rig.fuzz_boundary", build_sanitized(compiler)]
    done = subprocess.run(command, env=os.environ | env, cwd=tools.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert min(map(int, done.stdout.split())) > 300  # Both kinds of call were tried.
