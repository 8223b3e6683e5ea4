"""Reads from a config which parts each layer has."""

from fusedpool.replay.models.families import BY_HAND, Family
from fusedpool.replay.models.fields import Fields
from fusedpool.replay.models.mixers import full_attention, state, window_attention
from fusedpool.replay.models.parts import Parts, Weight, projection
from fusedpool.replay.models.sparse import sparse_parts

_MXFP4_BITS = 4.25
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
MAX_LAYERS = 1024

# A layer is a string of letters. Nemotron-H's own pattern has one of these letters for each layer.
FULL, WINDOW, STATE, MLP, EXPERTS = "*WM-E"
_LAYER_TYPES = {
    "full_attention": FULL,
    "attention": FULL,
    "sliding_attention": WINDOW,
    "linear_attention": STATE,
    "mamba": STATE,
    "mlp": MLP,
    "moe": EXPERTS,
}


def read_layers(config: Fields, family: Family) -> list[Parts]:
    kinds = _kinds(config, family)
    readers = {FULL: full_attention, WINDOW: window_attention, STATE: state, MLP: _mlp, EXPERTS: _experts}
    parts = {letter: read(config, family) for letter, read in readers.items() if letter in "".join(kinds)}
    return [
        [*sparse, *(part for letter in kind for part in parts[letter])]
        for kind, sparse in zip(kinds, sparse_parts(config, family, len(kinds)), strict=True)
    ]


def _kinds(config: Fields, family: Family) -> list[str]:
    if family.layout == "nemotron":
        pattern = config.get("hybrid_override_pattern", "")
        if not set(pattern) <= {FULL, STATE, MLP, EXPERTS} or len(pattern) > MAX_LAYERS:
            raise config.error(f"hybrid_override_pattern must be up to {MAX_LAYERS:,} of the letters M, *, - and E")
        return list(pattern) or _listed(config, "layers_block_type", len(config.names("layers_block_type")))
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    mixers = _mixers(config, family, count)
    if family.layout == "grouped" and FULL not in mixers:  # SGLang then gives the window layers no pool of their own.
        mixers = [kind.replace(WINDOW, FULL) for kind in mixers]
    return [mixer + rest for mixer, rest in zip(mixers, _feed_forwards(config, family, count), strict=True)]


def _mixers(config: Fields, family: Family, count: int) -> list[str]:
    """For each layer, the letters of its attention and its state."""
    match family.layout:
        case "falcon":
            return [FULL + STATE] * count
        case "dsa" | "minimax-m3":
            return [FULL] * count
        case "deepseek-v4":
            return [WINDOW] * count
        case "llama4":  # SGLang goes by the layer's place, whatever layer_types says.
            return _periodic(WINDOW, family.window_period, count)
        case "mimo":
            return [WINDOW if slides else FULL for slides in config.numbers("hybrid_layer_pattern", count)]
        case "kimi":
            with_state = config.section("linear_attn_config").numbers("kda_layers")
            return [STATE if number in with_state else FULL for number in range(1, count + 1)]
        case "inkling":
            sliding = config.numbers("local_layer_ids")
            return [(WINDOW if index in sliding else FULL) + STATE for index in range(count)]
        case "gated-delta" if "full_attention_interval" in config or "layer_types" not in config:
            return _periodic(STATE, config.count("full_attention_interval"), count)
        case "gemma4":  # transformers makes the last layer full.
            return [*_by_layer_types(config, family, count)[:-1], FULL]
    return _by_layer_types(config, family, count)


def _by_layer_types(config: Fields, family: Family, count: int) -> list[str]:
    if "layer_types" in config or family.layout == "granite":
        return _listed(config, "layer_types", count)
    if family.window_period:
        return _periodic(WINDOW, config.count("sliding_window_pattern", default=family.window_period), count)
    if config.get("use_sliding_window", False):
        raise config.error(f"use_sliding_window is set, but no layer_types say which layers slide; {BY_HAND}")
    return [FULL] * count


def _periodic(usual: str, period: int, count: int) -> list[str]:
    return [usual if (index + 1) % period else FULL for index in range(count)]


def _listed(config: Fields, name: str, count: int) -> list[str]:
    kinds = config.names(name)[:count]
    if not kinds or len(kinds) < count:
        raise config.error(f"{name} lists {len(kinds)} layers of {count}" if kinds else f"{name} is missing")
    if unknown := [kind for kind in kinds if kind not in _LAYER_TYPES]:
        raise config.error(f"the memory layout of {unknown[0][:80]} layers is not known; {BY_HAND}")
    return [_LAYER_TYPES[kind] for kind in kinds]


def _feed_forwards(config: Fields, family: Family, count: int) -> list[str]:
    """For each layer, the letters of its MLP and its experts."""
    if family.layout == "gemma4":
        return [MLP + EXPERTS if config.get("enable_moe_block", False) else MLP] * count
    if not config.count(*_EXPERT_COUNTS, default=None if family.experts else 0, least=0):
        return [MLP] * count
    if isinstance(config.values.get("moe_layer_freq"), list):
        return [EXPERTS if routed else MLP for routed in config.numbers("moe_layer_freq", count)]
    first = config.count("first_k_dense_replace", default=0, least=0)
    step = config.count("decoder_sparse_step", default=1)
    dense: list[int] = config.get("mlp_only_layers", [])
    return [
        EXPERTS if index >= first and (index + 1) % step == 0 and index not in dense else MLP for index in range(count)
    ]


def _mlp(config: Fields, family: Family) -> Parts:
    width = config.count("shared_intermediate_size" if family.layout == "granite" else "intermediate_size")
    return _projections(config, family, family.mlp_module, width)


def _projections(config: Fields, family: Family, module: str, width: int) -> Parts:
    return [projection(f"{module}.{name}", config.count("hidden_size"), width) for name in family.mlp_projections]


def _experts(config: Fields, family: Family) -> Parts:
    module, hidden = family.experts_module, config.count("hidden_size")
    count, per_token = config.count(*_EXPERT_COUNTS), config.count("num_experts_per_tok", "experts_per_token")
    width = config.count("moe_intermediate_size", "intermediate_size")
    latent = config.count("moe_latent_size", default=0)  # if the experts work on a narrower copy of the token
    shared_width = config.count(
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=config.count("n_shared_experts", default=0, least=0) * width,
        least=0,
    )
    singular = "shared_expert_intermediate_size" in config or family.layout == "llama4"
    return [
        Weight(f"{module}.gate", hidden * count, 1, quantized=False),
        Weight(
            f"{module}.experts.0.down_proj",
            count * len(family.mlp_projections) * (latent or hidden) * width,
            used=min(per_token / count, 1),
            width=width,
            experts=count,
            bits=_MXFP4_BITS if _experts_in_mxfp4(config) else None,
        ),
        Weight(f"{module}.fc1_latent_proj", 2 * hidden * latent, 1, quantized=family.layout != "kimi"),
        *_projections(config, family, f"{module}.shared_expert{'' if singular else 's'}", shared_width),
    ]


def _experts_in_mxfp4(config: Fields) -> bool:
    """DeepSeek-V4 and MiMo-V2 have checkpoints in FP8 whose routed experts are in MXFP4."""
    quantization = config.section("quantization_config")
    formats = [quantization.get(name, "").lower() for name in ("routed_experts_quant_method", "store_dtype")]
    return "mxfp4" in formats or config.get("expert_dtype", "") == "fp4"
