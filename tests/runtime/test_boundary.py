import hashlib
import os
import subprocess
import sys
import sysconfig

from tests.rig import tools

KERNELS = tools.ROOT / "fusedpool" / "kernels"


def test_no_argument_crashes_the_extensions_or_writes_out_of_bounds():
    compiler = tools.program("g++")
    tools.package("hypothesis")
    sources = b"".join(path.read_bytes() for path in sorted([*KERNELS.glob("csrc/*"), *KERNELS.glob("host/*")]))
    folder = tools.CACHE / "asan" / hashlib.sha256(sources + sys.version.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-fsanitize=address", f"-I{sysconfig.get_path('include')}"]
    for name, source in {"_host": "module.cpp", "_planner": "planner.cpp", "_guard": "guard.cpp"}.items():
        if not (folder / f"{name}.so").exists():
            subprocess.run([compiler, *flags, KERNELS / "host" / source, "-o", folder / "new.so"], check=True)
            (folder / "new.so").replace(folder / f"{name}.so")
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
        "PYTHONMALLOC": "malloc",
    }
    command = ["setarch", "-R", sys.executable, "-m", "tests.rig.fuzz_boundary", folder]
    done = subprocess.run(command, env=os.environ | env, cwd=tools.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert min(map(int, done.stdout.split())) > 300  # Both kinds of call were tried.
