from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedpool.replay import leap, scheduler
from fusedpool.replay.config import Config, choose_sizes
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import MAX_TOKENS, NO_LIMIT, ReplayError, Trace, burst
from tests.replay.replays import build, replay, trace_of
from tests.rig.targets import CPU, DEVICE, REFERENCE, params

on_each_back_end = pytest.mark.parametrize("rig", params([REFERENCE, CPU, *DEVICE]), indirect=True)


def where(rig):
    return {"backend": rig.backend, "device": str(rig.device)}


traces = st.lists(
    st.tuples(st.sampled_from([0, 0, 0.05, 0.3, 9]), st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=8
).map(lambda requests: trace_of(*requests))
options = st.fixed_dictionaries(
    {
        "model": st.sampled_from(["swa", "swa", "dense", "mamba", "mamba-swa"]),
        "policy": st.sampled_from(["lazy", "eager"]),
        "turns": st.sampled_from([1, 1, 2, 5]),
        "think_ms": st.sampled_from([0, 100]),
        "page_size": st.sampled_from([1, 2, 3, 8]),
        "window": st.integers(1, 24),
        "max_running": st.sampled_from([None, None, 1, 3]),
        "chunk_tokens": st.sampled_from([1, 5, 16, 1000]),
        "decode_reserve": st.booleans(),
        "max_new_tokens": st.sampled_from([None, None, 1, 20, 5000]),
        "output_ratio": st.sampled_from([0.01, 0.5, 1.0]),
        "draft_tokens": st.sampled_from([0, 0, 1, 9]),
        "draft_accept": st.sampled_from([0, 0.7, 1]),
    }
)


def assert_ends_clean(trace, config):
    scheduler, memory, record = build(trace, config)
    # Each decode step advances the oldest request, and at worst every other is prefilled again before the next.
    longest = int((trace.prompts + trace.outputs).max()) + config.turns
    for _ in range(len(trace) * longest * (len(trace) * longest + 1)):
        if scheduler.done:
            break
        scheduler.step()
    assert scheduler.done and not memory.sessions.idle()
    assert record.completed + record.rejected == len(trace)
    scheduler.shut_down()
    assert (memory.leaked(), memory.markers.mismatches(), memory.faults) == (0, 0, [])
    if not record.rejected:
        assert (record.input_tokens, record.output_tokens) == (trace.prompts.sum(), trace.outputs.sum())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(traces, options, st.integers(1, 5), st.integers(1, 3), st.integers(1, 9), st.booleans())
def test_any_sizes_end_with_each_request_completed_or_rejected_and_nothing_lost(
    trace, options, full, window, slots, unified
):
    sizes = {"full_tokens": 24 * full, "window_tokens": 24 * window, "state_slots": slots, "state_tokens": 4}
    assert_ends_clean(trace, Config(verify=True, unified=unified and "mamba" in options["model"], **sizes, **options))


@pytest.mark.parametrize("model", ["dense", "swa", "mamba", "mamba-swa"])
def test_any_sizes_end_clean_with_a_prefix_cache_that_spills(model):
    random = Random(model)
    for _ in range(40):
        pick, requests = random.choice, []
        for _ in range(random.randint(2, 12)):
            blocks = [pick([0, 0, 0, 1]) for _ in range(random.randint(0, 6))]
            prompt = 512 * len(blocks) + pick([0, 1, 300, 505])
            requests.append((pick([0, 0, 0.2, 1, 2, 9]), prompt, pick([0, 1, 9, 30, 30, 200]), blocks))
        config = Config(
            model=model,
            verify=True,
            unified="mamba" in model and pick([False, True]),
            policy=pick(["lazy", "eager"]),
            page_size=pick([1, 16, 48, 768]),
            full_tokens=768 * random.randint(3, 12),
            window_tokens=768 * random.randint(2, 8),
            state_slots=random.randint(2, 9),
            state_tokens=pick([8, 100, 600]),
            host_tokens=pick([0, 1000, 4000, 100_000]),
            window=pick([1, 100, 700]),
            turns=pick([1, 1, 2, 3]),
            think_ms=pick([0, 500]),
            max_running=pick([None, None, 2]),
            chunk_tokens=pick([300, 8192]),
            decode_reserve=pick([False, True]),
            output_ratio=pick([0.01, 1.0]),
            draft_tokens=pick([0, 15, 15]),
            draft_accept=0.95,
        )
        assert_ends_clean(trace_of(*requests), config)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(traces, options, st.booleans())
def test_sizes_chosen_from_the_trace_fit_every_request(trace, options, unified):
    report = replay(trace, unified=unified and "mamba" in options["model"], state_tokens=5, **options)
    assert report.completed == len(trace)


def test_a_prefill_of_as_many_tokens_as_requests_is_not_marked_as_a_decode():
    assert replay(trace_of((0, 0, 1), (0, 2, 1))).marker_mismatches == 0


def test_a_chosen_size_holds_one_huge_request_among_many_small_ones():
    report = replay(trace_of((0, 50_000, 2), *[(0, 1, 1)] * 500), model="swa")
    assert (report.completed, report.rejected) == (501, 0)


@on_each_back_end
@pytest.mark.parametrize(
    ("too_big", "reason"),
    [
        ((0, 60, 5), "68 tokens of the full pool, which holds 64"),
        ((0, 32, 1), "36 tokens of the window pool, which holds 32"),
        ((0, 1, 60), "44 tokens of the window pool, which holds 32"),  # outgrows the pool only while decoding
    ],
)
def test_a_request_that_never_fits_is_rejected_with_its_reason_and_the_next_one_runs(rig, too_big, reason):
    trace = trace_of(too_big, (0, 10, 3))
    report = replay(trace, model="swa", page_size=4, full_tokens=64, window_tokens=32, window=40, **where(rig))
    assert (report.rejected, report.completed, report.input_tokens, report.output_tokens) == (1, 1, 10, 3)
    assert report.first_rejection.endswith(reason)


@on_each_back_end
def test_pages_outside_the_window_and_then_locked_prompts_go_before_anyone_is_retracted(rig):
    # Neither would be evicted for 128 tokens, and beside its locked prompt each needs four pages.
    options = {"page_size": 4, "window_tokens": 28, "window": 4, "decode_reserve": False}
    report = replay(burst("2x4x60"), model="swa", **options, **where(rig))
    assert (report.peak_running, report.retractions) == (2, 0)


def window_tokens_held(shape, steps, **options):
    scheduler, memory, _ = build(burst(shape), Config(model="swa", page_size=1, window_tokens=999, **options))
    held = []
    for _ in range(steps):
        scheduler.step()
        held.append(999 - memory.pool.window.available())
    return held


def test_a_chunk_gives_up_its_window_pages_at_once_and_the_last_a_step_later():
    assert window_tokens_held("1x15x9", 5, window=3, chunk_tokens=5) == [2, 2, 7, 3, 4]


def test_a_decoding_request_keeps_its_prompts_window_and_evicts_its_own_every_128_tokens():
    assert window_tokens_held("1x15x200", 134, window=3)[-4:] == [2 + 130, 2 + 131, 2 + 4, 2 + 5]


def test_a_prompt_far_past_its_window_still_holds_it_all_in_its_first_decode():
    report = replay(burst("1x500x9"), model="swa", page_size=1, window=2, window_tokens=1000)
    assert report.peak_usage["window"] == 501 / 1000


def test_a_prompt_far_longer_than_the_window_pool_is_served():
    report = replay(burst("1x600x8"), model="swa", window=32, chunk_tokens=64, window_tokens=256)
    assert (report.completed, report.steps) == (1, 10 + 7)


def test_a_chunk_that_could_never_fit_the_window_pool_is_cut_to_fit():
    report = replay(burst("1x600x8"), model="swa", window=32, window_tokens=256)
    assert (report.completed, report.steps) == (1, 3 + 7)


@pytest.mark.parametrize("decode_reserve", [True, False])
def test_with_the_plugin_a_chunk_that_is_cut_short_has_nobody_retracted(decode_reserve):
    sizes = {"window": 4096, "chunk_tokens": 2048, "window_tokens": 22_528, "full_tokens": 1 << 18}
    report = replay(burst("12x8000x200"), model="swa", decode_reserve=decode_reserve, **sizes)
    assert bool(report.retractions) != decode_reserve


@pytest.mark.parametrize(
    ("cap", "option", "running"),
    [(None, None, 16), (None, 380, 5), (380, None, 5), (380, 14, 5), (0, 380, 5), (NO_LIMIT, 380, 5)],
)
def test_stock_admits_requests_by_the_logs_limit_or_else_by_the_options(cap, option, running):
    trace = replace(burst("40x100x14"), caps=None if cap is None else np.full(40, cap))
    assert replay(trace, full_tokens=2176, max_new_tokens=option, decode_reserve=False).peak_running == running


def test_a_request_without_a_limit_is_charged_as_if_it_asked_for_4096_tokens():
    traces = (replace(burst("30x120x40"), caps=np.full(30, cap)) for cap in (NO_LIMIT, 4096, 400))
    unlimited, most, fewer = (replay(trace, full_tokens=16384, decode_reserve=False).peak_running for trace in traces)
    assert unlimited == most < 7 < fewer


@pytest.mark.parametrize(("not_before", "delay", "ends_at"), [(0, 7, 3 + 7 + 2), (20, 0, 20 + 2), (1, 0, 3 + 2)])
def test_a_next_turn_comes_after_the_answer_and_its_delay_and_not_before_its_time(not_before, delay, ends_at):
    trace = replace(trace_of((0, 8, 3), (not_before, 20, 2)), follows=np.array([-1, 0]), delays=np.array([0.0, delay]))
    report = replay(trace, step_ms=1000, token_us=0)
    assert (report.modelled_seconds, report.peak_running, report.wait_seconds["max"]) == (ends_at, 1, 0)


def test_the_turn_after_a_rejected_one_is_still_sent():
    trace = replace(trace_of((0, 800, 3), (0, 20, 2)), follows=np.array([-1, 0]), delays=np.zeros(2))
    report = replay(trace, full_tokens=64)
    assert (report.rejected, report.completed) == (1, 1)


def test_the_plugin_admits_requests_by_what_they_write():
    report = replay(burst("40x100x14"), full_tokens=2176, max_new_tokens=380)
    assert (report.peak_running, report.retractions) == (17, 0)  # 17 of 128 tokens fill the pool.
    assert report.work == pytest.approx(report.steps + 40 * (100 + 14) / 250, abs=0.05)


@pytest.mark.parametrize(
    "shape", [{}, {"model": "swa", "window_tokens": 16_384}, {"model": "mamba", "state_slots": 2048}]
)
def test_one_pass_of_prompts_that_are_shorter_than_a_page_fills_the_pool(shape):
    report = replay(burst("500x50x10"), page_size=64, full_tokens=16_384, chunk_tokens=16_384, **shape)
    assert report.peak_running >= 254 and report.steps == 2 * 10


def test_the_lengths_of_one_wave_hold_for_the_next_that_waited_behind_it():
    report = replay(burst("600x250x40"), max_new_tokens=64, page_size=64, full_tokens=16_384)
    first_wave = replay(burst("60x250x40"), max_new_tokens=64, page_size=64, full_tokens=16_384)
    assert report.retractions == first_wave.retractions


@pytest.mark.parametrize("seed", range(24))
def test_the_plugin_takes_no_more_work_than_stock_on_short_answers_in_a_full_server(seed):
    rng, count = np.random.default_rng(seed), 400
    prompt, output, page_size = (int(rng.choice(values)) for values in ([20, 50, 250], [2, 10, 30], [16, 64, 128]))
    spread = rng.choice([0, 0.5])
    prompts, outputs = (
        np.ceil(mean * rng.uniform(1 - spread, 1 + spread, count)).astype(int) for mean in (prompt, output)
    )
    trace = Trace("", np.zeros(count), prompts, outputs, caps=2 * outputs * rng.integers(2))
    limit = {"max_running": 48} if seed % 3 == 0 else {"full_tokens": 48 * (prompt + output + page_size) // 128 * 128}
    ours, stock = (
        run_replay(trace, Config(page_size=page_size, decode_reserve=on, **limit))[0] for on in (True, False)
    )
    assert ours.work <= 1.01 * stock.work


def test_at_the_limit_on_running_requests_one_prefill_fills_several_rows():
    outputs = np.random.default_rng(0).integers(30, 90, 288)
    trace = Trace("", np.zeros(288), np.full(288, 60), outputs)
    ours, stock = (replay(trace, max_running=48, decode_reserve=on) for on in (True, False))
    assert ours.work < 0.92 * stock.work and ours.wait_seconds["max"] < stock.wait_seconds["max"]


def test_a_burst_whose_windows_turn_their_pages_together_runs_all_at_once_in_a_pool_that_almost_holds_it():
    shape = {"model": "swa", "window": 128, "page_size": 256, "full_tokens": 1 << 18, "window_tokens": 150 * 256}
    ours, stock = (replay(burst("64x1024x800"), decode_reserve=on, **shape) for on in (True, False))
    assert (ours.peak_running, ours.retractions) == (64, 0) and stock.retractions
    assert ours.modelled_seconds < stock.modelled_seconds and ours.work < stock.work


def test_short_requests_pass_a_long_one_that_does_not_fit():
    arrivals, prompts, outputs = np.array([(0, 1500, 300)] * 4 + [(1, 4000, 10)] + [(2, 60, 4)] * 20).T
    report = replay(Trace("", arrivals * 0.5, prompts, outputs), full_tokens=10_000)
    assert report.wait_seconds["p50"] < 0.1 and 6 < report.wait_seconds["max"] < 8


def test_a_request_that_stops_by_itself_is_decoded_once_more_than_one_that_reaches_its_cap():
    assert [replay(burst("1x9x5"), max_new_tokens=cap).steps for cap in (None, 2, 5, 6)] == [5, 5, 5, 6]


def test_a_retracted_request_keeps_its_output_and_is_counted_once():
    report = replay(burst("2x2x8"), page_size=1, full_tokens=14, output_ratio=0.1)
    assert (report.retractions, report.input_tokens, report.output_tokens) == (1, 4, 16)
    assert report.steps == 1 + 7 + 1 + 2  # both prefill; the first decodes; the second prefills 2 + 5 and decodes 2


def test_a_retracted_request_longer_than_the_window_pool_prefills_again_and_completes():
    trace = trace_of((0, 1, 60), (0, 1, 60))
    report = replay(trace, model="swa", page_size=1, window=4, window_tokens=14, full_tokens=80, output_ratio=0.1)
    assert report.retractions > 0
    assert (report.completed, report.output_tokens) == (2, 120)


@pytest.mark.parametrize(("accept", "decodes"), [(0, 11), (1, 3)])
def test_accepted_drafts_save_steps_and_refused_ones_are_rolled_back(accept, decodes):
    report = replay(burst("3x5x12"), model="swa", page_size=2, window=3, draft_tokens=3, draft_accept=accept)
    assert (report.steps, report.output_tokens) == (1 + decodes, 36)


def test_the_clock_charges_per_step_and_per_token_and_skips_idle_time():
    trace = trace_of((0, 100, 3), (0, 100, 0), (50, 100, 2))
    report = replay(trace, step_ms=1000, token_us=10_000, max_running=1)
    assert report.modelled_seconds == pytest.approx(50 + 2 + 1.01)
    assert report.wait_seconds["max"] == pytest.approx(2 + 2 * 1.01)


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "swa", "window": 100}, {"model": "swa", "window": 3000}, {"model": "mamba"}, {"full_tokens": 5600}],
    ids=str,
)
def test_a_leap_over_quiet_steps_changes_no_count_but_the_launches(monkeypatch, options):
    trace = trace_of((0, 40, 4000), (0, 70, 3000), (30, 20, 5))
    stepped = replay(trace, output_ratio=0.1, **options)
    for module in (leap, scheduler):
        monkeypatch.setattr(module, "QUIET_STEPS", 200)
    leapt = replay(trace, output_ratio=0.1, **options)
    assert leapt.launches < 0.8 * stepped.launches and leapt.peak_usage == pytest.approx(stepped.peak_usage, rel=0.1)
    assert replace(leapt, launches=0, wall_seconds=0, peak_usage={}) == replace(
        stepped, launches=0, wall_seconds=0, peak_usage={}
    )


def test_the_longest_output_takes_few_real_steps():
    report, _ = run_replay(burst(f"1x9x{MAX_TOKENS}"), Config(model="swa"))
    assert (report.steps, report.output_tokens, report.failed) == (MAX_TOKENS, MAX_TOKENS, False)
    assert report.launches < 10_000


def test_a_step_costs_no_host_sync_and_launches_do_not_grow_with_the_batch():
    one, many = (replay(burst(f"{count}x8x40"), model="swa", page_size=4, window=8) for count in (1, 60))
    assert (many.launches, many.host_syncs) == (one.launches, 0)
    assert many.launches > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full_tokens": 1 << 40}, "--full-tokens .* over the limit"),
        ({"model": "swa", "window_tokens": 3}, "--window-tokens 3 is less than one page"),
        ({"model": "swa", "unified": True}, "--unified needs state slots"),
        ({"model": "mamba", "unified": True, "state_slots": 1 << 20}, "--unified: the pools add up to"),
        ({"max_running": 1000}, "--max-running 107 or less"),
    ],
)
def test_sizes_past_the_limits_are_refused_before_any_pool_is_built(options, message):
    with pytest.raises(ReplayError, match=message):
        choose_sizes(burst("1000x10000000x1"), Config(**options))
