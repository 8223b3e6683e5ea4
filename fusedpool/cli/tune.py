"""`fusedpool tune`."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, cast

import torch
import typer
from typer import Option

from fusedpool.autotune import search, store
from fusedpool.autotune.resources import Job, Target, compile_all, why_no_compiler
from fusedpool.autotune.space import builds
from fusedpool.autotune.traffic import Traffic
from fusedpool.autotune.workloads import sizes_for
from fusedpool.cli._terminal import InputError, JsonFlag, print_error, print_json, progress, warn
from fusedpool.cli._tuning import describe_tuned, print_columns, print_in_use, print_line, print_tuned
from fusedpool.kernels.backends import variants_for
from fusedpool.kernels.device import Device, GpuDevice, open_device
from fusedpool.kernels.identity import file_name, key_of
from fusedpool.kernels.layout import OPERATIONS
from fusedpool.kernels.lookup import first_line, user_folder
from fusedpool.kernels.table import describe_setting
from fusedpool.replay.config import Config
from fusedpool.replay.reader import read_trace
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import ReplayError

_TRACE_REQUESTS, _QUICK_TRACE_REQUESTS = 2000, 200
_TRACE_PAGE_SIZES = (1, 16)
_BUSY_SHARE = 0.25  # of a GPU's memory. A server takes most of it.


def tune(
    operations: Annotated[
        list[str] | None,
        Option("--op", metavar="NAME", help=f"Only this operation; repeat for more: {', '.join(OPERATIONS)}."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N.  [default: the GPU, if there is one]")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer sizes and samples.")] = False,
    trace: Annotated[
        str | None, Option(metavar="FILE", help="Tune the sizes that this traffic makes; any trace that replay reads.")
    ] = None,
    show: Annotated[bool, Option("--show", help="Tune nothing; show what is in use, and why.")] = False,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Tune nothing; show each candidate's registers, spills and shared memory.")
    ] = False,
    target: Annotated[
        str | None, Option(metavar="ARCH", help="What --compile-only builds for, such as sm_90.  [default: the GPU]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest correct kernel settings for a device, and save them for every later pool on it.

    Stop any server on the device first. Exits with 1 if a default kernel is wrong, or, with --compile-only, if a
    candidate does not compile.

    \b
    Examples:
      fusedpool tune --quick
      fusedpool tune --show
      fusedpool tune --compile-only --target gfx942 --op evict
    """
    for operation in operations or ():
        if operation not in OPERATIONS:
            raise InputError(f"there is no operation {operation!r}; choose from {', '.join(OPERATIONS)}")
    if show and compile_only:
        raise InputError("give --show or --compile-only, not both")
    if (show or compile_only) and (quick or trace is not None):
        raise InputError(f"{'--show' if show else '--compile-only'} tunes nothing, so it takes no --quick or --trace")
    if target is not None and not compile_only:
        raise InputError("--target goes with --compile-only; tuning needs the GPU itself")
    chosen = [operation for operation in OPERATIONS if not operations or operation in operations]
    opened = open_default_device(device)
    if show:
        print_in_use(opened, chosen, as_json)
    elif compile_only:
        _compile_only(_target(target, opened), chosen, as_json)
    else:
        _tune(opened, chosen, quick, trace, as_json)


def open_default_device(name: str | None) -> Device:
    try:
        return open_device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    except ValueError as error:
        raise InputError(str(error)) from None


def _tune(device: Device, operations: Sequence[str], quick: bool, trace: str | None, as_json: bool) -> None:
    started, variants = time.monotonic(), variants_for("auto", device)
    key, path = key_of(device), user_folder() / file_name(device)
    sizes = {operation: sizes_for(operation, quick=quick) for operation in operations}
    if trace is not None:
        sizes = _sizes_of_trace(trace, operations, quick)
    results = []
    try:
        store.check_writable(path, key)
        if isinstance(device, GpuDevice):
            _get_gpu_ready(device, list(sizes), variants)
        effort, new_device = search.QUICK if quick else search.FULL, partial(open_device, device.torch_device)
        with progress("tuning", sum(map(len, sizes.values()))) as on_progress:
            advance = partial(next, map(on_progress, itertools.count(1)))
            for operation, own in sizes.items():
                try:
                    tuned = search.tune_operation(operation, own, new_device, variants, effort, advance)
                except Exception as error:  # The kernels that set trials up, or the device itself, have failed.
                    print_error(f"tuning stopped at {operation}: {first_line(error)}; run `fusedpool doctor`")
                    raise typer.Exit(1) from None
                store.save(path, key, {operation: tuned.choices})  # So an interrupted run keeps what it has found.
                results.append(tuned)
    except store.StoreError as error:
        raise InputError(str(error)) from None

    for tuned in results:
        for setting, reason in tuned.dropped.items():
            warn(f"dropped {tuned.operation} with {setting}: it {reason}")
    seconds = round(time.monotonic() - started, 1)
    if as_json:
        described = {tuned.operation: describe_tuned(tuned) for tuned in results}
        print_json({"key": asdict(key), "table": str(path), "seconds": seconds, "operations": described})
    else:
        print_tuned(key, results, "auto" if len(variants) > 1 else variants[0])
        print_line(f"\nwrote {path} in {seconds:,.1f} s")
    if broken := [tuned.operation for tuned in results if tuned.broken_defaults]:
        print_error(f"the default kernels of {', '.join(broken)} fail on this device; run `fusedpool doctor`")
        raise typer.Exit(1)


