"""What a config says of its checkpoint's quantization: how each projection is packed, and the KV cache's dtype."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fusedpool.replay.models.fields import Fields, read_fields
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.parts import Weight
from fusedpool.replay.trace import ReplayError


@dataclass(frozen=True)
class Packing:
    """How one projection is stored."""

    bits: float  # for each parameter, with the scales
    block: int = 0  # the side of a square of parameters that share a scale
    group: int = 0  # the inputs that share a scale


PLAIN = Packing(16)  # SGLang loads float32 checkpoints in 16 bits too.
MXFP4 = Packing(4.25)  # an 8-bit scale for each 32 values
_NVFP4 = Packing(4.5)  # and for each 16
_EIGHT_BITS = ("fp8", "fbgemm_fp8", "w8a8_fp8", "w8a8_int8")

_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
# The lists and tables of a quantization config that are read here, or that change no size. Any other may.
_KNOWN_SETTINGS = (
    *_EXCLUSIONS,
    *("dynamic", "config_groups", "weight_block_size", "kv_cache_scheme"),
    *("meta", "producer", "dataset", "exllama_config", "packed_modules_mapping", "pack_dtype", "store_dtype"),
)

# Checkpoints' names for the layers' owner, and their other names for a projection or for the fused one that holds it.
_STACKS = ("model", "model.language_model", "language_model.model", "backbone")
_OTHER_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    **dict.fromkeys(("gate_proj", "up_proj"), ("gate_up_proj",)),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ("fused_qkv_a_proj_with_mqa",)),
    "in_proj": ("in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
}
_EXPERT_NAMES = ("gate_proj", "up_proj", "gate_up_proj", "w1", "w2", "w3")
_BESIDE_THE_LAYERS = re.compile(r"vis|audio|mtp|projector|merger")
# A rule that matches no counted projection is harmless if it names one of these, which are tiny or never packed.
_UNCOUNTED = re.compile(
    rf"{_BESIDE_THE_LAYERS.pattern}|embed|lm_head|output_layer|norm|conv|bias|router|gate(?!_proj|_up)"
    r"|shared_expert|indexer|in_proj_(a|b|ba)\b|A_log|\.D$"
)


class UnknownWeights(ReplayError):
    """The config does not say how large the weights are."""

    def __init__(self, config: Fields, what: str) -> None:
        super().__init__(
            f"{config.path}: the size of {what} is not known; give it with --weights-gb, or give the checkpoint's "
            "folder or its Hugging Face id"
        )


def quantization_of(model: Model) -> Fields:
    """Empty if there is none. NVIDIA's checkpoints may say it in a file of its own."""
    config = model.config
    inline = config.section("compression_config" if "compression_config" in config else "quantization_config")
    # SGLang turns to that file for a mixed-precision config that names no KV scheme, too.
    names_cache = bool(inline.values.keys() & {"kv_cache_quant_algo", "kv_cache_scheme"})
    incomplete = method_of(inline) == "mixed_precision" and not (names_cache and "quantized_layers" in inline)
    beside = config.path.with_name("hf_quant_config.json")
    if (incomplete or not inline.values) and config.path.name == "config.json" and beside.exists():
        file = read_fields(beside)
        return file.section("quantization") if "quantization" in file else file
    return inline


def method_of(quantization: Fields) -> str:
    return (quantization.get("quant_algo", "") or quantization.get("quant_method", "")).lower().replace("-", "_")


def has_fp8_cache(model: Model) -> bool:
    """Whether the checkpoint makes SGLang's default KV cache one of 8 bits."""
    quantization = quantization_of(model)
    scheme = quantization.values.get("kv_cache_scheme")
    if isinstance(scheme, str):
        return method_of(quantization) == "nvfp4" and scheme.strip().upper() in ("FP8", "FLOAT8")
    if not isinstance(scheme, dict):
        return quantization.get("kv_cache_quant_algo", "").upper() == "FP8"
    in_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    if method_of(quantization) == "compressed_tensors":  # SGLang can load only one fixed scale for the whole tensor.
        is_static = scheme.get("symmetric", True) and not scheme.get("dynamic")
        return in_fp8 and bool(is_static) and scheme.get("strategy") == "tensor"
    return in_fp8 and "quant_algo" in quantization


