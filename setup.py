"""Builds the extensions. They need a C++17 compiler and Python's headers, and do not link against torch."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            f"fusedpool.kernels.{name}",
            sources=[f"fusedpool/kernels/host/{source}"],
            depends=sorted(glob("fusedpool/kernels/*/*.h")),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"],
            language="c++",
        )
        for name, source in {"_host": "module.cpp", "_planner": "planner.cpp", "_guard": "guard.cpp"}.items()
    ]
)
