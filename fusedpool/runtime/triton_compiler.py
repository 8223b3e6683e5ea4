"""Compiles a Triton kernel once, with its declared signature, and launches it without the JIT's dispatch."""

import importlib
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from fusedpool.kernels.ops import OPERATIONS, Pointer, fields_of
from fusedpool.runtime.device import BackendError, Device, GpuDevice, Kernel
from fusedpool.runtime.triton_amd import AmdSource
from fusedpool.tuning.settings import Setting

_REGISTERS_PER_BLOCK = 1 << 16


def kernel_of(operation: str) -> Any:
    return getattr(importlib.import_module(f"fusedpool.kernels.triton.{operation}"), f"fusedpool_{operation}")


def _signature(kind: Any) -> Any:
    return {int: "i64", Pointer: "*i64"}.get(kind) or kind(*map(_signature, fields_of(kind)))


def compile_for(target: Any, operation: str, setting: Setting, function: Any = None) -> Any:
    """Compile the operation's kernel, or another `function` of its arguments, for a `GPUTarget`. This needs no GPU."""
    signature = {name: _signature(kind) for name, kind in OPERATIONS[operation].parameters.items()}
    function = function or kernel_of(operation)
    source_class = AmdSource if target.backend == "hip" else ASTSource
    source = source_class(function, signature | {"BLOCK": "constexpr"}, {"BLOCK": setting.block})
    # These kernels have no floating point; naming the fusion setting only stills Triton 3.9's warning about it.
    options = {"num_warps": max(setting.threads // target.warp_size, 1), "num_stages": 1, "enable_fp_fusion": False}
    if target.backend == "cuda":
        # Left to itself, ptxas spills a few registers to gain occupancy that these small grids cannot use.
        options["maxnreg"] = min(255, _REGISTERS_PER_BLOCK // setting.threads)
    elif setting.waves_per_eu:
        options["waves_per_eu"] = setting.waves_per_eu
    return triton.compile(source, target=target, options=options)


@cache
def _load_on(index: int, operation: str, setting: Setting) -> Any:
    with torch.cuda.device(index):
        compiled = compile_for(triton.runtime.driver.active.get_current_target(), operation, setting)
        compiled[1, 1, 1]  # Indexing loads the binary on the current GPU, and builds its launcher.
    return compiled


def load(device: Device, operation: str, setting: Setting) -> Kernel:
    if not isinstance(device, GpuDevice):
        return _interpreted(operation, setting)
    compiled, block = _load_on(device.torch_device.index, operation, setting.build), setting.block
    return device.on_current_stream(lambda blocks, args, stream: compiled[blocks, 1, 1](*args, block, stream=stream))


def _interpreted(operation: str, setting: Setting) -> Kernel:
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    kernel = kernel_of(operation)
    if not isinstance(kernel, InterpretedFunction):
        raise BackendError("back end 'triton' cannot run on cpu: TRITON_INTERPRET=1 was set after Triton's import")

    def scalar(kind: Any, value: int) -> Any:  # The interpreter would type each Python int by its size.
        held, dtype = (np.int64, tl.int64) if kind is int else (np.uint64, tl.pointer_type(tl.int64))
        return tl.tensor(TensorHandle(np.array([value], held), dtype), dtype)

    return lambda blocks, args: kernel[(blocks,)](*OPERATIONS[operation].typed(args, scalar), BLOCK=setting.block)
