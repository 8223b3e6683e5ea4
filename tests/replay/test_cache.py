from dataclasses import replace

import numpy as np
import pytest

from fusedpool.replay.cache import PrefixCache
from fusedpool.replay.config import Config
from fusedpool.replay.markers import Markers
from tests.replay.replays import build, replay, trace_of, verified
from tests.rig.targets import CPU, DEVICE, REFERENCE, params

LAYOUTS = {
    "dense": {"model": "dense"},
    "swa": {"model": "swa", "window": 100},
    "mamba": {"model": "mamba"},
    "mamba-swa": {"model": "mamba-swa", "window": 100, "policy": "eager"},
    "unified pair": {"model": "mamba", "unified": True, "state_tokens": 16, "policy": "eager"},
    "unified triple": {"model": "mamba-swa", "unified": True, "state_tokens": 16, "window": 100},
}
TURNS = [(turn, client) for turn in range(4) for client in range(24)]


def prompts(*texts):
    """One request at a time. Each letter is a block, and 10 more tokens follow."""
    return trace_of(*[(10 * n, 512 * len(text) + 10, 2, text) for n, text in enumerate(texts)])


def hit_blocks(report):
    return round(report.cache_hit_rate * report.input_tokens) / 512


def cache_after(trace, **options):
    scheduler, _, _ = build(trace, Config(**options))
    while not scheduler.done:
        scheduler.step()
    return scheduler.cache


def spilling(layout):
    """Room for one prompt of two blocks, and then none for another."""
    sizes = {"full_tokens": 1152, "window_tokens": 1152, "state_slots": 4, "host_tokens": 10_000}
    return LAYOUTS[layout] | sizes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("texts", "blocks"),
    [
        (("ab", "ab"), 2),
        (("a", "ab", "abc", "abd"), 1 + 2 + 2),
        (("ab", "cb"), 0),
    ],
)
def test_a_prompt_resumes_from_the_longest_earlier_prompt_that_it_begins_with(layout, texts, blocks):
    assert hit_blocks(replay(prompts(*texts), **LAYOUTS[layout])) == blocks


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shared_start_is_hit_by_the_second_prompt_if_dense_and_otherwise_once_that_has_cached_the_branch(layout):
    hits = [hit_blocks(replay(prompts(*texts), **LAYOUTS[layout])) for texts in (["abc", "abd"], ["abc", "abd", "abe"])]
    assert hits == ([2, 4] if layout == "dense" else [0, 2])


@pytest.mark.parametrize("layout", ["swa", "mamba", "mamba-swa"])
def test_prompts_that_add_a_few_tokens_to_a_shared_one_leave_no_window_or_checkpoint_where_it_ends(layout):
    trace = trace_of((0, 1300, 2, "ab"), (0, 1400, 2, "ab"), (10, 1350, 2, "ab"), (20, 1350, 2, "ab"))
    report = replay(trace, **LAYOUTS[layout], decode_reserve=False)
    assert hit_blocks(report) == 2  # Only the last hits, at the third's branch.


def test_a_mamba_prefill_stops_at_a_branch_for_one_more_pass():
    related, strangers = (replay(prompts("abc", text), model="mamba") for text in ("abd", "xyz"))
    assert related.steps == strangers.steps + 1


def test_a_prefill_that_stops_at_a_branch_leaves_the_rest_of_its_pass_to_whole_prompts():
    trace = trace_of((0, 1546, 2, "abc"), (10, 1546, 2, "abd"), (10, 1600, 2, "xyz"), (10, 8000, 2, ""))
    scheduler, _, _ = build(trace, Config(model="mamba"))
    while scheduler.now < 10:
        scheduler.step()
    assert scheduler.running.ids.tolist() == [2]


