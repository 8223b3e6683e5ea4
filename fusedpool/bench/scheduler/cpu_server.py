"""What SGLang lacks to start a scheduler on a CPU, and to take its GPU code paths there. None of it allocates pages."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.kernels.ops.kvcache import cache_move
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.mem_cache import allocation
from sglang.srt.platforms.cpu import CpuSRTPlatform, PlatformCapabilities
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import KernelInterface

from fusedpool.bench.scheduler.clock import ASIDE, Clock
from fusedpool.bench.scheduler.stand_ins import assign_req_to_token_pool, stand_in_for


def prepare(server: Mapping[str, Any], *, gpu_paths: bool) -> dict[str, Any]:
    """Patch this process, from which the scheduler's is forked. Returns the server arguments to use."""
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    cache_move.copy_all_layer_kv_cache_cpu = lambda *_: None  # No model reads what it would move.
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    if gpu_paths:
        CpuSRTPlatform.capabilities = PlatformCapabilities(graph_capture=True, supports_triton=True)
    needs_triton = gpu_paths or server.get("speculative_algorithm") or server.get("enable_unified_memory")
    return {"attention_backend": "triton" if needs_triton else "torch_native", "mem_fraction_static": 0.5, **server}


def set_kernels_aside(clock: Clock, on_launch: Callable[[str], None]) -> None:
    """Bill nobody for SGLang's kernels where only Triton's interpreter, or a stand-in, can run them."""
    with_grid = KernelInterface.__getitem__

    def aside(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            counted = clock.switch(ASIDE)
            try:
                if counted != ASIDE:
                    on_launch(name)
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    return kernel(*args, **kwargs)
            finally:
                clock.switch(counted)

        return launch

    def find(kernel: Any, grid: Any) -> Callable[..., Any]:
        return aside(kernel.fn.__name__, stand_in_for(kernel) or with_grid(kernel, grid))

    KernelInterface.__getitem__ = find
    allocation.assign_req_to_token_pool_cpu = aside("assign_req_to_token_pool", assign_req_to_token_pool)
