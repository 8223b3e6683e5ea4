"""The architectures that are covered. tests/sglang/test_model_sizes.py checks each against SGLang's pool code."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fusedpool.replay.models.fields import Fields

Layout = Literal[
    "grouped", "latent", "gated-delta", "nemotron", "granite", "falcon",
    "dsa", "deepseek-v4", "gemma4", "llama4", "mimo", "minimax-m3", "kimi", "inkling",
]  # fmt: skip
LATENT_LAYOUTS = ("latent", "dsa", "kimi")  # those whose attention is MLA
PLATFORMS = ("hopper", "blackwell", "amd", "other", "unknown")


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What SGLang chooses for a family on one kind of GPU, where that is not what it chooses for any model."""

    backend: str | None = None  # of attention
    page_sizes: tuple[int, ...] = ()  # those that its kernels take, the default first
    kv_dtypes: tuple[str, ...] = ()  # those that its kernels take
    kv_dtype: str | None = None  # the default, whatever the checkpoint says
    max_running: int | None = None


@dataclass(frozen=True)
class Family:
    layout: Layout = "grouped"
    experts: bool = False  # whether the config must say how many there are
    needs: tuple[str, ...] = ()  # fields that may be null, but not absent: transformers would then choose a size
    plain_heads: bool = False  # whether a config without num_key_value_heads has one for each query head
    window_period: int = 0  # without layer_types, the last of each this many layers is full and the rest slide
    rope_stretches: bool = True  # whether SGLang multiplies max_position_embeddings by the RoPE factor
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers', for fields that published configs omit
    spellings: dict[str, str] = field(default_factory=dict)  # the family's own name for each usual field
    mlp_module: str = "mlp"  # as checkpoints name it
    experts_module: str = "mlp"
    state_module: str = "mamba"
    mlp_projections: tuple[str, ...] = ("down_proj", "up_proj", "gate_proj")  # of an MLP or an expert
    text_only: bool = False  # whether SGLang takes no images unless it is told to
    uncounted: tuple[str, ...] = ()  # fields that, if set, add weights which are not counted here
    choices: dict[str, Choices] = field(default_factory=dict)  # by platform


def _choices(usual: Choices, **by_platform: Choices) -> dict[str, Choices]:
    return dict.fromkeys(PLATFORMS, usual) | by_platform


_TRITON = Choices(backend="triton")
_TRTLLM_MHA = Choices(backend="trtllm_mha", page_sizes=(64, 16, 32, 128))
_TRTLLM_MLA = Choices(backend="trtllm_mla", page_sizes=(64, 32), kv_dtypes=("bf16", "fp8_e4m3"))
_FA4_BLACKWELL = Choices(backend="fa4", page_sizes=(128,))
_DSA = Choices(backend="dsa", page_sizes=(64,), kv_dtypes=("bf16", "fp8_e4m3"), kv_dtype="bf16")
_DSV4 = Choices(backend="dsv4", page_sizes=(256,), kv_dtypes=("fp8_e4m3",), kv_dtype="fp8_e4m3", max_running=256)

