"""`fusedpool bench --scheduler`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.bench.placement import WORK
from fusedpool.bench.scheduler import runs, set_ups
from fusedpool.bench.scheduler.compare import Comparison, compare
from fusedpool.bench.scheduler.job import KINDS, Job, StepCounts
from fusedpool.bench.scheduler.set_ups import BUILT_IN, TARGET_RUNNING, Request, SetUp
from fusedpool.cli._bench_output import Settings, gain_cell, pair_cell, target_cell
from fusedpool.cli._server_flags import server_arguments
from fusedpool.cli._terminal import InputError, choose_names, print_columns, print_lines
from fusedpool.replay.config import Config
from fusedpool.replay.traces.reader import read_trace
from fusedpool.sglang.startup import status

TRACE_REQUESTS = 1000
_POOLS = "stock built {allocator} on {kv_pool}: {max_total_tokens:,} tokens of {kv_dtype}, at page size {page_size}"
_DRAWN = f"prompts of about {set_ups.PROMPT_TOKENS} tokens, outputs of about {set_ups.NEW_TOKENS}"
_CHAT = (
    f"chat: prompts of about {set_ups.CHAT_PROMPT_TOKENS} tokens, outputs of about {set_ups.CHAT_NEW_TOKENS} "
    f"of the {set_ups.CHAT_ASKED_TOKENS:,} asked for"
)


class Options(NamedTuple):
    """The options that need `--scheduler`, named as their flags. One that was not given is None or False."""

    set_up: list[str] | None
    model: str | None
    server_flags: str | None
    running: list[int] | None
    trace: str | None
    chat: bool
    limit: int | None
    seed: int | None
    no_counts: bool


def bench_scheduler(options: Options, settings: Settings) -> None:
    server, seed = _server(options, settings), options.seed or 0
    chosen, batch_limits = _set_ups(options, server.pop("model_path", options.model)), _batch_limits(options, server)
    traced = _traced_requests(options, seed)
    if status.untested(status.sglang_version()):
        raise InputError(f"--scheduler needs SGLang and the plugin: {status.describe()}")
    is_built_in = not (options.server_flags or traced or options.chat)
    has_targets = settings.device.type == "cpu" and is_built_in
    with runs.open_runner(settings.device.type, settings.backend) as runner:
        planned = []
        for set_up, running in itertools.product(chosen, batch_limits):
            requests = traced or (set_ups.chat_traffic if set_up.chat else set_ups.drawn_traffic)(running, seed)
            sized = set_ups.sized_server(set_up, running, requests) | server
            if set_up.target and is_built_in:
                sized |= set_ups.SAME_PASSES
            job = Job(server=sized, configs=set_up.configs, requests=requests)
            target = set_up.target if has_targets and running >= TARGET_RUNNING else None
            measure = partial(compare, set_up.name, job, runner, counts=not options.no_counts, target=target)
            planned.append((set_up.name, measure))
        rows = settings.measure(planned, untimed_runs=0 if options.no_counts else 1)
    if settings.as_json:
        settings.print_json(rows, sglang=status.sglang_version(), seed=seed)
    else:
        traffic = options.trace or "; ".join(dict.fromkeys(_CHAT if set_up.chat else _DRAWN for set_up in chosen))
        _print_rows(rows, settings, traffic)


def _server(options: Options, settings: Settings) -> dict[str, Any]:
    device = {"device": settings.device.type, "base_gpu_id": settings.device.index or 0}
    server = device | server_arguments(options.server_flags or "")
    if server["device"] == "cpu" and server.get("enable_hierarchical_cache"):
        raise InputError("the hierarchical cache copies to and from a GPU; omit it, or add --device cuda")
    return server


def _set_ups(options: Options, model: str | None) -> list[SetUp]:
    chosen = [BUILT_IN[name] for name in choose_names("set-up", options.set_up, BUILT_IN)]
    if model is not None:
        if options.set_up:
            raise InputError("--set-up names a built-in model, so it does not go with --model")
        chosen = [SetUp(model, {"model_path": model})]
    elif not options.set_up and (options.chat or options.trace is not None):
        chosen = [set_up for set_up in chosen if set_up.target]  # Under other traffic, the rest repeat `dense-page-1`.
    return [replace(set_up, chat=True) for set_up in chosen] if options.chat else chosen


def _batch_limits(options: Options, server: dict[str, Any]) -> list[int]:
    """How many requests may run, in each row of a set-up."""
    if (from_flags := server.get("max_running_requests")) is None:
        return options.running or [TARGET_RUNNING]
    if options.running or type(from_flags) is not int or from_flags < 1:
        raise InputError("give the running requests once, as a positive number: --running or --max-running-requests")
    return [from_flags]


def _traced_requests(options: Options, seed: int) -> list[Request] | None:
    if options.trace is None:
        if options.limit is not None:
            raise InputError("--limit needs --trace")
        return None
    if options.chat:
        raise InputError("--chat and --trace each name the traffic; give one")
    trace = read_trace(options.trace, limit=options.limit or TRACE_REQUESTS)
    return set_ups.trace_traffic(trace, Config.step_ms, seed)


def _print_rows(rows: Sequence[Comparison], settings: Settings, traffic: str) -> None:
    print_lines(f"fusedpool beside stock SGLang {status.sglang_version()}: its scheduler, with no model", style="bold")
    print_lines(f"{settings.device} ({settings.hardware}), {traffic}")
    if rows[0].name not in BUILT_IN:
        print_lines(_POOLS.format_map(rows[0].pools))
    for header, cells, aligns in (
        (["step us", "gain", "memory us", "gain", "target"], _time_cells, ">>>><"),
        (["running", "occupancy", "work", "passes", "gain in scheduler time"], _load_cells, ">>>>>"),
        (["steps to first token", "worst", "to last token", "retractions"], _latency_cells, ">>>>"),
    ):
        print_lines("")
        print_columns([["", "limit", *header], *([row.name, _limit(row), *cells(row)] for row in rows)], f"<>{aligns}")
    if rows[0].stock["gpu_work"]:
        print_lines("")
        header = ["a step, mean (most)", "steps", *WORK, "more than stock"]
        print_columns([header, *(line for row in rows for line in _gpu_work_lines(row))], "<>>>>><")
    print_lines(
        "",
        settings.legend("stock"),
        "Running and occupancy are means over the decodes at which somebody waited.",
        f"Work is forward passes, and one more for each {TOKENS_PER_PASS} tokens computed; less is faster.",
        "A faster step raises throughput only where the scheduler is the bottleneck.",
    )


def _limit(row: Comparison) -> str:
    return f"{row.server['max_running_requests']:,}"


def _pair(row: Comparison, figure: str, form: str = ",.0f") -> str:
    return pair_cell(row.stock[figure], row.ours[figure], form)


def _time_cells(row: Comparison) -> list[str]:
    step, memory = _pair(row, "step_us"), _pair(row, "memory_us")
    return [step, gain_cell(row.step_gain), memory, gain_cell(row.memory_gain), target_cell(row.target, row.verdict)]


def _load_cells(row: Comparison) -> list[str]:
    running, occupancy = _pair(row, "running"), _pair(row, "occupancy", ".0%")
    return [running, occupancy, _pair(row, "work"), _pair(row, "passes"), gain_cell(row.run_gain)]


def _latency_cells(row: Comparison) -> list[str]:
    first, worst = _pair(row, "first_token_steps", ",.1f"), _pair(row, "worst_first_token_steps")
    return [first, worst, _pair(row, "last_token_steps"), _pair(row, "retractions")]


def _gpu_work_lines(row: Comparison) -> Iterator[list[str]]:
    yield [f"{row.name}, limit {_limit(row)}"]
    for kind in reversed(KINDS):
        stock, ours = (side["gpu_work"].get(kind, StepCounts()) for side in (row.stock, row.ours))
        if stock.steps or ours.steps:
            cells = [
                f"{stock.mean(work):.1f}/{ours.mean(work):.1f} ({stock.most[work]}/{ours.most[work]})" for work in WORK
            ]
            more = [work for work in WORK if stock.steps and round(ours.mean(work), 1) > round(stock.mean(work), 1)]
            yield [f" {kind}", f"{stock.steps}/{ours.steps}", *cells, ", ".join(more)]
