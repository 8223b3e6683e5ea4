"""Reads from a config the attention and the state of each layer."""

from dataclasses import replace

from fusedpool.replay.models.families import BY_HAND, Family
from fusedpool.replay.models.fields import Fields
from fusedpool.replay.models.layers import Convolutions, GroupedAttention, KimiDelta, LatentAttention, Mixer, StateSpace
from fusedpool.replay.models.sparse import (
    INDEX_HEAD_DIM,
    V4_HEAD_DIM,
    V4_ROPE_DIM,
    BlockIndexer,
    Compressor,
    SharedWindowAttention,
    SparseLatentAttention,
    TokenIndexer,
)

MAX_LAYERS = 1024

# A layer is a string of its parts. Nemotron-H's own pattern has one of these letters for each layer.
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


def layer_kinds(config: Fields, family: Family) -> list[str]:
    """For each layer, the letters of its attention and state. Only Nemotron-H's name their MLPs and experts too."""
    if family.layout == "nemotron":
        pattern = config.get("hybrid_override_pattern", "")
        if not set(pattern) <= {FULL, STATE, MLP, EXPERTS} or len(pattern) > MAX_LAYERS:
            raise config.error(f"hybrid_override_pattern must be up to {MAX_LAYERS:,} of the letters M, *, - and E")
        return list(pattern) or _listed(config, "layers_block_type", len(config.names("layers_block_type")))
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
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


def read_mixers(config: Fields, family: Family, kinds: list[str]) -> list[list[Mixer]]:
    """For each layer: its attention, its state, and its indexer and compressors, as far as it has them."""
    readers = {FULL: _full_attention, WINDOW: _window_attention, STATE: _state}
    letters = "".join(kinds)
    mixers: dict[str, Mixer] = {letter: read(config, family) for letter, read in readers.items() if letter in letters}
    return [
        [*(mixers[letter] for letter in kind if letter in mixers), *sparse]
        for kind, sparse in zip(kinds, _sparse_parts(config, family, len(kinds)), strict=True)
    ]


def _full_attention(config: Fields, family: Family) -> Mixer:
    if family.layout in ("latent", "dsa", "kimi"):
        return (SparseLatentAttention if family.layout == "dsa" else LatentAttention)(
            heads=config.count("num_attention_heads"),
            q_rank=config.count("q_lora_rank", default=0, least=0),
            kv_rank=config.count("kv_lora_rank"),
            nope_dim=config.count("qk_nope_head_dim"),
            rope_dim=config.count("qk_rope_head_dim"),
            value_dim=config.count("v_head_dim"),
            gated=config.get("mla_use_output_gate", False),
        )
    usual = _grouped(config, family)
    if family.layout != "gemma4":
        return usual
    # Gemma 4's usual fields are those of its window layers.
    own = _gemma4_full_layers(config)
    head_dim = own.count("head_dim", default=usual.head_dim)
    kv_heads = own.count("num_key_value_heads", default=usual.kv_heads)
    return replace(usual, kv_heads=kv_heads, head_dim=head_dim, value_dim=head_dim)


