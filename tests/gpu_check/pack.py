"""`python -m tests.gpu_check.pack pack|unpack`: carries SGLang, in about 40 MB, to a machine with no network."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.gpu_check.environment import ARCHIVE, OUR_NEEDS, UNPACKED

WHEELS = Path(__file__).with_name("wheels.txt")
_OUR_WHEELS = "backports.zstd==1.9.0", "webencodings==0.6.1", "xopen==2.1.0"  # what fusedpool needs beyond that image
PYTHON = "3.12"  # on that machine
_PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in (5, 17, 24, 26, 27, 28, 31, 34, 35))]
_LARGE_AND_UNUSED = ("sglang/srt/rust_extensions/*.so", "zstandard/_cffi*")


def pack():
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        site, archive = Path(name, "site"), Path(name, ARCHIVE.name)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--only-binary=:all:"]
        pip += ["--python-version", PYTHON, "--implementation", "cp"]
        pip += [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
        subprocess.run([*pip, "--target", site, "-r", WHEELS], check=True)
        subprocess.run([*pip, "--target", site / OUR_NEEDS, *_OUR_WHEELS], check=True)
        shutil.rmtree(site / "sglang/multimodal_gen")
        for pattern in _LARGE_AND_UNUSED:
            for path in site.glob(pattern):
                path.unlink()
        subprocess.run(["tar", "-C", site, "-I", "xz -T0 -2", "-cf", archive, "."], check=True)
        shutil.move(archive, ARCHIVE)
    print(f"{ARCHIVE} has {ARCHIVE.stat().st_size / 1e6:.0f} MB; copy it with the checkout")


def unpack():
    if (python := "{}.{}".format(*sys.version_info)) != PYTHON:
        sys.exit(f"error: {ARCHIVE} is for Python {PYTHON}, and this is {python}; pass PYTHON= one that fits")
    done, which = UNPACKED / "unpacked-from", hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()
    if done.exists() and done.read_text() == which:
        return
    shutil.rmtree(UNPACKED, ignore_errors=True)
    UNPACKED.mkdir(parents=True)
    subprocess.run(["tar", "-C", UNPACKED, "-I", "xz -T0", "-xf", ARCHIVE], check=True)
    # Otherwise each engine would compile the same files to bytecode, all at once.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "-j", "0", UNPACKED / "sglang/srt"], check=False)
    # SGLang links its own kernels with -lcudart, and torch's copy of that library has only a versioned name.
    folders = nvidia.submodule_search_locations if (nvidia := find_spec("nvidia")) else []
    if cudart := next((path for folder in folders for path in Path(folder).rglob("libcudart.so*")), None):
        os.symlink(cudart, UNPACKED / "libcudart.so")
    done.write_text(which)


if __name__ == "__main__":
    {"pack": pack, "unpack": unpack}[sys.argv[1]]()
