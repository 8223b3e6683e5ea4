"""The parts of each kind of attention and state, read from a config."""

from typing import NamedTuple

from fusedpool.replay.models.families import BY_HAND, LATENT_LAYOUTS, Family
from fusedpool.replay.models.fields import Fields
from fusedpool.replay.models.parts import Cache, Heads, Parts, Weight, projection
from fusedpool.replay.models.sparse import shared_window_attention


class _Shape(NamedTuple):
    """Of attention with a key and a value for each KV head."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int


def full_attention(config: Fields, family: Family) -> Parts:
    if family.layout in LATENT_LAYOUTS:
        return _latent_attention(config, family)
    shape = _gemma4_full_shape(config, family) if family.layout == "gemma4" else _usual_shape(config, family)
    return _grouped_attention(config, family, shape, "full")


def window_attention(config: Fields, family: Family) -> Parts:
    if family.layout == "deepseek-v4":
        return shared_window_attention(config)
    if family.layout == "latent":
        raise config.error(f"layer_types has window layers, which this architecture lacks; {BY_HAND}")
    return _grouped_attention(config, family, _window_shape(config, family), "window")


def state(config: Fields, family: Family) -> Parts:
    match family.layout:
        case "kimi":
            return _kimi_delta(config)
        case "inkling":
            return _convolutions(config, family)
        case "gated-delta" | "nemotron" | "granite" | "falcon":
            return _state_space(config, family)
    raise config.error(f"layer_types has state layers, which this architecture lacks; {BY_HAND}")


def _grouped_attention(config: Fields, family: Family, shape: _Shape, pool: str) -> Parts:
    hidden, (heads, kv_heads, head_dim, value_dim) = config.count("hidden_size"), shape
    # The query projection may also make a gate for the output.
    gated = family.layout == "gated-delta" or config.get("attention_output_gate", False)
    return [
        Heads(heads, "attention heads"),
        Heads(kv_heads, "KV heads", copied=config.get("attention_projection_layout", "") != "fused_qkv"),
        Cache(pool, head_dim, "kv", kv_heads),
        Cache(pool, value_dim, "kv", kv_heads),
        projection("self_attn.q_proj", hidden, (2 if gated else 1) * heads * head_dim),
        projection("self_attn.k_proj", hidden, kv_heads * head_dim, kv_heads),
        projection("self_attn.v_proj", hidden, kv_heads * value_dim, kv_heads),
        projection("self_attn.o_proj", hidden, heads * value_dim),
    ]


def _usual_shape(config: Fields, family: Family) -> _Shape:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads if family.plain_heads else None)
    head_dim = config.count("head_dim", default=config.count("hidden_size") // heads or None)
    return _Shape(heads, kv_heads, head_dim, config.count("v_head_dim", default=head_dim))


def _window_shape(config: Fields, family: Family) -> _Shape:
    usual = _usual_shape(config, family)
    heads = config.count("swa_num_attention_heads", default=usual.heads)
    kv_heads = config.count("swa_num_key_value_heads", default=usual.kv_heads)
    head_dim = config.count("swa_head_dim", default=usual.head_dim)
    return _Shape(heads, kv_heads, head_dim, config.count("swa_v_head_dim", default=head_dim))


def _gemma4_full_shape(config: Fields, family: Family) -> _Shape:
    """Gemma 4's usual fields are those of its window layers. transformers saves the others as `per_layer_config`."""
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        own = layers.section(next(iter(layers.values), "")).values
        full = [str(index) for index, kind in enumerate(config.names("layer_types")) if kind == "full_attention"]
        by_index = {name.lstrip("0") or "0": fields for name, fields in layers.values.items()}
        if by_index != dict.fromkeys(full, own) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.error(f"per_layer_config must give just the full layers one shape of heads; {BY_HAND}")
    else:
        own = {"head_dim": config.count("global_head_dim")}
        if config.get("attention_k_eq_v", False):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads", "num_key_value_heads")
    return _usual_shape(Fields(config.path, own).over(config.values), family)


