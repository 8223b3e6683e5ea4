"""What lets one lane read another's write survives Triton's compiler: volatile loads, and barriers that fence."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from fusedpool.autotune import resources
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.tuning.settings import Setting
from tests.rig import tools

pytestmark = [pytest.mark.slow, pytest.mark.triton]

TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@pytest.fixture(scope="module")
def compiler():
    """Triton cannot compile in this process, which uses its interpreter."""
    tools.package("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), resources._start_worker) as process:
        yield process


def listings(arch, operation):
    from triton.backends.compiler import GPUTarget

    from fusedpool.runtime.triton_compiler import compile_for

    stages = compile_for(GPUTarget(*TARGETS[arch]), operation, Setting("triton")).asm
    return {stage: text for stage, text in stages.items() if isinstance(text, str)}


def count(pattern, text):
    return len(re.findall(pattern, text, re.MULTILINE))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("arch", TARGETS)
def test_every_volatile_load_goes_past_the_caches_and_every_barrier_fences(compiler, arch, operation):
    code = compiler.submit(listings, arch, operation).result()
    loads, barriers = count("isVolatile = true", code["ttir"]), count(r"\b(gpu|ttg)\.barrier\b", code["ttir"])
    assert operation != "free" or (loads and barriers), "Triton's IR has other names for these now"
    if arch == "sm_90":
        assert count(r"\bld\.volatile\.global", code["ptx"]) >= loads
        assert not count(r"\bld\.global\.nc", code["ptx"])  # the read-only cache
    else:
        assert count(r"^\s*(global|buffer|flat)_load\w* .* sc0 sc1\b", code["amdgcn"]) >= loads
        # A fence with an `mmra` note orders only shared memory.
        assert count(r'fence syncscope\("workgroup"\) release(?!.*!mmra)', code["llir"]) >= barriers
