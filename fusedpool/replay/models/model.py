"""Reads a Hugging Face config, or the folder that it is in."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from fusedpool.replay.models.checkpoint import config_file
from fusedpool.replay.models.families import ARCHITECTURES, BY_HAND, OTHER_LAYOUTS, Family, architecture_of
from fusedpool.replay.models.fields import MAX_COUNT, Fields, read_fields
from fusedpool.replay.models.layers import (
    GroupedAttention,
    LatentAttention,
    Mixer,
    StateSpace,
    Storage,
    Weight,
    expert_weights,
    mlp_weights,
)
from fusedpool.replay.models.mixers import EXPERTS, FULL, MLP, STATE, WINDOW, layer_kinds, read_mixers
from fusedpool.replay.models.sparse import SharedWindowAttention
from fusedpool.replay.trace import MAX_TOKENS

_MXFP4_BITS = 4.25
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
# SGLang takes the first of these that a config has.
_CONTEXT_FIELDS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str
    family: Family
    config: Fields  # the language model's, over those of the whole
    context_tokens: int
    mixers: Counter[Mixer]  # each with the number of layers that have it
    full_layers: int
    window_layers: int
    window: int | None
    state_layers: int
    layer_weights: list[list[Weight]]
    other_weights: list[Weight]
    uncounted: str | None  # what has weights that those lists leave out

    @property
    def kind(self) -> str:
        """A value of `--model`."""
        if self.state_layers:
            return "mamba-swa" if self.window else "mamba"
        return "swa" if self.window else "dense"

    @property
    def latent(self) -> bool:
        """Whether its attention is MLA."""
        return any(isinstance(mixer, LatentAttention) for mixer in self.mixers)

    @property
    def state(self) -> StateSpace | None:
        """Its layers of Mamba-2 or gated delta, whose states' dtype can be chosen."""
        return next((mixer for mixer in self.mixers if isinstance(mixer, StateSpace)), None)

    @property
    def has_experts(self) -> bool:
        return any(weight.experts for layer in self.layer_weights for weight in layer)

    @property
    def fits_one_pool(self) -> bool:
        """Whether its window layers can do without a pool of their own: they must be like its full layers."""
        shapes = {
            replace(mixer, pool="full") if isinstance(mixer, GroupedAttention) else mixer for mixer in self.mixers
        }
        return len(shapes) == 1

    @property
    def heads(self) -> str:
        """For the user: what the GPUs share among them."""
        with_heads = (GroupedAttention, LatentAttention, SharedWindowAttention, StateSpace)
        return " and ".join(dict.fromkeys(str(mixer) for mixer in self.mixers if isinstance(mixer, with_heads)))

    def splits(self, tp: int) -> bool:
        """Whether SGLang can share its heads among `tp` GPUs."""
        return all(mixer.splits(tp) for mixer in self.mixers)

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, int]:
        """Those of all its layers, rounded up, on one of the `tp` GPUs that share its heads. See `Mixer`."""
        sizes = dict.fromkeys(("full", "window", "state", "request"), 0.0)
        for mixer, layers in self.mixers.items():
            for name, size in mixer.cache_bytes(tp, storage).items():
                sizes[name] += layers * size
        return {name: math.ceil(size) for name, size in sizes.items() if size}


def read_model(path: Path) -> Model:
    whole = read_fields(config_file(path))
    architecture = architecture_of(whole)
    family = ARCHITECTURES[architecture][1]
    config = whole.section("text_config").over(whole.over(family.defaults).values)
    config = replace(config, spellings=family.spellings)
    if missing := [name for name in family.needs if name not in whole.get("text_config", whole.values)]:
        raise config.error(f"{missing[0]} is missing")
    _refuse_other_layouts(config, family)
    kinds = layer_kinds(config, family)
    if family.layout == "grouped" and FULL not in kinds:  # SGLang then gives the window layers no pool of their own.
        kinds = [kind.replace(WINDOW, FULL) for kind in kinds]
    full, window, states = (sum(part in kind for kind in kinds) for part in (FULL, WINDOW, STATE))
    if family.layout == "deepseek-v4":  # Every layer has a window, and most also have summaries of all tokens.
        full = sum(map(bool, config.numbers("compress_ratios", len(kinds))))
    if not full or bool(window and states) != (family.layout == "inkling"):
        raise config.error(f"the memory layout of this mix of layers is not known; {BY_HAND}")

    hidden, layers = config.count("hidden_size"), read_mixers(config, family, kinds)
    feed_forwards = kinds if family.layout == "nemotron" else _feed_forwards(config, family, len(kinds))
    mlp = _mlp(config, family) if MLP in "".join(feed_forwards) else []
    experts = _experts(config, family) if EXPERTS in "".join(feed_forwards) else []
    layer_weights = []
    for mixers, feed_forward in zip(layers, feed_forwards, strict=True):
        weights = [weight for mixer in mixers for weight in mixer.weights(hidden)]
        layer_weights.append(
            weights + (mlp if MLP in feed_forward else []) + (experts if EXPERTS in feed_forward else [])
        )
    uncounted = _uncounted(config, family, architecture)
    return Model(
        architecture=architecture,
        family=family,
        config=config,
        context_tokens=_context_tokens(config, family),
        mixers=Counter(mixer for mixers in layers for mixer in mixers),
        full_layers=full,
        window_layers=window,
        window=config.count("sliding_window_size", "sliding_window", most=MAX_TOKENS) if window else None,
        state_layers=states,
        layer_weights=layer_weights,
        other_weights=_other_weights(config) + ([] if uncounted else _vision_weights(config)),
        uncounted=uncounted,
    )


