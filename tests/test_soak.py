import pytest

from tests.soak import COUNTER_STARTS, KINDS, Soak


@pytest.mark.parametrize("start", COUNTER_STARTS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_slice_of_the_soak_reports_every_fault_and_loses_nothing(kind, start):
    soak = Soak(kind, start, seed=len(kind) + start)
    counts = soak.run(4000)
    assert min(counts["double_free"], counts["out_of_range"], counts["exhausted"]) > 0
    assert soak.worlds[0].pages._core.state.control[0] > start + 100


def test_the_soak_notices_a_free_that_is_dropped(monkeypatch):
    monkeypatch.setattr("fusedpool.runtime.launcher.Launcher.free_segments", lambda *args: None)
    with pytest.raises(AssertionError):
        Soak("pages", 0, seed=0).run(4000)
