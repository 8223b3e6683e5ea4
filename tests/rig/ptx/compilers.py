"""The PTX of a kernel for an H100, from the product's own sources and options. This needs no driver."""

import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from fusedpool.runtime.cupy_compiler import options_for, source_of
from tests.rig.ptx.machine import Kernel

ARCH = 90  # `tests/runtime/test_compile.py` builds for it too, so Triton's cache serves both.


@cache
def compiled(operation, setting):
    return (from_triton if setting.variant == "triton" else from_nvrtc)(operation, setting)


def from_nvrtc(operation, setting, source=None):
    """`source` stands in for the operation's C++."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source or source_of(operation), "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options_for(setting, 32), f"-arch=compute_{ARCH}"))
        return Kernel(nvrtc.getPTX(program).decode(), f"fusedpool_{operation}")
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def from_triton(operation, setting, path=None):
    """The file at `path` stands in for the operation's own."""
    ptx, shared_bytes = _triton_process().submit(_triton_ptx, operation, setting, path).result()
    return Kernel(ptx, f"fusedpool_{operation}", shared_bytes)


@cache
def _triton_process():
    """Triton cannot compile in a process that uses its interpreter, as the tests' does."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_the_interpreter)


def _leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _triton_ptx(operation, setting, path):
    from triton.backends.compiler import GPUTarget

    from fusedpool.runtime.triton_compiler import compile_for

    function = path and runpy.run_path(str(path))[f"fusedpool_{operation}"]
    kernel = compile_for(GPUTarget("cuda", ARCH, 32), operation, setting, function)
    return kernel.asm["ptx"], kernel.metadata.shared
