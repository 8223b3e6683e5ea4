"""The families for which SGLang has pools, pages or dtypes of their own, and the published configs."""

import gc
import json
from unittest import mock

import pytest
import torch
from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolved_view
from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

from fusedpool.cli import main
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import DRIVER_BYTES
from tests.replay.model_configs import REAL, real_config, save
from tests.replay.small_configs import K3_QUANTIZATION, small
from tests.sglang.sizing import (
    assert_sized_as_by_sglang,
    free_memory,
    save_for_sglang,
    server_of,
    sglang,
    sized_with_the_plugin,
    unit_bytes,
)

pytestmark = pytest.mark.sglang

# One of each pool class, and of each way to fill it.
LAYOUTS = [
    "glm_moe_dsa",
    "deepseek_v4",
    "gemma4",
    "llama4",
    "mimo_v2_flash",
    "minimax_m3",
    "kimi_k3",
    "inkling_mm_model",
]
VISION = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6}


def both(folder, config, **settings):
    """Our server, and the folder from which SGLang reads the same model."""
    return server_of(save(folder, config), **settings), save_for_sglang(folder / "sglang", config)


@pytest.mark.parametrize("gpu", ["H200", "B200", "MI300X", "L40S"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", *LAYOUTS])
def test_a_family_gets_the_back_end_the_pages_and_the_dtype_that_sglang_chooses(tmp_path, model_type, gpu):
    server, folder = both(tmp_path, small(model_type), gpu=find_gpu(gpu))
    with sglang(folder, server.gpu, []) as sizer:
        _, decode_backend = attention_backends_of(resolved_view(sizer.server_args))
        assert server.choices.backend in (None, decode_backend)
        assert (server.choices.page_sizes or (1,))[0] == sizer.page_size
        assert (server.choices.max_running, server.kv_bits) == (
            resolved_view(sizer.server_args).max_running_requests,
            8 * sizer.kv_cache_dtype.itemsize,
        )
        assert server.unit_bytes == unit_bytes(sizer)


@pytest.mark.parametrize("gpu", ["H200", "B200", "MI300X"])
@pytest.mark.parametrize("dtype", ["bf16", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "minimax_m3"])
def test_a_sparse_cache_has_sglangs_bytes_in_each_dtype_that_sglang_takes(tmp_path, model_type, dtype, gpu):
    server, folder = both(tmp_path, small(model_type), gpu=find_gpu(gpu), kv_cache_dtype=dtype)
    if dtype in (server.choices.kv_dtypes or [dtype]):
        assert_sized_as_by_sglang(folder, server)
    else:
        with pytest.raises(AssertionError, match="support"), sglang(folder, server.gpu, server.flags({})):
            pass


@pytest.mark.parametrize(
    "sharing",
    [
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FSSSFSFFSSSS"},
        {"indexer_types": ["full", "shared", "shared", "full"] * 3, "index_topk_freq": 5},
    ],
)
def test_a_layer_that_shares_an_earlier_index_keeps_no_keys(tmp_path, sharing):
    server, folder = both(tmp_path, small("deepseek_v32", **sharing), gpu=find_gpu("H200"))
    assert_sized_as_by_sglang(folder, server)


@pytest.mark.parametrize("gpu", ["H200", "B200"])
def test_the_flags_name_kernels_for_kimi_k3s_experts_just_where_sglang_chooses_none(tmp_path, gpu):
    server = server_of(save(tmp_path, small("kimi_k3", quantization_config=K3_QUANTIZATION)), gpu=find_gpu(gpu))
    with sglang(tmp_path, server.gpu, []) as sizer:
        chooses_none = resolved_view(sizer.server_args).moe_runner_backend == "auto"
    assert ("--moe-runner-backend marlin" in server.flags({})) == chooses_none


def tensor_bytes(*roots):
    """Of all the tensors that these pools hold."""
    seen, storages, todo = set(), {}, list(roots)
    while todo:
        if id(item := todo.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage()._cdata] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple | dict) or type(item).__module__.startswith("sglang.srt.mem_cache"):
            todo += gc.get_referents(item)
    return sum(storages.values())


def built_bytes(folder, server, full, window, state, requests):
    """Has SGLang build pools of these sizes, from tensors that have no memory."""
    sizes = f"--max-total-tokens {full} --swa-full-tokens-ratio {window / full} --max-mamba-cache-size {state}"
    flags = [*server.flags({}), sizes, f"--page-size {server.page_size} --max-running-requests {requests}"]
    with sglang(folder, server.gpu, flags) as sizer, free_memory(60), mock.patch("torch.get_device_module"):
        sizes = sizer._derive_pool_sizes(config=sizer._resolve_memory_pool_config(78)[0])
        sizer.device, config = "meta", sizer.model_config.hf_config
        rows = sizer._build_req_to_token_pool(max_num_reqs=requests)
        pool = sizer._build_token_to_kv_pool(
            sizes=sizes,
            is_dsa_model=is_deepseek_dsa(config),
            is_compressed_kv_model=is_deepseek_v4(config),
            req_to_token_pool=rows,
        )
        return tensor_bytes(pool, getattr(rows, "mamba_pool", None))


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_the_tensors_of_sglangs_pools_grow_by_the_planned_bytes(tmp_path, model_type):
    server, folder = both(tmp_path, small(model_type), gpu=find_gpu("H100"), tp=2)
    before = built_bytes(folder, server, full=4096, window=1024, state=40, requests=4)
    after = built_bytes(folder, server, full=8192, window=4096, state=47, requests=7)
    added = {"full": 4096, "window": 3072, "state": 7, "request": 3}
    planned = sum(size * added[pool] for pool, size in server.model.cache_bytes(2, server.storage).items())
    rounding = added["full"] if model_type == "deepseek_v4" else 0  # Its token is not a whole number of bytes.
    assert 0 <= planned - (after - before) <= rounding


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_with_dp_attention_a_gpu_caches_its_share_of_its_groups_heads(tmp_path, model_type):
    server, folder = both(tmp_path, small(model_type), gpu=find_gpu("H200"), tp=8, attn_dp=4)
    assert_sized_as_by_sglang(folder, server)


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_the_flags_give_sglang_a_familys_planned_pools_in_the_planned_memory(tmp_path, capsys, model_type):
    values = small(model_type) | ({"vision_config": VISION} if model_type in ("gemma4", "kimi_k3") else {})
    config, gpu = save(tmp_path, values), find_gpu("H100")
    words = f"replay --burst 6x1500x8 --gpu H100 --tp 2 --weights-gb 100 --fit --json --model-config {config}"
    assert main(words.split()) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]
    before = (gpu.mib * 2**20 - DRIVER_BYTES) / GB
    for pools in plan["pools"], plan["best_split"]:
        with (
            sglang(save_for_sglang(tmp_path / "sglang", values), gpu, [pools["sglang_flags"]]) as sizer,
            free_memory(before - plan["weights_gb"]),
        ):
            made = sized_with_the_plugin(sizer, before)
            slots = resolved_view(sizer.server_args).max_mamba_cache_size
        sizes = {"full": made.max_total_num_tokens, "window": made.swa_max_total_num_tokens, "state": slots}
        assert {pool: size for pool, size in sizes.items() if size} == pools["sizes"]
        assert made.max_running_requests == pools["max_running"]


@pytest.mark.parametrize(("gpu", "tp", "attn_dp"), [("H200", 1, 1), ("B200", 8, 1), ("H200", 8, 4)])
@pytest.mark.parametrize("name", REAL)
def test_a_published_config_has_sglangs_bytes(tmp_path, name, gpu, tp, attn_dp):
    config = json.loads(real_config(name).read_text())
    server, folder = both(tmp_path, config, gpu=find_gpu(gpu), tp=tp, attn_dp=attn_dp)
    assert_sized_as_by_sglang(folder, server)
