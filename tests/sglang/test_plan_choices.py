"""What a plan expects SGLang to choose on a GPU, against SGLang's own code."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.memory_pool import spec_intermediate_bytes_per_req
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import resolve_spec_aux_hidden_state_config

from fusedpool.cli import main
from fusedpool.replay.models.families import ARCHITECTURES
from fusedpool.replay.plan.drafts import own_drafts
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import DRIVER_BYTES
from tests.replay.model_configs import DEEPSEEK_V3, LLAMA_3_8B, NEMOTRON_3_NANO, PUBLISHED, QWEN3_NEXT_80B, save
from tests.replay.small_configs import small
from tests.sglang.sizing import free_memory, save_for_sglang, server_of, sglang, sized_with_the_plugin
from tests.sglang.test_family_sizes import both

pytestmark = pytest.mark.sglang

VERIFIES_ON_TRITON = mock.Mock(linear_attn_backends=mock.Mock(verify_substituted=False))  # as it does on Hopper


# test_family_sizes.py checks the families that have choices of their own.
@pytest.mark.parametrize(
    ("architecture", "gpu"),
    [
        (architecture, gpu)
        for gpu in ("B200", "MI355X")
        for architecture, (_, family) in ARCHITECTURES.items()
        if find_gpu(gpu).platform not in family.choices
    ],
)
def test_the_page_size_and_aiters_cut_are_sglangs(tmp_path, architecture, gpu):
    server, folder = both(tmp_path, small(architecture), gpu=find_gpu(gpu), mem_fraction_static=0.8)
    strategy = ["--mamba-radix-cache-strategy extra_buffer"] if server.model.num_layers["state"] else []
    with sglang(folder, server.gpu, [*server.flags({}), "--mem-fraction-static 0.8", *strategy]) as sizer:
        theirs = resolved_view(sizer.server_args)
        assert (server.page_size, server.aiter_cuts_fraction) == (theirs.page_size, theirs.mem_fraction_static < 0.8)


@pytest.mark.parametrize(
    ("config", "tp", "context", "is_cut"),
    [
        (LLAMA_3_8B, 1, None, False),
        (DEEPSEEK_V3, 8, None, True),
        (DEEPSEEK_V3, 8, 8192, False),
        (DEEPSEEK_V3, 4, None, False),  # AITER has no kernel for 32 heads.
    ],
)
def test_aiter_cuts_the_fraction_only_where_it_runs_a_long_context(tmp_path, config, tp, context, is_cut):
    server, folder = both(tmp_path, config, gpu=find_gpu("MI300X"), tp=tp, context_length=context)
    flags = [f"--tp-size {tp} --context-length {server.context_tokens} --mem-fraction-static 0.8"]
    with sglang(folder, server.gpu, flags) as sizer:
        assert server.aiter_cuts_fraction == is_cut == (resolved_view(sizer.server_args).mem_fraction_static < 0.8)


@pytest.mark.parametrize("rows", [64, 400])
def test_dp_attention_keeps_as_much_back_as_sglang_does(tmp_path, rows):
    server, folder = both(tmp_path, QWEN3_NEXT_80B, gpu=find_gpu("H200"), tp=8, attn_dp=4, max_running_requests=rows)
    with sglang(folder, server.gpu, [f"--tp-size 8 --attn-dp-size 4 --max-running-requests {4 * rows}"]) as sizer:
        theirs = resolved_view(sizer.server_args)
        assert server.chunk_tokens == theirs.chunked_prefill_size
        assert 0 <= theirs.mem_fraction_static - server.fraction < 0.005  # SGLang may capture no prefill graphs.


@pytest.mark.parametrize("tp", [2, 4, 8, 16])
def test_a_tp_is_refused_just_where_sglang_finds_a_block_cut(tmp_path, tp):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    server = server_of(save(tmp_path, QWEN3_NEXT_80B, quantization_config=quantization), tp=tp)
    width, hidden = QWEN3_NEXT_80B["shared_expert_intermediate_size"], QWEN3_NEXT_80B["hidden_size"]
    layer = SimpleNamespace(tp_group=SimpleNamespace(world_size=tp))
    try:
        blocks = SimpleNamespace(**quantization)
        Fp8LinearMethod.validate_block_quant_shapes(layer, blocks, width, width // tp, hidden, hidden, [hidden])
    except ValueError:
        assert "cuts the checkpoint's quantization blocks" in server.refusal
    else:
        assert server.refusal is None


@pytest.mark.parametrize(("config", "keeps_updates"), [(QWEN3_NEXT_80B, True), (NEMOTRON_3_NANO, False)])
def test_drafts_get_at_least_the_scratch_states_that_sglang_makes(tmp_path, config, keeps_updates):
    server, folder = both(tmp_path, config, gpu=find_gpu("H100"), tp=2)
    ours = own_drafts(server.model, server.weights, 3).scratch_bytes(server.model, 2, server.storage, unified=False)
    with sglang(folder, server.gpu, ["--tp-size 2"]) as sizer:
        shapes = sizer.mambaish_config.mamba2_cache_params
        theirs = spec_intermediate_bytes_per_req(shapes, 4, enable_linear_lossless_verify=keeps_updates)
    assert theirs <= ours < 1.5 * theirs


@pytest.mark.parametrize(
    ("name", "options", "algorithm"),
    [
        ("deepseek-v3", "--tp 8 --draft-tokens 3", "EAGLE"),
        ("deepseek-v3", "--tp 16 --attn-dp-size 8 --ep-size 16 --draft-tokens 2", "EAGLE"),
        ("qwen3-next-80b", "--tp 4 --attn-dp-size 2", None),
        ("qwen3-next-80b", "--tp 2 --draft-tokens 3", "EAGLE"),
        ("nemotron-3-nano", "--draft-tokens 3 --no-decode-reserve", "NGRAM"),
        ("llama-3-8b", "--draft-tokens 3 --page-size 16", "NGRAM"),
    ],
)
def test_flags_for_drafts_and_dp_attention_give_each_scheduler_the_planned_pools(
    tmp_path, capsys, name, options, algorithm
):
    config, gpu = PUBLISHED[name] | {"num_nextn_predict_layers": int(name == "deepseek-v3")}, find_gpu("H200")
    words = f"replay --burst 16x1500x8 --gpu H200 --fit --json {options} --model-config"
    assert main([*words.split(), str(save(tmp_path, config))]) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]
    best, before = plan["best_split"], (gpu.mib * 2**20 - DRIVER_BYTES) / GB
    with (
        sglang(save_for_sglang(tmp_path / "sglang", config), gpu, shlex.split(best["sglang_flags"])) as sizer,
        free_memory(before - plan["weights_gb"]),
        mock.patch.object(kv_cache_configurator, "model_execution_config", return_value=VERIFIES_ON_TRITON),
    ):
        theirs = resolved_view(sizer.server_args)
        draft = resolve_spec_aux_hidden_state_config(
            server_args=sizer.server_args,
            model_config=sizer.model_config,
            spec_algorithm=sizer.spec_algorithm,
            is_draft_worker=False,
        )
        sizer = replace(sizer, attn_dp_size=theirs.attn_dp_size, spec_aux_config=draft)
        if plan["flags_for"] == "plugin":
            made = sized_with_the_plugin(sizer, before)
        else:
            made = sizer._resolve_memory_pool_config(before)[0]
        sizes = {"full": made.max_total_num_tokens, "state": runtime_context.get_schedule().max_mamba_cache_size}
        assert theirs.speculative_algorithm == algorithm
        if algorithm:
            assert theirs.speculative_num_draft_tokens == int(options.split("--draft-tokens ")[1][0]) + 1
    assert {pool: size for pool, size in sizes.items() if size} == best["sizes"]
    assert made.max_running_requests == best["max_running"]
