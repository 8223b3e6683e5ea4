import pytest

from fusedpool.kernels import ops
from fusedpool.runtime.launcher import Launcher
from tests.rig.targets import CPU, FIBERS
from tests.soak import COUNTER_STARTS, KINDS, Soak

SERIAL = [(CPU, 1, 4000, kind, start) for kind in KINDS for start in COUNTER_STARTS]
PARALLEL = [
    (FIBERS, scale, 1500, kind, start)
    for kind in KINDS
    for scale, start in zip((2, 20), COUNTER_STARTS[1:], strict=True)
]


@pytest.mark.parametrize(("target", "scale", "num_operations", "kind", "start"), SERIAL + PARALLEL, ids=str)
def test_a_slice_of_the_soak_reports_every_fault_and_loses_nothing(target, scale, num_operations, kind, start):
    soak = Soak(kind, start, len(kind) + start, target, scale)
    counts = soak.run(num_operations)
    assert min(counts["double_free"], counts["out_of_range"], counts["exhausted"]) > 0
    assert soak.worlds[0].pages._core.state.control[0] > start + 100


def test_the_soak_notices_a_free_that_is_dropped(monkeypatch):
    launch = Launcher.launch
    monkeypatch.setattr(Launcher, "launch", lambda self, op, *args: op is ops.free_segments or launch(self, op, *args))
    with pytest.raises(AssertionError):
        Soak("pages", 0, seed=0).run(4000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "sound", "broken"),
    [
        pytest.param(
            "reclaim.h",
            "block < num_blocks(); block +=",
            "block < lesser(num_blocks(), 64); block +=",
            id="past 64 blocks",
        ),
        pytest.param("reclaim.h", "tail = control.start;", "tail = pool.pages.counters->tail;", id="between blocks"),
        pytest.param("reclaim.h", "claim(tile, items);\n      barrier();", "claim(tile, items);", id="between lanes"),
    ],
)
def test_the_soak_notices_a_bug_in_the_parallel_path(header, sound, broken, plant_in_kernels):
    plant_in_kernels(header, sound, broken)
    with pytest.raises(AssertionError):
        Soak("window", 0, 1, FIBERS, scale=20).run(2000)
