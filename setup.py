"""Builds the native module. It needs a C++17 compiler and Python's headers, and does not link against torch."""

import runpy
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OPS = "fusedpool/kernels/ops.py"


class BuildWithEntries(build_ext):
    def build_extension(self, extension: Extension) -> None:
        ops, entries = runpy.run_path(OPS), Path(self.build_temp, "entries.h")
        entries.parent.mkdir(parents=True, exist_ok=True)
        entries.write_text(ops["cpp_entries"](ops["OPERATIONS"].values()))
        extension.include_dirs.append(self.build_temp)
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildWithEntries},
    ext_modules=[
        Extension(
            "fusedpool.runtime._native",
            sources=["fusedpool/runtime/native/module.cpp"],
            depends=[OPS, *glob("fusedpool/**/*.h", recursive=True), "third_party/dlpack/dlpack.h"],
            include_dirs=["fusedpool/kernels/csrc", "third_party"],
            define_macros=[("FP_BLOCK_HEADER", '"cpu/block.h"')],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"],
            language="c++",
        )
    ],
)
