from dataclasses import replace

import pytest

from fusedpool import Forecaster
from fusedpool.admission.counts import Refusal
from fusedpool.admission.line import Line, Waiter
from tests.admission.counts import Numbers, budget_for, running, taught

HEAD = Waiter(written=0, left=800, ignores_eos=True)  # Here a request is its own description.


def line_of(forecaster, counts):
    return Line(forecaster, counts, Waiter._make, gathered_tokens=8192)


def held(refusal):
    forecaster, counts = Forecaster(), Numbers({"full": 100, "window": 100})
    line = line_of(forecaster, counts)
    line.refuse(HEAD, refusal)
    line.hold(0)
    return line, forecaster, counts


@pytest.mark.parametrize(("num_running", "num_waiting", "finishes"), [(20, 500, 1), (256, 500, 13), (256, 3, 3)])
def test_the_queue_is_looked_at_again_once_enough_requests_have_ended(num_running, num_waiting, finishes):
    line, forecaster, _ = held(Refusal("full", 500, for_growth=True))
    for _ in range(finishes):
        assert line.is_held(1, num_running, [HEAD] * num_waiting)
        forecaster.note_finish(started=0, written=400, stopped=True)
    assert not line.is_held(1, num_running, [HEAD] * num_waiting)


def test_no_finishes_are_gathered_for_a_prompt_that_lacks_window_pages():
    line, forecaster, _ = held(Refusal("window", 500, for_growth=False))
    forecaster.note_finish(started=0, written=400, stopped=True)
    assert not line.is_held(1, 256, [HEAD] * 500)


@pytest.mark.parametrize(
    ("refusal", "steps"), [(("full", 500, True), 64), (("window", 500, True), 8), (("window", 0, True), 1)]
)
def test_a_hold_runs_out_although_nobody_ends(refusal, steps):
    line, *_ = held(Refusal(*refusal))
    assert line.is_held(steps - 1, 20, [HEAD] * 5) and not line.is_held(steps, 20, [HEAD] * 5)
    assert not line.is_held(0, 0, [HEAD] * 5)  # Nothing runs.


@pytest.mark.parametrize(("for_growth", "enough"), [(True, 500), (False, 1)])
def test_room_that_comes_back_ends_a_hold_and_for_a_prompt_any_is_worth_a_look(for_growth, enough):
    line, _, counts = held(Refusal("window", 500, for_growth))
    counts.free["window"] += enough - 1
    assert line.is_held(1, 20, [HEAD] * 5)
    counts.free["window"] += 1
    assert not line.is_held(1, 20, [HEAD] * 5)


def test_a_refusal_by_the_servers_own_check_waits_for_the_pool_that_the_pass_has_drained():
    forecaster, counts = Forecaster(), Numbers({"full": 5000, "window": 6000})
    line, budget = line_of(forecaster, counts), budget_for(forecaster, counts, [], sliding_window=128)
    quote = replace(budget.quote(prompt_tokens=10, max_new_tokens=10), window_tokens=2900)
    budget.debit(quote)
    line.refuse_quote(HEAD, None, budget, quote)
    line.hold(0)
    assert line.is_held(1, 20, [HEAD]) and not line.is_held(1, 20, [HEAD._replace(left=1)])
    counts.free["window"] += 1
    assert not line.is_held(1, 20, [HEAD])


def test_only_requests_that_will_be_gone_in_time_may_pass_and_that_time_is_never_put_off():
    forecaster, counts = taught(*[20] * 300), Numbers({"full": 3000})
    line, passes = line_of(forecaster, counts), []
    others = [Waiter(0, 2, True), Waiter(0, 4096, False), Waiter(0, 150, True), Waiter(0, 2, True, priority=1)]
    for step in (0, 100, 190, 300):
        budget = budget_for(forecaster, counts, [running(5000, 400, certain=True)], step=step)
        quote = budget.quote(prompt_tokens=4000, max_new_tokens=800, ignore_eos=True)
        line.release()
        line.refuse_quote(HEAD, budget.refusal(quote), budget, quote)
        passes.append(line.let_pass(step, [HEAD, *others]))
        line.hold(step)
    assert passes == [others[:3], others[:2], others[:1], []]


def test_an_arrival_that_might_pass_the_head_ends_a_hold_but_not_a_gathering():
    line, forecaster, _ = held(Refusal("full", 500, for_growth=True))
    line.note_queued(HEAD)
    assert not line.is_held(1, 256, [HEAD] * 20)
    forecaster.note_finish(started=0, written=400, stopped=True)
    line.note_queued(HEAD)
    assert line.is_held(2, 256, [HEAD] * 20)
