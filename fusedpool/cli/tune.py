"""`fusedpool tune`."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated

import torch
from typer import Option

from fusedpool.autotune import search, store
from fusedpool.autotune.buckets import Change, changes_between
from fusedpool.autotune.traffic import Traffic
from fusedpool.autotune.workloads import sizes_for
from fusedpool.cli._compile import choose_target, compile_candidates, report_resources
from fusedpool.cli._terminal import CheckFailed, InputError, JsonFlag, choose_names, open_device_option, progress, warn
from fusedpool.cli._tuning import Report, print_in_use
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.selfcheck import check_backend
from fusedpool.replay.config import Config
from fusedpool.replay.report import run_replay
from fusedpool.replay.traces.reader import read_trace
from fusedpool.replay.traces.units import TimeUnit
from fusedpool.runtime.backends import first_line, tables_for, variants_for
from fusedpool.runtime.device import Device, GpuDevice, open_device
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.lookup import choose

_TRACE_REQUESTS, _QUICK_TRACE_REQUESTS = 2000, 200
_TRACE_PAGE_SIZES = (1, 16)
_BUSY_SHARE = 0.25  # of a GPU's memory. A server takes most of it.

Sizes = Mapping[str, Sequence[int]]  # what to tune each operation at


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
    time_unit: Annotated[
        TimeUnit | None, Option(help="Unit of the trace's numeric timestamps.  [default: detected]")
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
    chosen = sorted(choose_names("operation", operations, OPERATIONS), key=list(OPERATIONS).index)
    if show and compile_only:
        raise InputError("give --show or --compile-only, not both")
    if (show or compile_only) and (quick or trace is not None):
        raise InputError(f"{'--show' if show else '--compile-only'} tunes nothing, so it takes no --quick or --trace")
    if target is not None and not compile_only:
        raise InputError("--target goes with --compile-only; tuning needs the GPU itself")
    if time_unit is not None and trace is None:
        raise InputError("--time-unit goes with --trace")
    opened = open_device_option(device)
    if show:
        print_in_use(opened, chosen, as_json)
    elif compile_only:
        report_resources(choose_target(target, opened), chosen, as_json)
    elif trace is None:
        _tune(opened, {operation: sizes_for(operation, quick=quick) for operation in chosen}, quick, as_json)
    else:
        sizes = _sizes_of_trace(trace, time_unit, quick)
        _tune(opened, _only(sizes, chosen) if operations else sizes, quick, as_json)


def _tune(device: Device, sizes: Sizes, quick: bool, as_json: bool) -> None:
    started, variants, key = time.monotonic(), variants_for("auto", device), key_of(device)
    table, _shipped = sources = tables_for(device, variants, check_backend)
    backend = "auto" if len(variants) > 1 else variants[0]
    store.check_writable(table.path, key)
    if table.problem is not None:
        warn(f"tuned table {table.path} {table.problem}; all of it will be replaced")
    if isinstance(device, GpuDevice):
        _get_gpu_ready(device, list(sizes), variants)

    results: list[search.Tuned] = []
    changes: list[Change] = []
    effort = search.QUICK if quick else search.FULL
    new_device = partial(open_device, device.torch_device)
    with progress("tuning", sum(map(len, sizes.values()))) as on_size:
        for operation, own_sizes in sizes.items():
            try:
                tuned = search.tune_operation(operation, own_sizes, new_device, variants, effort, on_size)
            except Exception as error:  # The kernels that set trials up, or the device itself, have failed.
                cause = first_line(error)
                raise CheckFailed(f"tuning stopped at {operation}: {cause}; run `fusedpool doctor`") from None
            # Saved at once, so that an interrupted run keeps what it found.
            store.save(table.path, key, {operation: tuned.choices}, table.table)
            results.append(tuned)
            changes += changes_between(choose(sources, operation, variants).buckets, tuned.choices[backend], operation)

    for tuned in results:
        for setting, reason in tuned.dropped.items():
            warn(f"dropped {tuned.operation} with {setting}: it {reason}")
    Report(key, table.path, round(time.monotonic() - started, 1), backend, results, changes).print(as_json)
    if broken := [tuned.operation for tuned in results if tuned.has_broken_default]:
        raise CheckFailed(f"the default kernels of {', '.join(broken)} fail on this device; run `fusedpool doctor`")


def _sizes_of_trace(path: str, time_unit: TimeUnit | None, quick: bool) -> Sizes:
    traffic = Traffic()
    requests = read_trace(path, limit=_QUICK_TRACE_REQUESTS if quick else _TRACE_REQUESTS, time_unit=time_unit)
    for page_size in _TRACE_PAGE_SIZES:
        config = Config(model="swa", page_size=page_size, backend=traffic.backend)
        with progress(f"replaying at page size {page_size}", len(requests)) as on_progress:
            run_replay(requests, config, on_progress=on_progress)
    if not (sizes := traffic.sizes()):
        raise InputError("no request of this trace takes a slot, so it gives no sizes")
    return {operation: sizes[operation] for operation in OPERATIONS if operation in sizes}


def _only(sizes: Sizes, operations: Sequence[str]) -> Sizes:
    """A trace's sizes for the operations that were asked for by name."""
    if missing := [operation for operation in operations if operation not in sizes]:
        message = f"this trace gives no sizes for {', '.join(missing)}; it does for {', '.join(sizes)}"
        if len(missing) == len(operations):
            raise InputError(message)
        warn(message)
    return {operation: sizes[operation] for operation in operations if operation in sizes}


def _get_gpu_ready(device: GpuDevice, operations: Sequence[str], variants: Sequence[str]) -> None:
    free, total = torch.cuda.mem_get_info(device.torch_device)
    if total - free > _BUSY_SHARE * total:
        warn(
            f"{1 - free / total:.0%} of this GPU's memory is in use; a server on it would slow down, and skew the times"
        )
    torch.cuda.set_device(device.torch_device)  # Timing uses the current GPU's stream.
    if "triton" in variants:  # Fill its disk cache on many cores. What fails here fails again later, and is reported.
        compile_candidates(choose_target(None, device), "triton", operations)
