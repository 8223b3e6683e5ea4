"""Compiles a Triton kernel once, with a fixed signature, and launches it without going through the JIT's dispatch."""

import importlib
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from fusedpool.kernels.device import Device, GpuDevice, Launch
from fusedpool.kernels.settings import Setting

_REGISTERS_PER_BLOCK = 1 << 16


def kernel_of(operation: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{operation}"), f"fusedpool_{operation}")


def compile_for(target: Any, operation: str, setting: Setting) -> Any:
    """Compile for a `GPUTarget`. This needs no GPU."""
    kernel = kernel_of(operation)
    signature = {name: "constexpr" if name == "BLOCK" else "i64" for name in kernel.arg_names}
    # These kernels have no floating point; naming the fusion setting only stills Triton 3.9's warning about it.
    options = {"num_warps": max(setting.threads // target.warp_size, 1), "num_stages": 1, "enable_fp_fusion": False}
    if target.backend == "cuda":
        # Left to itself, ptxas spills a few registers to gain occupancy that these small grids cannot use.
        options["maxnreg"] = min(255, _REGISTERS_PER_BLOCK // setting.threads)
    elif setting.waves_per_eu:
        options["waves_per_eu"] = setting.waves_per_eu
    return triton.compile(ASTSource(kernel, signature, {"BLOCK": setting.block}), target=target, options=options)


@cache
def _load_on(index: int, operation: str, setting: Setting) -> Any:
    with torch.cuda.device(index):
        compiled = compile_for(triton.runtime.driver.active.get_current_target(), operation, setting)
        compiled[1, 1, 1]  # Indexing loads the binary on the current GPU, and builds its launcher.
    return compiled


def load(device: Device, operation: str, setting: Setting) -> Launch:
    if not isinstance(device, GpuDevice):
        return _interpreted(operation, setting)
    compiled, block = _load_on(device.torch_device.index, operation, setting.build), setting.block

    def launch(blocks: int, words: tuple[int, ...], stream: int) -> None:
        compiled[blocks, 1, 1](*words, block, stream=stream)

    return device.on_current_stream(launch)


def _interpreted(operation: str, setting: Setting) -> Launch:
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    from fusedpool.kernels.backends import BackendError

    kernel = kernel_of(operation)
    if not isinstance(kernel, InterpretedFunction):
        raise BackendError("back end 'triton' cannot run on cpu: TRITON_INTERPRET=1 was set after Triton's import")

    def launch(blocks: int, words: tuple[int, ...]) -> None:
        # The interpreter would type each Python int by its size.
        scalars = [tl.tensor(TensorHandle(np.array([word], np.int64), tl.int64), tl.int64) for word in words]
        kernel[(blocks,)](*scalars, BLOCK=setting.block)

    return launch
