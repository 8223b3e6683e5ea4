"""Chooses a back end for a device, or says why it cannot run there."""

import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from fusedpool.kernels import _host
from fusedpool.kernels.device import Device, GpuDevice, Launch
from fusedpool.kernels.launcher import Launcher
from fusedpool.kernels.lookup import choose, first_line, name_tables, usable_sources, warn_once
from fusedpool.kernels.reference import Reference
from fusedpool.kernels.settings import Setting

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


def variants_for(name: str, device: Device) -> list[str]:
    """The variants that back end `name` may use on `device`. With no table, it uses the first."""
    if name not in BACKENDS:
        raise BackendError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    place = device.torch_device
    candidates = [name] if name != "auto" else ["triton", cupy_variant()] if isinstance(device, GpuDevice) else ["cpu"]
    reasons = {candidate: why_unusable(candidate, place) for candidate in candidates}
    if usable := [candidate for candidate, reason in reasons.items() if reason is None]:
        return usable
    raise BackendError("; ".join(f"back end {key!r} cannot run on {place}: {why}" for key, why in reasons.items()))


def load_kernel(device: Device, operation: str, setting: Setting) -> Launch:
    """Compile and load one kernel, so that launching it later never does."""
    if setting.variant == "cpu":
        return _host.kernel(operation, setting.avx2, setting.stretch)
    if setting.variant == "triton":
        from fusedpool.kernels.triton.build import load

        return load(device, operation, setting)
    from fusedpool.kernels import cupy_build

    assert isinstance(device, GpuDevice)
    return cupy_build.load(device, operation, setting)


def open_backend(choice: BackendChoice, device: Device, operations: Iterable[str]) -> Backend:
    if callable(choice):
        return choice(device, operations)
    variants = variants_for(choice, device)
    if variants == ["reference"]:
        return Reference()
    sources = usable_sources(device)
    launcher = Launcher(variants[0], device, {}, load_kernel)
    used = []
    for operation in operations:
        chosen = choose(sources, operation, variants)
        try:
            launcher.use(operation, chosen.buckets)
        except Exception as error:  # Each compiler has error types of its own.
            if chosen.source is None:
                raise
            cause = f"names kernels that do not load ({first_line(error)}); the defaults stand in for them"
            warn_once(chosen.source.path, cause)
            chosen = choose((), operation, variants)
            launcher.use(operation, chosen.buckets)
        used.append(chosen)
    in_use = {bucket.setting.variant for chosen in used for bucket in chosen.buckets}
    launcher.name = "+".join(variant for variant in variants if variant in in_use) or variants[0]
    launcher.tuning = name_tables(used)
    return launcher