def test_a_prompt_that_cannot_stop_at_its_branch_writes_its_checkpoint_at_its_end():
    trace = trace_of((0, 1034, 2, "ab"), (1, 1034, 2, "cd"), (10, 1034, 9, "ax"), (10, 1034, 9, "cx"))
    scheduler, _, _ = build(trace, Config(model="mamba"))
    while scheduler.now < 10:
        scheduler.step()
    assert (scheduler.running.branches.tolist(), scheduler.running.checkpoints.tolist()) == ([512], [1024])


def test_the_chunks_before_a_branch_are_whole_checkpoints_apart():
    trace = trace_of((0, 1546, 2, "abc"), (10, 100, 2, ""), (10, 1546, 2, "abd"))
    scheduler, _, record = build(trace, Config(model="mamba", page_size=1, chunk_tokens=256))
    while scheduler.now < 10:
        before = record.computed_tokens
        scheduler.step()
    assert record.computed_tokens - before == 100 + 128


@pytest.mark.parametrize("layout", LAYOUTS)
def test_requests_that_bring_one_prefix_together_wait_for_the_first_to_cache_it(layout):
    trace = trace_of(*[(0, 1030, 9, "ab")] * 4, *[(0, 1030, 9, "cd")] * 3)
    assert [hit_blocks(replay(trace, **LAYOUTS[layout], decode_reserve=on)) for on in (False, True)] == [0, 6 + 4]


def test_checkpoints_that_are_not_worth_their_slots_go_as_soon_as_a_request_must_wait_for_unified_memory():
    options = {"model": "mamba", "unified": True, "state_tokens": 16, "full_tokens": 4096, "state_slots": 4}
    scheduler, _, _ = build(trace_of(*[(n / 10, 70, 400, "") for n in range(20)]), Config(**options))
    held = []
    while scheduler.now < 2:
        scheduler.step()
        held.append(scheduler.running.num_checkpoints)
    assert max(held) > 4 and held[-1] == 0


def test_a_running_request_keeps_the_checkpoint_that_it_resumed_from():
    trace = trace_of(
        (0, 522, 2, "a"), (5, 522, 200, "a"), *[(6 + n / 2, 522, 2, text) for n, text in enumerate("bcdefa")]
    )
    assert hit_blocks(replay(trace, model="mamba", state_slots=8, decode_reserve=False)) == 2


def test_a_mamba_prompt_is_cached_only_when_its_request_ends():
    trace = trace_of((0, 1040, 50, "ab"), (0.2, 1040, 50, "ab"))
    assert [hit_blocks(replay(trace, model=model)) for model in ("dense", "mamba")] == [2, 0]


def test_a_hit_saves_its_prefill_and_its_pages():
    trace = trace_of((0, 1040, 50, "ab"), (0.1, 1040, 50, "ab"))
    on, off = (replay(trace, prefix_cache=on, full_tokens=4096, token_us=1) for on in (None, False))
    assert off.modelled_seconds - on.modelled_seconds == pytest.approx(1024e-6)
    assert (off.peak_usage["full"] - on.peak_usage["full"]) * 4096 == 1024


def test_requests_that_prefill_one_prefix_together_keep_one_copy_of_it():
    config = Config(full_tokens=4096, decode_reserve=False)
    scheduler, memory, record = build(trace_of(*[(0, 1030, 9, "ab")] * 3), config)
    scheduler.step()
    scheduler.step()
    assert (record.cached_tokens, memory.free()) == (0, [4096 - 1024 - 3 * 16])


@pytest.mark.parametrize("model", ["dense", "swa"])
def test_a_request_whose_whole_prompt_was_a_second_copy_decodes_from_the_caches_pages(model):
    trace = trace_of(*[(0, 1024, 9, "ab")] * 3)
    assert replay(trace, model=model, chunk_tokens=2048, decode_reserve=False).completed == 3


