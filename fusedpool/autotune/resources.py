"""Compiles a kernel for a named GPU, with no driver, and reads what it takes of that GPU."""

import ctypes
import ctypes.util
import importlib.util
import multiprocessing
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from typing_extensions import Self

from fusedpool.profiles.sinks import rocm_root
from fusedpool.runtime.backends import first_line
from fusedpool.runtime.cupy_compiler import options_for, source_of
from fusedpool.tuning.settings import Setting

_MAX_WORKERS = 8  # Each holds torch and a compiler: about half a gigabyte.

Job = tuple[str, Setting]  # an operation, and the setting to build it with


@dataclass(frozen=True)
class Target:
    arch: str  # such as sm_90 or gfx942

    @classmethod
    def parse(cls, name: str) -> Self:
        arch = name.strip().lower().partition(":")[0]  # rocminfo adds features, as in gfx942:sramecc+:xnack-
        if not re.fullmatch(r"sm_[0-9]{2,3}|gfx[0-9]{2,3}[0-9a-f]", arch):
            raise ValueError(f"{name!r} is not a GPU architecture; give one like sm_90 (NVIDIA) or gfx942 (AMD)")
        return cls(arch)

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def variants(self) -> tuple[str, str]:
        return "triton", "hip" if self.amd else "cuda"


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread; on AMD, the vector ones
    spill_bytes: int  # per thread: all that it keeps in memory, be it spilled registers or stack
    shared_bytes: int  # per block


def why_no_compiler(variant: str) -> str | None:
    if variant == "hip":
        return None if _hiprtc_path() else "hipRTC was not found; install ROCm, or set ROCM_PATH to where it is"
    if variant == "cuda":
        return None if importlib.util.find_spec("cupy") else "CuPy is not installed; install fusedpool's `cuda` extra"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def compile_all(target: Target, jobs: Sequence[Job]) -> Iterator[Resources | str]:
    """Each job's resources, or why it did not compile.

    The work is done in other processes: compilers crash on targets that they do not know, and Triton cannot compile
    in a process that has used its interpreter.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = max(min(cores, _MAX_WORKERS, len(jobs)), 1)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for future in [pool.submit(_attempt, target, *job) for job in jobs]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield f"the compiler crashed, on this kernel or one before it; it may not know {target.arch}"
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    # A failing compiler prints whole listings, on both streams. The cause comes back in its exception.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The workers of a tuner that was killed would otherwise wait for their next job for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(target: Target, operation: str, setting: Setting) -> Resources | str:
    try:
        return {"triton": _triton, "cuda": _nvrtc, "hip": _hiprtc}[setting.variant](target, operation, setting)
    except Exception as error:  # Each compiler has error types of its own.
        return first_line(error)


def _triton(target: Target, operation: str, setting: Setting) -> Resources:
    import triton
    from triton.backends.compiler import GPUTarget

    from fusedpool.runtime.triton_compiler import compile_for

    backend, arch = ("hip", target.arch) if target.amd else ("cuda", int(target.arch[3:]))
    compiled = compile_for(GPUTarget(backend, arch, target.warp_size), operation, setting)
    if target.amd:
        found = _read_code_object(compiled.asm["hsaco"])
        return Resources(found.registers, found.spill_bytes, found.shared_bytes + compiled.metadata.shared)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    spill_bytes = _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage)
    return Resources(_number(r"REG:(\d+)", usage), spill_bytes, compiled.metadata.shared)


def _nvrtc(target: Target, operation: str, setting: Setting) -> Resources:
    nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(source_of(operation), "kernel.cu", (), ())
    try:
        options = (*options_for(setting, target.warp_size), f"-arch={target.arch}", "--ptxas-options=-v")
        nvrtc.compileProgram(program, options)
        log = nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program) or str(error)) from error
    finally:
        nvrtc.destroyProgram(program)
    shared_bytes = _number(r"(\d+) bytes smem", log) if "smem" in log else 0
    return Resources(_number(r"Used (\d+) registers", log), _number(r"(\d+) bytes stack frame", log), shared_bytes)


def _hiprtc_path() -> str | None:
    installed = rocm_root() / "lib" / "libhiprtc.so"
    return str(installed) if installed.exists() else ctypes.util.find_library("hiprtc")


def _hiprtc(target: Target, operation: str, setting: Setting) -> Resources:
    hiprtc = ctypes.CDLL(_hiprtc_path())
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [word.encode() for word in (*options_for(setting, target.warp_size), f"--offload-arch={target.arch}")]
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), source_of(operation).encode(), b"kernel.cu", 0, None, None)
    failed = hiprtc.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    what = "ProgramLog" if failed else "Code"
    getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value + 1)
    getattr(hiprtc, f"hiprtcGet{what}")(program, result)
    hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(result.value.decode(errors="replace") or f"hipRTC failed with status {failed}")
    return _read_code_object(result.raw)


def _read_code_object(code: bytes) -> Resources:
    """From the MessagePack note of an AMD code object that holds one kernel."""

    def unsigned(key: bytes) -> int:
        at = code.index(key) + len(key)
        if code[at] < 0x80:
            return code[at]
        num_bytes = 1 << (code[at] - 0xCC)  # 0xCC is uint8, 0xCD uint16, and so on.
        return int.from_bytes(code[at + 1 : at + 1 + num_bytes], "big")

    return Resources(*map(unsigned, (b".vgpr_count", b".private_segment_fixed_size", b".group_segment_fixed_size")))


def _number(pattern: str, report: str) -> int:
    match = re.search(pattern, report)
    if match is None:
        raise RuntimeError(f"the compiler's report has nothing like {pattern!r}")
    return int(match[1])
