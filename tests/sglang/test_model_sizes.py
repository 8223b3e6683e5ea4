"""A plan's bytes and flags, against SGLang's own argument and pool code, told of a GPU, and its CPU engine."""

import json
import re
from unittest import mock

import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.mem_cache import kv_cache_configurator

from fusedpool.cli import main
from fusedpool.replay.models.families import ARCHITECTURES
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import DRIVER_BYTES
from fusedpool.sglang.features.state_slots import cap
from fusedpool.sglang.startup import hooks
from tests.replay.model_configs import PUBLISHED, save
from tests.replay.small_configs import small
from tests.sglang.engines import model_path, running_engine
from tests.sglang.forked import run_forked
from tests.sglang.sizing import (
    assert_sized_as_by_sglang,
    free_memory,
    save_for_sglang,
    server_of,
    sglang,
    sized_with_the_plugin,
)

pytestmark = pytest.mark.sglang


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "settings", [{"tp": 2}, {"tp": 8, "kv_cache_dtype": "fp8_e4m3", "mamba_ssm_dtype": "bfloat16"}], ids=["tp2", "tp8"]
)
def test_every_architecture_has_sglangs_bytes_and_context(tmp_path, architecture, settings):
    server = server_of(save(tmp_path, small(architecture)), gpu=find_gpu("H100"), **settings)
    assert_sized_as_by_sglang(save_for_sglang(tmp_path / "sglang", small(architecture)), server)


# In transformers, MiMo's window layers have the heads of its full layers, and twice the KV heads.
AS_IN_TRANSFORMERS = {
    "MiMoV2FlashForCausalLM": {"swa_num_attention_heads": 16, "swa_head_dim": 192, "swa_v_head_dim": 128}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 4}
}


@pytest.mark.parametrize(
    "architecture", [name for name in ARCHITECTURES if name.endswith("ForCausalLM") and name in dir(transformers)]
)
def test_the_parameters_are_those_that_transformers_builds(tmp_path, architecture):
    values = small(architecture, **AS_IN_TRANSFORMERS.get(architecture, {}))
    save(tmp_path, values)
    config = transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES[values.pop("model_type")]
    with torch.device("meta"):
        built = getattr(transformers, architecture)(getattr(transformers, config)(**values))
    counted = sum(weight.params for weight, _ in server_of(tmp_path).weights.sized)
    assert counted == pytest.approx(built.num_parameters(), rel=0.002)


def save_published(folder, name):
    """SGLang's build for CPUs does not know MXFP4, so the copy for it is not quantized. Its pools are the same."""
    save(folder / "sglang", PUBLISHED[name], quantization_config=None)
    return save(folder / "ours", PUBLISHED[name])


@pytest.mark.parametrize(
    ("name", "gpu", "tp"),
    [
        ("gemma-3-27b", "H100", 2),
        ("gpt-oss-120b", "H200", 4),
        ("deepseek-v3", "H200", 8),
        ("deepseek-v3", "B200", 8),
        ("llama-3-8b", "L4", 1),
        ("llama-3-8b", "L40S", 4),
    ],
)
def test_what_is_not_given_takes_sglangs_default_for_the_gpu(tmp_path, name, gpu, tp):
    server = server_of(save_published(tmp_path, name), gpu=find_gpu(gpu), tp=tp)
    with sglang(tmp_path / "sglang", server.gpu, [f"--tp-size {tp}"]) as sizer:
        theirs = resolved_view(sizer.server_args)
        assert (server.chunk_tokens, server.page_size) == (theirs.chunked_prefill_size, theirs.page_size)
        slack = 0.01 if gpu == "B200" else 0  # There DeepSeek has no prefill graphs, for which the plan keeps room.
        assert 0 <= theirs.mem_fraction_static - server.fraction <= slack


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in PUBLISHED),
        ("gemma-3-27b", "--model dense"),
        ("gemma-3-27b", "--no-prefix-cache"),
        ("qwen3-next-80b", "--policy eager --mamba-ssm-dtype bfloat16"),
        ("qwen3-next-80b", "--unified"),
    ],
)
def test_the_flags_give_sglang_the_planned_pools_in_the_planned_memory(tmp_path, capsys, name, options):
    config, gpu = save_published(tmp_path, name), find_gpu("H100")
    words = f"replay --burst 6x1500x8 --gpu H100 --tp 2 --fit --json {options}"
    assert main([*words.split(), "--model-config", str(config)]) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]
    before = (gpu.mib * 2**20 - DRIVER_BYTES) / GB
    after = before - server_of(config).weights.bytes_per_gpu(plan["tp"]) / GB
    for pools in plan["pools"], plan["best_split"]:
        with (
            sglang(tmp_path / "sglang", gpu, [pools["sglang_flags"]]) as sizer,
            free_memory(after),
        ):
            made = sized_with_the_plugin(sizer, before)
            slots = runtime_context.get_schedule().max_mamba_cache_size
        assert made.max_running_requests == pools["max_running"]
        if "unified" in pools["sizes"]:  # SGLang adds its padding, and gives states their share of that too.
            assert 0 <= made.unified_total_bytes / GB - pools["total_gb"] < 0.1
            continue
        sizes = {"full": made.max_total_num_tokens, "window": made.swa_max_total_num_tokens, "state": slots}
        assert {pool: size for pool, size in sizes.items() if size} == pools["sizes"]
    assert plan["best_split"]["total_gb"] == pytest.approx(plan["free_gb"], abs=0.1)


