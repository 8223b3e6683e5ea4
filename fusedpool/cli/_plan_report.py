"""What `fusedpool replay` prints for a model's config or a running server."""

from dataclasses import replace

from fusedpool.cli._replay_report import print_report
from fusedpool.cli._terminal import print_lines, print_table
from fusedpool.replay.config import Config
from fusedpool.replay.fit import Fit
from fusedpool.replay.plan.advice import TP_SIZES
from fusedpool.replay.plan.answers import Plan, Pools
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.plan.server import Server
from fusedpool.replay.report import Report
from fusedpool.replay.trace import Trace


def print_plan(
    trace: Trace,
    config: Config,
    report: Report,
    fit: Fit | None,
    plan: Plan,
    server: Server | RunningServer,
    asked_tp: int,
) -> None:
    if isinstance(server, Server):
        if not fit:
            print_report(trace, config, report, None)
            print_lines()
        _print_model(plan, server)
    else:
        print_lines(f"{plan.architecture}, as it runs: {len(trace):,} requests of {trace.name}", style="bold")
    print_lines()
    _print_pools(plan)
    print_lines()
    _print_sides(plan)
    print_lines("", "assumed:", *(f"- {note}" for note in plan.assumptions))
    if fit:
        _print_flags(plan, fit, len(trace))
    if plan.fits is False and isinstance(server, Server):
        _print_shortfall(plan, replace(server, tp=asked_tp), server)
    elif plan.fits is False:
        print_lines("", "the server's pools are smaller than the least, so memory holds requests back", style="bold")


def _print_model(plan: Plan, server: Server) -> None:
    kinds = {
        "full": "layers of full attention",
        "window": f"with a window of {server.model.window or 0:,}",
        "state": "with state",
    }
    layers = [f"{count} {kind}" for pool, kind in kinds.items() if (count := server.model.num_layers[pool])]
    print_lines(f"{plan.architecture} on {server}: {', '.join(layers)}", style="bold")
    if server.gpu and plan.weights_gb is not None and plan.free_gb is not None:
        whole = server.gpu.mib / 1024
        kept = whole - plan.weights_gb - plan.free_gb
        print_lines(
            f"each GPU: {whole:,.1f} GB - {kept:,.1f} for activations, requests and the driver "
            f"- {plan.weights_gb:,.1f} of weights = {plan.free_gb:,.1f} GB for pools"
        )
    else:
        print_lines(f"each GPU: {plan.weights_gb:,.1f} GB of weights")


def _print_pools(plan: Plan) -> None:
    is_fitted = plan.pools.sglang_flags is not None
    named = {"now": plan.running, "least": plan.pools if is_fitted else None, "best split": plan.best_split}
    columns = {name: pools for name, pools in named.items() if pools} or {"replayed": plan.pools}
    sets, rows = list(columns.values()), []
    for name in sets[0].sizes:
        rows.append([name, *(_number(pools.sizes.get(name)) for pools in sets)])
        if name in sets[0].pool_gb:
            unit = plan.unit_bytes["full" if name == "unified" else name]
            rows.append([f"  GB, at {unit:,} bytes", *(_number(pools.pool_gb[name], 2) for pools in sets)])
    if len(sets[0].pool_gb) > 1:
        rows.append(["total GB", *(_number(pools.total_gb, 2) for pools in sets)])
    if is_fitted:  # A running server may be on either side, so how pools do is never shown without saying on which.
        for label in ("running limit", "wait p99 / max", "retractions"):
            rows.append([label, *(_outcome(pools)[label] for pools in sets)])
    side = "with the plugin" if plan.flags_for == "plugin" else "without the plugin"
    print_table([side if is_fitted else "pool", *columns], rows)


def _print_sides(plan: Plan) -> None:
    memory = "the server's pools" if plan.running else "the best split's memory" if plan.best_split else "these pools"
    if not plan.best_case:
        _print_pair(f"in {memory}", plan.with_plugin, plan.without_plugin)
        return
    print_lines(f"the log does not tell all the requests' output limits, so here are both ends, in {memory}", "")
    _print_pair("if they ask for just their output", **plan.best_case)
    print_lines()
    _print_pair("if they set no limit", plan.with_plugin, plan.without_plugin)


def _print_pair(title: str, with_plugin: Pools, without_plugin: Pools) -> None:
    ours, theirs = _outcome(with_plugin), _outcome(without_plugin)
    print_table((title, "with the plugin", "without"), [(label, ours[label], theirs[label]) for label in ours])


def _outcome(pools: Pools) -> dict[str, str]:
    return {
        "running limit": f"{pools.max_running:,}",
        "running, peak / mean": f"{pools.peak_running:,} / {pools.mean_running:,.1f}",
        "wait p99 / max": f"{pools.wait_seconds['p99']:,.1f} / {pools.wait_seconds['max']:,.1f} s",
        "retractions": f"{pools.retractions:,}",
        "rejected": f"{pools.rejected:,}",
        "work, in forward passes": f"{pools.work:,.0f}",
    }


def _number(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def _print_flags(plan: Plan, fit: Fit, num_requests: int) -> None:
    if plan.flags_for == "plugin":
        print_lines("", "the flags are for SGLang with the fusedpool plugin; for one without, add --no-decode-reserve")
    else:
        print_lines("", "the flags are for SGLang without the plugin; for one with, leave out --no-decode-reserve")
    least = f"least memory for {num_requests:,} requests, with no retraction and no wait over {fit.max_wait:,.2f} s"
    size = "" if plan.pools.total_gb is None else f": {plan.pools.total_gb:,.2f} GB on each GPU"
    print_lines("", f"{least} (--max-wait){size}", style="bold")
    print_lines(f"SGLang{', on larger GPUs' if _too_large(plan) else ''}: {plan.pools.sglang_flags}")
    if plan.best_split:
        memory = "the server's memory" if plan.free_gb is None else f"the {plan.free_gb:,.1f} GB on each GPU"
        is_now = plan.running and plan.running.sizes == plan.best_split.sizes
        print_lines("", f"best split of {memory}, {'which it has now' if is_now else 'to deploy'}", style="bold")
        print_lines(f"SGLang: {plan.best_split.sglang_flags}")


def _too_large(plan: Plan) -> bool:
    if plan.free_gb is None or plan.pools.total_gb is None:
        return plan.fits is False
    return plan.pools.total_gb >= plan.free_gb


def _print_shortfall(plan: Plan, asked: Server, server: Server) -> None:
    print_lines()
    if asked.tp != server.tp:
        print_lines(f"the weights do not fit {asked}, so this plan is for {server}", style="bold")
    if _too_large(plan):
        short = f"{plan.pools.total_gb:,.2f} GB of pools do not fit the {plan.free_gb:,.2f} GB on each of {server}"
        if plan.best_split:
            short += f"; use the best split, where the longest wait is {plan.best_split.wait_seconds['max']:,.1f} s"
        print_lines(short, style="bold")
    if plan.longest_context:
        print_lines(
            f"{server} cannot hold one request of {plan.context_tokens:,} tokens; for flags to deploy there, "
            f"give a --context-length of at most {plan.longest_context}, which leaves little memory for other requests",
            style="bold",
        )
    if plan.would_fit:
        print_lines(f"the weights and these pools would fit with any one of: {', '.join(plan.would_fit)}")
    else:
        print_lines(f"no set of up to {TP_SIZES[-1]} GPUs holds them; spread the traffic over several servers")
