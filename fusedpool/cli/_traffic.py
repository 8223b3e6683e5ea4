"""The options that say which requests to replay."""

from typing import Annotated

import typer
from typer import Option

from fusedpool.cli._terminal import Choice, InputError
from fusedpool.replay.trace import MAX_TOKENS, Trace, burst
from fusedpool.replay.traces.reader import read_trace


class TimeUnit(Choice):
    s = "s"
    ms = "ms"
    us = "us"
    ns = "ns"


class TurnPrompts(Choice):
    new = "new"
    whole = "whole"


TraceArgument = Annotated[
    str | None, typer.Argument(metavar="TRACE", help="A request log, or a folder of SGLang's; - for standard input.")
]
BurstOption = Annotated[
    str | None, Option("--burst", metavar="NxINxOUT", help="Instead of a trace: N requests that arrive at once.")
]
LimitOption = Annotated[int | None, Option(min=1, metavar="N", help="Replay only the first N requests to arrive.")]
TimeUnitOption = Annotated[TimeUnit | None, Option(help="Unit of numeric timestamps.  [default: detected]")]
BlockTokensOption = Annotated[
    int | None, Option(min=1, max=MAX_TOKENS, metavar="N", help="Tokens for each of hash_ids.  [default: detected]")
]
TurnPromptsOption = Annotated[
    TurnPrompts | None,
    Option(
        case_sensitive=False, help="What a session's row gives: new tokens or the whole prompt.  [default: detected]"
    ),
]


def load_traffic(
    path: str | None,
    burst_shape: str | None,
    limit: int | None,
    time_unit: TimeUnit | None,
    block_tokens: int | None,
    turn_prompts: TurnPrompts | None = None,
) -> Trace:
    if path is not None and burst_shape is None:
        return read_trace(path, limit=limit, time_unit=time_unit, block_tokens=block_tokens, turn_prompts=turn_prompts)
    if burst_shape is not None and path is None:
        return burst(burst_shape, limit=limit)
    if path is None:
        raise InputError("give either a trace file or --burst, such as --burst 256x4096x3072")
    raise InputError("give either a trace file or --burst, not both")
