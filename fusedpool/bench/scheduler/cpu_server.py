"""Starts a scheduler on a CPU with the settings, pools and allocators that SGLang would choose on an H100."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from sglang.kernels.ops.kvcache import cache_move
from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.platforms.cpu import CpuSRTPlatform, PlatformCapabilities
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from fusedpool.bench.patching import around
from fusedpool.bench.scheduler import config_only
from fusedpool.bench.scheduler.set_ups import state_slots_for

_H100 = {"is_cuda": True, "is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_sm": 90}
_H100_CAPABILITY, _H100_MIB = (9, 0), 81559
# The user's attention back ends and quantization are ignored, since they may name kernels of another GPU.
_BACKENDS = ("", "prefill_", "decode_", "speculative_draft_")
_IGNORED = dict.fromkeys(["quantization", *(f"{phase}attention_backend" for phase in _BACKENDS)])
# What runs in place of an H100's choices, once they have shaped the other settings.
_ON_THE_CPU = {**_IGNORED, "device": "cpu", "attention_backend": "triton", "mem_fraction_static": 0.5}


class _NoAttention(AttentionBackend):  # type: ignore[misc]
    needs_cpu_seq_lens = False  # as with most of a GPU's back ends


def prepare(server: Mapping[str, Any], *, counting: bool) -> dict[str, Any]:
    """Patch this process, from which the scheduler's is forked. Returns the server arguments to use."""
    around(ServerArgs, "resolve_once", _resolve)
    around(KVCacheConfigurator, "configure", _build_pools)
    attention_backend_setup._build_resolved_backend = lambda **_: _NoAttention()
    DraftBackendFactory.create_decode_backend = DraftBackendFactory.create_draft_extend_backend = lambda _: None
    cache_move.copy_all_layer_kv_cache_cpu = lambda *_: None  # No model reads the KV that this would move.
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    CpuSRTPlatform.capabilities = PlatformCapabilities(graph_capture=True, supports_triton=True)
    allocation._is_cpu = False
    if counting:
        CpuSRTPlatform.is_pin_memory_available = lambda *_: True  # or SGLang would make its uploads blocking ones
    ranks = range(server.get("tp_size", 1) * server.get("pp_size", 1))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, ranks))
    unified = bool(server.get("enable_unified_memory"))
    config_only.install(unified=unified)
    # SGLang would size a state pool by the memory that is free, which here has no limit.
    states = {} if unified else {"max_mamba_cache_size": state_slots_for(server["max_running_requests"])}
    return {**states, **server, "device": "cuda", "disable_cuda_graph": True, **_IGNORED}


@contextmanager
def as_on_h100() -> Iterator[None]:
    with (
        override_platform(**_H100, device_capability=_H100_CAPABILITY),
        patch.object(torch.cuda, "get_device_capability", return_value=_H100_CAPABILITY),
        patch.object(memory_hook, "get_device_memory_capacity", return_value=_H100_MIB),
        patch.object(CpuSRTPlatform, "is_cpu", return_value=False),
    ):
        yield


def _resolve(resolve_once: Any, arguments: Any) -> None:
    """SGLang picks the page size, the KV type and the Mamba strategy by the model and by the GPU."""
    if not getattr(arguments, "_resolution_finished", False):
        with as_on_h100():
            resolve_once(arguments)
        declare_resolution(arguments, "fusedpool bench", **_ON_THE_CPU)


def _build_pools(configure: Any, *args: Any, **kwargs: Any) -> Any:
    with as_on_h100():
        return configure(*args, **kwargs)
