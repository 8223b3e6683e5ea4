import pytest

from fusedpool.admission.gathering import Gathering
from tests.admission.counts import HUGE, Numbers, budget_for, taught


def gathering(output, prompt=100, most_tokens=8192, page_size=1):
    forecaster = taught(*[output] * 10)
    budget = budget_for(forecaster, Numbers({"full": HUGE}, page_size), [])
    budget.debit(budget.quote(prompt_tokens=5000 + prompt, held_tokens=5000, max_new_tokens=output))
    return Gathering(forecaster, most_tokens)


def steps_held(rule, places_by_step, num_running, num_waiting=1000):
    num_steps = next(step for step, num in enumerate(places_by_step) if not rule.waits(num, num_running, num_waiting))
    rule.end()
    return num_steps


@pytest.mark.parametrize(
    ("num_running", "output", "places"), [(256, 400, 13), (256, 4000, 4), (48, 400, 2), (16, 400, 1), (256, 0, 1)]
)
def test_more_places_are_gathered_in_a_larger_batch_of_shorter_answers(num_running, output, places):
    assert 1 + steps_held(gathering(output), range(1, 100), num_running) == places


def test_no_more_places_are_gathered_than_requests_wait_or_one_pass_can_prefill():
    assert 1 + steps_held(gathering(400), range(1, 100), 256, num_waiting=3) == 3
    assert 1 + steps_held(gathering(400, prompt=2000), range(1, 100), 256) == 4
    assert 1 + steps_held(gathering(400, most_tokens=512, page_size=256), range(1, 100), 256) == 2
    assert steps_held(gathering(400, most_tokens=0), range(1, 100), 256) == 0


def test_no_place_stays_empty_for_more_than_16_steps():
    assert steps_held(gathering(4000), [1] * 100, 256) == 16


def test_gatherings_that_gain_nothing_end_early_and_grow_rare_until_one_gains():
    rule = gathering(4)
    fruitless = [steps_held(rule, [5] * 100, 100) for _ in range(10)]
    assert fruitless == [2, 0, 2, 0, 0, 2, 0, 0, 0, 0]
    assert steps_held(rule, [5, 6, 6, 6], 100) == 3
    assert [steps_held(rule, [5] * 100, 100) for _ in range(3)] == [2, 0, 2]
