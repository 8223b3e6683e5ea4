import random
from functools import partial

import pytest

from fusedpool import AdmissionBudget, Forecaster, PagePool, Request
from tests.admission.counts import HUGE, Numbers, budget_for, num_admitted, running, taught

CHAT = [max(int(random.Random(seed).expovariate(1 / 200)), 2) for seed in range(300)]


def admitted(forecaster, spare=60_000, prompt=600, asked=4096, requests=(), **options):
    return num_admitted(budget_for(forecaster, Numbers({"full": spare}), requests, **options), prompt, asked)


def test_a_cold_server_leaves_room_for_a_long_answer_and_a_taught_one_for_the_answers_that_it_has_seen():
    assert admitted(Forecaster()) in range(60_000 // 1300, 60_000 // 1200)
    assert admitted(taught(*CHAT)) in range(93, 100)
    assert admitted(taught(*[1000] * 300)) in range(35, 38)


def test_the_same_rule_serves_a_pool_of_ours():
    pool, forecaster = PagePool(60_000, page_size=1), taught(*CHAT)
    budget = AdmissionBudget(pool, forecaster=forecaster, list_running=list, num_waiting=1000)
    assert num_admitted(budget, 600, 4096) == admitted(taught(*CHAT))


def test_conservativeness_and_retractions_widen_the_margin_and_finishes_narrow_it_again():
    plain = admitted(taught(*CHAT), prompt=20)
    bold, cautious = (admitted(taught(*CHAT, conservativeness=scale), prompt=20) for scale in (0.3, 2))
    assert bold > plain > cautious
    for num_finishes, expected in (0, cautious), (400, plain):
        forecaster = taught(*CHAT)
        for _ in range(20):
            forecaster.note_retraction()
        for _ in range(num_finishes):
            forecaster.note_finish(started=0, written=1, stopped=False, ignores_eos=True)
        assert admitted(forecaster, prompt=20) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("conservativeness", [-1, float("nan"), float("inf")])
def test_a_conservativeness_that_means_nothing_is_refused(conservativeness):
    with pytest.raises(ValueError, match="conservativeness must be 0 or more"):
        Forecaster(conservativeness=conservativeness)


def test_a_forecaster_with_no_way_to_list_the_running_requests_is_refused():
    with pytest.raises(TypeError, match="needs list_running"):
        AdmissionBudget(Numbers({"full": 10}), forecaster=Forecaster())


def test_the_next_decode_is_reserved_whatever_the_forecast_says():
    requests = [running(64, 4096, written=1)] * 10
    for spare, expected in (16 * 10 + 16 + 15, 0), (16 * 10 + 16 + 16, 1):
        budget = budget_for(taught(*[2] * 300), Numbers({"full": spare}, page_size=16), requests)
        assert num_admitted(budget, 16, 4096) == expected
        assert not budget.refusal(budget.quote(prompt_tokens=16, max_new_tokens=4096)).for_growth


def test_what_a_flat_share_of_the_asks_covers_starts_unless_the_traffic_has_shown_that_it_overflows():
    assert admitted(Forecaster(), 600_000, output_ratio=0.1) == 1 + (600_000 - 600 - 4096) // (600 + 409 + 1)
    assert admitted(taught(*[1000] * 300), 600_000, output_ratio=0.1) == pytest.approx(600_000 / 1600, rel=0.02)


def test_the_flat_share_counts_the_next_decode_once():
    requests, quote = [running(64, 200, written=1)] * 10, {"prompt_tokens": 15, "max_new_tokens": 201}
    for spare, starts in (10 * 100 + 16 + 200, True), (10 * 100 + 16 + 199, False):
        budget = budget_for(Forecaster(), Numbers({"full": spare}, page_size=16), requests, output_ratio=0.5)
        assert budget.admit(budget.quote(**quote)) == starts


def test_after_an_idle_spell_nobody_is_held_back_for_the_lengths_of_earlier_traffic():
    def started(forecaster):
        counts = Numbers({"full": HUGE, "window": 16_000})
        return num_admitted(budget_for(forecaster, counts, [], sliding_window=1024), 20, 1024)

    busy, idle = taught(*[300] * 40), taught(*[300] * 40)
    idle.note_idle()
    assert started(busy) < 128 < started(idle)


def test_the_flat_share_must_fit_every_pool_to_overrule_the_forecast_for_one():
    def started(full):
        budget = budget_for(Forecaster(), Numbers({"full": full, "window": 10_000}), [], sliding_window=1024)
        return num_admitted(budget, 20, 4096)

    assert started(HUGE) > 400 and started(100_000) in range(20, 30)


@pytest.mark.parametrize(("prompt", "starts"), [(60, True), (20_000, False)])
def test_a_retraction_is_risked_only_if_the_passes_that_it_saves_pay_for_the_second_prefill(prompt, starts):
    counts = Numbers({"full": HUGE, "window": prompt + 6500})
    budget = budget_for(Forecaster(), counts, [running(60, 700, certain=True)] * 12, sliding_window=1 << 15)
    assert budget.admit(budget.quote(prompt_tokens=prompt, max_new_tokens=700, ignore_eos=True)) == starts


def test_a_chunk_and_a_cached_prefix_are_charged_what_they_take_of_the_window_pool():
    counts = Numbers({"full": HUGE, "window": 3000})
    budget = budget_for(Forecaster(), counts, [running(100, 800)], sliding_window=128)
    long = {"prompt_tokens": 12_000, "max_new_tokens": 800}
    shapes = {"chunk_tokens": 8192}, {"chunk_tokens": 2992}, {"held_tokens": 11_000}
    assert [budget.short_of(budget.quote(**long, **shape)) for shape in shapes] == ["window", None, None]


def test_in_unified_memory_each_request_also_pays_for_its_state_slots():
    budget = budget_for(taught(*CHAT), Numbers({"unified": 60_000}, slots_per_request=2), [])
    assert num_admitted(budget, 600, 4096) in (36, 37)


def test_with_memory_to_spare_the_running_requests_are_listed_only_now_and_then():
    forecaster, steps = Forecaster(), []
    for step in range(0, 200, 2):
        listing = partial(lambda now: steps.append(now) or [running(100, 100)], step)
        budget = AdmissionBudget(
            Numbers({"full": HUGE}, capacity=HUGE), forecaster=forecaster, list_running=listing, step=step
        )
        assert budget.admit(budget.quote(prompt_tokens=100, max_new_tokens=100))
    assert steps == [0, 64, 128, 192]


def test_requests_that_would_turn_their_pages_together_start_a_step_apart_where_memory_is_short():
    def refusal(num_waiting):
        counts = Numbers({"full": HUGE, "window": 600 * 256}, page_size=256, capacity=600 * 256)
        budget = budget_for(Forecaster(kept_tokens=257), counts, [], num_waiting=num_waiting, sliding_window=128)
        quote = budget.quote(prompt_tokens=256, max_new_tokens=3072, ignore_eos=True)
        return sum(budget.admit(quote) for _ in range(num_waiting)), budget.refusal(quote)

    assert refusal(100)[0] == 100
    count, reason = refusal(256)
    assert count <= 600 - 2 * 256 and reason == ("window", 0, True)


@pytest.mark.parametrize(("spare", "starts"), [(20_000, False), (HUGE, True)])
def test_where_memory_is_short_a_decode_runs_between_the_prefills_of_a_trickle(spare, starts):
    forecaster, counts, requests = taught(*CHAT), Numbers({"full": spare}), [running(100, 4000)] * 10

    def starts_at(step):
        budget = budget_for(forecaster, counts, requests, step=step, num_waiting=1)
        return budget.admit(budget.quote(prompt_tokens=100, max_new_tokens=4096))

    assert [starts_at(step) for step in range(3)] == [True, starts, True]


@pytest.mark.parametrize(("chunk", "headroom"), [(997, 0), (998, 3 * 99)])
def test_a_chunk_that_does_not_fit_leaves_the_growth_of_the_prefilled_requests(chunk, headroom):
    requests = [running(500, 99, certain=True)] * 3
    half_prefilled = Request(9000, 500, 2000, ignores_eos=True)
    budget = AdmissionBudget(
        Numbers({"full": HUGE, "window": 1000}),
        forecaster=Forecaster(),
        list_running=lambda: [*requests, half_prefilled],
        running_lens=[500] * 3,
        sliding_window=4096,
    )
    assert budget.chunk_headroom(chunk) == headroom


def test_a_request_that_holds_its_whole_window_is_left_no_more_than_a_page_however_unsure_its_end():
    requests = [running(9000, 20_000, written=100, window_start=9000 - 4096)]
    counts = Numbers({"full": HUGE, "window": 1000}, page_size=16)
    assert budget_for(taught(*CHAT), counts, requests, sliding_window=4096).chunk_headroom(2048) in (0, 16)
