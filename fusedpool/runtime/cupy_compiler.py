"""Builds the C++ kernels for a GPU through CuPy (NVRTC or hipRTC), and launches them on torch's current stream."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fusedpool import kernels
from fusedpool.kernels.ops import OPERATIONS, cpp_entries
from fusedpool.runtime._native import pack_words
from fusedpool.runtime.device import GpuDevice, Kernel
from fusedpool.tuning.settings import Setting

CSRC = Path(kernels.__file__).parent / "csrc"
_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)


def source_of(*operations: str) -> str:
    """These kernels with their headers pasted in, since CuPy's disk cache would not notice a changed header."""
    seen: set[str] = set()

    def paste(include: re.Match[str]) -> str:
        if include[1] in seen:
            return ""
        seen.add(include[1])
        return _INCLUDE.sub(paste, (CSRC / include[1]).read_text(encoding="utf-8").replace("#pragma once\n", ""))

    return _INCLUDE.sub(paste, cpp_entries(OPERATIONS[name] for name in operations))


def options_for(setting: Setting, warp_size: int) -> tuple[str, ...]:
    return "-std=c++17", f"-DFP_THREADS={setting.block}", f"-DFP_WARP={warp_size}"


class _RawStream:
    """A stream handle, in the protocol that `Stream.from_external` takes."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@cache
def _stream(index: int, handle: int) -> Any:
    """CuPy's view of a stream of the current GPU, which is number `index`."""
    import cupy

    return cupy.cuda.Stream.from_external(_RawStream(handle))


@cache
def _compile(index: int, operation: str, setting: Setting, warp_size: int) -> Any:
    import cupy

    kernel = cupy.RawKernel(source_of(operation), f"fusedpool_{operation}", options_for(setting, warp_size))
    with cupy.cuda.Device(index):
        kernel.compile()
    return kernel


@cache
def _struct_of(num_bytes: int) -> np.dtype[Any]:
    return np.dtype([("words", np.int64, (num_bytes // 8,))])


def load(device: GpuDevice, operation: str, setting: Setting) -> Kernel:
    index = device.torch_device.index
    kernel = _compile(index, operation, setting.build, device.properties().warp_size)
    threads = (setting.block,)

    def launch(blocks: int, args: tuple[Any, ...], stream: int) -> None:
        words = pack_words(args)
        with _stream(index, stream):  # CuPy passes a one-element array by value: that is the kernel's argument struct.
            kernel((blocks,), threads, (np.frombuffer(words, _struct_of(len(words))),))

    return device.on_current_stream(launch)
