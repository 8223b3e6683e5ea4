"""The variables that steps run with."""

import os
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
ARCHIVE = ROOT / ".gpu/site.txz"  # what `make gpu-pack` makes
UNPACKED = ROOT / ".cache/gpu-site"
OUR_NEEDS = "fusedpool-needs"  # a folder in the archive, which steps that must not find SGLang have too
STAND_INS = Path(__file__).with_name("stand_ins")
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
ENTRY_POINTS = "[sglang.srt.plugins]\nfusedpool = fusedpool.sglang.plugin:register\n"
_SETTINGS = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


def uses_archive():
    return ARCHIVE.exists() and not find_spec("sglang")


def environment(scratch):
    """SGLang finds the checkout's plugin though it is not installed, and the user's own tuned tables are left alone."""
    (package := scratch / "fusedpool-0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: fusedpool\nVersion: 0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    path = _joined(ROOT, scratch, os.environ.get("PYTHONPATH"), uses_archive() and UNPACKED / OUR_NEEDS)
    return os.environ | _SETTINGS | {"PYTHONPATH": path, "FUSEDPOOL_TUNED_DIR": str(scratch)}


def with_sglang(env):
    """`env`, with what the packed SGLang needs, and the stand-ins unless `sgl_kernel` is installed."""
    if not find_spec("sgl_kernel"):
        env = env | {"PYTHONPATH": _joined(env["PYTHONPATH"], STAND_INS)}
    if not uses_archive():
        return env
    return env | {
        **({"CUDA_HOME": str(TOOLKIT)} if TOOLKIT.exists() else {}),
        "PYTHONPATH": _joined(env["PYTHONPATH"], UNPACKED),
        "PATH": _joined(env.get("PATH"), UNPACKED / "bin", TOOLKIT / "bin"),
        "LIBRARY_PATH": _joined(UNPACKED, env.get("LIBRARY_PATH")),  # for the link that `pack.unpack` makes
    }


def _joined(*folders):
    return os.pathsep.join(str(folder) for folder in folders if folder)
