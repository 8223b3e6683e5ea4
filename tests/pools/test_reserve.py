import random

import pytest

from fusedpool.pools.reserve import DecodeReserve, Growing


def running(length, left, *, written=0, start=0, locked=0, certain=False):
    return Growing(start, length, length, locked, written, left, certain)


def tokens(reserve, requests, *joining):
    return reserve.forecast(requests).tokens_with(*joining)


@pytest.mark.parametrize(("length", "decode_tokens", "pages"), [(16, 1, 1), (17, 1, 0), (16, 6, 2), (19, 2, 1)])
def test_with_nothing_learnt_only_the_next_decode_is_reserved(length, decode_tokens, pages):
    assert tokens(DecodeReserve(4, 1024, decode_tokens), [running(length, 2048)] * 3) == 3 * pages * 4


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (running(16, 0, certain=True), 0),
        (running(16, 20, certain=True), 20),  # it ends first
        (running(16, 500, certain=True), 52),  # its window slides
        (running(80, 500, certain=True), 4),  # at once, but only after its next decode
        (running(80, 500, start=16, locked=80, certain=True), 64),  # once it has left the prompt's
    ],
)
def test_an_ignore_eos_request_is_followed_until_it_ends_or_slides(request_, expected):
    assert expected - 8 <= tokens(DecodeReserve(4, 64), [request_]) <= expected


def test_requests_that_turn_a_page_together_need_a_spare_one_each_and_others_share_it():
    # With 257 tokens kept, each holds two pages, and a third for the one step at which it turns a page.
    reserve = DecodeReserve(256, 257)
    assert tokens(reserve, [running(740, 900, start=256, certain=True)] * 5) == 5 * 256
    assert tokens(reserve, [running(700 + 7 * i, 900, start=256, certain=True) for i in range(5)]) <= 2 * 256


def test_what_ends_first_makes_room_for_the_rest():
    reserve = DecodeReserve(1, 1024)
    late, early = running(10, 100, certain=True), running(200, 2, certain=True)
    assert (tokens(reserve, [late]), tokens(reserve, [late, early])) == (100, 5)


def test_growth_is_learnt_from_where_requests_stop_and_not_from_what_they_ask():
    reserve = DecodeReserve(1, 1024)
    for _ in range(100):
        reserve.note_finish(40, stopped=True)
    assert 10 * 39 <= tokens(reserve, [running(30, 2048)] * 10) <= 10 * 44
    assert 10 * 9 <= tokens(reserve, [running(60, 2048, written=30)] * 10) <= 10 * 12
    for _ in range(512):
        reserve.note_finish(5, stopped=True)
    assert tokens(reserve, [running(30, 2048)] * 10) == 10 * 5


def test_a_few_requests_of_uncertain_length_get_more_each_than_many():
    reserve = DecodeReserve(1, 1024)
    for length in (10, 200) * 100:
        reserve.note_finish(length, stopped=True)
    few, many = (tokens(reserve, [running(1, 2048)] * count) / count for count in (4, 400))
    assert 95 < many < 110 < 140 < few


def test_requests_that_were_cut_short_show_growth_but_no_end():
    reserve = DecodeReserve(1, 1024)
    for length in (10, 200) * 50:
        reserve.note_finish(length, stopped=False)
    assert tokens(reserve, [running(30, 150)] * 10) == 10 * 150


def test_a_request_that_is_still_running_shows_how_far_others_may_go():
    assert tokens(DecodeReserve(1, 1024), [running(130, 2048, written=100), running(30, 2048)]) == 101


def test_a_joining_request_needs_its_prompt_and_one_that_was_added_only_its_growth():
    forecast, request = DecodeReserve(4, 1024).forecast([]), Growing(0, 0, 30, 0, 0, 6, True)
    assert forecast.tokens_with(request) == 36
    forecast.add(request)
    assert (forecast.tokens_with(), forecast.tokens_with(request)) == (4, 40)


@pytest.mark.parametrize("seed", range(40))
def test_the_reserve_covers_the_true_peak_of_requests_whose_ends_are_certain(seed):
    rng = random.Random(seed)
    page, kept = rng.choice([(1, 32), (4, 32), (16, 128), (64, 128), (64, 129), (256, 257)])
    requests = [
        running(rng.randrange(1, 300), rng.randrange(1, 300), certain=True) for _ in range(rng.randrange(1, 20))
    ] * rng.choice([1, 5])

    def pages(request, step):
        evicted = max(request.length + step - kept, 0) // page if step else 0
        return (-(-(request.length + step + 1) // page) - evicted) * (step < request.left)

    held = sum(-(-request.length // page) for request in requests)
    peak = max(sum(pages(request, step) for request in requests) for step in range(300))
    assert tokens(DecodeReserve(page, kept), requests) >= (peak - held) * page
