import json

import pytest

from fusedpool.replay.models import fields
from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.weights import read_weights
from fusedpool.replay.plan.gpus import GB, GPUS, find_gpu
from fusedpool.replay.plan.server import Server
from fusedpool.replay.trace import ReplayError
from tests.replay.model_configs import (
    DEEPSEEK_V3,
    GEMMA_3_27B,
    GPT_OSS_120B,
    LLAMA_3_8B,
    NEMOTRON_3_NANO,
    PUBLISHED,
    QWEN3_NEXT_80B,
    save,
)

LLAMA_TABLES = 2 * 128256 * 4096
LLAMA_ATTENTION = 32 * 4096 * (2 * 4096 + 2 * 1024)
LLAMA_MLP = 32 * 3 * 4096 * 14336


@pytest.fixture
def server(tmp_path):
    def server(config, **settings):
        model = read_model(save(tmp_path, config))
        return Server(model=model, weights=read_weights(model), **settings)

    return server


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


@pytest.mark.parametrize(
    ("config", "tp", "kind", "window", "units"),
    [
        (LLAMA_3_8B, 1, "dense", None, {"full": 32 * 2 * 8 * 128 * 2}),
        (LLAMA_3_8B, 16, "dense", None, {"full": 32 * 2 * 1 * 128 * 2}),  # two GPUs to a KV head
        (GPT_OSS_120B, 2, "swa", 128, {"full": 18 * 2 * 4 * 64 * 2, "window": 18 * 2 * 4 * 64 * 2}),
        (GEMMA_3_27B, 2, "swa", 1024, {"full": 10 * 2 * 8 * 128 * 2, "window": 52 * 2 * 8 * 128 * 2}),
        (DEEPSEEK_V3, 1, "dense", None, {"full": 61 * (512 + 64) * 2}),
        (DEEPSEEK_V3, 16, "dense", None, {"full": 61 * (512 + 64) * 2}),
        (QWEN3_NEXT_80B, 2, "mamba", None, {"full": 12 * 1024, "state": 36 * (16 * 128 * 128 * 4 + 4096 * 3 * 2)}),
        (NEMOTRON_3_NANO, 1, "mamba", None, {"full": 6 * 1024, "state": 23 * (64 * 64 * 128 * 4 + 6144 * 3 * 2)}),
        # SGLang has no window pool for a model whose layers all slide.
        (GPT_OSS_120B | {"layer_types": ["sliding_attention"] * 36}, 2, "dense", None, {"full": 36 * 1024}),
    ],
)
def test_a_config_gives_the_kind_the_window_and_the_bytes_on_each_gpu(server, config, tp, kind, window, units):
    made = server(config, tp=tp)
    assert (made.kind, made.model.window, made.unit_bytes) == (kind, window, units)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt-oss-120b", 116.8),
        ("gemma-3-27b", 27.4),
        ("deepseek-v3", 671),
        ("nemotron-3-nano", 31.6),
        ("llama-3-8b", 8.03),
    ],
)
def test_the_parameters_add_up_to_the_published_count(server, name, billions):
    weights = server(PUBLISHED[name]).weights
    assert sum(weight.params for weight, _ in weights.sized) == pytest.approx(billions * 1e9, rel=0.002)


def test_a_rope_factor_stretches_the_context_but_for_gemma_3s_which_counts_it_already(server):
    stretched = LLAMA_3_8B | {"rope_scaling": {"factor": 8.0}}
    assert [server(config).model.context_tokens for config in (stretched, GEMMA_3_27B)] == [65_536, 131_072]


def test_a_gpu_holds_its_share_of_the_weights_and_a_copy_of_what_cannot_be_split(server):
    whole, keys_and_values = 2 * (LLAMA_TABLES + LLAMA_ATTENTION + LLAMA_MLP), 2 * 32 * 4096 * 2 * 1024
    weights = server(LLAMA_3_8B).weights
    assert [weights.bytes_per_gpu(tp) for tp in (1, 8, 16)] == [whole, whole / 8, (whole + keys_and_values) / 16]


def scheme(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("quantization", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125, 4.125),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, 16, 4.5),
        (scheme(num_bits=4, type="int", group_size=32) | {"ignore": ["lm_head", "re:.*self_attn.*"]}, 16, 4.5),
        ({"quant_method": "fp8", "ignored_layers": [f"language_model.layers.{i}.mlp" for i in range(16)]}, 8, 12),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp.gate", "vision_tower.layers.1.mlp"]}, 8, 8),
    ],
)
def test_quantized_layers_take_their_bits_and_the_rest_sixteen(server, quantization, attention_bits, mlp_bits):
    weights = server(LLAMA_3_8B | {"quantization_config": quantization}).weights
    assert weights.bytes_per_gpu(1) * 8 == LLAMA_TABLES * 16 + LLAMA_ATTENTION * attention_bits + LLAMA_MLP * mlp_bits


