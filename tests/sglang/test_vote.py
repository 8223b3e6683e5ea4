from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from fusedpool.sglang.startup.catalog import FEATURES
from fusedpool.sglang.startup.vote import agree


@pytest.fixture
def stores():
    first = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return [first, *(TCPStore("127.0.0.1", first.port) for _ in range(2))]


@pytest.mark.parametrize(
    ("ballots", "verdict"),
    [
        ([{}, {}, {}], {}),
        (
            [{}, {"pools": "no compiler"}, {"pools": "no memory", "admission": "asked"}],
            {"pools": "no compiler (rank 1)", "admission": "asked (rank 2)"},
        ),
        ([{}, dict.fromkeys(FEATURES, "asked"), {}], dict.fromkeys(FEATURES, "asked (rank 1)")),
    ],
)
def test_a_feature_that_is_off_on_any_rank_is_off_on_all(stores, ballots, verdict):
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(agree, stores, range(3), [3] * 3, ballots)) == [verdict] * 3


def test_a_rank_that_comes_too_late_takes_the_verdict_reached_without_it(stores):
    verdicts = [agree(store, rank, 3, {}, timedelta(milliseconds=50)) for rank, store in enumerate(stores)]
    silence = "not every rank answered within 0.05 s; is fusedpool on every node?"
    assert verdicts == [dict.fromkeys(FEATURES, silence)] * 3
