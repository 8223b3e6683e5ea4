from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedpool.replay.config import Config, choose_sizes
from fusedpool.replay.trace import ReplayError, burst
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
            prefix_cache=True,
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
def test_pages_outside_the_window_are_evicted_before_anyone_is_retracted(rig):
    # The first decode fills the window pool to the last page, so the second fits only after an eviction.
    report = replay(burst("2x7x20"), model="swa", page_size=4, window_tokens=16, window=1, **where(rig))
    assert (report.peak_running, report.peak_usage["window"], report.retractions) == (2, 1, 0)


def test_window_pages_are_kept_through_prefill_and_the_first_decode():
    config = Config(model="swa", page_size=1, window=2, window_tokens=20, chunk_tokens=5)
    scheduler, memory, _ = build(burst("1x10x9"), config)
    held = []
    for _ in range(5):
        scheduler.step()
        held.append(20 - memory.pool.window.available())
    assert held == [5, 10, 11, 3, 3]


def test_a_decode_step_that_is_one_page_short_retracts_one_request():
    report = replay(burst("6x16x1"), model="swa", page_size=16, window_tokens=11 * 16, decode_reserve=False)
    assert (report.peak_running, report.retractions, report.completed) == (6, 1, 6)


def test_a_retracted_request_keeps_its_output_and_is_counted_once():
    report = replay(burst("2x2x8"), page_size=1, full_tokens=14, output_ratio=0.1)
    assert (report.retractions, report.input_tokens, report.output_tokens) == (1, 4, 16)
    assert report.steps == 1 + 8 + 1 + 3  # both prefill; the first decodes; the second prefills 2 + 5 and decodes 3


def test_a_retracted_request_too_long_to_prefill_again_starts_over_and_completes():
    trace = trace_of((0, 1, 60), (0, 1, 60))
    report = replay(trace, model="swa", page_size=1, window=4, window_tokens=12, full_tokens=80, output_ratio=0.1)
    assert report.retractions > 0
    assert (report.completed, report.output_tokens) == (2, 120)


@pytest.mark.parametrize(("accept", "decodes"), [(0, 12), (1, 3)])
def test_accepted_drafts_save_steps_and_refused_ones_are_rolled_back(accept, decodes):
    report = replay(burst("3x5x12"), model="swa", page_size=2, window=3, draft_tokens=3, draft_accept=accept)
    assert (report.steps, report.output_tokens) == (1 + decodes, 36)


def test_the_clock_charges_per_step_and_per_token_and_skips_idle_time():
    trace = trace_of((0, 100, 2), (0, 100, 0), (50, 100, 1))
    report = replay(trace, step_ms=1000, token_us=10_000, max_running=1)
    assert report.modelled_seconds == pytest.approx(50 + 2 + 1.01)
    assert report.wait_seconds["max"] == pytest.approx(2 + 2 * 1.01)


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
