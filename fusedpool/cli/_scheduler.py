"""`fusedpool bench --scheduler`."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import typer

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.bench.runner import describe_device
from fusedpool.bench.scheduler import runs, set_ups
from fusedpool.bench.scheduler.compare import Comparison, Spread, compare
from fusedpool.bench.scheduler.job import KINDS, SIDES, WORK, Job, RunFailed, StepCounts
from fusedpool.bench.scheduler.set_ups import BUILT_IN, TARGET_RUNNING, SetUp
from fusedpool.cli._server_flags import server_arguments
from fusedpool.cli._terminal import InputError, print_columns, print_error, print_json, print_lines, progress
from fusedpool.replay.config import Config
from fusedpool.replay.trace import ReplayError
from fusedpool.replay.traces.reader import read_trace
from fusedpool.sglang.startup import status

TRACE_REQUESTS = 1000
REPEATS = 3
_POOLS = "stock built {allocator} on {kv_pool}: {max_total_tokens:,} tokens of {kv_dtype}, at page size {page_size}"


@dataclass(frozen=True, kw_only=True)
class Options:
    device: torch.device
    backend: str
    flags: str
    as_json: bool
    model: str | None = None
    set_ups: Sequence[str] = ()
    running: Sequence[int] = ()
    trace: str | None = None
    chat: bool = False
    limit: int | None = None
    seed: int = 0
    repeats: int = REPEATS
    counts: bool = True


def bench_scheduler(options: Options) -> None:
    server = _server(options)
    for name in options.set_ups:
        if name not in BUILT_IN:
            raise InputError(f"there is no set-up {name!r}; choose from {', '.join(BUILT_IN)}")
    model, most_running = server.pop("model_path", options.model), server.pop("max_running_requests", None)
    if model is not None and options.set_ups:
        raise InputError("--set-up names a built-in model, so it does not go with --model")
    if most_running is not None and (options.running or type(most_running) is not int or most_running < 1):
        raise InputError("give the running requests once, as a positive number: --running or --max-running-requests")
    if options.limit is not None and options.trace is None:
        raise InputError("--limit needs --trace")
    if options.chat and options.trace is not None:
        raise InputError("--chat and --trace each name the traffic; give one")
    traced = None
    if options.trace is not None:
        try:
            trace = read_trace(options.trace, limit=options.limit or TRACE_REQUESTS)
        except ReplayError as error:
            raise InputError(str(error)) from None
        traced = set_ups.trace_traffic(trace, Config.step_ms, options.seed)
    chosen = [BUILT_IN[name] for name in dict.fromkeys(options.set_ups or BUILT_IN)]
    if model is not None:
        chosen = [SetUp(model, {"model_path": model})]
    if traced and not options.set_ups:  # It would be dense-page-1 again.
        chosen = [set_up for set_up in chosen if not set_up.chat]
    elif options.chat:
        chosen = [replace(set_up, chat=True) for set_up in chosen if options.set_ups or not set_up.chat]
    as_built = not (options.flags or traced or options.chat) and options.device.type == "cpu"
    jobs = []
    for set_up, running in itertools.product(chosen, options.running or [most_running or TARGET_RUNNING]):
        requests = traced or (set_ups.chat_traffic if set_up.chat else set_ups.drawn_traffic)(running, options.seed)
        sized = {**set_ups.sized_server(set_up, running, requests), **server}
        target = set_up.target if as_built and running >= TARGET_RUNNING else None
        jobs.append((set_up.name, Job(server=sized, configs=set_up.configs, requests=requests), target))
    rows, hardware = _compare_all(jobs, options), describe_device(options.device)
    if options.as_json:
        about = {"device": str(options.device), "hardware": hardware, "sglang": status.sglang_version()}
        print_json({**about, "seed": options.seed, "repeats": options.repeats, "rows": list(map(asdict, rows))})
        return
    even = f"prompts of about {set_ups.PROMPT_TOKENS} tokens, outputs of about {set_ups.NEW_TOKENS}"
    chat = (
        f"chat: prompts of about {set_ups.CHAT_PROMPT_TOKENS} tokens, outputs of about {set_ups.CHAT_NEW_TOKENS} "
        f"of the {set_ups.CHAT_ASKED_TOKENS:,} asked for"
    )
    kinds = dict.fromkeys(chat if set_up.chat else even for set_up in chosen)
    _print_rows(rows, options, options.trace or "; ".join(kinds))


def _server(options: Options) -> dict[str, Any]:
    device = {"device": options.device.type, "base_gpu_id": options.device.index or 0}
    server = device | server_arguments(options.flags)
    if server["device"] == "cpu" and server.get("enable_hierarchical_cache"):
        raise InputError("the hierarchical cache copies to and from a GPU; omit it, or add --device cuda")
    return server


def _compare_all(jobs: Sequence[tuple[str, Job, float | None]], options: Options) -> list[Comparison]:
    if status.untested(status.sglang_version()):
        raise InputError(f"--scheduler needs SGLang and the plugin: {status.describe()}")
    done, rows = itertools.count(1), []
    with (
        runs.open_runner(options.device.type, options.backend) as runner,
        progress("measuring", len(jobs) * (options.repeats + options.counts)) as on_progress,
    ):
        for name, job, target in jobs:
            try:
                rows.append(
                    compare(
                        name,
                        job,
                        runner,
                        repeats=options.repeats,
                        counts=options.counts,
                        target=target,
                        on_run=lambda: on_progress(next(done)),
                    )
                )
            except RunFailed as error:
                print_error(f"{name}: {error}")
                raise typer.Exit(1) from None
    return rows


def _print_rows(rows: Sequence[Comparison], options: Options, traffic: str) -> None:
    print_lines(f"fusedpool beside stock SGLang {status.sglang_version()}: its scheduler, with no model", style="bold")
    print_lines(f"{options.device} ({describe_device(options.device)}), {traffic}")
    if rows[0].name not in BUILT_IN:
        print_lines(_POOLS.format_map(rows[0].pools))
    print_lines("")
    header = ["", "limit", "step us", "gain", "memory us", "gain", "target"]
    print_columns([header, *map(_time_cells, rows)], "<>>>>><")
    print_lines("")
    print_columns(
        [["", "limit", "running", "occupancy", "work", "passes", "gain in scheduler time"], *map(_load_cells, rows)],
        "<>>>>>>",
    )
    print_lines("")
    header = ["", "limit", "steps to first token", "worst", "to last token", "retractions"]
    print_columns([header, *map(_service_cells, rows)], "<>>>>>")
    if options.counts:
        print_lines("")
        header = ["a step, mean (most)", "steps", *WORK, "more than stock"]
        print_columns([header, *(cells for row in rows for cells in _work_cells(row))], "<>>>>><")
    runs_said = f"{options.repeats} timed run{'s' * (options.repeats > 1)}"
    print_lines("", f"Pairs are stock/ours. Figures are medians of {runs_said}, with the range of a gain in brackets.")
    print_lines(
        "Running and occupancy are means over the decodes at which somebody waited.",
        f"Work is forward passes, and one more for each {TOKENS_PER_PASS} tokens computed; less is faster.",
        "A faster step raises throughput only where the scheduler is the bottleneck.",
    )


def _label(row: Comparison) -> list[str]:
    return [row.name, f"{row.server['max_running_requests']:,}"]


def _pair(row: Comparison, figure: str, form: str = ",.0f") -> str:
    return "/".join(format(getattr(getattr(row, side), figure).median, form) for side in SIDES)


def _gain(gain: Spread) -> str:
    median, low, high = (math.floor(value * 100) / 100 for value in (gain.median, gain.low, gain.high))
    return f"{median:.2f}x ({low:.2f}-{high:.2f})"


def _time_cells(row: Comparison) -> list[str]:
    target = "" if row.target is None else f"{row.target:g}x {row.verdict}"
    step, memory = _pair(row, "step_us"), _pair(row, "memory_us")
    return [*_label(row), step, _gain(row.step_gain), memory, _gain(row.memory_gain), target]


def _load_cells(row: Comparison) -> list[str]:
    def pair(figure: str, form: str) -> str:
        values = (getattr(getattr(row, side), figure) for side in SIDES)
        return "/".join("-" if value is None else format(value, form) for value in values)

    load = pair("running", ",.0f"), pair("occupancy", ".0%")
    return [*_label(row), *load, _pair(row, "work"), _pair(row, "passes"), _gain(row.run_gain)]


def _service_cells(row: Comparison) -> list[str]:
    waits = _pair(row, "first_token_steps", ",.1f"), _pair(row, "worst_first_token_steps")
    return [*_label(row), *waits, _pair(row, "last_token_steps"), _pair(row, "retractions")]


def _work_cells(row: Comparison) -> Iterator[list[str]]:
    yield ["{}, limit {}".format(*_label(row)), *[""] * (len(WORK) + 2)]
    for kind in reversed(KINDS):
        sides = [side.gpu_work.get(kind) for side in (row.stock, row.ours)]
        if any(sides):
            stock, ours = map(_means, sides)
            most = {work: "/".join(str(side.most[work] if side else 0) for side in sides) for work in WORK}
            cells = [f"{stock[work]:.1f}/{ours[work]:.1f} ({most[work]})" for work in WORK]
            more = [work for work in WORK if all(sides) and round(ours[work], 1) > round(stock[work], 1)]
            yield [f" {kind}", "/".join(str(side.steps if side else 0) for side in sides), *cells, ", ".join(more)]


def _means(counts: StepCounts | None) -> Mapping[str, float]:
    return {work: counts.totals[work] / counts.steps if counts else 0 for work in WORK}
