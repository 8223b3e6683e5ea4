"""Builds the C++ kernels for a GPU through CuPy (NVRTC or hipRTC), and launches them on torch's current stream."""

import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fusedpool.kernels.device import GpuDevice, Launch
from fusedpool.kernels.settings import Setting

CSRC = Path(__file__).parent / "csrc"
_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)


def source_of(operation: str) -> str:
    """One kernel with its headers pasted in, since CuPy's disk cache would not notice a changed header."""
    seen: set[str] = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (CSRC / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return _INCLUDE.sub(lambda match: paste(match[1]), text)

    return paste(f"{operation}.h")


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
def _struct_of(num_words: int) -> tuple[struct.Struct, np.dtype[Any]]:
    return struct.Struct(f"{num_words}q"), np.dtype([("words", np.int64, (num_words,))])


def load(device: GpuDevice, operation: str, setting: Setting) -> Launch:
    index = device.torch_device.index
    kernel = _compile(index, operation, setting.build, device.properties().warp_size)
    threads = (setting.block,)

    def launch(blocks: int, words: tuple[int, ...], stream: int) -> None:
        # CuPy passes a one-element numpy array by value: that is the kernel's argument struct.
        packer, dtype = _struct_of(len(words))
        with _stream(index, stream):
            kernel((blocks,), threads, (np.frombuffer(packer.pack(*words), dtype),))

    return device.on_current_stream(launch)
