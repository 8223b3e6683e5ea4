"""What `fusedpool replay` prints."""

from dataclasses import asdict
from typing import Any

from fusedpool.cli._terminal import print_error, print_lines, print_table, warn
from fusedpool.replay.config import Config, context_length
from fusedpool.replay.fit import Fit
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.plan.answers import Plan
from fusedpool.replay.plan.requests import describe_caps
from fusedpool.replay.report import Report
from fusedpool.replay.trace import Trace


def report_json(trace: Trace, config: Config, report: Report, fit: Fit | None, plan: Plan | None) -> dict[str, Any]:
    result = asdict(report) | {"max_new_tokens": describe_caps(trace, config), "fit": None}
    if fit:
        flags = plan.pools.sglang_flags if plan else sglang_flags(trace, config, report)
        result["fit"] = {"max_wait": fit.max_wait, "replays": fit.replays, "sglang_flags": flags}
    return result | {"plan": asdict(plan)} if plan else result


def print_report(trace: Trace, config: Config, report: Report, fit: Fit | None) -> None:
    settings = [report.model, f"page {report.page_size:,}"]
    if config.windowed:
        settings.append(f"window {report.window:,}")
    if config.stateful:
        settings.append(config.policy)
    settings.append(report.admission)
    print_lines(f"{report.printable_trace}: {', '.join(settings)}", style="bold")
    print_lines(f"clock: {report.step_ms:g} ms a step + {report.token_us:g} us a token")
    print_lines(f"max_new_tokens: {describe_caps(trace, config)}", "")

    chosen = "fitted" if fit else "from the trace"
    given = {"full": config.full_tokens, "window": config.window_tokens, "state": config.state_slots}
    given["unified"] = any(given.values())
    pools = [
        (name, report.size_of(name).removesuffix(" tokens"), "given" if given[name] else chosen, f"{peak:.1%}")
        for name, peak in report.peak_usage.items()
    ]
    print_table(("pool", "tokens", "size", "peak usage"), pools)
    print_lines()
    rows = [
        ("completed", f"{report.completed:,} of {report.requests:,}"),
        ("rejected", f"{report.rejected:,}"),
        ("retractions", f"{report.retractions:,}"),
        ("tokens in / out", f"{report.input_tokens:,} / {report.output_tokens:,}"),
        ("peak running / limit", f"{report.peak_running:,} / {report.max_running:,}"),
        ("mean running", f"{report.mean_running:,.1f}"),
        ("wait p50 / p99 / max", " / ".join(f"{wait:,.2f}" for wait in report.wait_seconds.values()) + " s"),
    ]
    if report.prefix_cache:
        rows.append(("cache hit rate", f"{report.cache_hit_rate:.1%}"))
        rows.append(("spills / load-backs", f"{report.spills:,} / {report.load_backs:,}"))
    if config.stateful:
        rows.append(("checkpoints skipped", f"{report.skipped_checkpoints:,}"))
    if report.turns > 1:
        rows.append(("sessions closed early", f"{report.closed_sessions:,}"))
    rows += [
        ("steps", f"{report.steps:,} in {report.modelled_seconds:,.1f} modelled s"),
        ("work, in forward passes", f"{report.work:,.0f}"),
        ("launches / host syncs", f"{report.launches:,} / {report.host_syncs:,}"),
        ("leaked pages and slots" if config.stateful else "leaked pages", f"{report.leaked:,}"),
        ("marker mismatches", f"{report.marker_mismatches:,}" if report.verified else "not checked"),
        ("ran in", f"{report.wall_seconds:,.1f} s on {report.device} ({report.backend} back end)"),
    ]
    print_table(("", ""), rows)
    if fit:
        print_lines(
            "",
            f"smallest pools with no retraction and no wait over {fit.max_wait:g} s, from {fit.replays} replays",
            f"SGLang: {sglang_flags(trace, config, report)}",
            f"these pools hold a request of {context_length(trace, config):,} tokens (--context-length)",
        )


def print_problems(report: Report) -> None:
    if report.rejected:
        warn(f"{report.rejected:,} of {report.requests:,} requests can never fit; the first: {report.first_rejection}")
    if report.failed:
        faults = f"; first fault: {report.faults[0]}" if report.faults else ""
        print_error(
            f"the pools failed: {report.leaked:,} pages or slots lost, {report.marker_mismatches:,} mismatches{faults}"
        )
