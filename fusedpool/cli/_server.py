"""From the options to what a plan is for: a model on some GPUs, or a running server."""

from dataclasses import replace

from fusedpool.cli._replay_options import Options
from fusedpool.cli._terminal import InputError, warn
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


def load_server(options: Options) -> Server | RunningServer | None:
    if options.model_config is not None:
        options.refuse(("window", "state_tokens"), "--model-config gives the model's shape; leave out {}")
    if options.server_info is not None:
        return _running_server(options, options.server_info)
    if options.model_config is not None:
        return _with_room_for_weights(_configured_server(options, options.model_config))
    options.refuse(_FOR_A_CONFIG, "{} needs a model; add --model-config")
    return None


def _running_server(options: Options, path: str) -> RunningServer:
    options.refuse(_FOR_A_CONFIG + _FROM_THE_SERVER, "--server-info gives the server as it runs; leave out {}")
    server = read_running_server(path)
    if options.model_config is not None:
        server = server.with_model(read_model(find_checkpoint(options.model_config).config_file))
    if server.windowed and not server.window and not options.window:
        raise InputError(f"{path} does not say how long the sliding window is; add --window or --model-config")
    if options.context_tokens and options.context_tokens > server.context_tokens:
        raise InputError(f"--context-length is over the {server.context_tokens:,} tokens that the server takes")
    return server


def _configured_server(options: Options, name: str) -> Server:
    checkpoint = find_checkpoint(name)
    model = read_model(checkpoint.config_file)
    _check_against_model(options, model)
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
        drafts=_drafts(options, model, weights),
        window_pool="model" not in options.given or options.model != "dense",
        unified=options.unified,
        context_length=options.context_tokens,
        kv_cache_dtype=None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
        mamba_ssm_dtype=options.mamba_ssm_dtype,
        mem_fraction_static=options.mem_fraction_static,
        chunked_prefill_size=options.chunk_tokens if "chunk_tokens" in options.given else None,
        max_running_requests=options.max_running,
    )
    if server.refusal:
        sizes = ", ".join(str(tp) for tp in TP_SIZES if not replace(server, tp=tp).refusal)
        raise InputError(f"{server.refusal}; these values of --tp work: {sizes}" if sizes else server.refusal)
    dtypes, pages = server.choices.kv_dtypes, server.choices.page_sizes
    if dtypes and server.kv_cache_dtype not in (None, *dtypes):
        raise InputError(f"SGLang serves this model only with a --kv-cache-dtype of {' or '.join(dtypes)}")
    if pages and "page_size" in options.given and options.page_size not in pages:
        raise InputError(f"SGLang serves this model in pages of {pages[0]} tokens on this GPU; leave out --page-size")
    return server


def _check_against_model(options: Options, model: Model) -> None:
    in_one_pool = options.model == "dense" and model.fits_one_pool
    if "model" in options.given and options.model != model.kind and not in_one_pool:
        raise InputError(f"{model.config.path} describes a {model.kind} model; leave out --model {options.model}")
    if (options.context_tokens or 0) > model.context_tokens:
        raise InputError(f"--context-length is over the model's {model.context_tokens:,} tokens, which SGLang refuses")
    if (options.context_tokens or model.context_tokens) > MAX_TOKENS:
        raise InputError(f"the model's context is over the limit of {MAX_TOKENS:,} tokens; give --context-length")
    if options.attn_dp_size > 1 and not has_dp_attention(model):
        raise InputError(f"SGLang has no DP attention for {model.architecture}; leave out --attn-dp-size")
    if options.ep_size > 1 and not model.has_experts:
        raise InputError("--ep-size shares experts among the GPUs, and this model has none; leave it out")
    if options.mamba_ssm_dtype and not model.has_ssm:
        warn("--mamba-ssm-dtype does nothing for a model without Mamba or gated-delta layers")


def _drafts(options: Options, model: Model, weights: Weights) -> Drafts | None:
    if not options.draft_tokens:
        options.refuse(("draft_config", "draft_weights_gb"), "{} is for speculative decoding; add --draft-tokens")
        return None
    if options.draft_config is None:
        options.refuse(("draft_weights_gb",), "{} is the size of a separate draft model; add --draft-config")
        drafts = own_drafts(model, weights, options.draft_tokens)
    else:
        total_bytes = options.draft_weights_gb and options.draft_weights_gb * GB
        drafts = separate_drafts(model, options.draft_config, total_bytes, options.draft_tokens)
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
