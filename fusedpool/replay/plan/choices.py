"""What SGLang 1.0.1 chooses for a model on a GPU, unless it is told otherwise.

tests/sglang/test_plan_choices.py checks each against SGLang's own code.
"""

from typing import Literal, NamedTuple

from fusedpool.kernels.layout import cdiv
from fusedpool.replay.models.families import LATENT_LAYOUTS, Choices
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.quantization import MXFP4, PLAIN, method_of, quantization_of
from fusedpool.replay.plan.gpus import Gpu

_TRTLLM_HEAD_DIMS = {64, 128, 256, 512}  # those for which Blackwell's default attention kernels are built


class Batches(NamedTuple):
    chunk_tokens: int  # the most in a prefill step
    graph_requests: int  # in the largest decode step that has a CUDA graph


def attention_choices(model: Model, platform: str, tp: int) -> Choices:
    """The attention back end, where it bears on memory, and the page sizes that it takes."""
    if platform in model.family.choices:
        return model.family.choices[platform]
    layout = model.family.layout
    if platform == "amd":
        if layout in LATENT_LAYOUTS:  # AITER has MLA kernels for only these numbers of heads.
            on_aiter = model.config.count("num_key_value_heads", "num_attention_heads") // tp in (16, 128)
        else:
            on_aiter = not model.architecture.startswith("Olmo")
        return Choices(backend="aiter" if on_aiter else "triton")
    if platform != "blackwell" or layout in (*LATENT_LAYOUTS, "granite", "falcon"):
        return Choices()
    if layout == "gated-delta":
        return Choices(backend="trtllm_mha", page_sizes=(64,))
    head_dims = {cache.values for cache in model.caches if cache.kind == "kv"}
    if head_dims <= _TRTLLM_HEAD_DIMS or model.architecture.startswith(("Olmo", "GptOss", "NemotronH")):
        return Choices(backend="trtllm_mha", page_sizes=(64, 16, 32, 128))
    return Choices(backend="fa4", page_sizes=(128,)) if max(head_dims) <= 128 else Choices()


def default_batches(gpu: Gpu | None, tp: int) -> Batches:
    gb = gpu.mib / 1024 if gpu else 80
    if gb < 20:
        return Batches(2048, 8)
    if gb < 60:
        return Batches(4096, 128 if tp < 4 else 160)
    if gb < 160:
        return Batches(8192, 256 if tp < 4 else 512)
    return Batches(16384, 512)


def default_fraction(model: Model, gpu: Gpu, tp: int, attn_dp: int, batches: Batches) -> float:
    """--mem-fraction-static: the share of a GPU that is not kept for activations and CUDA graphs."""
    request_mib = 2.0
    if attn_dp > 1:
        request_mib += attn_dp * (4.5 if batches.graph_requests > 300 else 3)
    prefill_graphs_mib = 1536 if model.family.layout in LATENT_LAYOUTS else 8 * _prefill_graphs(batches.chunk_tokens)
    activations_mib = 512 + 1.5 * max(batches.chunk_tokens * attn_dp, 2048) + 128 * tp
    kept_mib = activations_mib + request_mib * batches.graph_requests + prefill_graphs_mib
    if gpu.mib > 60 * 1024:
        kept_mib = max(kept_mib, 10 * 1024)
    fraction = round(1 - kept_mib / gpu.mib, 3)
    if sees_images(model):
        vision = model.config.section("vision_config")
        size = vision.count("num_hidden_layers", default=24) * vision.count("hidden_size", default=1024) ** 2
        fraction *= 0.95 * min(max(1.1 - 0.1 * size / (24 * 1024**2), 0.8), 1.05)
    return max(round(fraction, 3), 0)


def sees_images(model: Model) -> bool:
    return "vision_config" in model.config and not model.family.text_only


def has_dp_attention(model: Model) -> bool:
    """Whether SGLang's code for the model can give groups of GPUs an attention of their own."""
    if model.has_experts:
        return not model.architecture.startswith(("Mixtral", "Granite", "Gemma"))
    return model.architecture.startswith(("Qwen3", "FalconH1", "NemotronH", "Inkling"))


def mxfp4_kernels(model: Model, gpu: Gpu | None) -> Literal["default", "marlin", "unpacked", "refused"] | None:
    """What becomes of experts that go to gpt-oss's MXFP4 kernels. None if the model has no such experts."""
    quantization = quantization_of(model)
    if model.family.layout == "kimi" and quantization.get("format", "") == "mxfp4-pack-quantized":
        if not gpu or gpu.platform not in ("blackwell", "amd"):  # SGLang chooses no kernels, so the flags must.
            return "marlin"
    elif method_of(quantization) != "mxfp4":
        return None
    elif gpu and gpu.platform == "amd" and not gpu.runs_mxfp4:
        return "refused"
    return "unpacked" if gpu and not gpu.runs_mxfp4 else "default"


def mxfp4_padding_bytes(model: Model, gpu: Gpu | None, tp: int, ep: int) -> int:
    """What MXFP4 experts take of each GPU beyond their share of the checkpoint.

    The kernels pad both sides of each matrix. A GPU without such kernels unpacks the experts to 16 bits.
    """
    if not (kernels := mxfp4_kernels(model, gpu)):
        return 0
    hidden, padding_bits = model.config.count("moe_latent_size", "hidden_size"), 0.0
    if kernels in ("unpacked", "refused"):
        hidden_step, width_step, bits = 1, 64, PLAIN.bits
    else:
        hidden_step, width_step, bits = 256, 256 if gpu and gpu.platform == "amd" else 128, MXFP4.bits
    for weight in (weight for layer in model.layer_weights for weight in layer if weight.experts):
        width = weight.width / (tp // ep)
        padded = cdiv(hidden, hidden_step) * hidden_step * cdiv(cdiv(weight.width, tp // ep), width_step) * width_step
        padding_bits += weight.params / tp * (padded / (hidden * width) * bits - MXFP4.bits)
    return round(padding_bits / 8)


def _prefill_graphs(chunk_tokens: int) -> int:
    """How many SGLang captures: 42 up to 2,048 tokens, then one each 256, and from 4,096 one each 512."""
    return 42 + (min(chunk_tokens, 4096) - 2048) // 256 + max(chunk_tokens - 4096, 0) // 512