@pytest.mark.parametrize(("model", "hit"), [("dense", 896), ("swa", 896), ("mamba", 768)])
def test_a_next_turn_finds_the_answer_before_it_cached_up_to_the_last_page_or_checkpoint(model, hit):
    trace = trace_of((0, 600, 300), (60, 1000, 2))
    trace = replace(trace, prefixes=[np.arange(900), np.arange(1000)], block_tokens=1)
    assert replay(trace, model=model, window=64).cache_hit_rate == hit / 1600


def test_tokens_without_keys_push_a_shared_prefix_out():
    def hits(stranger):
        return hit_blocks(
            replay(
                trace_of((0, 522, 2, "a"), (9, stranger, 2, ""), (18, stranger, 2, ""), (27, 522, 2, "a")),
                full_tokens=1600,
            )
        )

    assert (hits(300), hits(700)) == (1, 0)


def test_a_short_window_pool_evicts_cached_windows():
    options = {"model": "swa", "window": 400, "full_tokens": 8192}
    reports = [replay(prompts("a", "b", "c", "a"), window_tokens=size, **options) for size in (4096, 1200)]
    assert [hit_blocks(report) for report in reports] == [1, 0]


@pytest.mark.parametrize(("model", "pool"), [("swa", "window"), ("mamba", "state")])
@pytest.mark.parametrize(("second", "pages_left"), [("b", 512), ("ab", 1024)])
def test_pages_go_with_their_window_or_checkpoint_unless_a_longer_prefix_needs_them(model, pool, second, pages_left):
    evictor = cache_after(prompts("a", second), model=model, window=400).evictor
    assert evictor.evict(pool) and evictor.evictable().full == pages_left


@pytest.mark.parametrize(("model", "pool"), [("swa", "window"), ("mamba", "state")])
def test_a_window_or_checkpoint_ages_from_its_match_even_while_it_is_locked(model, pool):
    cache = cache_after(prompts("b", "a"), model=model, window=400)
    for request in (1, 0):
        cache.match(request, 512)
    for request in (0, 1):
        cache.let_go(request)
    cache.evictor.evict(pool)
    assert [cache.match(request, 512).cached_len for request in (0, 1)] == [512, 0]


def test_window_pages_that_a_branch_brings_back_are_not_locked_by_the_request_that_had_lost_them():
    trace = trace_of((0, 1030, 99, "ab"), (0.1, 1400, 99, "a"))
    scheduler, _, _ = build(trace, Config(model="swa", window=768))
    for _ in range(10):
        scheduler.step()
    assert (len(scheduler.running), scheduler.cache.evictor.evictable().window) == (2, 256)


def test_a_prompt_that_is_cached_whole_still_prefills_its_last_token():
    assert replay(trace_of((0, 512, 1, "a"), (9, 512, 1, "a")), model="mamba").cache_hit_rate == 0


@pytest.mark.parametrize("sizes", [{"full_tokens": 1152}, {"state_slots": 4}], ids=["pages", "state slots"])
def test_the_least_recently_used_prefix_is_evicted(sizes):
    options = {"model": "mamba", "full_tokens": 9984, "state_slots": 99} | sizes
    if "state_slots" in sizes:
        options |= {"decode_reserve": False}  # two slots to run, one more to write a checkpoint to, and the cache
    assert hit_blocks(replay(prompts("a", "b", "a", "c", "a"), **options)) == 2
    assert hit_blocks(replay(prompts("a", "b", "a", "c", "b"), **options)) == 1


def test_a_lack_of_state_slots_spills_no_pages():
    report = replay(prompts("a", "b", "c"), model="mamba", state_slots=2, host_tokens=9999)
    assert report.spills == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_spilled_prefix_is_loaded_back_and_a_dropped_one_is_not(layout):
    trace = prompts("ab", "cd", "ab")
    kept, dropped = (replay(trace, **spilling(layout) | {"host_tokens": size}) for size in (10_000, 1000))
    assert (hit_blocks(kept), kept.load_backs, kept.host_syncs) == (2, 1 + ("mamba" in kept.model), 0)
    assert (hit_blocks(dropped), dropped.load_backs) == (0, 0)


