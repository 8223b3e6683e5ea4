"""`fusedpool replay`."""

import math
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fusedpool.cli._terminal import InputError, JsonFlag, console, print_error, print_json, print_table, progress, warn
from fusedpool.replay.config import Config
from fusedpool.replay.reader import read_trace
from fusedpool.replay.report import Report, run_replay
from fusedpool.replay.trace import MAX_TOKENS, ReplayError, Trace, burst


class Model(StrEnum):
    dense = "dense"
    swa = "swa"


class Backend(StrEnum):
    auto = "auto"
    cpu = "cpu"
    reference = "reference"
    triton = "triton"
    cuda = "cuda"
    hip = "hip"


class TimeUnit(StrEnum):
    s = "s"
    ms = "ms"
    us = "us"
    ns = "ns"


def _number(value: float) -> float:
    if math.isnan(value):  # which passes any min and max
        raise typer.BadParameter("nan is not a number.")
    return value


def _share(value: float) -> float:
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1.")
    return value


def replay(
    trace: Annotated[
        str | None, typer.Argument(metavar="TRACE", help="Azure, BurstGPT or Mooncake trace; - for standard input.")
    ] = None,
    burst_shape: Annotated[
        str | None, Option("--burst", metavar="NxINxOUT", help="Instead of a trace: N requests that arrive at once.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Replay only the first N requests to arrive.")] = None,
    time_unit: Annotated[TimeUnit | None, Option(help="Unit of numeric timestamps.  [default: detected]")] = None,
    model: Annotated[Model, Option(case_sensitive=False, help="swa adds a sliding-window pool.")] = Model.dense,
    page_size: Annotated[int, Option(min=1, max=65536, metavar="N", help="Tokens per page.")] = Config.page_size,
    full_tokens: Annotated[int | None, Option(metavar="N", help="Full pool size.  [default: from the trace]")] = None,
    window_tokens: Annotated[
        int | None, Option(metavar="N", help="Window pool size.  [default: from the trace]")
    ] = None,
    window: Annotated[
        int | None, Option(min=1, max=MAX_TOKENS, metavar="N", help=f"Sliding window.  [default: {Config.window}]")
    ] = None,
    no_decode_reserve: Annotated[
        bool, Option("--no-decode-reserve", help="Let admission take the window pages that the next decode needs.")
    ] = False,
    output_ratio: Annotated[
        float, Option(callback=_share, metavar="X", help="Share of future output that admission sets aside.")
    ] = Config.output_ratio,
    max_running: Annotated[
        int | None, Option(min=1, metavar="N", help="Most requests that run at once.  [default: up to 1024]")
    ] = None,
    chunk_tokens: Annotated[
        int, Option(min=1, max=MAX_TOKENS, metavar="N", help="Most tokens in a prefill step.")
    ] = Config.chunk_tokens,
    draft_tokens: Annotated[
        int, Option(min=0, max=256, metavar="N", help="Speculative tokens per decode; refused ones are rolled back.")
    ] = Config.draft_tokens,
    draft_accept: Annotated[
        float, Option(min=0, max=1, callback=_number, metavar="X", help="Chance that a draft token is accepted.")
    ] = Config.draft_accept,
    step_ms: Annotated[
        float, Option(min=0, max=1e6, callback=_number, metavar="X", help="Clock: milliseconds per step.")
    ] = Config.step_ms,
    token_us: Annotated[
        float, Option(min=0, max=1e6, callback=_number, metavar="X", help="Clock: microseconds per token in a step.")
    ] = Config.token_us,
    device: Annotated[str, Option(metavar="NAME", help="Where the pools live: cpu, cuda or cuda:N.")] = Config.device,
    backend: Annotated[Backend, Option(case_sensitive=False, help="Which kernels run.")] = Backend.auto,
    verify: Annotated[bool, Option("--verify", help="Mark every slot, and check it before it goes back.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw usage, requests and retractions.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a request trace through the real pools, to see whether their sizes carry it.

    Exits with 1 on a leak, a marker mismatch or a pool fault.

    \b
    Examples:
      fusedpool replay trace.csv --model swa --verify --plot usage.png
      fusedpool replay --burst 256x4096x3072 --model swa --window 128 \\
          --page-size 256 --full-tokens 2000128 --window-tokens 230400
    """
    config = Config(
        model=model.value,
        page_size=page_size,
        full_tokens=full_tokens,
        window_tokens=window_tokens,
        window=window or Config.window,
        max_running=max_running,
        chunk_tokens=chunk_tokens,
        decode_reserve=not no_decode_reserve,
        output_ratio=output_ratio,
        draft_tokens=draft_tokens,
        draft_accept=draft_accept,
        step_ms=step_ms,
        token_us=token_us,
        device=device,
        backend=backend.value,
        verify=verify,
    )
    if not config.windowed and (window or window_tokens is not None or no_decode_reserve):
        warn(f"--window, --window-tokens and --no-decode-reserve do nothing for --model {model}; use --model swa")
    try:
        if plot:
            from fusedpool.replay.plot import check_plot_path, save_plot  # matplotlib is slow to import

            check_plot_path(plot)
        requests = _load(trace, burst_shape, limit, time_unit)
        with progress("replaying", len(requests)) as on_progress:
            report, timeline = run_replay(requests, config, keep_timeline=bool(plot), on_progress=on_progress)
        if as_json:
            print_json(asdict(report))
        else:
            _print_summary(report, config)
        _print_problems(report)
        if plot:
            save_plot(report, timeline, plot)
    except ReplayError as error:
        raise InputError(str(error)) from None
    if report.failed:
        raise typer.Exit(1)


def _load(path: str | None, burst_shape: str | None, limit: int | None, time_unit: TimeUnit | None) -> Trace:
    if path is not None and burst_shape is None:
        return read_trace(path, limit=limit, time_unit=time_unit)
    if burst_shape is not None and path is None:
        return burst(burst_shape, limit=limit)
    raise InputError("give either a trace file or --burst, such as --burst 256x4096x3072" + ", not both" * bool(path))


def _print_summary(report: Report, config: Config) -> None:
    out = console()
    settings = [report.model, f"page {report.page_size:,}"]
    if config.windowed:
        settings += [f"window {report.window:,}", f"decode reserve {'on' if report.decode_reserve else 'off'}"]
    name = "".join(char if char.isprintable() else "?" for char in report.trace)
    out.print(f"{name}: {', '.join(settings)}", style="bold", soft_wrap=True)
    out.print(f"clock: {report.step_ms:g} ms a step + {report.token_us:g} us a token\n", soft_wrap=True)

    given = {"full": config.full_tokens, "window": config.window_tokens}
    pools = [
        (name, f"{tokens:,}", "given" if given[name] else "from the trace", f"{report.peak_usage[name]:.1%}")
        for name, tokens in report.pool_tokens.items()
    ]
    print_table(("pool", "tokens", "size", "peak usage"), pools)
    out.print()
    rows = [
        ("completed", f"{report.completed:,} of {report.requests:,}"),
        ("rejected", f"{report.rejected:,}"),
        ("retractions", f"{report.retractions:,}"),
        ("tokens in / out", f"{report.input_tokens:,} / {report.output_tokens:,}"),
        ("peak running / limit", f"{report.peak_running:,} / {report.max_running:,}"),
        ("wait p50 / p99 / max", " / ".join(f"{wait:,.2f}" for wait in report.wait_seconds.values()) + " s"),
        ("steps", f"{report.steps:,} in {report.modelled_seconds:,.1f} modelled s"),
        ("launches / host syncs", f"{report.launches:,} / {report.host_syncs:,}"),
        ("leaked pages", f"{report.leaked:,}"),
        ("marker mismatches", f"{report.marker_mismatches:,}" if report.verified else "not checked"),
        ("ran in", f"{report.wall_seconds:,.1f} s on {report.device} ({report.backend} back end)"),
    ]
    print_table(("", ""), rows)


def _print_problems(report: Report) -> None:
    if report.rejected:
        warn(f"{report.rejected:,} of {report.requests:,} requests can never fit; the first: {report.first_rejection}")
    if report.failed:
        faults = f"; first fault: {report.faults[0]}" if report.faults else ""
        print_error(
            f"the pools failed: {report.leaked:,} pages leaked, {report.marker_mismatches:,} mismatches{faults}"
        )
