"""`fusedpool replay`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fusedpool.cli._plan_report import print_plan
from fusedpool.cli._replay_report import print_problems, print_report
from fusedpool.cli._server import (
    AttnDpOption,
    ContextOption,
    DraftConfigOption,
    DraftWeightsOption,
    EpOption,
    FractionOption,
    GpuOption,
    KVDtypeOption,
    ModelConfigOption,
    ServerInfoOption,
    ServerOptions,
    StateDtypeOption,
    TpOption,
    WeightsOption,
    load_server,
    number,
    share,
)
from fusedpool.cli._terminal import (
    Backend,
    Choice,
    InputError,
    JsonFlag,
    progress,
    warn,
)
from fusedpool.cli._traffic import (
    BlockTokensOption,
    BurstOption,
    LimitOption,
    TimeUnitOption,
    TraceArgument,
    TurnPromptsOption,
    load_traffic,
)
from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.plan.answers import Planner, PoolsFailed
from fusedpool.replay.plan.requests import first_share, with_unknown_caps, within_context
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import MAX_TOKENS, NO_LIMIT, ReplayError


class Model(Choice):
    dense = "dense"
    swa = "swa"
    mamba = "mamba"
    mamba_swa = "mamba-swa"


class Policy(Choice):
    lazy = "lazy"
    eager = "eager"


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except ReplayError as error:
        raise InputError(str(error)) from None


@_refusing_bad_input()
def replay(
    context: typer.Context,
    trace: TraceArgument = None,
    burst_shape: BurstOption = None,
    limit: LimitOption = None,
    time_unit: TimeUnitOption = None,
    block_tokens: BlockTokensOption = None,
    turn_prompts: TurnPromptsOption = None,
    model_config: ModelConfigOption = None,
    server_info: ServerInfoOption = None,
    gpu: GpuOption = None,
    tp: TpOption = None,
    attn_dp_size: AttnDpOption = 1,
    ep_size: EpOption = 1,
    context_length: ContextOption = None,
    kv_cache_dtype: KVDtypeOption = None,
    mamba_ssm_dtype: StateDtypeOption = None,
    mem_fraction_static: FractionOption = None,
    weights_gb: WeightsOption = None,
    draft_config: DraftConfigOption = None,
    draft_weights_gb: DraftWeightsOption = None,
    model: Annotated[
        Model, Option(case_sensitive=False, help="swa adds window pages, and mamba state slots.")
    ] = Model.dense,
    page_size: Annotated[
        int, Option(min=1, max=65536, metavar="N", help="Tokens per page; a plan takes SGLang's.")
    ] = Config.page_size,
    full_tokens: Annotated[int | None, Option(metavar="N", help="Full pool size.  [default: from the trace]")] = None,
    window_tokens: Annotated[
        int | None, Option(metavar="N", help="Window pool size.  [default: from the trace]")
    ] = None,
    window: Annotated[
        int | None, Option(min=1, max=MAX_TOKENS, metavar="N", help=f"Sliding window.  [default: {Config.window}]")
    ] = None,
    state_slots: Annotated[
        int | None,
        Option(
            min=1, max=MAX_STATE_SLOTS, metavar="N", help="State pool size.  [default: 4 or 5 a request, for up to 129]"
        ),
    ] = None,
    state_tokens: Annotated[
        int | None,
        Option(
            min=1, max=65536, metavar="N", help=f"A state slot's size, in tokens.  [default: {Config.state_tokens}]"
        ),
    ] = None,
    policy: Annotated[
        Policy | None, Option(case_sensitive=False, help="When the second checkpoint slot is taken.  [default: lazy]")
    ] = None,
    unified: Annotated[bool, Option("--unified", help="Put the memory of all the pools in one.")] = False,
    prefix_cache: Annotated[
        bool | None,
        Option("--prefix-cache/--no-prefix-cache", help="Share the prefixes that the log shows.  [default: on]"),
    ] = None,
    host_tokens: Annotated[
        int, Option(min=0, max=MAX_POOL_TOKENS, metavar="N", help="Host memory that the prefix cache spills to.")
    ] = Config.host_tokens,
    turns: Annotated[
        int, Option(min=1, max=1024, metavar="N", help="Split each request into a session of N turns.")
    ] = Config.turns,
    think_ms: Annotated[
        float, Option(min=0, max=1e9, callback=number, metavar="X", help="Pause between a session's turns.")
    ] = Config.think_ms,
    no_decode_reserve: Annotated[
        bool, Option("--no-decode-reserve", help="Admit as stock SGLang does, with no forecast.")
    ] = False,
    output_ratio: Annotated[
        float, Option(callback=share, metavar="X", help="Share of future output that admission sets aside.")
    ] = Config.output_ratio,
    max_running: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Most requests that run, or idle in a session.  [default: up to 1024]"),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(min=1, max=MAX_TOKENS, metavar="N", help="The output limit of requests that have none in the log."),
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Requests whose limit the log does not tell ask for just their output.")
    ] = False,
    chunk_tokens: Annotated[
        int, Option(min=1, max=MAX_TOKENS, metavar="N", help="Most tokens in a prefill step; --gpu sets it.")
    ] = Config.chunk_tokens,
    draft_tokens: Annotated[
        int, Option(min=0, max=256, metavar="N", help="Speculative tokens per decode; refused ones are rolled back.")
    ] = Config.draft_tokens,
    draft_accept: Annotated[
        float, Option(min=0, max=1, callback=number, metavar="X", help="Chance that a draft token is accepted.")
    ] = Config.draft_accept,
    step_ms: Annotated[
        float, Option(min=0, max=1e6, callback=number, metavar="X", help="Clock: milliseconds per step; --gpu sets it.")
    ] = Config.step_ms,
    token_us: Annotated[
        float, Option(min=0, max=1e6, callback=number, metavar="X", help="Clock: microseconds a token; --gpu sets it.")
    ] = Config.token_us,
    device: Annotated[str, Option(metavar="NAME", help="Where the pools live: cpu, cuda or cuda:N.")] = Config.device,
    backend: Annotated[Backend, Option(case_sensitive=False, help="Which kernels run.")] = Backend.auto,
    verify: Annotated[bool, Option("--verify", help="Mark every slot, and check it before it goes back.")] = False,
    fit: Annotated[bool, Option("--fit", help="Find the smallest pools that carry the trace.")] = False,
    max_wait: Annotated[
        float | None,
        Option(
            min=0,
            max=1e9,
            callback=number,
            metavar="SECONDS",
            help="Longest queueing delay for --fit.  [default: 1 more than with memory to spare]",
        ),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the replay; with --no-decode-reserve, beside fusedpool's.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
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
    given = {
        name for name in context.params if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    if context_length:
        given.add("context_tokens")
    options = ServerOptions(
        given=given,
        model_config=model_config,
        server_info=server_info,
        gpu=gpu,
        tp=tp,
        attn_dp_size=attn_dp_size,
        ep_size=ep_size,
        kv_cache_dtype=kv_cache_dtype,
        mamba_ssm_dtype=mamba_ssm_dtype,
        mem_fraction_static=mem_fraction_static,
        weights_gb=weights_gb,
        draft_config=draft_config,
        draft_weights_gb=draft_weights_gb,
    )
    config = Config(
        model=model.value,
        page_size=page_size,
        full_tokens=full_tokens,
        window_tokens=window_tokens,
        window=window or Config.window,
        state_slots=state_slots,
        state_tokens=state_tokens or Config.state_tokens,
        policy="eager" if policy is Policy.eager else "lazy",
        unified=unified,
        prefix_cache=prefix_cache,
        host_tokens=host_tokens,
        turns=turns,
        think_ms=think_ms,
        max_running=max_running,
        max_new_tokens=max_new_tokens,
        context_tokens=context_length,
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
    server, config = load_server(options, config)
    kind = config.model
    if not config.windowed and (window or window_tokens is not None):
        warn(f"--window and --window-tokens do nothing for --model {kind}; use swa or mamba-swa")
    if not config.stateful and (state_slots or state_tokens or policy):
        warn(f"--state-slots, --state-tokens and --policy do nothing for --model {kind}; use mamba or mamba-swa")
    if max_wait is not None and not fit:
        raise InputError("--max-wait is the delay that --fit allows; add --fit")
    if plot:
        from fusedpool.replay.plot import check_plot_path, save_plot  # matplotlib is slow to import

        check_plot_path(plot)
    requests = load_traffic(trace, burst_shape, limit, time_unit, block_tokens, turn_prompts)
    if ignore_eos and max_new_tokens:
        raise InputError("--ignore-eos and --max-new-tokens each say what requests ask for; give one")
    if ignore_eos or fit or server:  # Sizes to deploy must hold for the worst that the log allows.
        requests = with_unknown_caps(requests, 0 if ignore_eos else NO_LIMIT)
    if config.context_tokens:
        requests = within_context(requests, config, config.context_tokens)
    if server:
        requests = first_share(requests, server.schedulers)
    if requests.prefixes is None and (prefix_cache or host_tokens):
        warn(f"{requests.name} has no hash_ids, sessions or cached_tokens, so nothing is cached")
    elif host_tokens and not config.caches(requests):
        warn("--host-tokens does nothing with --no-prefix-cache")
    found, sizes = None, None
    if fit:
        price = server.pool_bytes if server and server.is_priced else None
        with progress("fitting, one replay at a time", len(requests)) as on_progress:
            found = fit_sizes(requests, config, max_wait, on_progress, price)
        sizes = found.sizes
    elif isinstance(server, RunningServer):
        sizes = server.replay_sizes(requests, config)
    if found and not verify and not plot:
        report = found.report
    else:
        with progress("replaying", len(requests)) as ended:
            report, timeline = run_replay(requests, config, sizes=sizes, keep_timeline=bool(plot), on_progress=ended)
    plan = None
    if server and not report.failed:
        with progress("planning, one replay at a time", len(requests)) as on_progress:
            try:
                plan = Planner(requests, config, report, found, on_progress).plan(server, tp or 1)
            except PoolsFailed as failure:
                report = failure.report
    if server and plan:
        print_plan(requests, config, report, found, plan, server, tp or 1, as_json)
    else:
        print_report(requests, config, report, None if report.failed else found, as_json)
    print_problems(report)
    if plot:
        runs = [(report, timeline)]
        if no_decode_reserve:
            runs.append(run_replay(requests, replace(config, decode_reserve=True), sizes=sizes, keep_timeline=True))
        save_plot(runs, plot)
    if report.failed:
        raise typer.Exit(1)
