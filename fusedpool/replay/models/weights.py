"""The bytes that a model's weights take on each GPU."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fusedpool.replay.models.fields import Fields, read_fields
from fusedpool.replay.models.layers import Weight
from fusedpool.replay.models.model import Model
from fusedpool.replay.trace import ReplayError

PLAIN_BITS = 16  # SGLang loads float32 checkpoints in 16 bits too.

# Bits a parameter, with the scales: 8 bits for each 32 values in MXFP4, and for each 16 in NVFP4.
_BITS = {"fp8": 8.0, "fbgemm_fp8": 8.0, "w8a8_fp8": 8.0, "w8a8_int8": 8.0, "mxfp4": 4.25, "nvfp4": 4.5}
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class UnknownWeights(ReplayError):
    """The config does not say how large the weights are."""


@dataclass(frozen=True)
class Weights:
    source: str  # for the user
    sized: list[tuple[Weight, float]]  # each with its bytes, before it is shared among GPUs

    def bytes_per_gpu(self, tp: int) -> int:
        return round(sum(size / _shards(weight, tp) for weight, size in self.sized))

    def bytes_read(self, tp: int, batch: int) -> float:
        """What one GPU reads to decode `batch` requests, each of which picks its experts at random."""
        return sum(size * (1 - (1 - weight.used) ** batch) / _shards(weight, tp) for weight, size in self.sized)

    def params_used(self, tp: int) -> float:
        """What one GPU multiplies a prompt's token by. Only the last token goes through the output head."""
        used = (weight for weight, _ in self.sized if weight.module != "lm_head")
        return sum(weight.params * weight.used / _shards(weight, tp) for weight in used)


def read_weights(model: Model, total_bytes: float | None = None) -> Weights:
    """Counted from the config, then scaled to `total_bytes` if that is given."""
    if model.uncounted and total_bytes is None:
        cause = f"the weights of {model.uncounted} cannot be counted from its config"
        raise UnknownWeights(f"{model.config.path}: {cause}; give their size with --weights-gb")
    try:
        method, bits, excluded = _packing(quantization_of(model))
    except UnknownWeights:
        if total_bytes is None:
            raise
        method, bits, excluded = "", PLAIN_BITS, []
    sized = [(weight, weight.params * PLAIN_BITS / 8) for weight in model.other_weights]
    for index, layer in enumerate(model.layer_weights):
        for weight in layer:
            packed = weight.quantized and not _matches(f"model.layers.{index}.{weight.module}", excluded)
            sized.append((weight, weight.params * (weight.bits or bits if packed else PLAIN_BITS) / 8))
    if total_bytes is None:
        return Weights(f"counted from the config, in {method}", sized)
    scale = total_bytes / sum(size for _, size in sized)
    return Weights("as large as given", [(weight, size * scale) for weight, size in sized])


def quantization_of(model: Model) -> Fields:
    """Empty if there is none. NVIDIA's checkpoints may say it in a file of its own."""
    config = model.config
    for name in ("quantization_config", "compression_config"):
        if name in config:
            return config.section(name)
    beside = config.path.with_name("hf_quant_config.json")
    if config.path.name == "config.json" and beside.exists():
        return read_fields(beside).section("quantization")
    return config.section("quantization_config")


def _shards(weight: Weight, tp: int) -> int:
    return min(weight.most_shards or tp, tp)


def _packing(quantization: Fields) -> tuple[str, float, list[str]]:
    """The method's name, its bits for a parameter, and the patterns of the modules that it leaves alone."""
    if not quantization.values:
        return "16 bits", PLAIN_BITS, []
    method = (quantization.get("quant_algo", "") or quantization.get("quant_method", "")).lower()
    groups = quantization.section("config_groups")
    if method in _BITS:
        bits = _BITS[method]
    elif method in ("awq", "gptq"):
        bits = _grouped_bits(quantization)
    elif method == "compressed-tensors" and len(groups.values) == 1:
        bits = _grouped_bits(groups.section(*groups.values).section("weights"))
    else:
        cause = f"the size of weights quantized by {method[:80] or 'an unnamed method'} is not known"
        raise UnknownWeights(f"{quantization.path}: {cause}; give it with --weights-gb")
    excluded = [pattern for name in _EXCLUSIONS for pattern in quantization.names(name)]
    if method == "mxfp4":
        excluded.append("self_attn")  # SGLang packs only the experts.
    try:
        _matches("", excluded)
    except re.error as error:
        raise quantization.error(f"{error.pattern!r} is not a regular expression: {error}") from None
    return method, bits, excluded


def _grouped_bits(scheme: Fields) -> float:
    group = scheme.count("group_size", default=-1, least=-1)
    scale_bits = 8 if scheme.get("type", "int") == "float" else 16
    return scheme.count("bits", "w_bit", "num_bits", most=16) + (scale_bits / group if group > 0 else 0)


def _matches(module: str, patterns: list[str]) -> bool:
    """A pattern names the module or a parent, under any name for the stack of layers, or is `re:` and a regex."""
    for pattern in patterns:
        if pattern.startswith("re:"):
            if re.match(pattern[3:], module):
                return True
        elif "vis" not in pattern.partition("layers.")[0] and not pattern.startswith("mtp"):
            tail = pattern[max(pattern.find("layers."), 0) :]
            if fnmatchcase(f".{module}.", f"*.{tail}.*") if "*" in tail else f".{tail}." in f".{module}.":
                return True
    return False
