"""Chooses a back end and its settings for a device, or says why it cannot run there."""

import importlib.util
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TypeAlias

import torch

from fusedpool.kernels import reference
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.runtime import _native, cupy_compiler, turns
from fusedpool.runtime.device import BackendError, Device, GpuDevice, Kernel
from fusedpool.runtime.identity import key_of
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.files import TunedTable, TunedTableError
from fusedpool.tuning.lookup import Chosen, Source, choose, find_tables, name_tables, warn_once
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting, default_buckets

BACKENDS = ("auto", "cpu", "triton", "cuda", "hip", "reference")

# A name, or for tests and the tuner a function of the device and the operations that it will be asked for.
BackendChoice: TypeAlias = str | Callable[[Device, Iterable[str]], Launcher]

# A start-up check. It takes a device, a back end and `only=` some operations, and says where they first go wrong.
Check: TypeAlias = Callable[..., str | None]
_verdicts: dict[object, str | None] = {}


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
    """The variants that back end `name` may use on `device`. With no tuned table, it uses the first."""
    if name not in BACKENDS:
        raise BackendError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    where = device.torch_device
    candidates = [name] if name != "auto" else ["triton", cupy_variant()] if isinstance(device, GpuDevice) else ["cpu"]
    reasons = {candidate: why_unusable(candidate, where) for candidate in candidates}
    if usable := [candidate for candidate, reason in reasons.items() if reason is None]:
        return usable
    raise BackendError("; ".join(f"back end {key!r} cannot run on {where}: {why}" for key, why in reasons.items()))


def load_kernel(device: Device, operation: str, setting: Setting) -> Kernel:
    """Compile and load one kernel, so that launching it later never does."""
    if setting.variant == "cpu":
        on_host: Kernel = getattr(_native, f"launch_{operation}")
        return on_host
    if setting.variant == "reference":
        return lambda blocks, args: getattr(reference, operation)(*OPERATIONS[operation].typed(args))
    if setting.variant == "triton":
        from fusedpool.runtime import triton_compiler  # Importing Triton takes a second.

        return triton_compiler.load(device, operation, setting)
    assert isinstance(device, GpuDevice)
    return cupy_compiler.load(device, operation, setting)


def open_backend(
    choice: BackendChoice, device: Device, operations: Iterable[str], check: Check | None = None
) -> Launcher:
    """A tuned table from other kernels or compilers is used only if its settings pass `check`."""
    if callable(choice):
        return choice(device, operations)
    variants, operations = variants_for(choice, device), tuple(operations)
    sources = [] if choice == "reference" else tables_for(device, variants, check, operations)
    for source in sources:
        if source.advice:
            warn_once(source.path, source.advice)
    launcher = Launcher(variants[0], device, {}, load_kernel)
    used: list[Chosen] = []

    def use(operation: str) -> None:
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

    _load_each(launcher, operations, use)
    in_use = {bucket.setting.variant for chosen in used for bucket in chosen.buckets}
    launcher.name = "+".join(variant for variant in variants if variant in in_use) or variants[0]
    launcher.tuning = name_tables(used)
    return launcher


def with_settings(variant: str, settings: Mapping[str, Setting]) -> Callable[[Device, Iterable[str]], Launcher]:
    """A back end that takes these settings at every size, and `variant`'s defaults for other operations."""

    def buckets(operation: str) -> Sequence[Bucket]:
        return [Bucket(ANY_WORK, settings[operation])] if operation in settings else default_buckets(variant, operation)

    def backend(device: Device, operations: Iterable[str]) -> Launcher:
        launcher = Launcher(variant, device, {}, load_kernel)
        _load_each(launcher, operations, lambda operation: launcher.use(operation, buckets(operation)))
        return launcher

    return backend


def _load_each(launcher: Launcher, operations: Iterable[str], use: Callable[[str], None]) -> None:
    if isinstance(launcher.device, GpuDevice):
        turns.build_in_turns(turns.cache_of(launcher.name), operations, use)
    else:
        for operation in operations:
            use(operation)


def tables_for(
    device: Device, variants: Sequence[str], check: Check | None, operations: Collection[str] = OPERATIONS
) -> list[Source]:
    """The tuned tables of `device`. One from other kernels or compilers is kept if `operations` pass the check."""

    def vetted(source: Source) -> Source:
        if not (source.table and source.outdated):
            return source
        if check is None:
            return Source(source.origin, source.path, None)
        if difference := _first_failure(source.table, device, variants, check, operations):
            problem = TunedTableError(f"{source.outdated}, and fails the start-up check: {difference}")
            return replace(source, table=None, problem=problem)
        return source

    return [vetted(source) for source in find_tables(key_of(device))]


def why_unsound(
    device: Device, variant: str, settings: Mapping[str, Setting], check: Check, only: Collection[str] = OPERATIONS
) -> str | None:
    """Where `check` finds these settings to differ from the reference, if anywhere."""
    try:
        return check(type(device)(device.torch_device), with_settings(variant, settings), only=only)
    except Exception as error:  # Each compiler and runtime has error types of its own.
        return first_line(error)


def first_line(error: BaseException) -> str:
    """The line of a compiler's message that names the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "fatal" in line] or [line for line in lines if "error" in line]
    return (causes or lines or [type(error).__name__])[0][:200]


def _first_failure(
    table: TunedTable, device: Device, variants: Sequence[str], check: Check, wanted: Collection[str]
) -> str | None:
    operations = [operation for operation in table.operations if operation in wanted]
    # One run of the check tries one setting of every operation.
    for settings in zip_longest(*(table.settings_of(operation, variants) for operation in operations)):
        tried = {operation: setting for operation, setting in zip(operations, settings, strict=True) if setting}
        if (key := (device.torch_device, *tried.items())) not in _verdicts:
            _verdicts[key] = why_unsound(device, variants[0], tried, check, wanted)
        if _verdicts[key]:
            return _verdicts[key]
    return None
