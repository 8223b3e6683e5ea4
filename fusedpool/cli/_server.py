"""The options that say which model is served, and on what: a config and GPUs, or a running server."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer
from typer import Option

from fusedpool.cli._terminal import Choice, InputError, warn
from fusedpool.replay.config import Config
from fusedpool.replay.models.checkpoint import find_checkpoint
from fusedpool.replay.models.model import Model, read_model
from fusedpool.replay.models.weights import Weights, read_weights
from fusedpool.replay.plan.advice import TP_SIZES, fewest_gpus, what_would_fit
from fusedpool.replay.plan.choices import has_dp_attention
from fusedpool.replay.plan.drafts import Drafts, own_drafts, separate_drafts
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.running import RunningServer, read_running_server
from fusedpool.replay.plan.server import Server
from fusedpool.replay.trace import MAX_TOKENS

# Options, by their parameters' names: those that only a plan from a config takes, and those that a server's file sets.
_FOR_A_CONFIG = (
    *("gpu", "tp", "attn_dp_size", "ep_size", "kv_cache_dtype", "mamba_ssm_dtype", "mem_fraction_static"),
    *("weights_gb", "draft_config", "draft_weights_gb"),
)
_FROM_THE_SERVER = ("model", "page_size", "full_tokens", "window_tokens", "state_slots", "state_tokens", "unified")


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


def _size_option(text: str) -> Any:
    return Option(min=0.001, max=1e6, callback=number, metavar="X", help=text)


ModelConfigOption = Annotated[
    str | None, Option(metavar="PATH|ID", help="A config.json, a model's folder or its Hugging Face id, to plan in GB.")
]
ServerInfoOption = Annotated[
    str | None, Option(metavar="FILE", help="A running server's saved /server_info or start-up log, to plan from.")
]
GpuOption = Annotated[str | None, Option(metavar="NAME|GB", help="A GPU's name, such as H100, or its memory.")]
TpOption = Annotated[
    int | None, Option("--tp", min=1, max=1024, metavar="N", help="GPUs, in tensor parallel.  [default: 1]")
]
AttnDpOption = Annotated[int, Option(min=1, max=1024, metavar="N", help="Groups of those GPUs, for DP attention.")]
EpOption = Annotated[int, Option(min=1, max=1024, metavar="N", help="Groups of those GPUs, for expert parallelism.")]
ContextOption = Annotated[
    int | None,
    Option(min=16, max=MAX_TOKENS, metavar="N", help="The longest request to serve.  [default: the model's]"),
]
KVDtypeOption = Annotated[KVDtype | None, Option(case_sensitive=False, help="As in SGLang.  [default: the model's]")]
StateDtypeOption = Annotated[
    StateDtype | None, Option(case_sensitive=False, help="As in SGLang.  [default: the model's]")
]
FractionOption = Annotated[
    float | None, Option(callback=share, metavar="X", help="Share of a GPU for weights and pools.  [default: SGLang's]")
]
WeightsOption = Annotated[float | None, _size_option("Size of all the weights.  [default: the checkpoint's]")]
DraftConfigOption = Annotated[
    str | None, Option(metavar="PATH|ID", help="The draft model.  [default: the model's own draft layer, or n-grams]")
]
DraftWeightsOption = Annotated[float | None, _size_option("Size of the draft model.  [default: its checkpoint's]")]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    given: set[str]  # the names of all the parameters that the command line sets
    model_config: str | None
    server_info: str | None
    gpu: str | None
    tp: int | None
    attn_dp_size: int
    ep_size: int
    kv_cache_dtype: KVDtype | None
    mamba_ssm_dtype: StateDtype | None
    mem_fraction_static: float | None
    weights_gb: float | None
    draft_config: str | None
    draft_weights_gb: float | None

    def refuse(self, names: tuple[str, ...], message: str) -> None:
        """If one of these options is given. `message` has {} for its name."""
        for name in names:
            if name in self.given:
                raise InputError(message.format(f"--{name.replace('_', '-')}"))


def load_server(options: ServerOptions, config: Config) -> tuple[Server | RunningServer | None, Config]:
    """What to plan for, if anything, and `config` with what follows from that."""
    server: Server | RunningServer
    if options.model_config is not None:
        options.refuse(("window", "state_tokens"), "--model-config gives the model's shape; leave out {}")
    if options.server_info is not None:
        server = _running_server(options, options.server_info, config)
    elif options.model_config is not None:
        server = _with_room_for_weights(_configured_server(options, options.model_config, config))
    else:
        options.refuse(_FOR_A_CONFIG, "{} needs a model; add --model-config")
        return None, config
    settings = {name: value for name, value in server.settings().items() if name not in options.given}
    return server, replace(config, **settings)


def _running_server(options: ServerOptions, path: str, config: Config) -> RunningServer:
    options.refuse(_FOR_A_CONFIG + _FROM_THE_SERVER, "--server-info gives the server as it runs; leave out {}")
    server = read_running_server(path)
    if options.model_config is not None:
        server = server.with_model(read_model(find_checkpoint(options.model_config).config_file))
    if server.windowed and not server.window and "window" not in options.given:
        raise InputError(f"{path} does not say how long the sliding window is; add --window or --model-config")
    if config.context_tokens and config.context_tokens > server.context_tokens:
        raise InputError(f"--context-length is over the {server.context_tokens:,} tokens that the server takes")
    return server


def _configured_server(options: ServerOptions, name: str, config: Config) -> Server:
    checkpoint = find_checkpoint(name)
    model = read_model(checkpoint.config_file)
    _check_against_model(options, config, model)
    if options.mem_fraction_static and options.gpu is None:
        raise InputError("--mem-fraction-static is a share of a GPU; add --gpu")
    gpu = None if options.gpu is None else find_gpu(options.gpu)
    weights = read_weights(model, options.weights_gb and options.weights_gb * GB, checkpoint)
    server = Server(
        model=model,
        weights=weights,
        tp=options.tp or 1,
        attn_dp=options.attn_dp_size,
        ep=options.ep_size,
        gpu=gpu,
        drafts=_drafts(options, model, weights, config.draft_tokens),
        window_pool="model" not in options.given or config.model != "dense",
        unified=config.unified,
        context_length=config.context_tokens,
        kv_cache_dtype=None if options.kv_cache_dtype in (None, KVDtype.auto) else str(options.kv_cache_dtype),
        mamba_ssm_dtype=options.mamba_ssm_dtype and str(options.mamba_ssm_dtype),
        mem_fraction_static=options.mem_fraction_static,
        chunked_prefill_size=config.chunk_tokens if "chunk_tokens" in options.given else None,
        max_running_requests=config.max_running,
    )
    if server.refusal:
        sizes = ", ".join(str(tp) for tp in TP_SIZES if not replace(server, tp=tp).refusal)
        raise InputError(f"{server.refusal}; these values of --tp work: {sizes}" if sizes else server.refusal)
    dtypes, pages = server.choices.kv_dtypes, server.choices.page_sizes
    if dtypes and server.kv_cache_dtype not in (None, *dtypes):
        raise InputError(f"SGLang serves this model only with a --kv-cache-dtype of {' or '.join(dtypes)}")
    if pages and "page_size" in options.given and config.page_size not in pages:
        raise InputError(f"SGLang serves this model in pages of {pages[0]} tokens on this GPU; leave out --page-size")
    return server


def _check_against_model(options: ServerOptions, config: Config, model: Model) -> None:
    in_one_pool = config.model == "dense" and model.fits_one_pool
    if "model" in options.given and config.model != model.kind and not in_one_pool:
        raise InputError(f"{model.config.path} describes a {model.kind} model; leave out --model {config.model}")
    if (config.context_tokens or 0) > model.context_tokens:
        raise InputError(f"--context-length is over the model's {model.context_tokens:,} tokens, which SGLang refuses")
    if (config.context_tokens or model.context_tokens) > MAX_TOKENS:
        raise InputError(f"the model's context is over the limit of {MAX_TOKENS:,} tokens; give --context-length")
    if options.attn_dp_size > 1 and not has_dp_attention(model):
        raise InputError(f"SGLang has no DP attention for {model.architecture}; leave out --attn-dp-size")
    if options.ep_size > 1 and not model.has_experts:
        raise InputError("--ep-size shares experts among the GPUs, and this model has none; leave it out")
    if options.mamba_ssm_dtype and not model.state:
        warn("--mamba-ssm-dtype does nothing for a model without Mamba or gated-delta layers")


def _drafts(options: ServerOptions, model: Model, weights: Weights, num_tokens: int) -> Drafts | None:
    if not num_tokens:
        options.refuse(("draft_config", "draft_weights_gb"), "{} is for speculative decoding; add --draft-tokens")
        return None
    if options.draft_config is None:
        options.refuse(("draft_weights_gb",), "{} is the size of a separate draft model; add --draft-config")
        drafts = own_drafts(model, weights, num_tokens)
    else:
        total_bytes = options.draft_weights_gb and options.draft_weights_gb * GB
        drafts = separate_drafts(model, options.draft_config, total_bytes, num_tokens)
    if options.attn_dp_size > 1 and drafts.algorithm in ("NGRAM", "STANDALONE"):
        raise InputError(f"SGLang has no DP attention with drafts from {drafts.source}; give an EAGLE --draft-config")
    return drafts


def _with_room_for_weights(asked: Server) -> Server:
    """`asked`, or if its GPUs cannot hold the weights, the fewest of them that can. The clock depends on which."""
    if not asked.gpu or asked.holds({}):
        return asked
    more = fewest_gpus(asked, {})
    weights, room = asked.weights_bytes / GB, max(asked.weights_bytes + asked.free_bytes, 0) / GB
    cause = f"the weights do not fit {asked}: they take {weights:,.1f} GB of each, which has room for {room:,.1f} GB"
    if not more:
        ways = ", ".join(what_would_fit(asked, {}))
        raise InputError(f"{cause}; they would fit with any one of: {ways}" if ways else cause)
    warn(f"{cause}; planning for {more}, the fewest that hold them")
    return more