_GROUPED = Family()
_PLAIN = Family(plain_heads=True)
_NARROW = ("moe_intermediate_size",)
_SHARED = (*_NARROW, "shared_expert_intermediate_size")
_ROUTED = (*_NARROW, "n_shared_experts", "first_k_dense_replace")
_QWEN3 = Family(defaults={"head_dim": 128})
_LATENT = Family("latent", experts=True, needs=(*_ROUTED, "q_lora_rank"))
_DEEPSEEK = replace(_LATENT, choices={"blackwell": _TRTLLM_MLA})
_DELTA = Family(
    "gated-delta",
    defaults={"head_dim": 256},
    spellings={
        "mamba_num_heads": "linear_num_value_heads",
        "mamba_head_dim": "linear_value_head_dim",
        "mamba_n_groups": "linear_num_key_heads",
        "ssm_state_size": "linear_key_head_dim",
        "conv_kernel": "linear_conv_kernel_dim",
    },
    state_module="linear_attn",
)
_DELTA_EXPERTS = replace(_DELTA, experts=True, needs=_SHARED)
_NEMOTRON = Family(
    "nemotron",
    defaults={"head_dim": 128, "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
    mlp_module="mixer",
    experts_module="mixer",
    state_module="mixer",
    mlp_projections=("down_proj", "up_proj"),
)
_GRANITE = Family("granite", experts=True, needs=("shared_intermediate_size",))
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_GEMMA3 = Family(
    window_period=6,
    rope_stretches=False,
    defaults=_GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072},
    text_only=True,
)
_GEMMA4 = Family(
    "gemma4",
    window_period=6,
    defaults=_GEMMA | {"global_head_dim": 512, "hidden_size_per_layer_input": 256},
    spellings={"num_experts_per_tok": "top_k_experts"},
    experts_module="moe",
    uncounted=("hidden_size_per_layer_input", "num_kv_shared_layers", "audio_config"),
    choices=_choices(_TRITON, blackwell=_TRTLLM_MHA),
)
_LLAMA4 = Family(
    "llama4",
    experts=True,
    needs=("interleave_moe_layer_step",),
    window_period=4,
    defaults={"head_dim": 128, "n_shared_experts": 1},
    spellings={
        "intermediate_size": "intermediate_size_mlp",
        "moe_intermediate_size": "intermediate_size",
        "decoder_sparse_step": "interleave_moe_layer_step",
        "sliding_window": "attention_chunk_size",
    },
    mlp_module="feed_forward",
    experts_module="feed_forward",
    text_only=True,
    choices={"blackwell": _TRTLLM_MHA, "other": _TRITON},
)
_INDEXED = Family(
    "dsa",
    experts=True,
    needs=(*_ROUTED, "index_topk"),
    choices=_choices(_DSA, blackwell=replace(_DSA, kv_dtype="fp8_e4m3")),
)
_DEEPSEEK_V4 = Family("deepseek-v4", experts=True, needs=(*_NARROW, "n_shared_experts"), choices=_choices(_DSV4))
_MIMO = Family(
    "mimo",
    experts=True,
    needs=(*_NARROW, "moe_layer_freq", "v_head_dim", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim"),
    uncounted=("vision_config", "audio_config"),
    choices={"blackwell": _FA4_BLACKWELL},
)
_MINIMAX_M3 = Family(
    "minimax-m3",
    experts=True,
    needs=("head_dim",),
    spellings={"intermediate_size": "dense_intermediate_size", "moe_intermediate_size": "intermediate_size"},
    experts_module="block_sparse_moe",
    # Its sparse kernels read blocks of 128 tokens.
    choices=_choices(_TRITON, hopper=Choices(backend="fa3", page_sizes=(128,)), blackwell=_FA4_BLACKWELL),
)
_KIMI = Family(
    "kimi",
    experts=True,
    needs=_NARROW,
    spellings={
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
        "moe_latent_size": "routed_expert_hidden_size",
    },
    experts_module="block_sparse_moe",
)
_INKLING = Family(
    "inkling",
    defaults={"sconv_kernel_size": 4},
    spellings={"first_k_dense_replace": "dense_mlp_idx"},
    text_only=True,
    choices=_choices(_TRITON, hopper=Choices(backend="fa4"), blackwell=_FA4_BLACKWELL),
)

# By the name in `architectures`: the `model_type` that goes with it, and the family.
ARCHITECTURES = {
    "LlamaForCausalLM": ("llama", _PLAIN),
    "Phi3ForCausalLM": ("phi3", _PLAIN),
    "GraniteForCausalLM": ("granite", _PLAIN),
    "Olmo2ForCausalLM": ("olmo2", _PLAIN),
    "MistralForCausalLM": ("mistral", _GROUPED),
    "Mistral3ForConditionalGeneration": ("mistral3", _GROUPED),
    "MixtralForCausalLM": ("mixtral", Family(experts=True)),
    "Qwen2ForCausalLM": ("qwen2", _GROUPED),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", _GROUPED),
    "Qwen2MoeForCausalLM": ("qwen2_moe", Family(experts=True, needs=_SHARED)),
    "Qwen3ForCausalLM": ("qwen3", _QWEN3),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", _QWEN3),
    "Qwen3MoeForCausalLM": ("qwen3_moe", Family(experts=True, needs=_NARROW)),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl_moe", Family(experts=True, needs=_NARROW)),
    "Glm4ForCausalLM": ("glm4", Family(defaults={"head_dim": 128})),
    "Glm4MoeForCausalLM": ("glm4_moe", Family(experts=True, needs=_ROUTED)),
    "MiniMaxM2ForCausalLM": ("minimax_m2", Family(experts=True, defaults={"head_dim": 128})),
    "GptOssForCausalLM": ("gpt_oss", Family(experts=True, window_period=2, defaults={"head_dim": 64})),
    "Gemma2ForCausalLM": ("gemma2", Family(window_period=2, defaults=_GEMMA)),
    "Gemma3ForCausalLM": ("gemma3_text", _GEMMA3),
    "Gemma3ForConditionalGeneration": ("gemma3", _GEMMA3),
    "Gemma4ForCausalLM": ("gemma4_text", _GEMMA4),
    "Gemma4ForConditionalGeneration": ("gemma4", _GEMMA4),
    "Llama4ForConditionalGeneration": ("llama4", _LLAMA4),
    "Llama4ForCausalLM": ("llama4_text", replace(_LLAMA4, window_period=1)),  # SGLang gives it no window pool.
    "MiMoV2FlashForCausalLM": ("mimo_v2_flash", _MIMO),
    "MiMoV2ForCausalLM": ("mimo_v2", _MIMO),
    "MiniMaxM3SparseForCausalLM": ("minimax_m3", _MINIMAX_M3),
    "MiniMaxM3SparseForConditionalGeneration": ("minimax_m3_vl", _MINIMAX_M3),
    "Olmo3ForCausalLM": ("olmo3", Family(plain_heads=True, window_period=4)),
    "DeepseekV2ForCausalLM": ("deepseek_v2", _LATENT),
    "DeepseekV3ForCausalLM": ("deepseek_v3", _DEEPSEEK),
    "DeepseekV32ForCausalLM": ("deepseek_v32", _INDEXED),
    "GlmMoeDsaForCausalLM": ("glm_moe_dsa", _INDEXED),
    "DeepseekV4ForCausalLM": ("deepseek_v4", _DEEPSEEK_V4),
    "KimiK25ForConditionalGeneration": ("kimi_k25", _DEEPSEEK),
    "Glm4MoeLiteForCausalLM": ("glm4_moe_lite", _LATENT),
    "Qwen3NextForCausalLM": ("qwen3_next", _DELTA_EXPERTS),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", _DELTA),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", _DELTA_EXPERTS),
    "NemotronHForCausalLM": ("nemotron_h", _NEMOTRON),
    "GraniteMoeHybridForCausalLM": ("granitemoehybrid", _GRANITE),
    "FalconH1ForCausalLM": ("falcon_h1", Family("falcon", needs=("mamba_d_ssm",))),
    "KimiLinearForCausalLM": ("kimi_linear", _KIMI),
    "KimiK3ForConditionalGeneration": ("kimi_k3", replace(_KIMI, choices={"blackwell": _TRTLLM_MLA})),
    "InklingForConditionalGeneration": ("inkling_mm_model", _INKLING),
}
_OTHER_NAMES = {"MiniMaxM3ForCausalLM": "MiniMaxM3SparseForCausalLM"}

