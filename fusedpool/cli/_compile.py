"""`fusedpool tune --compile-only`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple

from fusedpool.autotune.resources import Job, Resources, Target, compile_all, why_no_compiler
from fusedpool.autotune.space import builds
from fusedpool.cli._terminal import CheckFailed, InputError, print_columns, print_json, print_lines, progress, warn
from fusedpool.runtime.device import Device, GpuDevice
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.files import describe_setting

Compiled = Mapping[Job, Resources | str]  # a string says why that kernel did not compile


def choose_target(name: str | None, device: Device) -> Target:
    """What `--target` names, or else the device's own architecture."""
    if name is None and not isinstance(device, GpuDevice):
        raise InputError("with no GPU, --compile-only needs a target, such as --target sm_90 or --target gfx942")
    try:
        return Target.parse(key_of(device).architecture if name is None else name)
    except ValueError as error:
        raise InputError(f"--target: {error}") from None


def compile_candidates(target: Target, variant: str, operations: Sequence[str]) -> Compiled:
    jobs = [(operation, build) for operation in operations for build in builds(variant, operation, amd=target.amd)]
    compiled = {}
    with progress("compiling", len(jobs)) as on_progress:
        for job, result in zip(jobs, compile_all(target, jobs), strict=True):
            compiled[job] = result
            on_progress()
    return compiled


def report_resources(target: Target, operations: Sequence[str], as_json: bool) -> None:
    skipped = {variant: reason for variant in target.variants if (reason := why_no_compiler(variant))}
    if len(skipped) == len(target.variants):
        raise InputError(f"nothing here compiles for {target.arch}: {'; '.join(skipped.values())}")
    found: dict[Job, Resources | str] = {}
    for variant in target.variants:  # One at a time, so that one compiler's crash does not cost the other's results.
        if variant in skipped:
            warn(f"the {variant} candidates are left out: {skipped[variant]}")
        else:
            found.update(compile_candidates(target, variant, operations))
    compiled = {job: found[job] for job in sorted(found, key=lambda job: operations.index(job[0]))}

    if as_json:
        _print_json(target, skipped, compiled)
    else:
        _print_table(target, compiled)
    if failed := [(job, result) for job, result in compiled.items() if isinstance(result, str)]:
        (operation, setting), cause = failed[0]
        count = f"{len(failed)} of {len(compiled)}"
        raise CheckFailed(f"{count} kernels do not compile; the first, {operation} with {setting}: {cause}")


def _print_json(target: Target, skipped: Mapping[str, str], compiled: Compiled) -> None:
    kernels = []
    for (operation, setting), result in compiled.items():
        outcome = {"error": result} if isinstance(result, str) else asdict(result)
        kernels.append({"operation": operation, **describe_setting(setting), **outcome})
    print_json({"target": target.arch, "warp_size": target.warp_size, "skipped": skipped, "kernels": kernels})


def _print_table(target: Target, compiled: Compiled) -> None:
    print_lines(f"{target.arch}, {target.warp_size} threads a warp; one kernel serves one block and many", "")
    rows: list[Sequence[str]] = [("operation", "setting", "registers", "spilled B", "shared B")]
    for (operation, setting), result in compiled.items():
        figures = ("failed", "-", "-") if isinstance(result, str) else (f"{number:,}" for number in astuple(result))
        rows.append((operation, str(setting), *figures))
    print_columns(rows, "<<>>>")
