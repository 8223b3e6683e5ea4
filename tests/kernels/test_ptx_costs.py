"""A small kernel's time is mostly its barriers and its dependent global loads. These are counts, not timings."""

import pytest

from tests.rig.ptx import costs

pytestmark = pytest.mark.slow

MOST = {  # barriers and round trips
    "alloc 4,096 tokens": (20, 10),
    "evict 256 rows": (30, 12),
    "free 2,048 slots": (40, 25),
    "step with that release, evict and decode": (120, 45),
}


@pytest.mark.parametrize("variant", costs.VARIANTS)
def test_the_longest_calls_stay_within_their_barriers_and_round_trips(variant, capsys):
    costs.main(["--backend", variant])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    counts = {row[0]: tuple(map(int, row[2].split(" / ")[:2])) for row in rows if row[0] in MOST}
    over = {call: counts[call] for call, most in MOST.items() if counts[call][0] > most[0] or counts[call][1] > most[1]}
    assert over == {}
