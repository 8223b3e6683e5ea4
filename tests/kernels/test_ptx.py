"""The PTX of every kernel, at each of the tuner's block shapes: equal to the reference, in bounds and free of races."""

import random
from pathlib import Path

import pytest

from fusedpool import kernels
from fusedpool.autotune.space import builds, candidates
from fusedpool.kernels.ops import NEVER_SPREAD, OPERATIONS
from fusedpool.runtime.cupy_compiler import CSRC, source_of
from fusedpool.tuning.settings import Setting
from tests.rig.ptx import compilers
from tests.rig.ptx.costs import VARIANTS
from tests.rig.ptx.machine import KernelError
from tests.rig.ptx.scenarios import SCENARIOS
from tests.rig.targets import Rig, Target

pytestmark = pytest.mark.slow

BUILDS = list(dict.fromkeys(build for variant in VARIANTS for op in OPERATIONS for build in builds(variant, op)))
# Scenarios by the number of blocks, where 0 is as many as the product would take. Each block adds to the cost.
EVERY_SHAPE = {
    1: ["window-16", "long-rows", "lazy", "repeated-rows", "long-frees", "ordered", "bands", "markers"],
    2: ["window-1", "unified-large", "ordered", "bands", "markers"],
}
DEFAULT_SHAPE = {
    1: [scenario for scenario in SCENARIOS if scenario not in EVERY_SHAPE[1]],
    3: ["window-16", "page-3", "lazy", "unified-window", "repeated-rows", "long-frees"],
    0: ["long-rows"],
}


def run(rig, scenario):
    print(f"{scenario} on {rig.target}")
    SCENARIOS[scenario](rig, random.Random(f"{scenario} {rig.target}"), rig.target.build.block)


def launches_of(build, grids):
    """Run the scenarios, and return each operation with whether it was spread."""
    launched = set()
    for blocks, scenarios in grids.items():
        for seed, scenario in enumerate(scenarios):
            run(rig := Rig(Target("ptx", blocks, build=build), seed), scenario)
            launched |= {(launch.operation, launch.blocks > 1) for launch in rig.runner.log}
    return launched


def on(builds):
    """Only the default shape is run again on the oldest Triton, since each other one would have to be compiled."""
    return [
        pytest.param(each, id=str(each), marks=[pytest.mark.triton] * (each == Setting("triton"))) for each in builds
    ]


@pytest.mark.parametrize("build", on(BUILDS))
def test_every_kernel_that_the_tuner_may_choose_matches_the_reference_with_no_race(build):
    # The blocks' counts take more than one tile to sum only where there are more blocks than lanes.
    launched = launches_of(build, EVERY_SHAPE | ({70: ["ordered"]} if build.block == 64 else {}))
    choices = {
        (name, each.spread and op.phases != NEVER_SPREAD)
        for name, op in OPERATIONS.items()
        for each in candidates(build.variant, name)
        if each.build == build
    }
    assert choices and choices - launched == set()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_default_kernels_do_so_on_more_pools_and_grids(variant):
    assert {("step", False), ("acquire", True), ("release", True)} <= launches_of(Setting(variant), DEFAULT_SHAPE)


def without(line, text):
    """`text` with no barrier between the claims and the writes that read them."""
    if text.count(line) != 1:
        pytest.fail("remap has changed: remove its barrier in another way")
    return text.replace(line, "\n")


@pytest.mark.parametrize("build", on(map(Setting, VARIANTS)))
def test_a_removed_barrier_is_caught(build, tmp_path):
    rig = Rig(Target("ptx", 1, build=build))
    if build.variant == "triton":
        sound = (Path(kernels.__file__).parent / "triton" / "remap.py").read_text()
        (path := tmp_path / "remap.py").write_text(without("\n        tl.debug_barrier()\n", sound))
        rig.runner.planted["remap"] = compilers.from_triton("remap", build, path)
    else:
        source, own = source_of("remap"), (CSRC / "remap.h").read_text().partition("namespace fusedpool {")[2]
        broken = source.replace(own, without("\n    barrier();\n", own))
        rig.runner.planted["remap"] = compilers.from_nvrtc("remap", build, broken)
    with pytest.raises((KernelError, AssertionError), match="remap"):
        run(rig, "window-1")
