"""`fusedpool doctor`."""

import difflib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from typer import Option

import fusedpool
from fusedpool.bench.scheduler.failures import exceptions_in
from fusedpool.cli._server_flags import split_flags
from fusedpool.cli._terminal import (
    CheckFailed,
    InputError,
    JsonFlag,
    open_device_option,
    print_json,
    print_lines,
    progress,
)
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.selfcheck import check_backend
from fusedpool.profiles.ranges import SWITCH
from fusedpool.runtime.backends import BACKENDS, first_line, tables_for, variants_for, why_unusable
from fusedpool.runtime.device import BackendError, Device, GpuDevice
from fusedpool.runtime.identity import HOST_COMPILER, key_of, version_of
from fusedpool.sglang.startup import status
from fusedpool.tuning.lookup import choose, name_tables

_CHECKED = tuple(name for name in BACKENDS if name != "reference")
_VARIABLES = (*status.VARIABLES, SWITCH, "FUSEDPOOL_TUNED_DIR")


@dataclass(frozen=True)
class Check:
    status: str  # "ok", "failed" or "unusable"
    detail: str


@dataclass(frozen=True)
class DeviceReport:
    device: str
    name: str
    architecture: str
    multiprocessors: int
    warp_size: int | None
    tuning: str  # what `auto` uses: "default", or the tables
    ignored_tables: list[str]  # each with its cause
    backends: dict[str, Check]


def doctor(
    device: Annotated[
        str | None, Option(metavar="NAME", help="Check only this one: cpu, cuda or cuda:N.  [default: all]")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="PATH", help="Say which features would serve this model: a folder, or a Hugging Face id."),
    ] = None,
    server_flags: Annotated[str, Option(metavar="FLAGS", help="With --model: SGLang's other flags, in quotes.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Show what is installed, and check every back end that can run here against the reference.

    Exits with 1 if one differs from it or fails, or if the environment asks for what a server would not do.

    \b
    Examples:
      fusedpool doctor --json > doctor.json
      fusedpool doctor --model openai/gpt-oss-20b --server-flags "--tp 2 --enable-hierarchical-cache"
    """
    if server_flags and model is None:
        raise InputError("--server-flags needs --model")
    features = status.describe_features() if model is None else _survey(model, server_flags)
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = ["cpu", *(f"cuda:{index}" for index in range(num_gpus))] if device is None else [device]
    devices = [open_device_option(name) for name in names]
    with progress("checking", len(devices) * len(_CHECKED)) as on_check:
        reports = [_examine(opened, on_check) for opened in devices]
    failures = [
        f"a check failed for {name} on {report.device}: {check.detail}"
        for report in reports
        for name, check in report.backends.items()
        if check.status == "failed"
    ]
    unmet = _unmet_settings(devices)
    off = {name: reason for name, reason in features.items() if reason}
    if model is not None and not unmet and (demand := status.unmet_demand(off)):
        unmet.append(demand)
    if as_json:
        found = {"versions": _versions(), "sglang": status.describe(), "features": features, "unmet_settings": unmet}
        print_json({"ok": not failures and not unmet, **found, "devices": reports})
    else:
        _print(reports, features)
    if failures or unmet:
        raise CheckFailed("; ".join(failures + unmet))


def _survey(model: str, flags: str) -> dict[str, str | None]:
    """SGLang reads the flags, in a process of its own."""
    if reason := status.not_loaded():
        raise InputError(f"no feature would serve {model}: {reason}")
    command = [sys.executable, "-m", "fusedpool.bench.survey", model, *split_flags(flags)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode or not done.stdout:
        cause = "".join((exceptions_in(done.stderr) or done.stderr.splitlines())[-1:])
        raise InputError(f"SGLang would not start with this model and these flags: {cause}")
    features: dict[str, str | None] = json.loads(done.stdout)
    return features


def _unmet_settings(devices: list[Device]) -> list[str]:
    unmet = status.unmet_settings()
    if (backend := os.environ.get(status.BACKEND)) and not status.switched_on(status.DISABLE):
        # A server takes the GPUs, where there are any.
        for device in [device for device in devices if isinstance(device, GpuDevice)] or devices:
            try:
                variants_for(backend, device)
            except BackendError as error:
                unmet.append(f"{status.BACKEND}: {error}")
    for name in sorted(os.environ.keys() - _VARIABLES):
        if meant := difflib.get_close_matches(name.upper(), _VARIABLES, 1, cutoff=0.85):
            unmet.append(f"{name} is not a setting; did you mean {meant[0]}?")
    return list(dict.fromkeys(unmet))


def _versions() -> dict[str, str | None]:
    return {
        "fusedpool": fusedpool.__version__,
        "python": platform.python_version(),
        "host compiler": HOST_COMPILER,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": version_of("triton"),
        "cupy": version_of("cupy"),
    }


def _check(device: Device, backend: str) -> Check:
    try:
        variants_for(backend, device)
    except BackendError as error:
        return Check("unusable", str(error) if backend == "auto" else why_unusable(backend, device.torch_device) or "")
    try:
        difference = check_backend(device, backend)
    except Exception as error:  # A broken install can fail in any way, and the other back ends are still worth a look.
        difference = first_line(error)
    return Check("ok", "equals the reference") if difference is None else Check("failed", difference)


def _examine(device: Device, on_check: Callable[[], None]) -> DeviceReport:
    checks = {}
    for backend in _CHECKED:
        checks[backend] = _check(device, backend)
        on_check()
    variants = [] if checks["auto"].status == "unusable" else variants_for("auto", device)
    key, sources = key_of(device), tables_for(device, variants, check_backend)
    return DeviceReport(
        str(device.torch_device),
        key.device,
        key.architecture,
        key.multiprocessors,
        warp_size=device.properties().warp_size if isinstance(device, GpuDevice) else None,
        tuning=name_tables(choose(sources, operation, variants) for operation in OPERATIONS if variants),
        ignored_tables=[f"{source.path} {source.problem}" for source in sources if source.problem],
        backends=checks,
    )


def _print(reports: list[DeviceReport], features: dict[str, str | None]) -> None:
    lines = [f"{name:14} {version or 'none'}" for name, version in _versions().items()]
    lines.append(f"{'plugin':14} {status.describe()}")
    lines += [f"  {name:15} {f'off: {reason}' if reason else 'on'}" for name, reason in features.items()]
    for report in reports:
        warp = f", warps of {report.warp_size}" if report.warp_size else ""
        lines += [
            "",
            f"{report.device}: {report.name} ({report.architecture}, {report.multiprocessors} processors{warp})",
            f"  {'tuning':12} {report.tuning}",
            *(f"  {'ignored':12} {table}" for table in report.ignored_tables),
            *(f"  {name:12} {check.status}: {check.detail}" for name, check in report.backends.items()),
        ]
    print_lines(*lines)
