import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedpool import AdmissionBudget, KVLayout, PagePool, StateLayout, StatePool, UnifiedPool, WindowPool
from tests.pools.marks import on_quick_rigs
from tests.rig.targets import CPU, REFERENCE, Rig, params

on_host_back_ends = pytest.mark.parametrize("backend", ["cpu", "reference"])
on_host_rigs = pytest.mark.parametrize("rig", params([REFERENCE, CPU]), indirect=True)


def start(pool, lens, width=256, rows=16):
    """A table whose first rows hold `lens` tokens."""
    table = torch.zeros(rows, width, dtype=torch.int32, device=pool.device)
    assert pool.extend(table, list(range(len(lens))), [0] * len(lens), lens) is not None
    return table


def admit(budget, prompt, output=1, **keywords):
    return budget.admit(budget.quote(prompt_tokens=prompt, max_new_tokens=output, **keywords))


@on_host_back_ends
@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    page=st.sampled_from([1, 3, 4, 16]),
    pages=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    windowed=st.booleans(),
    chunk=st.integers(1, 40),
    decode_tokens=st.integers(1, 5),
    ratio=st.sampled_from([0.01, 0.5, 1.0]),
    prompts=st.lists(st.integers(1, 40), min_size=1, max_size=12),
    output=st.integers(1, 20),
)
def test_whatever_is_admitted_allocates_every_chunk_and_the_next_decode(
    backend, page, pages, windowed, chunk, decode_tokens, ratio, prompts, output
):
    keywords = {"page_size": page, "backend": backend}
    pool = WindowPool(*pages, **keywords) if windowed else PagePool(pages[0], **keywords)
    full = pool.full if windowed else pool
    table, lens = start(pool, []), []
    for prompt in prompts:
        held = 0
        while held < prompt:
            budget = AdmissionBudget(
                pool,
                running_lens=lens,
                remaining_tokens=[output] * len(lens),
                decode_tokens=decode_tokens,
                output_ratio=ratio,
            )
            quote = budget.quote(prompt_tokens=prompt, max_new_tokens=output, held_tokens=held, chunk_tokens=chunk)
            if not budget.admit(quote):
                assert held == 0, "a half-prefilled request was stranded"
                break
            free, end = full.available(), min(prompt, held + chunk)
            assert pool.extend(table, [len(lens)], [held], [end]) is not None
            assert free - full.available() == quote.current_tokens
            held = end
        if held:
            lens.append(held)
    assert pool.extend(table, list(range(len(lens))), lens, [n + decode_tokens for n in lens]) is not None


def test_one_pass_debits_each_request_in_whole_pages():
    budget = AdmissionBudget(PagePool(5, page_size=16))
    assert [admit(budget, 16) for _ in range(3)] == [True, True, False]  # 17 tokens are two pages
    assert admit(budget, 15), "the refusal was debited"
    assert not admit(budget, 1, 0)


@on_quick_rigs
@pytest.mark.parametrize("chunk", [1, 3, 4, 5])
def test_the_last_request_that_is_admitted_still_allocates(rig, chunk):
    pool, table = rig.windows(6, 5, page_size=4), rig.table()
    budget = AdmissionBudget(pool)
    assert [admit(budget, prompt) for prompt in (4, 8, 1)] == [True, True, False]
    for start in range(0, 8, chunk):
        ends = [min(start + chunk, prompt) for prompt in (4, 8)]
        assert pool.extend(table, [0, 1], [min(start, 4), start], ends).all()
    assert (pool.decode(table, [0, 1], [5, 9]).tolist(), pool.available()) == ([16, 20], 0)


@on_quick_rigs
@pytest.mark.parametrize(("free_pages", "admitted"), [(5, False), (6, False), (7, True)])
def test_six_requests_at_a_page_boundary_need_six_pages_not_six_tokens(rig, free_pages, admitted):
    pool = rig.windows(100, 6 + free_pages, page_size=16)
    table = start(pool, [16] * 6)
    assert admit(AdmissionBudget(pool, running_lens=[16] * 6, remaining_tokens=[9] * 6), 1) is admitted
    assert (pool.decode(table, list(range(6)), [17] * 6) is None) == (free_pages == 5)


def test_requests_inside_a_page_or_with_no_output_left_reserve_nothing():
    pool = WindowPool(3, 3, page_size=16)
    start(pool, [15, 16])
    assert admit(AdmissionBudget(pool, running_lens=[15, 16], remaining_tokens=[1, 0]), 15)


