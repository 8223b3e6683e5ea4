"""Lets SGLang 1.0.1 run on an NVIDIA GPU that has torch, Triton and nvcc, but no `sgl_kernel` or FlashInfer.

Every Python process that has this folder on its path runs this file as it starts. Those two then import as empty
packages: a few model kernels have stand-ins, and any other raises when it is called. The scheduler, allocators, Triton
attention, JIT kernels, streams and CUDA graphs are SGLang's own.
"""

import importlib.abc
import importlib.machinery
import os
import runpy
import sys
from pathlib import Path

ABSENT = {"sgl_kernel", "flashinfer"}
# Loaded by its path, since importing fusedpool would import torch into every process.
EmptyPackages = runpy.run_path(str(Path(__file__).parents[3] / "fusedpool/bench/empty_packages.py"))["EmptyPackages"]

os.environ.setdefault("SGLANG_IS_FLASHINFER_AVAILABLE", "false")
os.environ.setdefault("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1")
os.environ.setdefault("SGLANG_ENABLE_JIT_DEEPGEMM", "0")
os.environ.setdefault("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python")  # The Rust one fails on torch 2.11.


def stand_in(name):
    from stand_in_kernels import STAND_INS

    return STAND_INS.get(name)


class NoDualGemm(importlib.abc.MetaPathFinder):
    """Turns off a fused matrix product that needs CUTLASS's Python package."""

    def find_spec(self, name, path, target=None):
        if name != "sglang.srt.layers.dual_gemm" or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            module.DualGemm._select_mode = lambda *_: None

        spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.append(EmptyPackages(ABSENT, stand_in))  # last, so that a package that is installed comes first
sys.meta_path.insert(0, NoDualGemm())
