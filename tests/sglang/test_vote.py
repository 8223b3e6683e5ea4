from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from fusedpool.sglang.startup.vote import agree


@pytest.fixture
def stores():
    first = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return [first, *(TCPStore("127.0.0.1", first.port) for _ in range(2))]


@pytest.mark.parametrize(("reason", "verdict"), [(None, None), ("no compiler", "no compiler (rank 1)")])
def test_ranks_serve_only_if_all_are_ready(stores, reason, verdict):
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(agree, stores, range(3), [3] * 3, [None, reason, None])) == [verdict] * 3


def test_a_rank_that_comes_too_late_takes_the_verdict_reached_without_it(stores):
    verdicts = [agree(store, rank, 3, None, timedelta(milliseconds=50)) for rank, store in enumerate(stores)]
    assert verdicts == ["not every rank answered within 0.05 s; is fusedpool on every node?"] * 3
