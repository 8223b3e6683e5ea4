"""The weights' size: from a config's quantization, a checkpoint's files, or the Hugging Face Hub."""

import json
import struct

import huggingface_hub
import pytest

from fusedpool.replay.models.checkpoint import find_checkpoint
from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.weights import read_weights
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import Server
from fusedpool.replay.trace import ReplayError
from tests.replay.model_configs import DEEPSEEK_V3, GPT_OSS_120B, LLAMA_3_8B, QWEN3_NEXT_80B, save

# Llama 3 8B's parameters in each projection, over all 32 layers
Q = O = 32 * 4096 * 4096  # noqa: E741
K = V = Q // 4
UP = GATE = DOWN = 32 * 4096 * 14336
TABLES = 2 * 128256 * 4096
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": STATIC_FP8}}}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {}}}


@pytest.fixture
def server(tmp_path):
    def server(config, quantization=None, gb=None, gpu="H100", **settings):
        if quantization:
            config = config | {"quantization_config": quantization}
        checkpoint = find_checkpoint(str(save(tmp_path, config)))
        model = read_model(checkpoint.config_file)
        weights = read_weights(model, gb and gb * GB, checkpoint)
        return Server(model=model, weights=weights, gpu=find_gpu(gpu), **settings)

    return server


def write_safetensors(path, tensors):
    """`tensors` has a dtype and a size in bytes for each name. Only the header is written."""
    header, end = {}, 0
    for name, (dtype, size) in tensors.items():
        shape = [1, size // {"F32": 4, "BF16": 2, "U8": 1}[dtype]]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)


def write_index(folder, total_size, names=("lm_head.weight",), file="model-1.safetensors"):
    index = {"metadata": {"total_size": total_size}, "weight_map": dict.fromkeys(names, file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("dynamic", "bits"),
    [
        ({"-:.*attn.*": {}}, 16 * (Q + K + V + O) + 4.125 * 3 * UP),
        ({r".*\.down_proj": {"bits": 8, "group_size": 32}}, 8.5 * DOWN + 4.125 * (Q + K + V + O + 2 * UP)),
        ({"+:.*o_proj": {"bits": 8}, "-:.*attn.*": {}}, 8.125 * O + 16 * (Q + K + V) + 4.125 * 3 * UP),
        ({r"-:model\.layers\.[0-7]\..*gate_up_proj": {}}, 16 * UP / 2 + 4.125 * (Q + K + V + O + 2.5 * UP)),
        ({"-:.*mtp.*": {}, "-:.*shared_expert.*": {}, "lm_head": {}}, 4.125 * (Q + K + V + O + 3 * UP)),
    ],
)
def test_the_first_of_gptqs_dynamic_rules_that_matches_sets_a_projections_bits(server, dynamic, bits):
    assert server(LLAMA_3_8B, GPTQ | {"dynamic": dynamic}).weights_bytes * 8 == 16 * TABLES + bits


@pytest.mark.parametrize(
    ("excluded", "params"),
    [
        (["model.layers.*.self_attn.o_proj"], O),
        (["q_proj", "k_proj", "v_proj"], Q + K + V),
        (["re:.*qkv_proj"], Q + K + V),
        ([f"model.language_model.layers.{layer}.mlp.down_proj" for layer in range(8)], DOWN / 4),
        (["model.layers.0."], (Q + K + V + O + UP + GATE + DOWN) / 32),
        (["model.layers.32.eh_proj", "model.layers.3.input_layernorm", "model.visual*"], 0),
    ],
)
def test_an_exclusion_leaves_just_the_projections_that_it_names_in_16_bits(server, excluded, params):
    packed = server(LLAMA_3_8B, {"quant_method": "fp8"}).weights_bytes
    assert server(LLAMA_3_8B, {"quant_method": "fp8", "ignore": excluded}).weights_bytes == packed + params


def test_some_of_mlas_projections_may_be_left_out_and_not_its_output(server):
    nvfp4 = {"quant_algo": "NVFP4"}
    some = nvfp4 | {"exclude_modules": ["model.layers.*.self_attn.q_b_proj", "model.layers.*.self_attn.kv_b_proj"]}
    params = 61 * 128 * (1536 * 192 + 512 * 256)
    assert server(DEEPSEEK_V3, some).weights_bytes - server(DEEPSEEK_V3, nvfp4).weights_bytes == params * 11.5 / 8


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (MIXED, "quantized by mixed_precision"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, "with modules_in_block_to_quantize"),
        ({"quant_method": "fp8", "ignore": ["model.layers.3.ffn"]}, "'model.layers.3.ffn' names"),
        (GPTQ | {"dynamic": {"-:.*feed_forward.*": {}}}, "feed_forward"),
        (COMPRESSED | {"config_groups": {"a": {"targets": ["re:.*mlp.*"], "weights": STATIC_FP8}}}, "compressed"),
    ],
)
def test_a_quantization_that_is_not_understood_in_full_needs_the_weights_size(server, quantization, cause):
    with pytest.raises(ReplayError, match=f"{cause}.* is not known; give it with --weights-gb"):
        server(LLAMA_3_8B, quantization)
    assert server(LLAMA_3_8B, quantization, gb=7).weights_bytes == 7 * GB