# Fields with which SGLang lays out a covered architecture's caches in another way, and the value that changes nothing.
OTHER_LAYOUTS: dict[str, Any] = {
    "cli_factor": 1,
    "dsa_config": None,
    "dsa_fp8_kv_cache": True,
    "index_kpool": 1,
    "kv_sharing_config": None,
    "kv_source_layer_ids": [],
    "learnable_sink": False,
}
BY_HAND = "leave out --model-config, and describe the model with --model, --window and --state-tokens"


def architecture_of(config: Fields) -> str:
    """A key of `ARCHITECTURES`. SGLang goes by `architectures`, which a config saved without its model lacks."""
    name = next(iter(config.names("architectures")), None) or config.get("model_type", "")
    if not name:
        raise config.error("there is no architectures or model_type; give a Hugging Face model's config.json")
    if config.get("model_type", "") == "deepseek_v41":  # It has V4's name in `architectures`.
        name = "deepseek_v41"
    elif name in ("DeepseekV3ForCausalLM", "deepseek_v3") and "index_topk" in config:
        name = "DeepseekV32ForCausalLM"
    name = _OTHER_NAMES.get(name, name)
    for architecture, (model_type, _) in ARCHITECTURES.items():
        if name in (architecture, model_type):
            return architecture
    known = ", ".join(sorted(model_type for model_type, _ in ARCHITECTURES.values()))
    raise config.error(f"the memory layout of {name[:80]} is not known; {BY_HAND}. Known: {known}")
