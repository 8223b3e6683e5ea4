"""The options of `fusedpool replay`. One that has the name of a field of `Config` sets that field."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from fusedpool.cli._terminal import Backend, InputError, JsonFlag
from fusedpool.pools.state import Policy
from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, Config
from fusedpool.replay.trace import MAX_TOKENS
from fusedpool.replay.traces.units import TimeUnit

ModelKind = Literal["dense", "swa", "mamba", "mamba-swa"]
KVDtype = Literal["auto", "bf16", "fp8_e4m3", "fp8_e5m2"]
StateDtype = Literal["float32", "bfloat16", "float16"]
TurnPrompts = Literal["new", "whole"]


def _text(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text)


def _choice(text: str) -> Any:
    return Option(case_sensitive=False, help=text)


def _count(most: int | None, text: str, *names: str, least: int = 1) -> Any:
    return Option(*names, min=least, max=most, metavar="N", help=text)


def _amount(most: float, text: str, least: float = 0) -> Any:
    return Option(min=least, max=most, callback=_check_number, metavar="X", help=text)


def _share(text: str) -> Any:
    return Option(callback=_check_share, metavar="X", help=text)


def _check_number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):  # which passes any min and max
        raise typer.BadParameter("nan is not a number.")
    return value


def _check_share(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1.")
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    context: typer.Context

    # The traffic
    trace: Annotated[
        str | None,
        typer.Argument(metavar="TRACE", help="A request log, or a folder of SGLang's; - for standard input."),
    ] = None
    burst: Annotated[str | None, _text("NxINxOUT", "Instead of a trace: N requests that arrive at once.")] = None
    limit: Annotated[int | None, _count(None, "Replay only the first N requests to arrive.")] = None
    time_unit: Annotated[TimeUnit | None, _choice("Unit of numeric timestamps.  [default: detected]")] = None
    block_tokens: Annotated[int | None, _count(MAX_TOKENS, "Tokens for each of hash_ids.  [default: detected]")] = None
    turn_prompts: Annotated[TurnPrompts | None, _choice("What a session's row holds.  [default: detected]")] = None
    max_new_tokens: Annotated[int | None, _count(MAX_TOKENS, "The output limit where the log has none.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="An unknown limit is just the output.")] = False
    turns: Annotated[int, _count(1024, "Split each request into a session of N turns.")] = Config.turns
    think_ms: Annotated[float, _amount(1e9, "Pause between a session's turns.")] = Config.think_ms

    # What to plan for
    model_config: Annotated[str | None, _text("PATH|ID", "A model's config.json, folder or Hugging Face id.")] = None
    server_info: Annotated[str | None, _text("FILE", "A running server's saved /server_info or start-up log.")] = None
    gpu: Annotated[str | None, _text("NAME|GB", "A GPU's name, such as H100, or its memory.")] = None
    tp: Annotated[int | None, _count(1024, "GPUs, in tensor parallel.  [default: 1]", "--tp")] = None
    attn_dp_size: Annotated[int, _count(1024, "Groups of those GPUs, for DP attention.")] = 1
    ep_size: Annotated[int, _count(1024, "Groups of those GPUs, for expert parallelism.")] = 1
    context_tokens: Annotated[
        int | None, _count(MAX_TOKENS, "The longest request.  [default: the model's]", "--context-length", least=16)
    ] = None
    kv_cache_dtype: Annotated[KVDtype | None, _choice("As in SGLang.  [default: the model's]")] = None
    mamba_ssm_dtype: Annotated[StateDtype | None, _choice("As in SGLang.  [default: the model's]")] = None
    mem_fraction_static: Annotated[float | None, _share("Share of a GPU for weights and pools, as in SGLang.")] = None
    weights_gb: Annotated[float | None, _amount(1e6, "The weights' size, in place of the checkpoint's.", 0.001)] = None
    draft_config: Annotated[str | None, _text("PATH|ID", "A draft model.  [default: its own layer, or n-grams]")] = None
    draft_weights_gb: Annotated[float | None, _amount(1e6, "Likewise, the draft model's size.", 0.001)] = None

    # The pools
    model: Annotated[ModelKind, _choice("swa adds window pages, and mamba state slots.")] = "dense"
    page_size: Annotated[int, _count(65536, "Tokens per page; a plan takes SGLang's.")] = Config.page_size
    full_tokens: Annotated[int | None, _text("N", "Full pool size.  [default: from the trace]")] = None
    window_tokens: Annotated[int | None, _text("N", "Window pool size.  [default: from the trace]")] = None
    window: Annotated[int | None, _count(MAX_TOKENS, f"Sliding window.  [default: {Config.window}]")] = None
    state_slots: Annotated[int | None, _count(MAX_STATE_SLOTS, "State pool size.  [default: from the trace]")] = None
    state_tokens: Annotated[int | None, _count(65536, f"A slot, in tokens.  [default: {Config.state_tokens}]")] = None
    policy: Annotated[Policy | None, _choice("When the second checkpoint slot is taken.  [default: lazy]")] = None
    unified: Annotated[bool, Option("--unified", help="Put the memory of all the pools in one.")] = False
    prefix_cache: Annotated[bool | None, Option(help="Share the prefixes that the log shows.  [default: on]")] = None
    host_tokens: Annotated[int, _count(MAX_POOL_TOKENS, "Host memory that the prefix cache spills to.", least=0)] = 0

    # The scheduler
    no_decode_reserve: Annotated[bool, Option("--no-decode-reserve", help="Admit as stock SGLang does.")] = False
    output_ratio: Annotated[float, _share("Share of future output that admission sets aside.")] = Config.output_ratio
    max_running: Annotated[int | None, _count(None, "Most requests that run or idle.  [default: up to 1024]")] = None
    chunk_tokens: Annotated[int, _count(MAX_TOKENS, "Most in a prefill step; --gpu sets it.")] = Config.chunk_tokens
    draft_tokens: Annotated[int, _count(256, "Speculative tokens per decode.", least=0)] = Config.draft_tokens
    draft_accept: Annotated[float, _amount(1, "Chance that a draft token is accepted.")] = Config.draft_accept
    step_ms: Annotated[float, _amount(1e6, "Clock: milliseconds per step; --gpu sets it.")] = Config.step_ms
    token_us: Annotated[float, _amount(1e6, "Clock: microseconds a token; --gpu sets it.")] = Config.token_us

    # The run
    device: Annotated[str, _text("NAME", "Where the pools live: cpu, cuda or cuda:N.")] = Config.device
    backend: Annotated[Backend, _choice("Which kernels run.")] = Backend.auto
    verify: Annotated[bool, Option("--verify", help="Mark every slot, and check it before it goes back.")] = False
    fit: Annotated[bool, Option("--fit", help="Find the smallest pools that carry the trace.")] = False
    max_wait: Annotated[
        float | None, _amount(1e9, "Longest wait for --fit, in seconds.  [default: 1 more than with memory to spare]")
    ] = None
    plot: Annotated[Path | None, _text("FILE", "Draw the replay; with --no-decode-reserve, beside fusedpool's.")] = None
    as_json: JsonFlag = False

    @cached_property
    def given(self) -> set[str]:
        """The fields that the command line sets."""
        sources = {name: self.context.get_parameter_source(name) for name in self.context.params}
        return {name for name, source in sources.items() if source and source.name != "DEFAULT"}

    def config(self, from_server: dict[str, Any]) -> Config:
        """What is given counts before what follows from the server."""
        given = {field.name: getattr(self, field.name) for field in fields(Config) if field.name in self.given}
        return Config(**from_server | given, decode_reserve=not self.no_decode_reserve)

    def refuse(self, names: tuple[str, ...], message: str) -> None:
        """If one of these options is given. `message` has {} for its name."""
        for name in names:
            if name in self.given:
                raise InputError(message.format(f"--{name.replace('_', '-')}"))
