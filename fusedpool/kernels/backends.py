"""Chooses a back end for a device, or says why it cannot run there."""

import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from fusedpool.kernels import _host
from fusedpool.kernels.device import Device, GpuDevice, Launch
from fusedpool.kernels.launcher import Launcher
from fusedpool.kernels.layout import PHASES
from fusedpool.kernels.reference import Reference
from fusedpool.kernels.settings import Setting, default_buckets

BACKENDS = ("auto", "cpu", "triton", "cuda", "hip", "reference")

Backend: TypeAlias = Launcher | Reference
# A name, or for tests and the tuner a function of the device and the operations that it will be asked for.
BackendChoice: TypeAlias = str | Callable[[Device, Iterable[str]], Backend]


class BackendError(ValueError, RuntimeError):
    """The back end that was named cannot run on this device or in this installation."""


def why_unusable(name: str, device: torch.device) -> str | None:
    """What keeps back end `name` from running on `device`, if anything."""
    on_gpu = device.type != "cpu"
    if name in ("cpu", "reference"):
        return "it works on CPU tensors only" if on_gpu else None
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if on_gpu and interpreted:
            return "TRITON_INTERPRET=1 is set, and the interpreter cannot reach GPU memory by address"
        return None if on_gpu or interpreted else "CPU tensors need TRITON_INTERPRET=1"
    vendor, extra = ("NVIDIA", "cuda") if name == "cuda" else ("AMD", "rocm")
    if not on_gpu or name != cupy_variant():
        return f"it needs an {vendor} GPU"
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; install fusedpool's `{extra}` extra"
    return None


def cupy_variant() -> str:
    return "hip" if torch.version.hip else "cuda"


def _pick(name: str, device: torch.device) -> str:
    if name not in BACKENDS:
        raise BackendError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    candidates = [name] if name != "auto" else ["cpu"] if device.type == "cpu" else ["triton", cupy_variant()]
    reasons = []
    for candidate in candidates:
        reason = why_unusable(candidate, device)
        if reason is None:
            return candidate
        reasons.append(f"back end {candidate!r} cannot run on {device}: {reason}")
    raise BackendError("; ".join(reasons))


def load_kernel(device: Device, operation: str, setting: Setting) -> Launch:
    """Compile and load one kernel, so that launching it later never does."""
    if setting.variant == "cpu":
        kernel: Launch = getattr(_host, operation)
        return kernel
    if setting.variant == "triton":
        from fusedpool.kernels.triton.build import load

        return load(device, operation, setting)
    from fusedpool.kernels import cupy_build

    assert isinstance(device, GpuDevice)
    return cupy_build.load(device, operation, setting)


def open_backend(choice: BackendChoice, device: Device, operations: Iterable[str]) -> Backend:
    if callable(choice):
        return choice(device, operations)
    name = _pick(choice, device.torch_device)
    if name == "reference":
        return Reference()
    tuning = {operation: default_buckets(name, PHASES[operation]) for operation in operations}
    return Launcher(name, device, tuning, load_kernel)
