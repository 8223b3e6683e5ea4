import random

import pytest

from fusedpool import PoolShape
from fusedpool.admission.counts import as_table, column
from fusedpool.admission.forecast import Forecast, Habits
from fusedpool.admission.lengths import OutputLengths
from tests.admission.counts import running

FULL, WINDOW = PoolShape(1, full=1), PoolShape(1, window=1)


def demand(pool, requests, *, page=1, kept=1024, decode=1, slots=0, unlocks=True, ended=()):
    lengths, table = OutputLengths(), as_table(requests)
    for length in ended:
        lengths.note_finish(0, length, stopped=True)
    open_ended = table[column(table, "ignores_eos") == 0]
    survival = lengths.survival(column(open_ended, "started"), column(open_ended, "written"), 0)
    forecast = Forecast(pool, Habits(page, decode, slots, kept, unlocks), survival, 4096)
    return forecast.demand(forecast.sums_of(table))


def peak(*args, **kwargs):
    return max(demand(*args, **kwargs).mean.max(), 0)


@pytest.mark.parametrize(("length", "decode", "pages"), [(16, 1, 1), (17, 1, 0), (16, 6, 2), (19, 2, 1)])
def test_the_first_step_is_the_next_decode_with_its_drafts(length, decode, pages):
    assert demand(FULL, [running(length, 2048)] * 3, page=4, decode=decode).mean[0] == 3 * pages * 4


@pytest.mark.parametrize(
    ("request_", "unlocks", "expected"),
    [
        (running(16, 0, certain=True), True, 0),
        (running(16, 20, certain=True), True, 20),  # it ends first
        (running(16, 500, certain=True), True, 52),  # its window slides
        (running(80, 500, window_start=16, locked=80, certain=True), True, 64),  # once it has left the prompt's
        (running(200, 500, window_start=72, locked=80, certain=True), True, 0),
        (running(200, 500, window_start=72, locked=80, certain=True), False, 4),
    ],
)
def test_in_a_window_pool_a_request_is_followed_until_it_ends_or_slides(request_, unlocks, expected):
    assert expected - 3 <= peak(WINDOW, [request_], page=4, kept=64, unlocks=unlocks) <= expected


def test_requests_that_turn_a_page_together_need_a_spare_one_each_and_others_share_it():
    # With 257 tokens kept, each holds two pages, and a third for the one step at which it turns a page.
    def tokens(lengths):
        requests = [running(length, 900, window_start=256, certain=True) for length in lengths]
        return peak(WINDOW, requests, page=256, kept=257)

    assert tokens([740] * 5) == 5 * 256 and tokens(range(700, 735, 7)) <= 2 * 256


def test_what_ends_first_makes_room_for_the_rest_but_for_a_shared_prefix():
    late = running(10, 100, certain=True)
    earlies = [], [running(200, 2, certain=True)], [running(200, 2, certain=True, shared=150)]
    assert [peak(FULL, [late, *early]) for early in earlies] == [100, 5, 50]


def test_in_unified_memory_a_request_that_ends_gives_back_its_state_slots_too():
    requests = [running(10, 300, certain=True), running(20, 2, certain=True)]
    assert peak(PoolShape(1, full=1, slot=50), requests, slots=2) == 300 - 20 - 2 * 50


def test_growth_is_learnt_from_where_requests_stop_and_not_from_what_they_ask():
    assert 10 * 39 <= peak(FULL, [running(30, 2048)] * 10, ended=[40] * 100) <= 10 * 44
    assert 10 * 9 <= peak(FULL, [running(60, 2048, written=30)] * 10, ended=[40] * 100) <= 10 * 12


def test_the_deviation_is_that_of_independent_requests():
    few, many = (demand(FULL, [running(1, 2048)] * count, ended=(10, 200) * 100) for count in (4, 400))
    assert few.deviation.max() == pytest.approx(200, rel=0.05)
    assert many.deviation.max() == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("pool", [FULL, WINDOW], ids=["full", "window"])
def test_the_forecast_covers_the_true_peak_of_requests_whose_ends_are_certain(pool, seed):
    rng = random.Random(seed)
    page, kept = rng.choice([(1, 32), (4, 32), (16, 128), (64, 128), (64, 129), (256, 257)])
    requests = [
        running(rng.randrange(1, 300), rng.randrange(1, 300), certain=True) for _ in range(rng.randrange(1, 20))
    ]
    requests *= rng.choice([1, 5])

    def pages(request, step):
        evicted = max(request.length + step - kept, 0) // page if pool.window else 0
        return (-(-(request.length + step + 1) // page) - evicted) * (step < request.left)

    held = sum(-(-request.length // page) for request in requests)
    true_peak = max(sum(pages(request, step) for request in requests) for step in range(300))
    assert demand(pool, requests, page=page, kept=kept).mean.max() >= (true_peak - held) * page
