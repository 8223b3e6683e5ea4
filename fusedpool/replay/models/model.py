"""Reads a Hugging Face config, or the folder that it is in."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from fusedpool.replay.models.checkpoint import config_file
from fusedpool.replay.models.families import ARCHITECTURES, BY_HAND, OTHER_LAYOUTS, Family, architecture_of
from fusedpool.replay.models.fields import MAX_COUNT, Fields, read_fields
from fusedpool.replay.models.layers import read_layers
from fusedpool.replay.models.parts import Cache, Heads, Storage, Weight
from fusedpool.replay.trace import MAX_TOKENS

# SGLang takes the first of these that a config has.
_CONTEXT_FIELDS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str
    family: Family
    config: Fields  # the language model's, over those of the whole
    context_tokens: int
    window: int | None
    num_layers: Counter[str]  # by pool: the layers that keep something in it
    caches: Counter[Cache]  # each with the number of times that the layers have it
    heads: list[Heads]
    layer_weights: list[list[Weight]]
    other_weights: list[Weight]
    uncounted: str | None  # what has weights that those lists leave out

    @property
    def kind(self) -> str:
        """A value of `--model`."""
        if self.num_layers["state"]:
            return "mamba-swa" if self.window else "mamba"
        return "swa" if self.window else "dense"

    @property
    def has_ssm(self) -> bool:
        """Whether it has states whose dtype can be chosen: those of Mamba-2 or gated delta."""
        return any(cache.kind == "state" for cache in self.caches)

    @property
    def has_experts(self) -> bool:
        return any(weight.experts for layer in self.layer_weights for weight in layer)

    @property
    def fits_one_pool(self) -> bool:
        """Whether its other layers can do without a pool of their own: they must be like its full layers."""
        full = {cache for cache in self.caches if cache.pool == "full"}
        return full == {cache._replace(pool="full") for cache in self.caches.keys() - full}

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, int]:
        """By `Cache.pool`: those of all its layers, rounded up, on one of the `tp` GPUs that share its heads."""
        sizes, value_bytes = dict.fromkeys(("full", "window", "state", "request"), 0.0), storage.value_bytes()
        for cache, count in self.caches.items():
            sizes[cache.pool] += count * max(cache.heads // tp, 1) * cache.values * value_bytes[cache.kind]
        return {pool: math.ceil(size) for pool, size in sizes.items() if size}


def read_model(path: Path) -> Model:
    whole = read_fields(config_file(path))
    architecture = architecture_of(whole)
    family = ARCHITECTURES[architecture][1]
    config = whole.section("text_config").over(whole.over(family.defaults).values)
    config = replace(config, spellings=family.spellings)
    if missing := [name for name in family.needs if name not in whole.get("text_config", whole.values)]:
        raise config.error(f"{missing[0]} is missing")
    _refuse_other_layouts(config, family)
    layers = read_layers(config, family)
    caches = [[part for part in layer if isinstance(part, Cache)] for layer in layers]
    num_layers = Counter(pool for layer in caches for pool in {cache.pool for cache in layer})
    if not num_layers["full"] or bool(num_layers["window"] and num_layers["state"]) != (family.layout == "inkling"):
        raise config.error(f"the memory layout of this mix of layers is not known; {BY_HAND}")
    uncounted = _uncounted(config, family, architecture)
    return Model(
        architecture=architecture,
        family=family,
        config=config,
        context_tokens=_context_tokens(config, family),
        window=config.count("sliding_window_size", "sliding_window", most=MAX_TOKENS) if num_layers["window"] else None,
        num_layers=num_layers,
        caches=Counter(cache for layer in caches for cache in layer),
        heads=list(dict.fromkeys(part for layer in layers for part in layer if isinstance(part, Heads))),
        layer_weights=[[part for part in layer if isinstance(part, Weight)] for layer in layers],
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