def test_nvidias_own_file_sets_the_bits_of_the_weights_and_of_the_cache(server, tmp_path):
    said = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(said))
    made = server(LLAMA_3_8B)
    assert (made.weights.bytes_per_gpu(1), made.kv_bits) == (2 * LLAMA_TABLES + LLAMA_ATTENTION + LLAMA_MLP, 8)
    assert server(LLAMA_3_8B, kv_cache_dtype="bf16").kv_bits == 16


def test_an_unknown_quantization_is_refused_until_its_size_is_given(tmp_path):
    model = read_model(save(tmp_path, LLAMA_3_8B, quantization_config={"quant_method": "hqq"}))
    with pytest.raises(ReplayError, match=r"quantized by hqq is not known; give it with --weights-gb"):
        read_weights(model)
    assert read_weights(model, 6 * GB).bytes_per_gpu(2) == 3 * GB


def test_a_file_its_folder_and_its_folder_in_the_hub_cache_read_alike(tmp_path):
    file = save(tmp_path / "snapshots" / "abc", GEMMA_3_27B)
    assert read_model(file) == read_model(file.parent) == read_model(tmp_path)
    save(tmp_path / "snapshots" / "def", LLAMA_3_8B)
    with pytest.raises(ReplayError, match="several snapshots"):
        read_model(tmp_path)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_saved_without_its_model_is_known_by_its_type(server, name):
    assert server(without(PUBLISHED[name], "architectures")).unit_bytes == server(PUBLISHED[name]).unit_bytes


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA_3_8B | {"architectures": ["NovelForCausalLM"]}, "memory layout of NovelForCausalLM is not known"),
        (without(LLAMA_3_8B, "architectures", "model_type"), "no architectures or model_type"),
        (LLAMA_3_8B | {"index_topk": 2048}, "sparse attention"),
        (GPT_OSS_120B | {"layer_types": ["chunked_attention"] * 36}, "chunked_attention layers is not known"),
        (GPT_OSS_120B | {"layer_types": ["full_attention"]}, "layer_types lists 1 layers of 36"),
        (GPT_OSS_120B | {"layer_types": ["full_attention", "mamba"] * 18}, "this architecture lacks"),
        (LLAMA_3_8B | {"use_sliding_window": True}, "no layer_types say which layers slide"),
        (NEMOTRON_3_NANO | {"hybrid_override_pattern": "M-M-"}, "this mix of layers"),
        (NEMOTRON_3_NANO | {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern must be"),
        (without(GPT_OSS_120B, "num_key_value_heads"), "num_key_value_heads is missing"),
        (without(GPT_OSS_120B, "num_local_experts"), "num_experts is missing"),
        (without(DEEPSEEK_V3, "q_lora_rank"), "q_lora_rank is missing"),
        (without(QWEN3_NEXT_80B, "moe_intermediate_size"), "moe_intermediate_size is missing"),
        (without(GPT_OSS_120B, "sliding_window"), "sliding_window is missing"),
        (LLAMA_3_8B | {"hidden_size": "4096"}, "hidden_size must be a whole number"),
        (LLAMA_3_8B | {"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        (LLAMA_3_8B | {"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 1,024"),
        (LLAMA_3_8B | {"text_config": "llama"}, "text_config must be a dict"),
        (LLAMA_3_8B | {"rope_scaling": {"factor": float("nan")}}, "RoPE scaling factor"),
        (LLAMA_3_8B | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "regular expression"),
    ],
)
def test_what_is_not_known_is_refused_and_never_guessed(server, config, cause):
    with pytest.raises(ReplayError, match=cause):
        server(config)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is not JSON"),
        (b"\xff\x00\xfe", "is not JSON"),
        (b"[]", "not a JSON object"),
        (b" " * 99, "over the limit"),
    ],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(fields, "MAX_FILE_BYTES", 64)
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ReplayError, match=cause):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((gpu.name, gpu.name) for gpu in GPUS),
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("a100", "A100-80GB"),
        ("AMD Instinct MI300X", "MI300X"),
        ("4090", "RTX-4090"),
        ("80GB", "80 GB GPU"),
        ("23.5", "23.5 GB GPU"),
    ],
)
def test_a_gpu_is_found_by_its_name_or_its_memory(text, name):
    assert find_gpu(text).name == name


@pytest.mark.parametrize("text", ["H20-3e", "H100 40GB", "H10", "", "0", "81559", "nan"])
def test_a_gpu_that_is_nearly_a_known_one_is_refused(text):
    with pytest.raises(ReplayError, match="--gpu takes"):
        find_gpu(text)


def test_the_clock_reads_the_weights_once_a_step_and_multiplies_each_token_by_them(server):
    """At half of 3.35 TB/s and 989 TFLOPS, rounded up: 15 GB without the embeddings, and 7 billion parameters."""
    assert server(LLAMA_3_8B, gpu=find_gpu("H100")).clock() == (9, 29)
    assert server(LLAMA_3_8B, gpu=find_gpu("H100"), tp=2).clock() == (5, 15)
    # A token uses 4 experts of 128, and 16 tokens two in five of them.
    assert server(GPT_OSS_120B, gpu=find_gpu("H100")).clock() == (17, 19)
    assert server(LLAMA_3_8B, gpu=find_gpu("80")).clock() is None
