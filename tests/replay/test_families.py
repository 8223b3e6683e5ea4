"""The bytes of each family whose layers differ, worked out by hand. tests/sglang compares them with SGLang's."""

import json

import pytest

from fusedpool.cli import main
from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.weights import read_weights
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import Server
from fusedpool.replay.trace import ReplayError
from tests.replay.model_configs import REAL, real_config, save
from tests.replay.small_configs import K3_QUANTIZATION, KIMI, small

PLAN = "replay --burst 4x500x8 --fit --json --model-config"


def server_of(folder, config, gpu="H200", **settings):
    model = read_model(save(folder, config))
    return Server(model=model, weights=read_weights(model, GB), gpu=find_gpu(gpu), **settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "kind", "units"),
    [
        # Each layer's indexer keeps 128 bytes and a scale.
        ("deepseek_v32", {"tp": 8}, "dense", {"full": 12 * (576 * 2 + 132)}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8_e4m3"}, "dense", {"full": 12 * (512 + 16 + 64 * 2 + 132)}),
        ("deepseek_v32", {"gpu": "B200"}, "dense", {"full": 12 * (576 + 132)}),
        ("glm_moe_dsa", {}, "dense", {"full": 12 * 576 * 2 + 5 * 132}),  # Layers 0, 1, 2, 6 and 10 have indexers.
        # A token has 6 layers of 146.25 + 33 bytes, and 4 of 6.75.
        ("deepseek_v4", {"tp": 8}, "swa", {"full": 1103, "window": 12 * 585 + 6 * 8 * 4 * (512 + 128) * 4 // 256}),
        ("gemma4", {}, "swa", {"full": 4 * 2 * 640 * 2, "window": 8 * 4 * 256 * 2}),
        ("gemma4", {"tp": 4}, "swa", {"full": 4 * 1 * 640 * 2, "window": 8 * 1 * 256 * 2}),
        ("gemma4_text", {}, "swa", {"full": 4 * 4 * 640 * 2, "window": 8 * 4 * 256 * 2}),  # no attention_k_eq_v
        ("llama4", {"tp": 2}, "swa", {"full": 3 * 2 * 128 * 2, "window": 9 * 2 * 128 * 2}),
        ("llama4_text", {"tp": 2}, "dense", {"full": 12 * 2 * 128 * 2}),
        ("mimo_v2_flash", {"tp": 2}, "swa", {"full": 4 * 2 * (192 + 128) * 2, "window": 8 * 4 * (160 + 64) * 2}),
        # Nine layers have an indexer's key, and two of them its value.
        ("minimax_m3", {"tp": 2}, "dense", {"full": (12 * 2 * 256 + 11 * 96) * 2}),
        ("minimax_m3", {"tp": 2, "kv_cache_dtype": "fp8_e4m3"}, "dense", {"full": 12 * 2 * 256 + 11 * 96}),
        ("minimax_m3", {"tp": 2, "kv_cache_dtype": "fp8_e5m2"}, "dense", {"full": 12 * 2 * 256 + 11 * 96 * 2}),
        ("kimi_k3", {"tp": 2}, "mamba", {"full": 4 * 576 * 2, "state": 8 * 12 * 96 * (96 * 4 + 3 * 2 * 2)}),
        (
            "inkling_mm_model",
            {"tp": 2},
            "mamba-swa",
            {"full": 4 * 2 * 256 * 2, "window": 8 * 4 * 224 * 2, "state": 12 * 2 * (2 * 128 + 4 * 160 + 1536) * 2 * 2},
        ),
    ],
)
def test_a_family_has_its_kind_and_its_bytes_on_each_gpu(tmp_path, model_type, settings, kind, units):
    server = server_of(tmp_path, small(model_type), **settings)
    assert (server.kind, server.unit_bytes) == (kind, units)


def test_each_request_that_deepseek_v4_may_run_takes_memory_from_the_pools(tmp_path):
    few, many = (server_of(tmp_path, small("deepseek_v4"), max_running_requests=rows) for rows in (8, 108))
    taken = (few.free_bytes - few.static_bytes) - (many.free_bytes - many.static_bytes)
    assert taken == pytest.approx(100 * 4 * 128 * 2 * 512 * 4, rel=0.05)  # The request table grows too.


def test_only_the_routed_experts_of_an_fp8_checkpoint_are_in_fp4_where_it_says_so(tmp_path):
    def size(config, **quantization):
        config |= {"quantization_config": {"quant_method": "fp8"} | quantization}
        return read_weights(read_model(save(tmp_path, config))).bytes_per_gpu(1)

    saved_in_a_layer = 8 * 3 * 1536 * 640 * (8 - 4.25) / 8
    assert size(small("deepseek_v4", expert_dtype="fp8")) - size(small("deepseek_v4")) == 12 * saved_in_a_layer
    assert size(small("mimo_v2")) - size(small("mimo_v2"), store_dtype="mxfp4") == 11 * saved_in_a_layer


@pytest.mark.parametrize(("gpu", "on_marlin"), [("H200", True), ("A100-80GB", True), ("B200", False)])
def test_kimi_k3s_experts_stay_in_mxfp4_and_are_padded_to_128_columns(tmp_path, gpu, on_marlin):
    server = server_of(tmp_path, small("kimi_k3", quantization_config=K3_QUANTIZATION), gpu, tp=2)
    assert server.padding_bytes == 11 * 8 * 3 * 768 * (384 - 320) * 4.25 / 8
    assert ("--moe-runner-backend marlin" in server.flags({})) == on_marlin


def test_a_gemma_4_that_transformers_has_saved_reads_like_googles(tmp_path):
    layers = {f"{index:02}": {"head_dim": 320, "num_key_value_heads": 2} for index in (2, 5, 8, 11)}
    saved = small("gemma4", per_layer_config=layers, global_head_dim=None, num_global_key_value_heads=None)
    assert server_of(tmp_path, saved).unit_bytes == server_of(tmp_path, small("gemma4")).unit_bytes


def test_a_deepseek_v3_with_an_indexer_is_a_v3_2(tmp_path):
    config = small("deepseek_v32") | {"architectures": ["DeepseekV3ForCausalLM"]}
    assert server_of(tmp_path, config).unit_bytes == server_of(tmp_path, small("deepseek_v32")).unit_bytes


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (small("deepseek_v32", index_topk=None), "index_topk is missing"),
        (small("deepseek_v32", index_head_dim=64), "index_head_dim must be 128"),
        (small("deepseek_v32", index_kpool=4), "with index_kpool is not known; leave out --model-config"),
        (small("glm_moe_dsa", kv_sharing_config={"source_layers_str": "0"}), "with kv_sharing_config is not known"),
        (small("deepseek_v4") | {"model_type": "deepseek_v41"}, "layout of deepseek_v41 is not known"),
        (small("deepseek_v4", compress_ratios=[4, 2] * 6), "compress_ratios of 2 is not known"),
        (small("deepseek_v4", compress_ratios=[4, 128]), "compress_ratios lists 2 layers of 12"),
        (small("deepseek_v4", compress_ratios=[0] * 12), "this mix of layers"),
        (small("deepseek_v4", head_dim=256), "head_dim must be 512"),
        (small("gemma4", use_bidirectional_attention="all"), "with use_bidirectional_attention is not known"),
        (small("gemma4", per_layer_config={"2": {"head_dim": 256}}), "just the full layers one shape"),
        (small("llama4", attention_chunk_size=None), "attention_chunk_size is missing"),
        (small("mimo_v2", hybrid_layer_pattern=None), "hybrid_layer_pattern is missing"),
        (small("mimo_v2", hybrid_layer_pattern=["0", "1"] * 6), "must be a list of whole numbers"),
        (small("mimo_v2", hybrid_layer_pattern=[1] * 12), "this mix of layers"),
        (small("mimo_v2", swa_head_dim=None), "swa_head_dim is missing"),
        (small("minimax_m3", sparse_attention_config=None), "sparse_num_index_heads is missing"),
        (small("minimax_m3", quantization_config={"moe_quant_algo": "NVFP4"}), "with NVFP4 experts"),
        (small("kimi_linear", dsa_config={"index_topk": 2048}), "with dsa_config is not known"),
        (small("kimi_k3", linear_attn_config=KIMI["linear_attn_config"] | {"kda_layers": None}), "kda_layers is miss"),
        (small("inkling_mm_model", local_layer_ids=[]), "this mix of layers"),
    ],
)
def test_a_variant_with_another_layout_is_refused(tmp_path, config, cause):
    with pytest.raises(ReplayError, match=cause):
        read_model(save(tmp_path, config))


