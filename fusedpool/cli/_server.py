"""The options that say which model is served, and on what."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fusedpool.cli._terminal import Choice, InputError, warn
from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.weights import read_weights
from fusedpool.replay.plan.advice import TP_SIZES, fewest_gpus, what_would_fit
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import Server


class KVDtype(Choice):
    auto = "auto"
    bf16 = "bf16"
    fp8_e4m3 = "fp8_e4m3"
    fp8_e5m2 = "fp8_e5m2"


class StateDtype(Choice):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):  # which passes any min and max
        raise typer.BadParameter("nan is not a number.")
    return value


def share(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1.")
    return value


ModelConfigOption = Annotated[
    Path | None, Option(metavar="PATH", help="A Hugging Face config.json or model folder, to size the pools in GB.")
]
GpuOption = Annotated[str | None, Option(metavar="NAME|GB", help="A GPU's name, such as H100, or its memory.")]
TpOption = Annotated[
    int | None, Option("--tp", min=1, max=1024, metavar="N", help="GPUs, in tensor parallel.  [default: 1]")
]
KVDtypeOption = Annotated[KVDtype | None, Option(case_sensitive=False, help="As in SGLang.  [default: the model's]")]
StateDtypeOption = Annotated[
    StateDtype | None, Option(case_sensitive=False, help="As in SGLang.  [default: the model's]")
]
FractionOption = Annotated[
    float | None, Option(callback=share, metavar="X", help="Share of a GPU for weights and pools.  [default: SGLang's]")
]
WeightsOption = Annotated[
    float | None,
    Option(min=0.001, max=1e6, callback=number, metavar="X", help="Size of all the weights.  [default: worked out]"),
]


def load_server(
    path: Path,
    *,
    kind: str | None,
    gpu: str | None,
    tp: int | None,
    kv_cache_dtype: KVDtype | None,
    mamba_ssm_dtype: StateDtype | None,
    mem_fraction_static: float | None,
    weights_gb: float | None,
    chunk_tokens: int | None,
    max_running: int | None,
) -> Server:
    model = read_model(path)
    if kind not in (None, model.kind) and not (kind == "dense" and model.fits_one_pool):
        raise InputError(f"{model.config.path} describes a {model.kind} model; leave out --model {kind}")
    if not model.splits(tp or 1):
        sizes = ", ".join(str(size) for size in TP_SIZES if model.splits(size))
        raise InputError(f"--tp {tp} does not divide the model's {model.heads}; these do: {sizes}")
    if mamba_ssm_dtype and not model.state:
        warn("--mamba-ssm-dtype does nothing for a model without Mamba or gated-delta layers")
    if mem_fraction_static and gpu is None:
        raise InputError("--mem-fraction-static is a share of a GPU; add --gpu")
    server = Server(
        model=model,
        weights=read_weights(model, weights_gb and weights_gb * GB),
        tp=tp or 1,
        gpu=None if gpu is None else find_gpu(gpu),
        window_pool=kind != "dense",
        kv_cache_dtype=None if kv_cache_dtype in (None, KVDtype.auto) else str(kv_cache_dtype),
        mamba_ssm_dtype=mamba_ssm_dtype and str(mamba_ssm_dtype),
        mem_fraction_static=mem_fraction_static,
        chunked_prefill_size=chunk_tokens,
        max_running_requests=max_running,
    )
    dtypes = server.choices.kv_dtypes
    if dtypes and server.kv_cache_dtype not in (None, *dtypes):
        raise InputError(f"SGLang serves this model only with a --kv-cache-dtype of {' or '.join(dtypes)}")
    return server


def with_room_for_weights(asked: Server) -> Server:
    """`asked`, or if its GPUs cannot hold the weights, the fewest of them that can. The clock depends on which."""
    if not asked.gpu or asked.holds({}):
        return asked
    more = fewest_gpus(asked, {})
    weights, room = asked.weights.bytes_per_gpu(asked.tp) / GB, asked.static_bytes / GB
    cause = f"the weights do not fit {asked}: they take {weights:,.1f} GB of each, which has room for {room:,.1f} GB"
    if not more:
        ways = ", ".join(what_would_fit(asked, {}))
        raise InputError(f"{cause}; they would fit with any one of: {ways}" if ways else cause)
    warn(f"{cause}; planning for {more}, the fewest that hold them")
    return more
