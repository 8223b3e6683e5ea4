import pytest

from fusedpool.bench.harness import Harness, Spread


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [((4, 2), "met"), ((4, 4, 1.9), "unclear"), ((2, 1, 1), "unclear"), ((1.9, 1), "MISSED"), ((40,), "unclear")],
)
def test_a_target_is_met_only_if_several_runs_all_meet_it(gains, verdict):
    assert Harness(repeats=len(gains)).judge(Spread.of(gains), 2) == verdict


def test_the_sides_take_turns_at_going_first():
    assert Harness(repeats=3).repeat(lambda first: first) == ["stock", "ours", "stock"]
