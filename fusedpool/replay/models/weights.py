"""The bytes that a model's weights take on each GPU.

The config gives the projections, and so how the GPUs share them. Their sizes come from the first of these that there
is: a size that the user gives, the checkpoint's headers, its index, and the config's quantization.
"""

import math
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache

from fusedpool.replay.models.checkpoint import Checkpoint, Index
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.parts import Weight
from fusedpool.replay.models.quantization import (
    PLAIN,
    Packing,
    UnknownWeights,
    method_of,
    quantization_of,
    read_packings,
)

Sized = list[tuple[Weight, float]]  # each with its bytes, before it is shared among GPUs

_DOUBTFUL_RATIO = 1.25  # between an index's size and the config's
_LEAST_EXPERT_BLOCK = 32  # SGLang can cut the blocks of routed experts into smaller ones, down to this size.
_ROW_PARALLEL = ("down_proj", "o_proj", "out_proj")  # The GPUs divide the inputs of these, and the others' outputs.

# The parts of a model that GPUs share in different ways. The first pattern that is found in a name gives its part.
_PARTS = {
    "draft": re.compile(r"(^|\.)mtp"),
    "encoders": re.compile(r"vis(ion|ual)|audio|projector"),
    "embeddings": re.compile(r"embed_tokens|embeddings?\b|\bembed\b"),
    "experts": re.compile(r"\bexperts\."),
    "attention": re.compile(r"attn\b|mamba\.|\.(q|k|v|o|in|out)_proj"),
    "rest": re.compile(""),
}


@dataclass(frozen=True)
class Weights:
    source: str  # for the user
    sized: Sized
    draft_layer: Sized = field(default_factory=list)  # the layer that drafts tokens, if the model has one
    packed: frozenset[tuple[Weight, Packing]] = frozenset()  # the projections that `uneven_cut` checks

    def bytes_per_gpu(self, tp: int, attn_dp: int = 1) -> int:
        return round(sum(size / _shards(weight, tp, attn_dp) for weight, size in self.sized))

    def bytes_read(self, tp: int, attn_dp: int, batch: int) -> float:
        """What one GPU reads to decode `batch` requests, each of which picks its experts at random."""
        return sum(
            size * (1 - (1 - weight.used) ** batch) / _shards(weight, tp, attn_dp) for weight, size in self.sized
        )

    def params_used(self, tp: int) -> float:
        """What one GPU multiplies a prompt's token by. Only the last token goes through the output head."""
        used = (weight for weight, _ in self.sized if weight.module != "lm_head")
        return sum(weight.params * weight.used / _shards(weight, tp, 1) for weight in used)

    def uneven_cut(self, tp: int, attn_dp: int, ep: int) -> str | None:
        """Why SGLang cannot share the weights among the GPUs, if it cannot: each must hold whole experts and scales."""
        for weight, packing in sorted(self.packed, key=lambda pair: pair[0].module):
            shards = tp // ep if weight.experts else _shards(weight, tp, attn_dp)
            if weight.experts and (weight.experts % ep or weight.width % shards):
                return f"{weight.experts:,} experts, each {weight.width:,} wide, do not divide among the GPUs"
            unit = packing.block or (packing.group if weight.module.endswith(_ROW_PARALLEL) else 0)
            share = weight.width // shards
            if not unit or shards == 1 or share % unit == 0:
                continue
            if not weight.experts or math.gcd(share, unit) < _LEAST_EXPERT_BLOCK:
                units = "blocks" if packing.block else "groups"
                return (
                    f"each GPU's share of {weight.module} is {share:,} of {weight.width:,} wide, which cuts the "
                    f"checkpoint's quantization {units} of {unit}"
                )
        return None


def read_weights(model: Model, total_bytes: float | None = None, checkpoint: Checkpoint | None = None) -> Weights:
    tensors = checkpoint.tensor_bytes() if checkpoint and total_bytes is None else None
    index = checkpoint.index() if checkpoint and total_bytes is None and not tensors else None
    try:
        if model.uncounted:
            raise UnknownWeights(model.config, f"the weights of {model.uncounted}")
        counted, understood = _count(model, read_packings(model, in_full=True)), True
    except UnknownWeights:
        if total_bytes is None and not tensors and not index:
            raise
        counted, understood = _count(model, read_packings(model, in_full=False)), False
    if total_bytes is not None:
        return _scaled(counted, total_bytes / _total(counted.sized), "as large as given")
    if tensors:
        return _from_headers(model, counted, tensors)
    if index:
        return _from_index(model, counted, index, understood)
    return counted