def _gemma4_full_layers(config: Fields) -> Fields:
    """The fields in which the full layers differ, from Google's config or from one that transformers has saved."""
    if "per_layer_config" not in config:
        own = {"head_dim": config.count("global_head_dim")}
        if config.get("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return Fields(config.path, own)
    layers = config.section("per_layer_config")
    full = [index for index, kind in enumerate(config.names("layer_types")) if kind == "full_attention"]
    first = layers.section(next(iter(layers.values), ""))
    by_index = {name.lstrip("0") or "0": fields for name, fields in layers.values.items()}
    if by_index != dict.fromkeys(map(str, full), first.values) or set(first.values) - {
        "head_dim",
        "num_key_value_heads",
    }:
        raise config.error(f"per_layer_config must give just the full layers one shape of heads; {BY_HAND}")
    return first


def _window_attention(config: Fields, family: Family) -> Mixer:
    if family.layout == "deepseek-v4":
        if (config.count("head_dim"), config.count("qk_rope_head_dim")) != (V4_HEAD_DIM, V4_ROPE_DIM):
            raise config.error(f"head_dim must be {V4_HEAD_DIM} and qk_rope_head_dim {V4_ROPE_DIM}, as SGLang needs")
        return SharedWindowAttention(
            heads=config.count("num_attention_heads"),
            q_rank=config.count("q_lora_rank"),
            output_groups=config.count("o_groups"),
            output_rank=config.count("o_lora_rank"),
            streams=config.count("hc_mult", default=4),
        )
    if family.layout == "latent":
        raise config.error(f"layer_types has window layers, which this architecture lacks; {BY_HAND}")
    return _grouped_window(config, family)


def _grouped(config: Fields, family: Family) -> GroupedAttention:
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", default=config.count("hidden_size") // heads or None)
    return GroupedAttention(
        heads=heads,
        kv_heads=config.count("num_key_value_heads", default=heads if family.plain_heads else None),
        head_dim=head_dim,
        value_dim=config.count("v_head_dim", default=head_dim),
        gated=family.layout == "gated-delta" or config.get("attention_output_gate", False),
        copies_heads=config.get("attention_projection_layout", "") != "fused_qkv",
    )


def _grouped_window(config: Fields, family: Family) -> GroupedAttention:
    usual = _grouped(config, family)
    head_dim = config.count("swa_head_dim", default=usual.head_dim)
    return replace(
        usual,
        heads=config.count("swa_num_attention_heads", default=usual.heads),
        kv_heads=config.count("swa_num_key_value_heads", default=usual.kv_heads),
        head_dim=head_dim,
        value_dim=config.count("swa_v_head_dim", default=head_dim),
        pool="window",
    )


def _state(config: Fields, family: Family) -> Mixer:
    if family.layout == "gated-delta":
        return StateSpace(
            module="linear_attn",
            heads=config.count("linear_num_value_heads"),
            head_dim=config.count("linear_value_head_dim"),
            groups=config.count("linear_num_key_heads"),
            state_size=config.count("linear_key_head_dim"),
            conv_kernel=config.count("linear_conv_kernel_dim"),
        )
    if family.layout == "kimi":
        linear = config.section("linear_attn_config")
        return KimiDelta(
            module="self_attn",
            heads=linear.count("num_heads"),
            head_dim=linear.count("head_dim"),
            groups=linear.count("num_heads"),
            state_size=linear.count("head_dim"),
            conv_kernel=linear.count("short_conv_kernel_size"),
            full_rank_gate=linear.get("use_full_rank_gate", False),
        )
    if family.layout == "inkling":
        return Convolutions(
            attentions=(_grouped(config, family), _grouped_window(config, family)),
            hidden=config.count("hidden_size"),
            conv_kernel=config.count("sconv_kernel_size", least=2),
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


def _sparse_parts(config: Fields, family: Family, count: int) -> list[list[Mixer]]:
    """Each layer's indexer and compressors."""
    if family.layout == "minimax-m3":
        sparse = config.section("sparse_attention_config")
        heads, head_dim = sparse.count("sparse_num_index_heads"), sparse.count("sparse_index_dim")
        indexed = sparse.numbers("sparse_attention_freq", count)
        keys_only = sparse.over({"sparse_disable_index_value": [0] * count}).numbers(
            "sparse_disable_index_value", count
        )
        return [
            [BlockIndexer(heads=heads, head_dim=head_dim, has_value=not keys_only[index])] if indexed[index] else []
            for index in range(count)
        ]
    if family.layout not in ("dsa", "deepseek-v4"):
        return [[] for _ in range(count)]
    indexer = TokenIndexer(
        heads=config.count("index_n_heads"), head_dim=config.count("index_head_dim"), q_rank=config.count("q_lora_rank")
    )
    if indexer.head_dim != INDEX_HEAD_DIM:
        raise config.error(f"index_head_dim must be {INDEX_HEAD_DIM}, as SGLang needs")
    if family.layout == "dsa":
        return [[] if shares else [indexer] for shares in _shares_index(config, count)]
    index_keys = Compressor(ratio=4, head_dim=indexer.head_dim, for_indexer=True)
    by_ratio: dict[int, list[Mixer]] = {
        0: [],
        4: [Compressor(ratio=4), replace(indexer, ratio=4), index_keys],
        128: [Compressor(ratio=128)],
    }
    ratios = config.numbers("compress_ratios", count)
    if unknown := set(ratios) - set(by_ratio):
        raise config.error(
            f"the memory layout of layers with compress_ratios of {min(unknown)} is not known; {BY_HAND}"
        )
    return [by_ratio[ratio] for ratio in ratios]


def _shares_index(config: Fields, count: int) -> list[bool]:
    """For each layer, whether it reads the tokens that an earlier layer's indexer chose, and has no indexer."""
    for name, shared in ("indexer_types", "shared"), ("index_topk_pattern", "S"):
        if name in config:
            kinds = list(config.get(name, "")) if name == "index_topk_pattern" else config.names(name)
            return [kinds[index : index + 1] == [shared] for index in range(count)]
    period, offset = config.count("index_topk_freq", default=1), config.count("index_skip_topk_offset", default=2)
    return [max(index - offset + 1, 0) % period != 0 for index in range(count)]
