"""The architectures that are covered. tests/sglang/test_model_sizes.py checks each against SGLang's pool code."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fusedpool.replay.models.fields import Fields

Layout = Literal["grouped", "latent", "gated-delta", "nemotron", "granite", "falcon"]


@dataclass(frozen=True)
class Family:
    layout: Layout = "grouped"
    experts: bool = False  # whether the config must say how many there are
    needs: tuple[str, ...] = ()  # fields that may be null, but not absent: transformers would then choose a size
    plain_heads: bool = False  # whether a config without num_key_value_heads has one for each query head
    window_period: int = 0  # without layer_types, the last of each this many layers is full and the rest slide
    rope_stretches: bool = True  # whether SGLang multiplies max_position_embeddings by the RoPE factor
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers', for fields that published configs omit


_GROUPED = Family()
_PLAIN = Family(plain_heads=True)
_NARROW = ("moe_intermediate_size",)
_SHARED = (*_NARROW, "shared_expert_intermediate_size")
_ROUTED = (*_NARROW, "n_shared_experts", "first_k_dense_replace")
_QWEN3 = Family(defaults={"head_dim": 128})
_LATENT = Family("latent", experts=True, needs=(*_ROUTED, "q_lora_rank"))
_DELTA = Family("gated-delta", defaults={"head_dim": 256})
_DELTA_EXPERTS = Family("gated-delta", experts=True, needs=_SHARED, defaults={"head_dim": 256})
_NEMOTRON = {"head_dim": 128, "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_GEMMA3 = Family(
    window_period=6, rope_stretches=False, defaults=_GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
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
    "Olmo3ForCausalLM": ("olmo3", Family(plain_heads=True, window_period=4)),
    "DeepseekV2ForCausalLM": ("deepseek_v2", _LATENT),
    "DeepseekV3ForCausalLM": ("deepseek_v3", _LATENT),
    "KimiK25ForConditionalGeneration": ("kimi_k25", _LATENT),
    "Glm4MoeLiteForCausalLM": ("glm4_moe_lite", _LATENT),
    "Qwen3NextForCausalLM": ("qwen3_next", _DELTA_EXPERTS),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", _DELTA),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", _DELTA_EXPERTS),
    "NemotronHForCausalLM": ("nemotron_h", Family("nemotron", defaults=_NEMOTRON)),
    "GraniteMoeHybridForCausalLM": (
        "granitemoehybrid",
        Family("granite", experts=True, needs=("shared_intermediate_size",)),
    ),
    "FalconH1ForCausalLM": ("falcon_h1", Family("falcon", needs=("mamba_d_ssm",))),
}
BY_HAND = "leave out --model-config, and describe the model with --model, --window and --state-tokens"


def architecture_of(config: Fields) -> str:
    """A key of `ARCHITECTURES`. SGLang goes by `architectures`, which a config saved without its model lacks."""
    name = next(iter(config.names("architectures")), None) or config.get("model_type", "")
    if not name:
        raise config.error("there is no architectures or model_type; give a Hugging Face model's config.json")
    for architecture, (model_type, _) in ARCHITECTURES.items():
        if name in (architecture, model_type):
            return architecture
    known = ", ".join(sorted(model_type for model_type, _ in ARCHITECTURES.values()))
    raise config.error(f"the memory layout of {name[:80]} is not known; {BY_HAND}. Known: {known}")