@pytest.mark.parametrize(
    "config",
    [
        small("inkling_mm_model"),
        small("deepseek_v4", expert_dtype=None),
        small("gemma4", hidden_size_per_layer_input=None),  # transformers then gives each layer embeddings
        small("mimo_v2") | {"vision_config": {"depth": 28}},
    ],
)
def test_weights_that_a_config_does_not_settle_are_asked_for(tmp_path, capsys, config):
    words = [*PLAN.split(), str(save(tmp_path, config)), "--gpu", "H100"]
    assert main(words) == 2
    assert "--weights-gb" in capsys.readouterr().err
    assert main([*words, "--weights-gb", "30"]) == 0
    assert json.loads(capsys.readouterr().out)["plan"]["weights_gb"] == 30


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (small("deepseek_v32"), "--page-size 16", "pages of 64 tokens"),
        (small("deepseek_v32"), "--kv-cache-dtype fp8_e5m2", "bf16 or fp8_e4m3"),
        (small("deepseek_v4"), "--kv-cache-dtype bf16", "fp8_e4m3"),
        (small("deepseek_v4"), "--tp 16", "16 attention heads and 8 output groups"),
        (small("deepseek_v4"), "--model dense", "leave out --model dense"),
        (small("gemma4"), "--model dense", "leave out --model dense"),
        (small("mimo_v2", attention_projection_layout="fused_qkv"), "--tp 8", "1, 2, 4"),
    ],
)
def test_options_on_which_sglang_would_not_start_a_family_are_refused(tmp_path, capsys, config, options, cause):
    assert main([*PLAN.split(), str(save(tmp_path, config)), "--gpu", "H200", *options.split()]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", REAL)
def test_a_published_config_is_planned_and_has_about_its_known_parameters(capsys, name):
    config = real_config(name)
    assert main([*PLAN.split(), str(config), "--gpu", "B300", "--context-length", "65536"]) == 0
    assert json.loads(capsys.readouterr().out)["plan"]["best_split"]["sglang_flags"]
    model = read_model(config)
    counted = sum(weight.params for weights in (model.other_weights, *model.layer_weights) for weight in weights)
    assert counted == pytest.approx(REAL[name] * 1e9, rel=0.02)
