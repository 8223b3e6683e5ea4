"""What a tuned table was made for: the device, the compilers and the kernels' source."""

import hashlib
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from fusedpool import kernels
from fusedpool.runtime import _native
from fusedpool.runtime.device import Device, GpuDevice
from fusedpool.tuning.files import Key

_KERNELS = Path(kernels.__file__).parent
_SOURCES = ("ops.py", "csrc/**/*.h", "triton/*.py")
HOST_COMPILER, _HAS_AVX2 = _native.host()


def key_of(device: Device) -> Key:
    if not isinstance(device, GpuDevice):
        architecture = platform.machine() + ("+avx2" if _HAS_AVX2 else "")
        return Key(cpu_name() or "cpu", architecture, os.cpu_count() or 1, HOST_COMPILER, _source_hash())
    gpu = device.properties()
    # ROCm appends features, as in gfx942:sramecc+:xnack-
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    toolkit = f"rocm {torch.version.hip}" if torch.version.hip else f"cuda {torch.version.cuda}"
    compilers = [f"{name} {version_of(name)}" for name in ("triton", "cupy") if version_of(name)]
    return Key(gpu.name, architecture, gpu.multi_processor_count, ", ".join([*compilers, toolkit]), _source_hash())


@cache
def version_of(module: str) -> str | None:
    """The installed version of `triton` or `cupy`, without importing it. Both ship under several names."""
    names = {
        "triton": ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
        "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy-rocm-7-0", "amd-cupy", "cupy"),
    }
    return next((found.version for name in names[module] for found in metadata.distributions(name=name)), None)


@cache
def cpu_name() -> str:
    """Empty where the system does not say."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    except OSError:
        return ""


@cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCES for path in _KERNELS.glob(pattern)):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