@pytest.mark.parametrize(("reserve", "admitted"), [(True, 3), (False, 6)])
def test_the_reserve_charges_each_admitted_request_its_own_first_decode(reserve, admitted):
    budget = AdmissionBudget(WindowPool(100, 6, page_size=4), decode_reserve=reserve)
    assert sum(admit(budget, 4, 8) for _ in range(10)) == admitted


def test_without_the_reserve_admission_takes_the_next_decodes_window_page():
    pool = WindowPool(100, 2, page_size=4)
    start(pool, [4])
    running = {"running_lens": [4], "remaining_tokens": [8]}
    assert not admit(AdmissionBudget(pool, **running), 2)
    assert admit(AdmissionBudget(pool, decode_reserve=False, **running), 2)


def test_the_full_side_is_not_charged_the_next_decode_twice():
    pool = WindowPool(4, 100, page_size=4)
    start(pool, [4])
    assert admit(AdmissionBudget(pool, running_lens=[4], remaining_tokens=[4]), 4, 4)
    assert not admit(AdmissionBudget(pool, running_lens=[4], remaining_tokens=[5]), 4, 4)


def test_output_ratio_overbooks_running_and_new_requests_alike():
    pool = PagePool(12, page_size=1)
    start(pool, [2])
    running = {"running_lens": [2], "remaining_tokens": [8]}
    assert admit(AdmissionBudget(pool, output_ratio=0.5, **running), 2, 8)
    assert not admit(AdmissionBudget(pool, output_ratio=0.51, **running), 2, 8)


def test_a_window_ring_costs_one_ring_and_no_window_pages():
    pool = WindowPool(100, 1, page_size=4)
    start(pool, [4])
    budget = AdmissionBudget(pool, running_lens=[4], remaining_tokens=[8], window_rings=2)
    quote = budget.quote(prompt_tokens=40, max_new_tokens=8)
    assert (quote.window_tokens, quote.window_rings, budget.never_fits(quote)) == (0, 1, None)
    assert [budget.admit(quote) for _ in range(3)] == [True, True, False]
    assert admit(budget, 40, held_tokens=8), "a half-prefilled request has its ring already"


def test_a_refusal_first_counts_frees_that_only_the_device_knows_of():
    pool = WindowPool(4, 4, page_size=4)
    pool.free(pool.alloc(16))
    assert pool.available() == 0
    assert admit(AdmissionBudget(pool), 15)


def test_never_fits_names_the_pool_and_both_sizes():
    pool = WindowPool(8, 4, page_size=4)
    start(pool, [16])  # what is held now does not matter
    budget = AdmissionBudget(pool, output_ratio=0.1)

    def reason(prompt, output, **keywords):
        return budget.never_fits(budget.quote(prompt_tokens=prompt, max_new_tokens=output, **keywords))

    assert reason(15, 17) is None
    assert reason(15, 18) == "needs 36 tokens of the full pool, which holds 32"
    assert reason(16, 0) is None
    assert reason(16, 1, held_tokens=12, chunk_tokens=1) == "needs 20 tokens of the window pool, which holds 16"


