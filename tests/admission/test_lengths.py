import numpy as np
import pytest

from fusedpool.admission.lengths import OutputLengths


def survival(*lengths, stopped=True, ages=(), unseen=0):
    learnt = OutputLengths()
    for step, length in enumerate(lengths):
        learnt.note_finish(step, length, stopped=stopped)
    return learnt.survival(np.full(len(ages), len(lengths)), np.array(ages, np.int64), unseen)


def test_the_chance_of_going_on_is_the_share_that_did():
    chances, shown = survival(*(10, 20, 30, 40) * 50)
    assert chances[[9, 10, 20, 30, 40]] == pytest.approx([1, 0.75, 0.5, 0.25, 0], abs=0.01) and shown == 40


def test_a_request_that_was_cut_short_or_still_runs_shows_growth_but_no_end():
    assert survival(10, 200, stopped=False).chances[200] == 1
    assert survival(*[10] * 50, ages=[30] * 50).chances[30] == pytest.approx(0.5, abs=0.01)


def test_with_nothing_seen_outputs_are_followed_only_as_far_as_the_unseen_tokens():
    assert survival(unseen=5).chances.tolist() == [1] * 6 + [0]


def test_past_the_longest_output_requests_stop_only_if_the_last_ones_did():
    steady = survival(*range(50, 100), ages=[100] * 50, unseen=400).chances
    early = survival(*[5] * 50, ages=[100] * 50, unseen=400).chances
    assert steady[500] < 0.6 * steady[100] and early[500] == early[100]


@pytest.mark.parametrize(("old", "new"), [(400, 20), (20, 400)])
def test_the_newest_requests_take_the_place_of_older_ones(old, new):
    assert survival(*[old] * 700, *[new] * 256).chances[100] == pytest.approx(float(new > 100), abs=0.01)


def test_old_requests_still_speak_for_lengths_that_no_new_one_has_reached():
    chances = survival(*(200, 400) * 100, ages=[50] * 600).chances
    assert chances[[199, 200]] == pytest.approx([1, 0.5], abs=0.01)
