"""SGLang's own argument and pool code, told of a GPU that is not there."""

import logging
import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from sglang.srt import runtime_context
from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view, use_mla_backend
from sglang.srt.mem_cache import kv_cache_configurator, memory_pool
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.load_model_utils import resolve_sliding_window_size
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator, create_memory_pool_configurator
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.weights import read_weights
from fusedpool.replay.plan.gpus import GB
from fusedpool.replay.plan.server import Server
from fusedpool.sglang.features.state_slots import cap
from fusedpool.sglang.startup import hooks
from tests.replay.model_configs import save

PLATFORMS = {
    "hopper": {"is_hopper_with_cuda_12_3": True, "is_sm90": True, "device_sm": 90, "device_capability": (9, 0)},
    "blackwell": {"is_sm100": True, "is_blackwell": True, "device_sm": 100, "device_capability": (10, 0)},
    "amd": {"is_cuda": False, "is_hip": True, "device_sm": 94, "device_capability": (9, 4)},
    "other": {"device_sm": 89, "device_capability": (8, 9)},
}


def server_of(folder, **settings):
    model = read_model(folder)
    return Server(model=model, weights=read_weights(model, GB if model.uncounted else None), **settings)


@contextmanager
def sglang(folder, gpu, flags):
    """Gives what sizes the pools of a server that was started with `flags`."""
    context = runtime_context.get_context()
    with (
        context.override_server_args(),  # which puts the context back
        runtime_context.override_platform(**{"is_cuda": True} | PLATFORMS[gpu.platform]),
        mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=gpu.mib),
        mock.patch("sglang.srt.utils.is_cuda", return_value=True),
        mock.patch("torch.cuda.get_device_capability", return_value=PLATFORMS[gpu.platform]["device_capability"]),
        mock.patch.object(kv_cache_configurator, "_is_hip", gpu.platform == "amd"),
        mock.patch.object(memory_pool, "_is_cuda", gpu.platform != "amd"),
        # SGLang's images for AMD GPUs turn AITER on.
        mock.patch("sglang.srt.layers.attention.dsa.utils.aiter_can_use_preshuffle_paged_mqa", return_value=True),
        mock.patch.object(logging, "basicConfig"),
        mock.patch.dict("os.environ"),
    ):
        args = prepare_server_args(["--model-path", str(folder), "--device", "cuda", *" ".join(flags).split()])
        args.resolve_once()
        context.set_server_args(args)
        config, resolved = model_config_of(args), resolved_view(args)
        name, dtype = configure_kv_cache_dtype(
            server_args_kv_cache_dtype=resolved.kv_cache_dtype,
            quant_config=None,
            model_dtype=config.dtype,
            is_draft_worker=False,
            is_dflash=False,
            speculative_draft_attention_backend=None,
        )
        yield kv_cache_configurator.KVCacheConfigurator(
            **dict.fromkeys(("pp_group", "model", "forward_stream", "memory_pool_config")),
            **dict.fromkeys(("req_to_token_pool", "sampling_params_pool", "token_to_kv_pool_allocator")),
            **dict.fromkeys(("is_draft_worker", "post_capture_kv_active"), False),
            is_hybrid_swa_compress=config.is_hybrid_swa_compress,
            device="cuda",
            gpu_id=0,
            attn_dp_size=1,
            pp_size=1,
            model_config=config,
            server_args=args,
            kv_cache_dtype=dtype,
            kv_cache_dtype_str=name,
            model_dtype=config.dtype,
            page_size=resolved.page_size,
            sliding_window_size=resolve_sliding_window_size(None, config),
            spec_algorithm=SpeculativeAlgorithm.from_string(resolved.speculative_algorithm),
            spec_aux_config=SimpleNamespace(
                **dict.fromkeys(("draft_model_config", "eagle_draft_num_layers", "draft_kv_num_layers"))
            ),
            is_hybrid_swa=config.is_hybrid_swa,
            use_mla_backend=use_mla_backend(args),
            layer_info=resolve_layer_indices(model=None, model_config=config, is_draft_worker=False),
        )


@contextmanager
def free_memory(gb):
    """Tells SGLang that the weights have left this much of each GPU."""
    with (
        mock.patch.object(kv_cache_configurator, "get_available_gpu_memory", return_value=gb),
        mock.patch.object(kv_cache_configurator, "gc"),
        runtime_context.get_parallel().override(world_group=SimpleNamespace(cpu_group=None)),
    ):
        yield


def unit_bytes(sizer):
    pools = create_memory_pool_configurator(sizer)
    if isinstance(pools, DSV4PoolConfigurator):
        full = pools.bytes_per_full_token - pools.swa_ratio * pools.bytes_per_swa_token
        return {"full": math.ceil(round(full, 6)), "window": math.ceil(pools.bytes_per_swa_token)}
    if sizer.is_hybrid_swa:
        units = {"full": pools._full_cell_bytes(), "window": pools._swa_cell_bytes()}
    else:
        units = {"full": pools._cell_size}
    state = sizer.mambaish_config
    return units | ({"state": state.mamba2_cache_params.mamba_cache_per_req} if state else {})


def save_for_sglang(folder, config):
    """A copy that SGLang reads with no code from the model's folder, and with no quantization, which pools ignore."""

    def plain(fields):
        return {name: value for name, value in fields.items() if name not in ("auto_map", "quantization_config")}

    config = plain(config) | ({"text_config": plain(config["text_config"])} if "text_config" in config else {})
    if config["model_type"] == "minimax_m3":
        config |= {"architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "minimax_m2"}
    if config["model_type"] == "mimo_v2":
        config["model_type"] = "mimo_v2_flash"
    return save(folder, config).parent


def assert_sized_as_by_sglang(folder, server):
    flags = [*server.flags({}), f"--page-size {server.page_size}"]
    if server.model.num_layers["state"]:  # A plan's flags name one, and SGLang's back end on Blackwell depends on it.
        flags.append("--mamba-radix-cache-strategy extra_buffer_lazy")
    with sglang(folder, server.gpu, flags) as sizer:
        assert server.unit_bytes == unit_bytes(sizer)
        assert server.page_size == sizer.page_size
        assert server.model.context_tokens == sizer.model_config.context_len
        assert server.model.window == (sizer.sliding_window_size if sizer.is_hybrid_swa else None)


def sized_with_the_plugin(sizer, before):
    assert hooks.install(cap.HOOKS) == []
    with mock.patch.object(cap, "cap", None):
        if sizer.mambaish_config and cap.may_lift():
            cap.lift(cap.Cap(cap.graph_rows(sizer.device)))
        return sizer._resolve_memory_pool_config(before)[0]