@settings(max_examples=300, deadline=None, derandomize=True)
@given(*(st.integers(1, top) for top in (9, 30, 40, 40, 4)), st.booleans())
def test_peak_window_tokens_is_the_most_that_any_decode_holds(page, window, prompt, output, decode_tokens, reserve):
    pool = WindowPool(1, 1, page_size=page)
    budget = AdmissionBudget(pool, sliding_window=window, decode_tokens=decode_tokens, decode_reserve=reserve)
    most = 0
    for length in range(prompt, prompt + output):
        pages = {token // page for token in range(length + decode_tokens)}
        if length > prompt:
            pages = {p for p in pages if (p + 1) * page > length - window}
        most = max(most, len(pages) * page)
    assert budget.quote(prompt_tokens=prompt, max_new_tokens=output).peak_window_tokens == most


def test_a_prompt_far_longer_than_the_window_pool_is_charged_a_window_and_a_chunk():
    budget = AdmissionBudget(WindowPool(64, 16, page_size=16), sliding_window=32)
    quote = budget.quote(prompt_tokens=600, max_new_tokens=8, chunk_tokens=64)
    assert (quote.window_tokens, quote.peak_window_tokens) == (112, 112)  # and a page, where a chunk starts inside one
    assert budget.never_fits(quote) is None and budget.admit(quote)
    unchunked = budget.quote(prompt_tokens=600, max_new_tokens=8)
    assert budget.never_fits(unchunked) == "needs 608 tokens of the window pool, which holds 256"


def test_window_pages_that_a_held_prefix_has_given_up_are_not_charged():
    budget = AdmissionBudget(WindowPool(64, 16, page_size=16), sliding_window=32)
    quote = budget.quote(prompt_tokens=600, max_new_tokens=8, held_tokens=512)
    assert (quote.window_tokens, quote.peak_window_tokens, budget.never_fits(quote)) == (96, 32 + 96, None)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(*(st.integers(1, top) for top in (8, 20, 60, 4)), st.lists(st.integers(1, 20), min_size=1, max_size=4))
def test_a_request_that_evicts_between_chunks_finishes_in_just_the_window_pages_of_its_first_quote(
    page, window, prompt, decode_tokens, chunks
):
    def quote(pool, held, chunk):
        budget = AdmissionBudget(pool, sliding_window=window, decode_tokens=decode_tokens)
        return budget, budget.quote(prompt_tokens=prompt, max_new_tokens=1, held_tokens=held, chunk_tokens=chunk)

    _, first = quote(WindowPool(1, 1, page_size=page), 0, max(chunks))
    pool = WindowPool(80, first.window_tokens // page, page_size=page)
    table, held, evicted = start(pool, []), 0, 0
    for chunk in itertools.cycle(chunks):
        if (end := max(held - window, 0) // page * page) > evicted:
            pool.evict(table, [0], [evicted], [end])
            evicted = end
        budget, next_chunk = quote(pool, held, chunk)
        assert budget.admit(next_chunk) and budget.never_fits(next_chunk) is None
        assert pool.extend(table, [0], [held], [min(held + chunk, prompt)]) is not None
        if (held := held + chunk) >= prompt:
            break
    assert pool.extend(table, [0], [prompt], [prompt + decode_tokens]) is not None


def unified(rig, blocks, *, window=False, policy="lazy"):
    """`blocks` blocks, each a page of 4 tokens or a state slot."""
    kv = KVLayout(layers=1, heads=1, head_dim=4, dtype=torch.float32)
    state = StateLayout(layers=1, parts={"ssm": ((32,), torch.float32)})
    layouts = {"full": kv, "window": kv if window else None, "state": state}
    pool = rig.build(UnifiedPool, (blocks + 1) * 128, **layouts, max_requests=16, policy=policy)
    assert (pool.num_blocks, pool.page_size) == (blocks, 4)
    return pool


def hybrid(rig, shared, slots):
    """A budget and its state pool, with room for `slots` slots beside requests of no tokens."""
    if shared:
        pool = unified(rig, slots)
        return lambda: AdmissionBudget(pool), pool.states
    pages, states = rig.pages(8, page_size=4), rig.build(StatePool, slots, 16, policy="lazy")
    return lambda: AdmissionBudget(pages, states=states), states


@on_quick_rigs
@pytest.mark.parametrize(("window", "blocks", "piecemeal"), [(False, 5, False), (True, 8, False), (True, 8, True)])
def test_demands_that_each_fit_a_unified_pool_alone_are_refused_together(rig, window, blocks, piecemeal):
    for spare, short in ((0, None), (-1, "unified")):
        pool = unified(rig, blocks + spare, window=window)
        budget = AdmissionBudget(pool.pages, states=pool.states) if piecemeal else AdmissionBudget(pool)
        quote = budget.quote(prompt_tokens=11, max_new_tokens=1, row=0)  # three pages a side, and two slots
        assert (budget.short_of(quote), budget.admit(quote)) == (short, not short)
    assert budget.never_fits(quote) == f"needs {4 * blocks} tokens of the unified pool, which holds {4 * blocks - 4}"


@on_quick_rigs
@pytest.mark.parametrize("shared", [False, True], ids=["static", "unified"])
def test_the_next_request_waits_when_a_load_back_binds_the_last_room_before_the_debit(rig, shared):
    new_budget, states = hybrid(rig, shared, 3)
    budget = new_budget()
    quote = budget.quote(prompt_tokens=0, max_new_tokens=0, row=0)
    assert budget.short_of(quote) is None and states.acquire([0]) and budget.admit(quote)
    assert not admit(budget, 0, 0, row=1)
    states.audit()


@on_host_rigs
@pytest.mark.parametrize("shared", [False, True], ids=["static", "unified"])
@pytest.mark.parametrize("bound", ["before the debit", "after the debit", "after the pass"])
@pytest.mark.parametrize("room", [1, 2])
def test_a_slot_is_debited_once_whenever_a_load_back_binds_it(rig, shared, bound, room):
    new_budget, states = hybrid(rig, shared, 6)
    assert states.acquire([0, 1]) and states.track([0, 1]) is not None
    states.commit([0, 1])
    states.donate([0, 1])  # so each row lacks one slot
    assert states.alloc(2 - room) is not None and states.available() == room

    budget = new_budget()
    first = budget.quote(prompt_tokens=0, max_new_tokens=0, row=0)
    assert first.state_slots == 1 and budget.short_of(first) is None
    assert bound != "before the debit" or states.acquire([0])
    assert budget.admit(first)
    assert bound != "after the debit" or states.acquire([0])
    assert admit(budget, 0, 0, row=1) == (room == 2)


@on_host_rigs
@pytest.mark.parametrize(("policy", "slots"), [("lazy", 2), ("eager", 3)])
def test_only_slots_yet_to_be_taken_from_a_unified_pool_cost_tokens(rig, policy, slots):
    def price(budget, **keywords):
        quote = budget.quote(prompt_tokens=8, max_new_tokens=4, chunk_tokens=4, **keywords)
        return quote.total_tokens, quote.current_tokens, quote.shared_tokens, quote.state_slots

    pool = unified(rig, 16, policy=policy)
    assert pool.states.acquire([1])
    budget, cost = AdmissionBudget(pool), 4 * slots
    assert price(budget) == price(budget, row=0) == (12 + cost, 4 + cost, cost, slots)
    assert price(budget, row=1) == (12, 4, 0, 0)
    static = AdmissionBudget(rig.pages(16, page_size=4), states=rig.build(StatePool, 8, 2, policy=policy))
    assert price(static, row=0) == (12, 4, 0, slots)


def test_a_static_state_pool_is_named_when_it_is_short():
    budget = AdmissionBudget(PagePool(9), states=StatePool(2, 1, policy="eager"))
    quote = budget.quote(prompt_tokens=1, max_new_tokens=1)
    assert (budget.short_of(quote), budget.admit(quote)) == ("state", False)
    assert budget.never_fits(quote) == "needs 3 slots of the state pool, which holds 2"


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.booleans(), st.sampled_from(["lazy", "eager"]), st.lists(st.integers(1, 20), max_size=8))
def test_a_unified_pool_admits_all_that_allocates_and_no_more(blocks, window, policy, prompts):
    pool = unified(Rig(CPU), blocks, window=window, policy=policy)
    budget, table = AdmissionBudget(pool), torch.zeros(16, 32, dtype=torch.int32)
    verdicts = [admit(budget, prompt, row=row) for row, prompt in enumerate(prompts)]
    for row, prompt in enumerate(prompts):
        took = pool.states.acquire([row]) and pool.pages.extend(table, [row], [0], [prompt + 1]) is not None
        assert took == verdicts[row]
        if not took:
            pool.states.release([row])


def test_a_quote_cannot_change_between_the_gate_and_the_debit():
    quote = AdmissionBudget(PagePool(4)).quote(prompt_tokens=1, max_new_tokens=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        quote.total_tokens = 0


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor, lambda values: np.array(values, np.int8)])
def test_lengths_may_be_any_host_sequence(wrap):
    budget = AdmissionBudget(PagePool(101, page_size=1), running_lens=wrap([100]), remaining_tokens=wrap([100]))
    assert [admit(budget, 1, 0), admit(budget, 1, 0)] == [True, False]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"running_lens": [1, 2], "remaining_tokens": [1]}, ValueError, "2 entries"),
        ({"running_lens": [-1], "remaining_tokens": [1]}, ValueError, "running_lens must not be negative"),
        ({"running_lens": [1], "remaining_tokens": [1.5]}, TypeError, "remaining_tokens must be a flat"),
        ({"running_lens": torch.ones(1, device="meta")}, TypeError, "on the host"),
        ({"decode_tokens": 0}, ValueError, "decode_tokens"),
        ({"output_ratio": float("nan")}, ValueError, "output_ratio"),
        ({"states": 3}, TypeError, "states must be a StatePool"),
        ({"sliding_window": 0}, ValueError, "sliding_window"),
        ({"window_rings": 1.5}, TypeError, "window_rings"),
    ],
)
def test_a_wrong_budget_argument_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        AdmissionBudget(PagePool(4), **keywords)


@pytest.mark.parametrize("wrong", [{"held_tokens": 5}, {"chunk_tokens": 0}, {"max_new_tokens": -1}, {"row": -1}])
def test_a_wrong_quote_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        AdmissionBudget(PagePool(4)).quote(**{"prompt_tokens": 4, "max_new_tokens": 1} | wrong)