def _refuse_other_layouts(config: Fields, family: Family) -> None:
    found = [name for name, plain in OTHER_LAYOUTS.items() if name in config and config.values[name] != plain]
    if "index_topk" in config and family.layout not in ("dsa", "deepseek-v4"):
        found.append("sparse attention (index_topk)")
    if family.layout == "gemma4" and config.get("use_bidirectional_attention", "") == "all":
        found.append("use_bidirectional_attention")
    if family.layout == "minimax-m3" and "moe_quant_algo" in config.section("quantization_config"):
        found.append("NVFP4 experts (moe_quant_algo)")  # SGLang then packs the cache too.
    if found:
        raise config.error(f"the memory layout of this architecture with {found[0]} is not known; {BY_HAND}")


def _uncounted(config: Fields, family: Family, architecture: str) -> str | None:
    if family.layout == "inkling":
        return architecture
    if family.layout == "deepseek-v4" and "expert_dtype" not in config:  # Its experts may be in FP4 or in FP8.
        return "a DeepSeek-V4 without expert_dtype"
    return next((f"a model with {name}" for name in family.uncounted if config.values.get(name)), None)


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


def _mlp(config: Fields, family: Family) -> list[Weight]:
    width = config.count("shared_intermediate_size" if family.layout == "granite" else "intermediate_size")
    return mlp_weights(family.mlp_module, config.count("hidden_size"), width, _matrices(family))


def _experts(config: Fields, family: Family) -> list[Weight]:
    module, matrices, hidden = family.experts_module, _matrices(family), config.count("hidden_size")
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
    singular = "shared_expert_intermediate_size" in config or family.layout == "llama4"
    shared = "shared_expert" if singular else "shared_experts"
    router, routed = expert_weights(module, hidden, width, matrices * (latent or hidden) * width, count, per_token)
    return [
        router,
        replace(routed, bits=_MXFP4_BITS) if _experts_in_mxfp4(config) else routed,
        Weight(f"{module}.fc1_latent_proj", 2 * hidden * latent, 1, quantized=family.layout != "kimi"),
        *mlp_weights(f"{module}.{shared}", hidden, shared_width, matrices),
    ]


def _experts_in_mxfp4(config: Fields) -> bool:
    """DeepSeek-V4 and MiMo-V2 have checkpoints in FP8 whose routed experts are in MXFP4."""
    quantization = config.section("quantization_config")
    formats = [quantization.get(name, "").lower() for name in ("routed_experts_quant_method", "store_dtype")]
    return "mxfp4" in formats or config.get("expert_dtype", "") == "fp4"


def _matrices(family: Family) -> int:
    """Of an MLP or an expert: up, down and, in most models, a gate."""
    return 2 if family.layout == "nemotron" else 3


def _other_weights(config: Fields) -> list[Weight]:
    table = config.count("vocab_size") * config.count("hidden_size")
    weights = [Weight("lm_head", table, quantized=False)]
    if not config.get("tie_word_embeddings", False):
        weights.append(Weight("embed_tokens", table, used=0, quantized=False))
    return weights


def _vision_weights(config: Fields) -> list[Weight]:
    vision = config.section("vision_config")
    if not vision.values:
        return []
    hidden = vision.count("hidden_size", "vt_hidden_size")
    matrices = 3 if vision.get("model_type", "") == "gemma4_vision" else 2
    per_layer = hidden * (4 * hidden + matrices * vision.count("intermediate_size", "vt_intermediate_size"))
    layers = vision.count("num_hidden_layers", "depth", "vt_num_hidden_layers")
    return [Weight("vision_tower", layers * per_layer, 1, used=0, quantized=False)]


def _context_tokens(config: Fields, family: Family) -> int:
    """The longest --context-length that SGLang takes."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    stretches = family.rope_stretches and "original_max_position_embeddings" not in rope
    factor = rope.get("factor", 1.0) if stretches else 1.0
    if not 1 <= factor <= MAX_COUNT:
        raise config.error(f"the RoPE scaling factor must be from 1 to {MAX_COUNT:,}, not {factor}")
    return int(factor * config.count(*_CONTEXT_FIELDS))
