"""`fusedpool replay`."""

from dataclasses import replace
from functools import wraps
from typing import Any

import typer

from fusedpool.cli._plan_report import print_plan
from fusedpool.cli._replay_options import Options
from fusedpool.cli._replay_report import print_problems, print_report, report_json
from fusedpool.cli._server import load_server
from fusedpool.cli._terminal import InputError, print_json, progress, warn
from fusedpool.replay.config import Config
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.plan.answers import Planner, PoolsFailed
from fusedpool.replay.plan.requests import first_share, with_unknown_caps, within_context
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.plan.server import Server
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import NO_LIMIT, Trace, burst
from fusedpool.replay.traces.reader import read_trace


@wraps(Options, assigned=("__annotations__",), updated=())  # typer then takes the fields for parameters.
def replay(**values: Any) -> None:
    """Run a request trace through the real pools, to see whether their sizes carry it.

    Exits with 1 on a leak, a marker mismatch or a pool fault.

    \b
    Examples:
      fusedpool replay trace.csv --model-config config.json --gpu H100 --tp 2 --fit
      fusedpool replay trace.csv --server-info server_info.json
      fusedpool replay trace.csv --model swa --verify --plot usage.png
      fusedpool replay trace.jsonl --model mamba-swa --policy lazy --unified
      fusedpool replay trace.csv --model swa --fit --max-wait 5
      fusedpool replay --burst 256x4096x3072 --model swa --window 128 \\
          --page-size 256 --full-tokens 2000128 --window-tokens 102400
    """
    options = Options(**values)
    server = load_server(options)
    config = options.config(server.settings() if server else {})
    _check(options, config)
    if options.plot:
        from fusedpool.replay.plot import check_plot_path, save_plot  # matplotlib is slow to import

        check_plot_path(options.plot)
    trace = _load_trace(options, config, server)
    fit, plan = None, None
    sizes = server.replay_sizes(trace, config) if isinstance(server, RunningServer) else None
    with progress("fitting, one replay at a time" if options.fit else "replaying", len(trace)) as on_progress:
        if options.fit:
            price = server.pool_bytes if server and server.is_priced else None
            fit = fit_sizes(trace, config, options.max_wait, on_progress, price)
            sizes, report = fit.sizes, fit.report
        if not fit or config.verify or options.plot:
            drawn = bool(options.plot)
            report, timeline = run_replay(trace, config, sizes=sizes, keep_timeline=drawn, on_progress=on_progress)
        if server and not report.failed:
            try:
                plan = Planner(trace, config, report, fit, on_progress).plan(server, options.tp or 1)
            except PoolsFailed as failure:
                report = failure.report
    if report.failed:
        fit = None
    if options.as_json:
        print_json(report_json(trace, config, report, fit, plan))
    elif server and plan:
        print_plan(trace, config, report, fit, plan, server, options.tp or 1)
    else:
        print_report(trace, config, report, fit)
    print_problems(report)
    if options.plot:
        runs = [(report, timeline)]
        if not config.decode_reserve:
            runs.append(run_replay(trace, replace(config, decode_reserve=True), sizes=sizes, keep_timeline=True))
        save_plot(runs, options.plot)
    if report.failed:
        raise typer.Exit(1)


def _check(options: Options, config: Config) -> None:
    kind = config.model
    if not config.windowed and options.given & {"window", "window_tokens"}:
        warn(f"--window and --window-tokens do nothing for --model {kind}; use swa or mamba-swa")
    if not config.stateful and options.given & {"state_slots", "state_tokens", "policy"}:
        warn(f"--state-slots, --state-tokens and --policy do nothing for --model {kind}; use mamba or mamba-swa")
    if not options.fit:
        options.refuse(("max_wait",), "{} is the delay that --fit allows; add --fit")
    if options.max_new_tokens:
        options.refuse(("ignore_eos",), "{} and --max-new-tokens each say what requests ask for; give one")


def _load_trace(options: Options, config: Config, server: Server | RunningServer | None) -> Trace:
    if options.trace is not None:
        options.refuse(("burst",), "give either a trace file or {}, not both")
        trace = read_trace(
            options.trace,
            limit=options.limit,
            time_unit=options.time_unit,
            block_tokens=options.block_tokens,
            turn_prompts=options.turn_prompts,
        )
    elif options.burst is not None:
        trace = burst(options.burst, limit=options.limit)
    else:
        raise InputError("give either a trace file or --burst, such as --burst 256x4096x3072")
    if options.ignore_eos or options.fit or server:  # Sizes to deploy must hold for the worst that the log allows.
        trace = with_unknown_caps(trace, 0 if options.ignore_eos else NO_LIMIT)
    if config.context_tokens:
        trace = within_context(trace, config, config.context_tokens)
    if trace.prefixes is None and (options.prefix_cache or options.host_tokens):
        warn(f"{trace.name} has no hash_ids, sessions or cached_tokens, so nothing is cached")
    elif options.host_tokens and not config.caches(trace):
        warn("--host-tokens does nothing with --no-prefix-cache")
    return first_share(trace, server.schedulers) if server else trace
