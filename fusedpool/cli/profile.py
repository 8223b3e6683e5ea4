"""`fusedpool profile`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from fusedpool.cli._terminal import JsonFlag, console, print_json, print_lines, print_table, printable, progress, warn
from fusedpool.profiles.capture import Tool, capture, default_tool
from fusedpool.profiles.files import summarize_paths
from fusedpool.profiles.summary import OperationRow, Summary, SyncRow
from fusedpool.profiles.timeline import PREFIX, NotAProfile

SHORT_REPLAY = "replay --burst 24x480x80 --model mamba-swa --window 64 --no-decode-reserve --verify"
OTHER_KERNELS_SHOWN = 10
_WHY_EMPTY = {Tool.torch: ": no process called a pool", Tool.ncu: ": no fusedpool kernel ran on a GPU"}
_HOW_TO_VIEW = {
    Tool.nsys: "; open the .nsys-rep in nsys-ui",
    Tool.ncu: "; open it in ncu-ui",
    Tool.torch: "; open a trace at https://ui.perfetto.dev",
}

profile = typer.Typer(rich_markup_mode=None)


@profile.callback(invoke_without_command=True)
def _root(context: typer.Context) -> None:
    """Capture a timeline in which each pool operation is a named range, or summarize one.

    \b
    Examples:
      fusedpool profile run
      fusedpool profile summarize report.sqlite
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


@profile.command(short_help="Run a command under a profiler.", context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str] | None, Argument(metavar="COMMAND", help="What to profile, after --.  [default: a short replay]")
    ] = None,
    tool: Annotated[
        Tool | None, Option(case_sensitive=False, help="[default: nsys or rocprofv3 on a GPU that has it, else torch]")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new or empty folder.  [default: fusedpool-profile-DATE-TIME]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a command under a profiler, with ranges on, and summarize the result.

    End a server with Ctrl-C. Exits with the command's own status.

    \b
    Examples:
      fusedpool profile run
      fusedpool profile run --tool nsys -- python -m sglang.launch_server ...
    """
    tool = tool or default_tool()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = command or [sys.executable, "-m", "fusedpool", *SHORT_REPLAY.split(), "--device", device]
    status, folder, num_lost_parts = capture(tool, command, output, quiet=as_json)
    if status:
        culprit = "the command" if tool is Tool.torch else f"{tool} or the command"
        warn(f"{culprit} ended with status {status}")
    if num_lost_parts:
        warn(f"{num_lost_parts} of the command's processes ended before writing the last part of their trace")

    files = sorted(str(file) for file in folder.rglob("*") if file.is_file())
    summary = None
    if not files:
        failed = num_lost_parts if tool is Tool.torch else status
        warn(f"{tool} wrote nothing to {folder}" + ("" if failed else _WHY_EMPTY.get(tool, "")))
    elif tool is not Tool.ncu:
        try:
            summary = _summarize([folder])
        except NotAProfile as error:
            warn(str(error))

    if as_json:
        totals = asdict(summary) if summary else {"kernels": None, "kernel_time_ns": None}
        print_json(
            {**totals, "tool": tool, "files": files, "output": str(folder), "command": command, "status": status}
        )
    else:
        if summary:
            print_lines()
            _print_summary(summary)
        if files:
            print_lines("", f"The profile is in {folder}{_HOW_TO_VIEW.get(tool, '')}")
    raise typer.Exit(status)


@profile.command(short_help="Add a profile up, per operation and per kernel.")
def summarize(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="nsys SQLite exports, rocprofv3 output or torch traces, or their folder."),
    ],
    as_json: JsonFlag = False,
) -> None:
    """Show calls, host time, device time and copies per operation and per kernel, and flag host syncs.

    \b
    Examples:
      fusedpool profile summarize report.sqlite
      fusedpool profile summarize 3100_results.db
      fusedpool profile summarize rocprof-output/ --json
    """
    summary = _summarize(paths)
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)


def _summarize(paths: list[Path]) -> Summary:
    with progress("reading", 100) as on_progress:
        summary = summarize_paths(paths, lambda share: on_progress(round(100 * share)))
    for message in summary.warnings:
        warn(message)
    for row in summary.by_sync:
        if not row.expected:
            warn(f"host sync inside {PREFIX}{row.operation}: {row.calls:,} x {row.call}, {_us(row.host_time_ns)} us")
    return summary


def _print_summary(summary: Summary) -> None:
    source = summary.files[0] + (f" and {len(summary.files) - 1} more" if summary.files[1:] else "")
    print_lines(f"{summary.tool} profile: {source}", style="bold")
    totals = [
        ("kernels", f"{summary.kernels:,} in {summary.kernel_time_ns:,} ns"),
        ("copies", f"{summary.copies:,} in {summary.copy_time_ns:,} ns"),
        ("bytes copied", "not recorded" if summary.copy_bytes is None else f"{summary.copy_bytes:,}"),
        ("CUDA or HIP calls", f"{summary.api_calls:,} in {summary.api_time_ns:,} ns"),
        ("ranges: fusedpool's / others", f"{summary.ranges:,} / {summary.other_ranges:,}"),
        ("host syncs: in fusedpool / elsewhere", f"{summary.host_syncs:,} / {summary.other_host_syncs:,}"),
    ]
    print_table(("", ""), totals)
    print_lines()
    if summary.by_operation:
        header = "operation", "calls", "size", "host us", "device us", "copies", "syncs"
        print_table(header, map(_operation_cells, summary.by_operation))
    else:
        print_lines("There are no fusedpool ranges. FUSEDPOOL_PROFILE=1 switches them on.")
    if summary.by_kernel:
        print_lines()
        _print_kernels(summary)
    if summary.by_sync:
        print_lines()
        print_table(("host sync in", "call", "calls", "host us", "expected"), map(_sync_cells, summary.by_sync))


def _operation_cells(row: OperationRow) -> list[str]:
    size = "" if row.mean_size is None else f"{row.mean_size:,.0f}"
    times = _us(row.host_time_ns), _us(row.kernel_time_ns + row.copy_time_ns)
    return [row.name, f"{row.calls:,}", size, *times, f"{row.copies:,}", f"{row.host_syncs:,}"]


def _sync_cells(row: SyncRow) -> list[str]:
    return [
        row.operation,
        printable(row.call),
        f"{row.calls:,}",
        _us(row.host_time_ns),
        "yes" if row.expected else "NO",
    ]


def _print_kernels(summary: Summary) -> None:
    ours = [row for row in summary.by_kernel if row.name.startswith("fusedpool_")]
    others = [row for row in summary.by_kernel if not row.name.startswith("fusedpool_")]
    width = max(console().width - 38, 30)
    rows = [
        (_shortened(row.name, width), f"{row.calls:,}", _us(row.host_time_ns), _us(row.kernel_time_ns))
        for row in ours + others[:OTHER_KERNELS_SHOWN]
    ]
    print_table(("kernel", "calls", "host us", "device us"), rows)
    if len(others) > OTHER_KERNELS_SHOWN:
        print_lines(f"and {len(others) - OTHER_KERNELS_SHOWN:,} more; --json lists them all")
    if count := summary.kernels_without_launch:
        print_lines(f"{count:,} kernels have no launch in the profile, so no host time or operation.")


def _us(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:,.1f}"


def _shortened(name: str, width: int) -> str:
    """C++ names are long, and templates differ anywhere, so drop what they all have first."""
    name = printable(name).removeprefix("void ").replace("at::native::", "").replace("<unnamed>::", "")
    return name if len(name) <= width else f"{name[: width - 3]}..."
