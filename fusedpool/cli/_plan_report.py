"""What `fusedpool replay --model-config` prints."""

from dataclasses import asdict

from fusedpool.cli._replay_report import print_summary, report_json
from fusedpool.cli._terminal import print_json, print_lines, print_table
from fusedpool.replay.config import Config
from fusedpool.replay.fit import Fit
from fusedpool.replay.plan.advice import TP_SIZES
from fusedpool.replay.plan.answers import Plan, Pools
from fusedpool.replay.plan.server import Server
from fusedpool.replay.report import Report
from fusedpool.replay.trace import Trace


def print_plan(
    trace: Trace,
    config: Config,
    report: Report,
    fit: Fit | None,
    plan: Plan,
    asked: Server,
    server: Server,
    as_json: bool,
) -> None:
    if as_json:
        result = report_json(trace, config, report, fit) | {"plan": asdict(plan)}
        if fit:
            result["fit"]["sglang_flags"] = plan.pools.sglang_flags
        print_json(result)
        return
    if not fit:
        print_summary(trace, config, report, None)
        print_lines()
    print_lines(f"{plan.architecture} on {server}: {_layers(server)}", style="bold")
    if server.gpu and plan.free_gb is not None:
        whole = server.gpu.mib / 1024
        kept = whole - plan.weights_gb - plan.free_gb
        print_lines(
            f"each GPU: {whole:,.1f} GB - {kept:,.1f} for activations and the driver "
            f"- {plan.weights_gb:,.1f} of weights = {plan.free_gb:,.1f} GB for pools"
        )
    else:
        print_lines(f"each GPU: {plan.weights_gb:,.1f} GB of weights")
    print_lines()
    _print_pools(plan)
    print_lines("", "assumed:", *(f"- {note}" for note in plan.assumptions))
    if fit:
        least = f"least memory for {len(trace):,} requests, with no retraction and no wait over {fit.max_wait:,.2f} s"
        print_lines("", f"{least} (--max-wait): {plan.pools.total_gb:,.2f} GB on each GPU", style="bold")
        print_lines(f"SGLang{', on larger GPUs' if _too_large(plan) else ''}: {plan.pools.sglang_flags}")
    if plan.best_split:
        print_lines("", f"best split of the {plan.free_gb:,.1f} GB on each of {server}", style="bold")
        print_lines(f"SGLang: {plan.best_split.sglang_flags}")
    if plan.fits is False:
        _print_shortfall(plan, asked, server)


def _layers(server: Server) -> str:
    model = server.model
    layers = [f"{model.full_layers} layers of full attention"]
    if model.window:
        layers.append(f"{model.window_layers} with a window of {model.window:,}")
    if model.state_layers:
        layers.append(f"{model.state_layers} with state")
    return ", ".join(layers)


def _print_pools(plan: Plan) -> None:
    columns = {"least" if plan.pools.sglang_flags else "replayed": plan.pools}
    if plan.best_split:
        columns["best split"] = plan.best_split
    labels = [(name, f"{plan.unit_bytes.get(name, plan.unit_bytes['full']):,}") for name in plan.pools.sizes]
    labels += [(name, "") for name in ("total", "running limit", "wait p99 / max", "retractions")]
    cells = zip(labels, *map(_cells, columns.values()), strict=True)
    header = ["pool", "bytes each", *(word for name in columns for word in (name, "GB"))]
    print_table(header, ([cell for pair in row for cell in pair] for row in cells))


def _cells(pools: Pools) -> list[tuple[str, str]]:
    return [
        *((f"{size:,}", f"{pools.pool_gb[name]:,.2f}") for name, size in pools.sizes.items()),
        ("", f"{pools.total_gb:,.2f}"),
        (f"{pools.max_running:,}", ""),
        (f"{pools.wait_seconds['p99']:,.1f} / {pools.wait_seconds['max']:,.1f} s", ""),
        (f"{pools.retractions:,}", ""),
    ]


def _too_large(plan: Plan) -> bool:
    return plan.free_gb is not None and plan.pools.total_gb >= plan.free_gb


def _print_shortfall(plan: Plan, asked: Server, server: Server) -> None:
    print_lines()
    if asked.tp != server.tp:
        print_lines(f"the weights do not fit {asked}, so this plan is for {server}", style="bold")
    if _too_large(plan):
        short = f"{plan.pools.total_gb:,.2f} GB of pools do not fit the {plan.free_gb:,.2f} GB on each of {server}"
        if plan.best_split:
            short += f"; use the best split, where the longest wait is {plan.best_split.wait_seconds['max']:,.1f} s"
        print_lines(short, style="bold")
    if plan.would_fit:
        print_lines(f"the weights and these pools would fit with any one of: {', '.join(plan.would_fit)}")
    else:
        print_lines(f"no set of up to {TP_SIZES[-1]} GPUs holds them; spread the traffic over several servers")
