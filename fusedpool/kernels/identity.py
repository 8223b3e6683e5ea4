"""What a tuned table is valid for: the device, the compilers and the kernels' source."""

import hashlib
import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from fusedpool.kernels import _host
from fusedpool.kernels.device import Device, GpuDevice

_KERNELS = Path(__file__).parent
_SOURCES = ("csrc/*.h", "host/module.cpp", "triton/*.py")


@dataclass(frozen=True)
class Key:
    device: str
    architecture: str
    multiprocessors: int  # on the host, logical CPUs
    compiler: str
    source_hash: str


def file_name(device: Device) -> str:
    """One file per kind of device. A new compiler or source keeps the name, so that the old table is seen as stale."""
    return re.sub(r"[^a-z0-9_]+", "-", "{} {} {}".format(*hardware_of(device)).lower()).strip("-") + ".json"


def key_of(device: Device) -> Key:
    compiler = _gpu_compilers() if isinstance(device, GpuDevice) else _host.compiler()
    return Key(*hardware_of(device), compiler, _hash())


def hardware_of(device: Device) -> tuple[str, str, int]:
    """The device's name, architecture and multiprocessors."""
    if not isinstance(device, GpuDevice):
        return _host_hardware()
    gpu = device.properties()
    # ROCm appends features, as in gfx942:sramecc+:xnack-
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return gpu.name, architecture, gpu.multi_processor_count


@cache
def version_of(module: str) -> str | None:
    """The installed version of `triton` or `cupy`, without importing it. Both ship under several names."""
    names = {
        "triton": ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
        "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy-rocm-7-0", "amd-cupy", "cupy"),
    }
    for name in names[module]:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _gpu_compilers() -> str:
    toolkit = f"rocm {torch.version.hip}" if torch.version.hip else f"cuda {torch.version.cuda}"
    return ", ".join([*(f"{name} {version_of(name)}" for name in ("triton", "cupy") if version_of(name)), toolkit])


def cpu_name() -> str:
    """Empty where the system does not say."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    except OSError:
        return ""


@cache
def _host_hardware() -> tuple[str, str, int]:
    return cpu_name() or "cpu", platform.machine() + "+avx2" * _host.has_avx2(), os.cpu_count() or 1


@cache
def _hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCES for path in _KERNELS.glob(pattern)):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
