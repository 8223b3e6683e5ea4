"""Builds the host extension. It needs a C++17 compiler and Python's headers, and does not link against torch."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "fusedpool.kernels._host",
            sources=["fusedpool/kernels/host/module.cpp"],
            depends=sorted(glob("fusedpool/kernels/*/*.h")),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"],
            language="c++",
        )
    ]
)