@pytest.mark.parametrize("gpu", ["H100", "B200", "MI300X", "L40S"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma2", "gemma3", "olmo3"])
def test_the_flags_change_the_back_end_just_where_the_default_drops_the_window_pool(tmp_path, model_type, gpu):
    save(tmp_path, small(next(name for name, (kind, _) in ARCHITECTURES.items() if kind == model_type)))
    server = server_of(tmp_path, gpu=find_gpu(gpu))
    with sglang(tmp_path, server.gpu, []) as sizer:
        assert server.loses_window_pool != sizer.is_hybrid_swa
    if server.loses_window_pool:
        with sglang(tmp_path, server.gpu, server.flags({})) as sizer:
            assert sizer.is_hybrid_swa


DRAFTS = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4 --max-running-requests 256 --page-size 1"


@pytest.mark.parametrize(
    ("flags", "lifts_by"),
    [
        ("--max-mamba-cache-size 100", 5),
        ("--max-mamba-cache-size 600", 256 / 120),  # The largest CUDA graph is for 256 requests.
        ("--max-mamba-cache-size 100 --enable-unified-memory", 5),
        (DRAFTS, 1.5),  # A request has 5 slots and 4 scratch states in stock, and 2 and 4 here.
        (f"{DRAFTS} --max-mamba-cache-size 100", 1),
        (f"{DRAFTS} --max-mamba-cache-size 100 --max-total-tokens 100000", 2.5),
    ],
)
def test_the_lifted_cap_takes_next_to_nothing_from_the_kv_pool(tmp_path, flags, lifts_by):
    save_published(tmp_path, "qwen3-next-80b")
    flags, sizes = [flags, "--tp-size 2 --mamba-radix-cache-strategy extra_buffer --context-length 32768"], []
    for size in (lambda sizer, free: sizer._resolve_memory_pool_config(free)[0], sized_with_the_plugin):
        with (
            sglang(tmp_path / "sglang", find_gpu("H100"), flags) as sizer,
            free_memory(36),
        ):
            sizes.append(size(sizer, 78))
    stock, ours = sizes
    assert ours.max_running_requests == pytest.approx(lifts_by * stock.max_running_requests, rel=0.04)
    assert ours.max_total_num_tokens == pytest.approx(stock.max_total_num_tokens, rel=0.02)
    if "NGRAM" not in flags[0]:  # The longer request table is paid for.
        assert ours.max_total_num_tokens < stock.max_total_num_tokens


def test_after_stepping_aside_no_more_run_than_sglang_allows_in_the_slots_that_drafts_have_left(tmp_path):
    save_published(tmp_path, "qwen3-next-80b")
    flags = [DRAFTS, "--tp-size 2 --mamba-radix-cache-strategy extra_buffer"]
    assert hooks.install(cap.HOOKS) == []
    with sglang(tmp_path / "sglang", find_gpu("H100"), flags) as sizer, mock.patch.object(cap, "cap", None):
        cap.lift(cap.Cap(cap.graph_rows(sizer.device)))
        sizer._handle_max_mamba_cache(30.0)
        fields = dict.fromkeys(kv_cache_configurator.KVCacheConfigResult.__struct_fields__, mock.Mock())
        built = kv_cache_configurator.KVCacheConfigResult(**fields | {"max_running_requests": 256})
        assert cap.restore(built).max_running_requests == runtime_context.get_schedule().max_mamba_cache_size // 5


def allocated(model, flags):
    """Call in a forked process. By pool of a started engine: its size, and the bytes that its tensors give a unit."""

    def measure(scheduler):
        cache = scheduler.token_to_kv_pool_allocator.get_kvcache()
        sides = {"full": getattr(cache, "full_kv_pool", cache), "window": getattr(cache, "swa_kv_pool", None)}
        pools = {
            name: [side.size, sum(part.nbytes for part in side.k_buffer + side.v_buffer) / (side.size + side.page_size)]
            for name, side in sides.items()
            if side
        }
        if states := getattr(scheduler.req_to_token_pool, "mamba_pool", None):
            parts = [*states.mamba_cache.conv, states.mamba_cache.temporal]
            pools["state"] = [states.size, sum(part.nbytes for part in parts) / (states.size + 1)]
        return pools

    pairs = re.findall(r"--(\S+) (\S+)", flags)
    server = {name.replace("-", "_"): value if value[0].isalpha() else json.loads(value) for name, value in pairs}
    with running_engine(model, server | {"dtype": "bfloat16"}, measure) as (_, reports):
        return reports()


@pytest.mark.parametrize("model", ["dense", "swa", "gdn"])
def test_an_engine_started_with_the_flags_allocates_the_planned_bytes(capsys, model):
    pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")
    words = "replay --burst 6x150x8 --fit --max-wait 0.3 --json --model-config"
    assert main([*words.split(), model_path(model)]) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]
    pools, _ = run_forked(allocated, model, plan["pools"]["sglang_flags"], env={"SGLANG_MAMBA_CONV_DTYPE": "bfloat16"})
    assert pools == [{name: [size, plan["unit_bytes"][name]] for name, size in plan["pools"]["sizes"].items()}]