@pytest.mark.parametrize("rig", params([REFERENCE, CPU, *DEVICE[:1]]), indirect=True)
def test_a_load_back_verifies_on_each_back_end(rig):
    options = spilling("unified triple") | {"state_tokens": 128, "backend": rig.backend, "device": str(rig.device)}
    assert replay(prompts("ab", "cd", "ab"), **options).load_backs == 2


@pytest.mark.parametrize("layout", ["mamba-swa", "unified triple"])
@pytest.mark.parametrize("what", ["state", "tokens"])
@pytest.mark.parametrize("fault", ["nothing", "the wrong slot", "another prefix"])
def test_a_load_back_that_restores_the_wrong_thing_fails_verify(monkeypatch, layout, what, fault):
    load, first = Markers._load, {}

    def faulty(markers, buffer, slots, contents):
        if (buffer.ndim == 2) != (what == "state"):
            load(markers, buffer, slots, contents)
        elif fault == "the wrong slot":
            load(markers, buffer, slots - 1, contents)
        elif fault == "another prefix":
            load(markers, buffer, slots, first.setdefault(id(buffer), contents))

    trace = prompts("ab", "cd", "ef", "ab", "cd")
    assert replay(trace, **spilling(layout)).load_backs == 4
    monkeypatch.setattr(Markers, "_load", faulty)
    report = verified(trace, **spilling(layout))
    assert report.marker_mismatches > 0 and report.leaked == 0


def test_a_load_back_of_nothing_fails_verify_even_onto_the_pages_that_it_left(monkeypatch):
    match = PrefixCache.match
    monkeypatch.setattr(
        PrefixCache, "match", lambda cache, *rest: (cache.evictor.evict("full"), match(cache, *rest))[1]
    )
    monkeypatch.setattr(Markers, "load_tokens", lambda *arguments: None)
    # The ring holds the second page, then the first, and the second request takes the second alone.
    trace = trace_of((0, 512, 0, "a"), (5, 1, 0, ""), (9, 513, 0, "a"))
    report = verified(trace, model="dense", prefix_cache=True, page_size=512, full_tokens=1024, host_tokens=9999)
    assert (report.load_backs, report.marker_mismatches > 0) == (1, True)


def test_a_request_that_fits_only_without_the_cache_runs_without_it():
    # The cached checkpoint is held while it is copied, and the request needs all three slots for itself.
    report = replay(prompts("a", "a"), model="mamba", policy="eager", state_slots=3, decode_reserve=False)
    assert (report.completed, report.cache_hit_rate) == (2, 0)


def test_a_checkpoint_on_the_host_needs_no_slot_but_the_requests_own():
    options = {"policy": "eager", "state_slots": 3, "host_tokens": 9999, "decode_reserve": False}
    report = replay(prompts("a", "b", "a", "a"), model="mamba", **options)
    assert (report.completed, report.load_backs) == (4, 2)


@pytest.mark.parametrize("layout", ["dense", "swa", "mamba"])
def test_a_full_server_keeps_conversations_cached_where_stock_evicts_them_in_turn(layout):
    turns = [
        (0, 512 * (4 + turn) + 10, 30, [f"{client}/{block}" for block in range(4 + turn)]) for turn, client in TURNS
    ]
    follows = np.array([place - 24 if turn else -1 for place, (turn, _) in enumerate(TURNS)])
    trace = replace(trace_of(*turns), follows=follows, delays=np.full(len(TURNS), 0.1))
    sizes = {**LAYOUTS[layout], "full_tokens": 40_000, "window_tokens": 40_000, "state_slots": 200}
    stock, ours = (replay(trace, decode_reserve=plugin, **sizes) for plugin in (False, True))
    assert ours.cache_hit_rate > stock.cache_hit_rate + 0.25 and ours.work < 0.8 * stock.work
