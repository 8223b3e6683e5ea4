import random

import numpy as np
import pytest

from fusedpool import AdmissionBudget, Forecaster, PagePool
from fusedpool.admission.counts import Request, as_table, column
from fusedpool.admission.sharing import mark_shared
from fusedpool.admission.twins import Twins

BLOCK = 100


def keys_of(text):
    """Each letter is a block, and what follows a space names the request."""
    blocks = text.partition(" ")[0]
    return [blocks[: end + 1] for end in range(len(blocks))]


def group(text, count):
    return [f"{text} {number}" for number in range(count)]


def run_pass(twins, queue, cached=0, in_flight=False, marks=False, rows=100, blocks=1000):
    """Takes those that start out of the queue, and returns how many. Each needs a block for its output."""
    twins.open_pass(lambda request, length: in_flight, rows)
    budget, started = AdmissionBudget(PagePool(blocks, page_size=BLOCK)), []
    for request in queue:

        def quote_from(held, request=request):
            return budget.quote(prompt_tokens=len(keys_of(request)) * BLOCK, max_new_tokens=BLOCK, held_tokens=held)

        if twins.defers(request, cached, queue):
            if not twins.keeps_place(request, budget, quote_from):
                break
        elif twins.lets_pass(len(keys_of(request)) * BLOCK - cached, 2000) and budget.admit(quote_from(cached)):
            twins.note_start(request, cached, twins.branch_point(request, cached, queue) if marks else None)
            started.append(request)
        else:
            break
    queue[:] = [request for request in queue if request not in started]
    return len(started)


@pytest.mark.parametrize(
    ("queue", "cached", "started"),
    [
        (group("abcde", 3), 0, 1),
        (group("abcde", 2), 0, 2),
        (group("a", 11), 0, 1),
        (group("a", 10), 0, 10),
        (group("abcde", 3), 100, 3),
        (group("abcde", 9), 500, 9),
        (["abcdefghij", "xbcdefghij", "abcdefghijk", "y"], 0, 3),
        (["abcdefghij", "abcdxxxxxx", "abcdyyyyyy"], 0, 3),
        (group("", 40), 0, 40),
    ],
)
def test_a_twin_waits_if_its_group_would_repeat_four_passes_worth(queue, cached, started):
    assert run_pass(Twins(keys_of, BLOCK, needs_branch=False), list(queue), cached) == started


@pytest.mark.parametrize(("rows", "started"), [(10, 10), (11, 1)])
def test_only_twins_that_have_a_row_count(rows, started):
    assert min(run_pass(Twins(keys_of, BLOCK, needs_branch=False), group("a", 30), rows=rows), rows) == started


@pytest.mark.parametrize(
    ("limits", "leaders"),
    [({}, "axy"), ({"rows": 9}, "axy"), ({"rows": 8}, "ax"), ({"blocks": 24}, "axy"), ({"blocks": 23}, "ax")],
)
def test_other_leaders_start_beside_the_rows_and_the_memory_that_are_kept_for_twins(limits, leaders):
    queue = group("aaaaa", 4) + group("xxxxx", 4) + group("yyyyy", 4)
    left = [request for request in queue if not (request[0] in leaders and request.endswith("0"))]
    run_pass(Twins(keys_of, BLOCK, needs_branch=False), queue, **limits)
    assert queue == left


def test_nobody_takes_the_last_row_from_a_twin():
    assert run_pass(Twins(keys_of, BLOCK, needs_branch=False), [*group("aaaaa", 4), "x", "y"], rows=5) == 2


@pytest.mark.parametrize(("blocks", "started"), [(20, 2), (21, 1)])
def test_a_prefill_passes_twins_only_if_it_ends_in_that_pass(blocks, started):
    assert run_pass(Twins(keys_of, BLOCK, needs_branch=False), [*group("aaaaa", 4), "x" * blocks]) == started


def test_the_forecaster_learns_nothing_from_memory_that_is_only_reserved():
    forecaster = Forecaster()
    budget = AdmissionBudget(
        PagePool(64, page_size=BLOCK), forecaster=forecaster, list_running=list, num_waiting=2, step=5
    )
    assert budget.admit(budget.quote(prompt_tokens=900, max_new_tokens=1))
    assert budget.reserve(budget.quote(prompt_tokens=900, max_new_tokens=1, held_tokens=800))
    assert forecaster.prefill_tokens.value == 900 and forecaster.emptied_queue < 0


def test_pairs_that_each_repeat_little_wait_once_they_have_repeated_much_together():
    queue = [request for letter in "abcdefgh" for request in group(letter * 3, 2)]
    run_pass(Twins(keys_of, BLOCK, needs_branch=False), queue)
    assert queue == [f"{letter * 3} 1" for letter in "defgh"]


