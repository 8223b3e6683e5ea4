"""Reads a Hugging Face config, or the folder that it is in."""

from dataclasses import dataclass
from pathlib import Path

from fusedpool.replay.models.families import ARCHITECTURES, BY_HAND, Family, architecture_of
from fusedpool.replay.models.fields import MAX_COUNT, Fields, read_fields
from fusedpool.replay.models.layers import (
    GroupedAttention,
    LatentAttention,
    StateSpace,
    Weight,
    expert_weights,
    mlp_weights,
)
from fusedpool.replay.trace import MAX_TOKENS, ReplayError

MAX_LAYERS = 1024

# A layer is a string of its parts. Nemotron-H's own pattern has one of these letters for each layer.
_FULL, _WINDOW, _STATE, _MLP, _EXPERTS = "*WM-E"
_LAYER_TYPES = {
    "full_attention": _FULL,
    "attention": _FULL,
    "sliding_attention": _WINDOW,
    "linear_attention": _STATE,
    "mamba": _STATE,
    "mlp": _MLP,
    "moe": _EXPERTS,
}
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str
    config: Fields  # the language model's, over those of the whole
    context_tokens: int
    attention: GroupedAttention | LatentAttention
    full_layers: int
    window_layers: int
    window: int | None
    state: StateSpace | None
    state_layers: int
    layer_weights: list[list[Weight]]
    other_weights: list[Weight]

    @property
    def kind(self) -> str:
        """A value of `--model`."""
        return "mamba" if self.state else "swa" if self.window else "dense"

    def splits(self, tp: int) -> bool:
        """Whether SGLang can share its heads among `tp` GPUs."""
        return self.attention.splits(tp) and (self.state is None or self.state.splits(tp))


def read_model(path: Path) -> Model:
    whole = read_fields(_config_file(path))
    architecture = architecture_of(whole)
    family = ARCHITECTURES[architecture][1]
    config = whole.section("text_config").over(whole.over(family.defaults).values)
    if missing := [name for name in family.needs if name not in whole.get("text_config", whole.values)]:
        raise config.error(f"{missing[0]} is missing")
    if "index_topk" in config:
        raise config.error(f"the memory layout of sparse attention (index_topk) is not known; {BY_HAND}")
    layers = _layers(config, family)
    full, window, states = (sum(part in layer for layer in layers) for part in (_FULL, _WINDOW, _STATE))
    if not full or not window:  # SGLang gives window layers a pool of their own only beside full ones.
        full, window = full + window, 0
    if not full or (window and states):
        raise config.error(f"the memory layout of this mix of layers is not known; {BY_HAND}")

    hidden, attention = config.count("hidden_size"), _attention(config, family)
    state = _state(config, family) if states else None
    parts = {_FULL: attention.weights(hidden), _WINDOW: attention.weights(hidden)}
    parts[_STATE] = state.weights(hidden) if state else []
    parts[_MLP] = _mlp(config, family) if any(_MLP in layer for layer in layers) else []
    parts[_EXPERTS] = _experts(config, family) if any(_EXPERTS in layer for layer in layers) else []
    return Model(
        architecture=architecture,
        config=config,
        context_tokens=_context_tokens(config, family),
        attention=attention,
        full_layers=full,
        window_layers=window,
        window=config.count("sliding_window", most=MAX_TOKENS) if window else None,
        state=state,
        state_layers=states,
        layer_weights=[[weight for part in layer for weight in parts[part]] for layer in layers],
        other_weights=_other_weights(config),
    )


def _config_file(path: Path) -> Path:
    try:
        if not path.is_dir():
            return path
        # A model's folder in the Hugging Face cache holds a folder for each revision.
        found = list(path.glob("config.json")) or list(path.glob("snapshots/*/config.json"))
    except OSError as error:
        raise ReplayError(f"cannot read {path}: {error.strerror}") from None
    if len(found) != 1:
        raise ReplayError(f"{path} holds " + ("several snapshots; name one" if found else "no config.json"))
    return found[0]


def _layers(config: Fields, family: Family) -> list[str]:
    if family.layout == "nemotron":
        pattern = config.get("hybrid_override_pattern", "")
        if not set(pattern) <= {_FULL, _STATE, _MLP, _EXPERTS} or len(pattern) > MAX_LAYERS:
            raise config.error(f"hybrid_override_pattern must be up to {MAX_LAYERS:,} of the letters M, *, - and E")
        return list(pattern) or _listed(config, "layers_block_type", len(config.names("layers_block_type")))
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    if family.layout == "falcon":
        mixers = [_FULL + _STATE] * count
    elif family.layout == "gated-delta" and ("full_attention_interval" in config or "layer_types" not in config):
        mixers = _periodic(_STATE, config.count("full_attention_interval"), count)
    elif "layer_types" in config or family.layout == "granite":
        mixers = _listed(config, "layer_types", count)
    elif family.window_period:
        mixers = _periodic(_WINDOW, config.count("sliding_window_pattern", default=family.window_period), count)
    elif config.get("use_sliding_window", False):
        raise config.error(f"use_sliding_window is set, but no layer_types say which layers slide; {BY_HAND}")
    else:
        mixers = [_FULL] * count

    experts = config.count(*_EXPERT_COUNTS, default=None if family.experts else 0, least=0)
    first, step = (
        config.count("first_k_dense_replace", default=0, least=0),
        config.count("decoder_sparse_step", default=1),
    )
    dense: list[int] = config.get("mlp_only_layers", [])
    return [
        mixer + (_EXPERTS if experts and index >= first and (index + 1) % step == 0 and index not in dense else _MLP)
        for index, mixer in enumerate(mixers)
    ]


