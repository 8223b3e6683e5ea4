"""A small config for each covered architecture.

No two sizes are equal, and none is a default, so that a field read in place of another shows.
"""

from fusedpool.replay.models.families import ARCHITECTURES
from tests.replay.model_configs import DEEPSEEK_V3, NEMOTRON_3_NANO, QWEN3_NEXT_80B

GROUPED = {
    "hidden_size": 1536,
    "intermediate_size": 2816,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 5120,
    "max_position_embeddings": 9000,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 640}
MAMBA = {"mamba_n_heads": 32, "mamba_d_head": 96, "mamba_d_state": 48, "mamba_d_conv": 3, "mamba_n_groups": 1}
LATENT = {name: DEEPSEEK_V3[name] for name in DEEPSEEK_V3 if "rank" in name or "head_dim" in name}
LATENT |= EXPERTS | {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 16,
}
DELTA = {name: QWEN3_NEXT_80B[name] for name in QWEN3_NEXT_80B if name.startswith(("linear", "full"))}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 896}
INDEXED = LATENT | {"index_topk": 1024, "index_n_heads": 24, "index_head_dim": 128}
GEMMA4 = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 4,
    "sliding_window": 200,
    "head_dim": 128,
    "global_head_dim": 320,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "rope_scaling": None,
}
LLAMA4 = {
    "head_dim": 64,
    "attention_chunk_size": 256,
    "intermediate_size": 640,
    "intermediate_size_mlp": 2816,
    "interleave_moe_layer_step": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 1,
}
WINDOW_HEADS = {"swa_num_attention_heads": 32, "swa_num_key_value_heads": 8, "swa_head_dim": 160, "swa_v_head_dim": 64}
MIMO = EXPERTS | WINDOW_HEADS
MIMO |= {
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 200,
    "hybrid_layer_pattern": [0, 1, 1] * 4,
    "moe_layer_freq": [0] + [1] * 11,
    "n_routed_experts": 8,
    "rope_scaling": None,
}
MINIMAX_M3 = {
    "head_dim": 128,
    "intermediate_size": 640,
    "dense_intermediate_size": 2816,
    "moe_layer_freq": [0, 0] + [1] * 10,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "sparse_attention_config": {
        "sparse_attention_freq": [0] * 3 + [1] * 9,
        "sparse_disable_index_value": [0] * 5 + [1] * 7,
        "sparse_index_dim": 96,
        "sparse_num_index_heads": 4,
    },
}
KIMI = {name: LATENT[name] for name in LATENT if "rank" in name or "head" in name}
KIMI |= {
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "moe_intermediate_size": 640,
    "first_k_dense_replace": 1,
    "mamba_ssm_dtype": "bfloat16",  # which SGLang does not read
    "linear_attn_config": {
        "kda_layers": [1, 2, 3, 5, 6, 7, 9, 10],
        "full_attn_layers": [4, 8, 11, 12],
        "num_heads": 24,
        "head_dim": 96,
        "short_conv_kernel_size": 3,
    },
}
_MXFP4 = {"format": "mxfp4-pack-quantized", "weights": {"num_bits": 4, "type": "float", "group_size": 32}}
K3_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": _MXFP4 | {"targets": ["Linear"]}},
}
SHAPES = {
    "phi3": {"rope_scaling": None},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": QWEN_EXPERTS | {"decoder_sparse_step": 2},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "mlp_only_layers": [0, 5]},
    "qwen3_vl_moe": EXPERTS | {"num_experts": 8},
    "glm4_moe": EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 3},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 200},
    "gemma2": {"sliding_window": 200},
    "gemma3_text": {"sliding_window": 200, "sliding_window_pattern": 3},
    "gemma3": {"sliding_window": 200},
    "olmo3": {"sliding_window": 200},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "kimi_k25": LATENT,
    "glm4_moe_lite": LATENT,
    "qwen3_next": DELTA | QWEN_EXPERTS,
    "qwen3_5": DELTA | {"mamba_ssm_dtype": "bfloat16"},
    "qwen3_5_moe": DELTA | QWEN_EXPERTS,
    "nemotron_h": NEMOTRON_3_NANO | {"hybrid_override_pattern": "M-M*EM*E", "moe_latent_size": 1024},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "mamba", "attention"] * 4, "shared_intermediate_size": 896}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "mamba_ssm_dtype": "bfloat16"},
    "falcon_h1": MAMBA | {"mamba_d_head": "auto", "mamba_d_ssm": 2048, "mamba_n_groups": 8},
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "deepseek_v4": EXPERTS
    | {"n_routed_experts": 8, "n_shared_experts": 1, "expert_dtype": "fp4", "num_key_value_heads": 1}
    | {"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 768, "o_groups": 8, "o_lora_rank": 384}
    | {"index_topk": 1024, "index_n_heads": 24, "index_head_dim": 128, "sliding_window": 200}
    | {"intermediate_size": None, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 4, 0]},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 640},
    "gemma4": GEMMA4 | {"attention_k_eq_v": True},
    "llama4": LLAMA4,
    "llama4_text": LLAMA4,
    "mimo_v2_flash": MIMO,
    "mimo_v2": MIMO,
    "minimax_m3": MINIMAX_M3,
    "minimax_m3_vl": MINIMAX_M3,
    "kimi_linear": KIMI | {"model_max_length": 7000},
    "kimi_k3": KIMI | {"routed_expert_hidden_size": 768, "mla_use_output_gate": True},
    "inkling_mm_model": WINDOW_HEADS
    | {
        "head_dim": 128,
        "local_layer_ids": [0, 1, 2, 4, 5, 6, 8, 9],
        "sliding_window_size": 200,
        "sconv_kernel_size": 3,
    },
}


def small(name, **changes):
    """The config of an architecture or a model_type, with `changes` to the fields of its language model."""
    architecture = next(key for key, (model_type, _) in ARCHITECTURES.items() if name in (key, model_type))
    model_type = ARCHITECTURES[architecture][0]
    shape = GROUPED | SHAPES.get(model_type, {}) | changes
    shape = {field: value for field, value in shape.items() if value is not None or field == "q_lora_rank"}
    if architecture.endswith("ForConditionalGeneration"):
        shape = {"text_config": shape | ({"model_type": "mistral"} if model_type == "mistral3" else {})}
    return shape | {"architectures": [architecture], "model_type": model_type}
