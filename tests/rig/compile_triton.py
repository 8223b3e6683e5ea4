"""`python -m tests.rig.compile_triton ARCH`: compile every Triton kernel with no GPU, and print its spills as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget

from fusedpool.kernels.layout import OPERATIONS
from fusedpool.kernels.settings import Setting
from fusedpool.kernels.triton.build import compile_for


def spills(compiled):
    """Vector registers spilled and bytes of per-thread memory."""
    if "amdgcn" in compiled.asm:
        found = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s+(\d+)", compiled.asm["amdgcn"])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        found = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
    return [int(number) for number in found]


if __name__ == "__main__":
    arch = sys.argv[1]
    target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)
    kernels = {operation: compile_for(target, operation, Setting("triton")) for operation in OPERATIONS}
    print(json.dumps({compiled.name: spills(compiled) for compiled in kernels.values()}))