def read_packings(model: Model, *, in_full: bool) -> list[list[Packing]]:
    """One for each of the model's `layer_weights`.

    With `in_full`, a config that is not understood in full raises UnknownWeights. Without, the rest of it is ignored.
    """
    quantization = quantization_of(model)
    method, usual = method_of(quantization), _usual_packing(quantization)
    if in_full and usual is None:
        raise UnknownWeights(quantization, f"weights quantized by {method[:80] or 'an unnamed method'}")
    if in_full and (setting := _unknown_setting(quantization)):
        raise UnknownWeights(quantization, f"weights quantized with {setting[:80]}")
    named = [
        (name, (layer, weight))
        for layer, weights in enumerate(model.layer_weights)
        for weight in weights
        for name in _names(layer, weight)
    ]
    chosen: dict[tuple[int, Weight], Packing] = {}
    for rule, packing in _rules(quantization).items():
        try:
            matched = _matching(rule, named)
        except re.error as error:
            raise quantization.error(f"{error.pattern!r} is not a regular expression: {error}") from None
        if in_full and not matched and not _is_harmless(rule, model):
            raise UnknownWeights(quantization, f"the modules that {rule.removeprefix('re:')[:80]!r} names")
        for projection in matched:
            chosen.setdefault(projection, packing)  # The first rule that matches wins.

    def packing_of(layer: int, weight: Weight) -> Packing:
        if not weight.quantized or (method == "mxfp4" and not weight.experts):  # SGLang packs only MXFP4's experts.
            return PLAIN
        return chosen.get((layer, weight), Packing(weight.bits) if weight.bits else usual or PLAIN)

    return [[packing_of(layer, weight) for weight in weights] for layer, weights in enumerate(model.layer_weights)]


def _usual_packing(quantization: Fields) -> Packing | None:
    """That of a projection which no rule names. None if the method is not known."""
    if not quantization.values:
        return PLAIN
    method = method_of(quantization)
    if method in _EIGHT_BITS:
        return Packing(8, block=_block(quantization, "weight_block_size"))
    if method in ("awq", "gptq"):
        return _grouped(quantization)
    groups = quantization.section("config_groups")
    if method == "compressed_tensors" and len(groups.values) == 1:
        group = groups.section(*groups.values)
        return _grouped(group.section("weights")) if group.names("targets") in ([], ["Linear"]) else None
    return {"mxfp4": MXFP4, "nvfp4": _NVFP4}.get(method)


def _grouped(scheme: Fields) -> Packing:
    bits = scheme.count("bits", "w_bit", "num_bits", most=16)
    group = max(scheme.count("group_size", "q_group_size", default=0, least=-1), 0)
    if not group:
        return Packing(bits, block=_block(scheme, "block_structure"))
    scale_bits = 8 if scheme.get("type", "int") == "float" else 16
    return Packing(bits + scale_bits / group, group=group)


def _block(scheme: Fields, name: str) -> int:
    return max(scheme.numbers(name), default=0) if name in scheme else 0


def _unknown_setting(quantization: Fields) -> str | None:
    for name, value in quantization.values.items():
        may_change_sizes = isinstance(value, list | dict) or name.endswith("_dtype")
        if value and may_change_sizes and name not in _KNOWN_SETTINGS:
            return name
    return None


def _rules(quantization: Fields) -> dict[str, Packing]:
    """Patterns for `_matching`, in order, each with the packing of what it matches."""
    excluded = (pattern for name in _EXCLUSIONS for pattern in quantization.names(name))
    # A config may list every expert of every layer.
    rules = {re.sub(r"^(?!re:)(.*\bexperts)\.\d+", r"\1.0", pattern): PLAIN for pattern in excluded}
    dynamic = quantization.section("dynamic")
    for regex in dynamic.values if method_of(quantization) == "gptq" else ():
        packing = PLAIN if regex.startswith("-:") else _grouped(dynamic.section(regex).over(quantization.values))
        rules.setdefault(re.sub(r"^([-+]:)?", "re:", regex), packing)
    return rules


def _names(layer: int, weight: Weight) -> list[str]:
    """Those that a checkpoint may have for a projection, after one of `_STACKS`."""
    owner, _, name = weight.module.rpartition(".")
    others = _EXPERT_NAMES if weight.experts else _OTHER_NAMES.get(name, ())
    owners = (owner, "mixer") if owner == "self_attn" else (owner,)  # Nemotron-H calls every module a mixer.
    return [f"layers.{layer}.{module}.{projection}" for module in owners for projection in (name, *others)]


def _matching(rule: str, named: list[tuple[str, tuple[int, Weight]]]) -> list[tuple[int, Weight]]:
    """A rule is `re:` and a regex, or names a projection or a module that holds it, with `*` for any text."""
    if rule.startswith("re:"):
        regex = re.compile(rule.removeprefix("re:"))
        return [found for name, found in named if any(regex.match(f"{stack}.{name}") for stack in _STACKS)]
    start = max(rule.find("layers."), 0)
    if _BESIDE_THE_LAYERS.search(rule[:start]):
        return []
    tail = f".{rule[start:].strip('.')}."
    if "*" in tail:
        return [found for name, found in named if fnmatchcase(f".model.{name}.", f"*{tail}*")]
    return [found for name, found in named if tail in f".{name}."]


def _is_harmless(rule: str, model: Model) -> bool:
    """For a rule that matches nothing. A layer beyond the last is the draft's."""
    layer = re.search(r"layers\\?\.(\d{1,9})", rule)
    return bool(_UNCOUNTED.search(rule) or (layer and int(layer[1]) >= len(model.layer_weights)))