@pytest.mark.parametrize(
    ("gpu", "tp", "ep", "hidden", "width", "bits"),
    [
        ("H100", 2, 1, 3072, 1536, 4.25),
        ("B200", 8, 1, 3072, 384, 4.25),
        ("B200", 8, 8, 3072, 2944, 4.25),
        ("MI355X", 8, 1, 3072, 512, 4.25),
        ("A100", 4, 1, 2880, 768, 16),  # which unpacks them
    ],
)
def test_mxfp4_experts_take_what_the_gpus_kernels_pad_them_to(server, gpu, tp, ep, hidden, width, bits):
    made = server(GPT_OSS_120B, gpu=gpu, tp=tp, ep=ep)
    experts = 36 * 128 * 3
    padding = (experts / ep * hidden * width * bits - experts / tp * 2880 * 2880 * 4.25) / 8
    assert made.weights_bytes - made.weights.bytes_per_gpu(tp) == pytest.approx(padding)


@pytest.mark.parametrize(
    ("quantization", "beside", "bits"),
    [
        (COMPRESSED | {"kv_cache_scheme": STATIC_FP8}, None, 8),
        (COMPRESSED | {"kv_cache_scheme": STATIC_FP8 | {"strategy": "attn_head"}}, None, 16),
        (COMPRESSED | {"kv_cache_scheme": STATIC_FP8 | {"dynamic": True}}, None, 16),
        (MIXED, {"kv_cache_quant_algo": "FP8"}, 8),
        (MIXED | {"kv_cache_scheme": None}, {"kv_cache_quant_algo": "FP8"}, 16),
        ({"quant_algo": "FP8"}, {"kv_cache_quant_algo": "FP8"}, 16),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": "fp8"}, None, 8),
    ],
)
def test_the_kv_cache_has_8_bits_where_sglang_reads_that_from_the_checkpoint(
    server, tmp_path, quantization, beside, bits
):
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization | beside}))
    assert server(LLAMA_3_8B, quantization, gb=7).unit_bytes == {"full": 32 * 2 * 8 * 128 * bits // 8}


@pytest.mark.parametrize(
    ("config", "quantization", "settings", "cause"),
    [
        (QWEN3_NEXT_80B, FP8_BLOCKS, {"tp": 8}, "mlp.shared_expert.down_proj is 64 of 512 wide"),
        (QWEN3_NEXT_80B, FP8_BLOCKS | {"ignore": ["shared_expert"]}, {"tp": 8}, None),  # Routed experts are refined,
        (
            QWEN3_NEXT_80B | {"moe_intermediate_size": 128},
            FP8_BLOCKS | {"ignore": ["shared_expert"]},
            {"tp": 8},
            "16 of",
        ),
        (LLAMA_3_8B | {"intermediate_size": 14208}, GPTQ, {"tp": 2}, "quantization groups of 128"),
        (QWEN3_NEXT_80B | {"num_experts": 500}, None, {"tp": 8, "ep": 8}, "500 experts"),
        (GPT_OSS_120B, None, {"gpu": "MI300X"}, "does not load MXFP4"),
    ],
)
def test_gpus_that_would_cut_blocks_or_experts_are_refused(server, config, quantization, settings, cause):
    refusal = server(config, quantization, **settings).refusal
    assert cause in refusal if cause else refusal is None


def test_dp_attention_copies_the_attention_and_the_embeddings_but_not_the_experts(server):
    weights = server(DEEPSEEK_V3).weights
    heads = 61 * 128 * (1536 * 192 + 512 * 256 + 7168 * 128)
    copied = heads + 2 * 129280 * 7168
    assert weights.bytes_per_gpu(8, 8) - weights.bytes_per_gpu(8) == pytest.approx(copied * 7 / 8)


def test_the_headers_give_each_parts_size_whatever_the_config_says(server, tmp_path):
    tensors = {
        "model.layers.0.self_attn.o_proj.qweight": ("U8", 4000),
        "model.layers.0.mlp.up_proj.weight": ("F32", 16000),  # which is loaded in 16 bits
        "model.layers.0.mlp.up_proj.weight_scale": ("F32", 400),
        "model.visual.blocks.0.attn.qkv.weight": ("BF16", 100),  # of which each GPU has a copy
        "model.layers.32.eh_proj.weight": ("BF16", 60),  # the draft layer
        "mtp.fc.weight": ("BF16", 10),
    }
    write_safetensors(tmp_path / "model-1.safetensors", tensors)
    write_index(tmp_path, 10**9, tensors)
    weights = server(LLAMA_3_8B, {"quant_method": "hqq"}).weights
    assert [weights.bytes_per_gpu(tp) for tp in (1, 2)] == [12_500, 6_300]
    assert sum(size for _, size in weights.draft_layer) == pytest.approx(70)


def test_an_index_alone_gives_the_size_and_one_far_from_the_configs_is_doubted(server, tmp_path):
    write_index(tmp_path, 5 * GB)
    assert server(LLAMA_3_8B, {"quant_method": "hqq"}).weights_bytes == 5 * GB
    assert server(LLAMA_3_8B, gb=9).weights_bytes == 9 * GB
    with pytest.warns(UserWarning, match="0.33 times as large as its config"):
        assert server(LLAMA_3_8B).weights_bytes == 5 * GB


def test_files_that_were_not_downloaded_are_named_and_the_index_is_used(server, tmp_path):
    write_index(tmp_path, 15 * GB)
    (tmp_path / "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(UserWarning, match="safetensors files in .* cannot be read"):
        assert server(LLAMA_3_8B).weights_bytes == 15 * GB


def test_an_id_gives_the_hubs_config_and_headers_and_downloads_no_weights(tmp_path, monkeypatch):
    def download(hub_id, allow_patterns):
        if hub_id != "org/model":
            raise OSError("404 Client Error.\nRepository Not Found")
        assert all(name.endswith(".json") for name in allow_patterns)
        return save(tmp_path / "cache", LLAMA_3_8B).parent

    write_safetensors(tmp_path / "model.safetensors", {"lm_head.weight": ("BF16", 1234)})
    headers = {"org/model": huggingface_hub.get_local_safetensors_metadata(tmp_path)}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", headers.get)
    monkeypatch.chdir(tmp_path)
    checkpoint = find_checkpoint("org/model")
    assert read_weights(read_model(checkpoint.config_file), None, checkpoint).bytes_per_gpu(1) == 1234
    with pytest.raises(ReplayError, match=r"org/other: there is no such file .*Error. Repository Not Found"):
        find_checkpoint("org/other")
    save(tmp_path / "org" / "model", LLAMA_3_8B)
    assert find_checkpoint("org/model").hub_id is None