def test_a_small_group_gets_a_branch_only_in_a_pass_where_twins_wait_anyway():
    def num_left(queue):
        run_pass(Twins(keys_of, BLOCK, needs_branch=True), queue, marks=True)
        return len(queue)

    assert (num_left(group("xxx", 2)), num_left(group("aaaaa", 4) + group("xxx", 2))) == (0, 4)


def test_a_leader_behind_many_waiting_twins_finds_its_own():
    queue = group("aaaaa", 60) + group("xxxxx", 10) + group("yyyyy", 10)
    assert run_pass(Twins(keys_of, BLOCK, needs_branch=True), queue, marks=True) == 3


def test_a_wait_in_vain_is_noticed_although_every_pass_has_twins_that_wait():
    twins, queue = Twins(keys_of, BLOCK, needs_branch=False), group("a" * 10, 2) + group("b" * 10, 2)
    assert run_pass(twins, queue) == 2
    queue[1:1] = group("c" * 10, 2)
    assert run_pass(twins, queue) == 4


def test_twins_wait_for_as_long_as_their_leader_is_in_flight():
    twins, queue = Twins(keys_of, BLOCK, needs_branch=False), group("abcde", 4)
    assert [run_pass(twins, queue), run_pass(twins, queue, in_flight=True), run_pass(twins, queue, 500)] == [1, 0, 3]


@pytest.mark.parametrize(("marks", "started"), [(False, 4), (True, 1)])
def test_a_mamba_request_leads_only_if_it_has_a_branch(marks, started):
    assert run_pass(Twins(keys_of, BLOCK, needs_branch=True), group("abcde", 4), marks=marks) == started


def test_no_request_waits_for_a_state_that_lies_past_what_it_shares():
    queue = ["abcdefghij", *group("abcdexxxxx", 4)]
    twins = Twins(keys_of, BLOCK, needs_branch=True)
    twins.open_pass(None, 100)
    twins.note_start(queue[0], 0, 1000)
    assert not twins.defers(queue[1], 0, queue)


@pytest.mark.parametrize(
    ("others", "cached", "branch"),
    [
        (["abcdefghijkl 2"], 0, 1200),
        (["abcdefghijkl 2"], 300, None),
        (["abcdefghijkl 2", *group("abcdx", 2)], 0, 400),
        (["abcdefghijkl 2", *group("abx", 3)], 0, 1200),
        (group("xyz", 9), 0, None),
        (group("abcdefghijkl", 9), 1200, None),
    ],
)
def test_a_branch_is_where_the_waiting_requests_save_the_most(others, cached, branch):
    twins = Twins(keys_of, BLOCK, needs_branch=True)
    assert twins.branch_point("abcdefghijkl", cached, ["abcdefghijkl", *others]) == branch


def test_waits_in_vain_grow_rare_until_one_brings_a_hit():
    twins = Twins(keys_of, BLOCK, needs_branch=False)

    def passes_for(letter, cached):
        queue = group(letter * 10, 4)
        run_pass(twins, queue)
        return 1 + bool(queue and run_pass(twins, queue, cached)) + len(queue)

    assert [passes_for(letter, 0) for letter in "abcdefghi"] == [2, 2, 1, 2, 1, 1, 1, 2, 1]
    assert [passes_for(letter, 1000) for letter in "jklmnopqrs"] == [1] * 6 + [2] * 4


def shared_of(texts, cached_tokens, extra=0):
    table = as_table([Request(0, 0, 0, shared=len(text) * BLOCK + extra) for text in texts])
    mark_shared(table, cached_tokens, map(keys_of, texts), BLOCK)
    return column(table, "shared").tolist()


@pytest.mark.parametrize("seed", range(20))
def test_a_request_frees_only_the_blocks_that_no_other_holds(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("ab", k=rng.randrange(6))) for _ in range(rng.randrange(1, 12))]
    every_key = [key for text in texts for key in keys_of(text)]
    expected = [BLOCK * sum(every_key.count(key) > 1 for key in keys_of(text)) for text in texts]
    assert shared_of(texts, BLOCK * len(set(every_key))) == expected


def test_what_is_shared_within_a_block_is_spread_over_all():
    assert shared_of(["a"] * 4, BLOCK + 40, extra=40) == [BLOCK + 30] * 4


def test_a_prompt_that_is_not_cached_is_not_shared():
    table = as_table([Request(0, 0, 0, shared=tokens) for tokens in (100, 100, 300, 0)])
    mark_shared(table, 300, [keys_of("abc")] * 4, BLOCK)
    assert np.array_equal(column(table, "shared"), [100, 100, 100, 0])
