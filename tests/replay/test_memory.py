"""State slots, unified pools and sessions, as a replay uses them."""

import pytest

from fusedpool import Sessions, StatePool, UnifiedPool
from fusedpool.replay.config import Config
from fusedpool.replay.trace import burst
from tests.replay.replays import build, replay, trace_of, verified

STOCK = {"decode_reserve": False}


@pytest.mark.parametrize(("policy", "running", "held"), [("lazy", 5, 10), ("eager", 4, 12)])
def test_stock_runs_one_request_for_four_state_slots_if_lazy_and_five_if_eager(policy, running, held):
    report = replay(burst("9x8x8"), model="mamba", policy=policy, state_slots=20, **STOCK)
    assert (report.peak_running, report.max_running, report.peak_usage["state"]) == (running, running, held / 20)


@pytest.mark.parametrize(("policy", "slots", "skipped"), [("lazy", 2, 6), ("lazy", 3, 0), ("eager", 3, 0)])
def test_a_checkpoint_is_skipped_only_when_no_slot_is_free(policy, slots, skipped):
    report = replay(burst("3x250x10"), model="mamba", policy=policy, state_slots=slots, **STOCK)
    assert report.skipped_checkpoints == skipped


@pytest.mark.parametrize("policy", ["lazy", "eager"])
def test_on_demand_a_request_with_nothing_worth_keeping_runs_in_one_slot(policy):
    report = replay(burst("60x8x300"), model="mamba", policy=policy, state_slots=20)
    assert (report.peak_running, report.max_running, report.peak_usage["state"]) == (20, 20, 1)
    assert report.skipped_checkpoints > 0


def test_on_demand_long_conversations_keep_their_hits_and_run_fewer_for_it():
    def talks(related, **options):
        blocks = [
            [f"{client}/{turn * (not related)}/{n}" for n in range(16 + turn)]
            for turn in range(4)
            for client in range(24)
        ]
        requests = [(place // 24 * 8, 512 * len(ids) + 10, 40, ids) for place, ids in enumerate(blocks)]
        return replay(trace_of(*requests), model="mamba", state_slots=40, full_tokens=1 << 20, token_us=0, **options)

    conversations, strangers, stock = talks(True), talks(False), talks(True, **STOCK)
    assert conversations.cache_hit_rate > max(stock.cache_hit_rate, 0.2) and conversations.work < stock.work
    assert stock.peak_running < conversations.peak_running < strangers.peak_running == 24


def test_a_unified_pool_has_the_memory_of_the_static_ones_and_lends_it_across_kinds():
    sizes = {"model": "mamba", "full_tokens": 3200, "state_slots": 8, "state_tokens": 100, **STOCK}
    static, unified = (replay(burst("20x8x8"), unified=unified, **sizes) for unified in (False, True))
    assert (unified.pool_tokens, unified.page_size) == ({"unified": 3200 + 8 * 100}, 16)
    assert (static.peak_running, unified.peak_running) == (2, 17)
    assert unified.peak_usage == {"unified": 17 * (16 + 2 * 100) / 4000}


@pytest.mark.parametrize(("model", "held"), [("mamba", [80 + 200, 80 + 200]), ("mamba-swa", [160 + 200, 160 + 300])])
def test_a_unified_pool_is_charged_for_a_running_prompts_checkpoint_only_beside_a_window(model, held):
    sizes = {"unified": True, "full_tokens": 400, "window_tokens": 0, "state_slots": 4, "state_tokens": 100}
    reports = (replay(burst(f"1x{prompt}x{70 - prompt}"), model=model, **sizes, **STOCK) for prompt in (63, 64))
    assert [round(report.peak_usage["unified"] * 800) for report in reports] == held


def test_a_state_slot_with_two_owners_fails_verify(monkeypatch):
    acquire = StatePool.acquire_working

    def double_book(pool, rows):
        acquire(pool, rows)
        pool.slots[1, 0] = pool.slots[0, 0]

    monkeypatch.setattr(StatePool, "acquire_working", double_book)
    assert verified(burst("2x8x8"), model="mamba").marker_mismatches == 1


def test_state_that_overlaps_keys_in_a_unified_pool_fails_verify(monkeypatch):
    state = UnifiedPool.state
    monkeypatch.setattr(UnifiedPool, "state", lambda pool, name: state(pool, name)[:, 1:])  # one block too far
    report = verified(burst("2x8x8"), model="mamba", unified=True, state_tokens=16)
    assert report.marker_mismatches > 0 and report.leaked == 0


def test_leaked_state_slots_are_counted_and_named(monkeypatch):
    monkeypatch.setattr(StatePool, "release", lambda *arguments: None)
    report = verified(burst("3x8x8"), model="mamba")
    assert report.leaked == 3 and "state" in report.faults[0]


def test_a_session_keeps_its_pages_and_slots_between_turns():
    config = Config(model="mamba", page_size=1, full_tokens=99, state_slots=9, turns=2)
    scheduler, memory, _ = build(burst("1x20x4"), config)
    for _ in range(3):
        scheduler.step()
    assert (len(scheduler.running), memory.free()) == (0, [99 - 11, 9 - 1])  # The last token has no slot.


def test_a_turn_prefills_only_its_own_share_after_the_pause():
    report = replay(burst("1x90x6"), model="mamba-swa", turns=3, think_ms=7000, step_ms=0, token_us=1000)
    assert report.modelled_seconds == pytest.approx(2 * 7 + 0.095)
    assert (report.completed, report.input_tokens, report.output_tokens, report.closed_sessions) == (1, 90, 6, 0)


def test_an_idle_session_is_closed_before_anyone_is_retracted_and_prefills_again():
    # The first session holds 13 of the 26 tokens when the second's first turn needs 13, in pages of 2.
    options = {"page_size": 2, "full_tokens": 26, "output_ratio": 0.01, "step_ms": 0, "token_us": 1000}
    report = replay(trace_of((0, 26, 0), (1, 0, 26)), model="mamba", turns=2, **options)
    assert (report.completed, report.retractions) == (2, 0) and report.closed_sessions > 0


def test_a_session_that_is_not_freed_is_a_leak(monkeypatch):
    monkeypatch.setattr(Sessions, "abort", lambda *arguments: None)
    assert verified(burst("1x20x4"), model="mamba", page_size=4, turns=2).leaked == 6 + 1


def test_a_request_whose_last_turn_never_fits_is_rejected_before_its_first():
    report = replay(burst("1x40x40"), page_size=1, full_tokens=79, turns=2)
    assert (report.rejected, report.steps) == (1, 0)