def _latent_attention(config: Fields, family: Family) -> Parts:
    """MLA: one compressed vector for all heads, of which every GPU keeps a copy."""
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    q_rank = config.count("q_lora_rank", default=0, least=0)  # 0 if queries are not compressed
    kv_rank, value_dim = config.count("kv_lora_rank"), config.count("v_head_dim")
    nope_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    parts: Parts = [
        Heads(heads, "attention heads"),
        Cache("full", kv_rank, "sparse latent" if family.layout == "dsa" else "kv"),
        Cache("full", rope_dim, "sparse rope" if family.layout == "dsa" else "kv"),
        Weight("self_attn.q_a_proj", hidden * q_rank, 1),
        Weight("self_attn.kv_a_proj_with_mqa", hidden * (kv_rank + rope_dim), 1),
        projection(
            "self_attn.q_b_proj" if q_rank else "self_attn.q_proj", q_rank or hidden, heads * (nope_dim + rope_dim)
        ),
        projection("self_attn.kv_b_proj", kv_rank, heads * (nope_dim + value_dim)),
        projection("self_attn.o_proj", hidden, heads * value_dim),
    ]
    if config.get("mla_use_output_gate", False):
        parts.append(projection("self_attn.g_proj", hidden, heads * value_dim))
    return parts


def _state_slot(heads: int, head_dim: int, groups: int, state_size: int, conv_kernel: int) -> Parts:
    """A matrix for each head, and the last inputs of a convolution over the heads and the groups."""
    return [
        Heads(heads, "state heads"),
        Heads(groups, "groups of state heads", copied=groups == 1),
        Cache("state", head_dim * state_size, "state", heads),
        Cache("state", head_dim * (conv_kernel - 1), "conv", heads),
        Cache("state", 2 * state_size * (conv_kernel - 1), "conv", groups),
    ]


def _state_space(config: Fields, family: Family) -> Parts:
    """Mamba-2, or gated delta, whose key heads are the groups."""
    hidden = config.count("hidden_size")
    heads, groups = config.count("mamba_num_heads", "mamba_n_heads"), config.count("mamba_n_groups", "n_groups")
    state_size = config.count("ssm_state_size", "mamba_d_state")
    if config.values.get("mamba_d_head") == "auto":
        head_dim = config.count("mamba_d_ssm", default=config.count("mamba_expand", default=2) * hidden) // heads
    else:
        head_dim = config.count("mamba_head_dim", "mamba_d_head")
    return [
        *_state_slot(heads, head_dim, groups, state_size, config.count("conv_kernel", "mamba_d_conv")),
        Weight(f"{family.state_module}.in_proj", hidden * (2 * heads * head_dim + 2 * groups * state_size + heads)),
        projection(f"{family.state_module}.out_proj", hidden, heads * head_dim),
    ]


def _kimi_delta(config: Fields) -> Parts:
    """KDA: the state of gated delta with a group for each head, and gates for each channel."""
    hidden, linear = config.count("hidden_size"), config.section("linear_attn_config")
    heads, head_dim = linear.count("num_heads"), linear.count("head_dim")
    # The output's gate, g, is one matrix or two narrow ones.
    whole, narrow = ("qkvog", "f") if linear.get("use_full_rank_gate", False) else ("qkvo", "fg")
    return [
        *_state_slot(heads, head_dim, heads, head_dim, linear.count("short_conv_kernel_size")),
        Weight("self_attn.b_proj", hidden * heads),
        *(projection(f"self_attn.{name}_proj", hidden, heads * head_dim) for name in whole),
        *(Weight(f"self_attn.{name}_a_proj", hidden * head_dim, 1) for name in narrow),
        *(projection(f"self_attn.{name}_b_proj", head_dim, heads * head_dim) for name in narrow),
    ]


def _convolutions(config: Fields, family: Family) -> Parts:
    """Inkling's state: the last inputs of short convolutions on keys, on values, and on two outputs of the layer.

    SGLang gives every layer room for the keys and values of both kinds of attention.
    """
    kept = 2 * (config.count("sconv_kernel_size", least=2) - 1)
    shapes = _usual_shape(config, family), _window_shape(config, family)
    return [
        *(Cache("state", kept * shape.head_dim, "conv", shape.kv_heads) for shape in shapes),
        Cache("state", kept * config.count("hidden_size"), "conv"),
    ]