def _sizes_of_trace(path: str, operations: Sequence[str], quick: bool) -> dict[str, tuple[int, ...]]:
    traffic = Traffic()
    try:
        requests = read_trace(path, limit=_QUICK_TRACE_REQUESTS if quick else _TRACE_REQUESTS)
        for page_size in _TRACE_PAGE_SIZES:
            config = Config(model="swa", page_size=page_size, backend=cast(str, traffic.backend))
            with progress(f"replaying at page size {page_size}", len(requests)) as on_progress:
                run_replay(requests, config, on_progress=on_progress)
    except ReplayError as error:
        raise InputError(str(error)) from None
    seen = traffic.sizes()
    if not seen.keys() & operations:
        raise InputError(f"this trace gives no sizes for {', '.join(operations)}; it does for {', '.join(seen)}")
    return {operation: seen[operation] for operation in operations if operation in seen}


def _get_gpu_ready(device: GpuDevice, operations: Sequence[str], variants: Sequence[str]) -> None:
    free, total = torch.cuda.mem_get_info(device.torch_device)
    if total - free > _BUSY_SHARE * total:
        warn(
            f"{1 - free / total:.0%} of this GPU's memory is in use; a server on it would slow down, and skew the times"
        )
    torch.cuda.set_device(device.torch_device)  # Timing uses the current GPU's stream.
    if "triton" in variants:  # Fill its disk cache on many cores. What fails here fails again later, and is reported.
        target = _target(None, device)
        _compile(target, [(name, build) for name in operations for build in builds("triton", name, amd=target.amd)])


def _target(name: str | None, device: Device) -> Target:
    if name is None and not isinstance(device, GpuDevice):
        raise InputError("with no GPU, --compile-only needs a target, such as --target sm_90 or --target gfx942")
    try:
        return Target.parse(key_of(device).architecture if name is None else name)
    except ValueError as error:
        raise InputError(f"--target: {error}") from None


def _compile(target: Target, jobs: Sequence[Job]) -> list[Mapping[str, Any]]:
    results: list[Mapping[str, Any]] = []
    with progress("compiling", len(jobs)) as on_progress:
        for result in compile_all(target, jobs):
            results.append({"error": result} if isinstance(result, str) else asdict(result))
            on_progress(len(results))
    return results


def _compile_only(target: Target, operations: Sequence[str], as_json: bool) -> None:
    skipped = {variant: reason for variant in target.variants if (reason := why_no_compiler(variant))}
    if len(skipped) == len(target.variants):
        raise InputError(f"nothing here compiles for {target.arch}: {'; '.join(skipped.values())}")
    for variant, reason in skipped.items():
        warn(f"the {variant} candidates are left out: {reason}")
    jobs: list[Job] = []
    results: list[Mapping[str, Any]] = []
    for variant in (variant for variant in target.variants if variant not in skipped):
        own = [(operation, build) for operation in operations for build in builds(variant, operation, amd=target.amd)]
        jobs += own
        results += _compile(target, own)  # Apart, so that one compiler's crash does not cost the other's results.
    kernels = sorted(zip(jobs, results, strict=True), key=lambda kernel: operations.index(kernel[0][0]))
    if as_json:
        listed = [{"operation": name, **describe_setting(setting), **result} for (name, setting), result in kernels]
        print_json({"target": target.arch, "warp_size": target.warp_size, "skipped": skipped, "kernels": listed})
    else:
        print_line(f"{target.arch}, {target.warp_size} threads a warp; one kernel serves one block and many\n")
        rows: list[Sequence[str]] = [("operation", "setting", "registers", "spilled B", "shared B")]
        for (name, setting), result in kernels:
            figures = ("failed", "-", "-") if "error" in result else (f"{number:,}" for number in result.values())
            rows.append((name, str(setting), *figures))
        print_columns(rows, "<<>>>")
    if failed := [(job, result["error"]) for job, result in kernels if "error" in result]:
        (name, setting), cause = failed[0]
        print_error(f"{len(failed)} of {len(jobs)} kernels do not compile; the first, {name} with {setting}: {cause}")
        raise typer.Exit(1)