def _count(model: Model, packings: list[list[Packing]]) -> Weights:
    layers = [list(zip(*layer, strict=True)) for layer in zip(model.layer_weights, packings, strict=True)]
    pairs = [(weight, PLAIN) for weight in model.other_weights] + [pair for layer in layers for pair in layer]
    # A draft layer is like the model's last attention and last feed-forward, after a projection that joins two tokens.
    attentions = [[pair for pair in layer if pair[0].module.startswith("self_attn")] for layer in layers]
    feed_forwards = [[pair for pair in layer if _part(pair[0].module) != "attention"] for layer in layers]
    draft = [pair for parts in (attentions, feed_forwards) for pair in next(filter(None, reversed(parts)), [])]
    method = method_of(quantization_of(model))
    if method != "fp8":  # Most other quantizers leave the draft layer as it is.
        draft = [(weight, PLAIN) for weight, _ in draft]
    draft.append((Weight("eh_proj", 2 * model.config.count("hidden_size") ** 2, 1), PLAIN))
    # SGLang lets the GPUs cut the blocks of MiMo's queries, keys and values.
    unchecked = ("q_proj", "k_proj", "v_proj") if model.family.layout == "mimo" else ()
    return Weights(
        f"counted from the config, in {method or '16 bits'}",
        [(weight, weight.params * packing.bits / 8) for weight, packing in pairs],
        [(weight, weight.params * packing.bits / 8) for weight, packing in draft],
        frozenset(
            (weight, packing) for weight, packing in pairs if weight.width and not weight.module.endswith(unchecked)
        ),
    )


def _from_headers(model: Model, counted: Weights, tensors: dict[str, int]) -> Weights:
    """Each part of the model is scaled to the size of its tensors."""
    found: Counter[str] = Counter()
    for name, size in tensors.items():
        found["draft" if _is_draft(model, name) else _part(name)] += size
    draft_bytes = found.pop("draft", 0)
    sized: Sized = []
    for part, size in found.items():
        own = [(weight, counted_size) for weight, counted_size in counted.sized if _part(weight.module) == part]
        if _total(own):
            sized += _times(own, size / _total(own))
        else:  # The config does not show this part. Tied embeddings are the output head too.
            module = "vision_tower" if part == "encoders" else "embed_tokens" if part == "embeddings" else part
            sized.append((Weight(module, 0, 1 if part == "encoders" else None, used=0), size))
    draft_layer = _times(counted.draft_layer, draft_bytes / _total(counted.draft_layer)) if draft_bytes else []
    return replace(counted, source="those in the checkpoint's headers", sized=sized, draft_layer=draft_layer)


def _from_index(model: Model, counted: Weights, index: Index, understood: bool) -> Weights:
    has_draft = any(_is_draft(model, name) for name in index.tensor_names)
    in_float32 = "float32" in (model.config.values.get("dtype"), model.config.values.get("torch_dtype"))
    loaded_bytes = index.total_bytes / 2 if in_float32 and not quantization_of(model).values else index.total_bytes
    ratio = loaded_bytes / _total(counted.sized + counted.draft_layer if has_draft else counted.sized)
    if understood and not 1 / _DOUBTFUL_RATIO < ratio < _DOUBTFUL_RATIO:
        warnings.warn(
            f"the checkpoint's index makes the weights {ratio:.2f} times as large as its config does, and the plan "
            "follows the index; if that is out of date, give --weights-gb",
            stacklevel=2,
        )
    return _scaled(counted, ratio, "as large as the checkpoint's index says")


def _scaled(weights: Weights, ratio: float, source: str) -> Weights:
    sized, draft_layer = _times(weights.sized, ratio), _times(weights.draft_layer, ratio)
    return replace(weights, source=source, sized=sized, draft_layer=draft_layer)


def _times(sized: Sized, ratio: float) -> Sized:
    return [(weight, size * ratio) for weight, size in sized]


def _total(sized: Sized) -> float:
    return sum(size for _, size in sized)


def _is_draft(model: Model, tensor_name: str) -> bool:
    """A draft layer has a name of its own, or follows the model's last layer."""
    layer = re.search(r"\blayers\.(\d{1,9})\.", tensor_name)
    part = _part(tensor_name)
    return part == "draft" or (part != "encoders" and layer is not None and int(layer[1]) >= len(model.layer_weights))


@lru_cache(maxsize=256)
def _part(name: str) -> str:
    return next(part for part, pattern in _PARTS.items() if pattern.search(name))


def _shards(weight: Weight, tp: int, attn_dp: int) -> int:
    """With DP attention, each group of GPUs has its own copy of the attention, and each GPU may have the embeddings."""
    part = _part(weight.module)
    if attn_dp > 1 and part == "embeddings":
        return 1
    sharing = tp // attn_dp if part == "attention" else tp
    return min(weight.most_shards or sharing, sharing)