def _periodic(usual: str, period: int, count: int) -> list[str]:
    return [usual if (index + 1) % period else _FULL for index in range(count)]


def _listed(config: Fields, name: str, count: int) -> list[str]:
    kinds = config.names(name)[:count]
    if not kinds or len(kinds) < count:
        raise config.error(f"{name} lists {len(kinds)} layers of {count}" if kinds else f"{name} is missing")
    if unknown := [kind for kind in kinds if kind not in _LAYER_TYPES]:
        raise config.error(f"the memory layout of {unknown[0][:80]} layers is not known; {BY_HAND}")
    return [_LAYER_TYPES[kind] for kind in kinds]


def _attention(config: Fields, family: Family) -> GroupedAttention | LatentAttention:
    heads = config.count("num_attention_heads")
    if family.layout == "latent":
        return LatentAttention(
            heads=heads,
            q_rank=config.count("q_lora_rank", default=0, least=0),
            kv_rank=config.count("kv_lora_rank"),
            nope_dim=config.count("qk_nope_head_dim"),
            rope_dim=config.count("qk_rope_head_dim"),
            value_dim=config.count("v_head_dim"),
        )
    return GroupedAttention(
        heads=heads,
        kv_heads=config.count("num_key_value_heads", default=heads if family.plain_heads else None),
        head_dim=config.count("head_dim", default=config.count("hidden_size") // heads or None),
        gated=family.layout == "gated-delta",
    )


def _state(config: Fields, family: Family) -> StateSpace:
    if family.layout == "gated-delta":
        return StateSpace(
            module="linear_attn",
            heads=config.count("linear_num_value_heads"),
            head_dim=config.count("linear_value_head_dim"),
            groups=config.count("linear_num_key_heads"),
            state_size=config.count("linear_key_head_dim"),
            conv_kernel=config.count("linear_conv_kernel_dim"),
        )
    if family.layout not in ("nemotron", "granite", "falcon"):
        raise config.error(f"layer_types has state layers, which this architecture lacks; {BY_HAND}")
    heads = config.count("mamba_num_heads", "mamba_n_heads")
    if config.values.get("mamba_d_head") == "auto":
        expanded = config.count("mamba_expand", default=2) * config.count("hidden_size")
        head_dim = config.count("mamba_d_ssm", default=expanded) // heads
    else:
        head_dim = config.count("mamba_head_dim", "mamba_d_head")
    return StateSpace(
        module="mixer" if family.layout == "nemotron" else "mamba",
        heads=heads,
        head_dim=head_dim,
        groups=config.count("mamba_n_groups", "n_groups"),
        state_size=config.count("ssm_state_size", "mamba_d_state"),
        conv_kernel=config.count("conv_kernel", "mamba_d_conv"),
    )


def _mlp(config: Fields, family: Family) -> list[Weight]:
    module, matrices = _feed_forward(family)
    width = config.count("shared_intermediate_size" if family.layout == "granite" else "intermediate_size")
    return mlp_weights(module, config.count("hidden_size"), width, matrices)


def _experts(config: Fields, family: Family) -> list[Weight]:
    (module, matrices), hidden = _feed_forward(family), config.count("hidden_size")
    width = config.count("moe_intermediate_size", "intermediate_size")
    latent = config.count("moe_latent_size", default=0)  # if the experts work on a narrower copy of the token
    shared_width = config.count(
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=config.count("n_shared_experts", default=0, least=0) * width,
        least=0,
    )
    count, per_token = config.count(*_EXPERT_COUNTS), config.count("num_experts_per_tok", "experts_per_token")
    shared = "shared_expert" if "shared_expert_intermediate_size" in config else "shared_experts"
    return [
        *expert_weights(module, hidden, matrices * (latent or hidden) * width, count, per_token),
        Weight(f"{module}.fc1_latent_proj", 2 * hidden * latent, 1),
        *mlp_weights(f"{module}.{shared}", hidden, shared_width, matrices),
    ]


def _feed_forward(family: Family) -> tuple[str, int]:
    """The module's name, and its matrices: up, down and, in most models, a gate."""
    return ("mixer", 2) if family.layout == "nemotron" else ("mlp", 3)


def _other_weights(config: Fields) -> list[Weight]:
    table = config.count("vocab_size") * config.count("hidden_size")
    weights = [Weight("lm_head", table, quantized=False)]
    if not config.get("tie_word_embeddings", False):
        weights.append(Weight("embed_tokens", table, used=0, quantized=False))
    if (vision := config.section("vision_config")).values:
        hidden = vision.count("hidden_size", "vt_hidden_size")
        per_layer = hidden * (4 * hidden + 2 * vision.count("intermediate_size", "vt_intermediate_size"))
        layers = vision.count("num_hidden_layers", "depth", "vt_num_hidden_layers")
        weights.append(Weight("vision_tower", layers * per_layer, 1, used=0, quantized=False))
    return weights


def _context_tokens(config: Fields, family: Family) -> int:
    """The longest --context-length that SGLang takes."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    stretches = family.rope_stretches and "original_max_position_embeddings" not in rope
    factor = rope.get("factor", 1.0) if stretches else 1.0
    if not 1 <= factor <= MAX_COUNT:
        raise config.error(f"the RoPE scaling factor must be from 1 to {MAX_COUNT:,}, not {factor}")
    return int(factor * config.count("max_position_embeddings"))
