"""Start-up: each feature serves or is left to stock, and the log says which and why."""

import logging
import re
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch.distributed as dist
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context

from fusedpool.runtime import _native, backends
from fusedpool.sglang import plugin
from fusedpool.sglang.features import reclaim
from fusedpool.sglang.features.admission.adder import BudgetAdder
from fusedpool.sglang.features.fused_step.hooks import FusedStepFeature
from fusedpool.sglang.features.pools import takeover
from fusedpool.sglang.features.state_slots.hooks import StateSlotsFeature
from fusedpool.sglang.startup import coverage, rank, status, vote
from fusedpool.sglang.startup.selection import feature_class
from tests.sglang.parts import Parts, configurator

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

USED = "admission", "pools", "fused_step", "conversations"
STOCK = ["SWATokenToKVPoolAllocator", *["PagedTokenToKVPoolAllocator"] * 2, "MambaSlotAllocator"]


class StartUp:
    def __init__(self, caplog):
        self.parts, self.caplog = Parts(4, 8, 6, states=5, ours=False), caplog
        self.configurator = configurator(is_hybrid_swa=True)

    def __call__(self):
        built = SimpleNamespace(token_to_kv_pool_allocator=self.parts.allocator, req_to_token_pool=self.parts.requests)
        with self.caplog.at_level(logging.INFO, "fusedpool"):
            plugin.configure(lambda _: built, self.configurator)
        return [record.message for record in self.caplog.records if record.name == "fusedpool"]

    def classes(self):
        allocator = self.parts.allocator
        return [type(part).__name__ for part in (allocator, *self.parts.sides, allocator.state_slots)]

    def off(self):
        """The reason for each feature that the log says is off, where some serve."""
        active, *others = self()
        reasons = dict(re.fullmatch(r"fusedpool (\w+) is off: (.*)", line).groups() for line in others)
        assert active.endswith("features " + ", ".join(name for name in USED if name not in reasons))
        return reasons

    def steps_aside(self, words):
        with self.keeping_stocks_pools():
            (line,) = self()
        assert line.startswith("fusedpool inactive: ") and words in line

    def only_admits(self, words):
        with self.keeping_stocks_pools():
            off = self.off()
        assert words in off.pop("pools") and off == {"fused_step": "it needs pools, which is off"}

    @contextmanager
    def keeping_stocks_pools(self):
        before = self.classes()
        yield
        assert self.classes() == before and not hasattr(self.parts.requests, "fusedpool_watch")
        assert self.parts.grow([(1, 0, 5)])


@pytest.fixture
def start(caplog):
    return StartUp(caplog)


def test_an_active_rank_logs_its_pools_back_end_and_tuning(start):
    assert start.classes() == STOCK
    (line,) = start()
    assert line.startswith("fusedpool active: 8 full and 6 window pages of 4, 5 state slots; cpu back end on cpu; tun")
    assert line.endswith("; features admission, pools, fused_step, conversations")
    assert start.classes() == ["WindowAdapter", "PagedAdapter", "PagedAdapter", "SlotAdapter"]


@pytest.mark.parametrize(
    ("window_pages", "states", "need_sort", "count"),
    [(None, 0, False, 8), (None, 0, True, 9), (6, 0, False, 13), (None, 5, False, 14)],
)
def test_a_server_loads_only_the_kernels_of_its_own_pools(start, monkeypatch, window_pages, states, need_sort, count):
    loaded, load = set(), backends.load_kernel
    monkeypatch.setattr(backends, "load_kernel", lambda *args: loaded.add(args[1]) or load(*args))
    start.parts = Parts(4, 8, window_pages, states=states, need_sort=need_sort, ours=False)
    assert start()[0].startswith("fusedpool active") and len(loaded) == count


def test_a_draft_worker_decides_nothing(start):
    start.configurator.is_draft_worker = True
    assert (start(), start.classes()) == ([], STOCK)


def test_the_user_can_turn_the_plugin_off(start, monkeypatch):
    monkeypatch.setenv("FUSEDPOOL_DISABLE", "1")
    start.steps_aside("FUSEDPOOL_DISABLE is set")


@pytest.mark.parametrize(
    ("variable", "value", "off"),
    [
        ("FUSEDPOOL_DISABLE_FEATURES", "Fused-Step, admission", {"fused_step", "admission", "conversations"}),
        ("FUSEDPOOL_DISABLE_FEATURES", "pools", {"pools", "fused_step"}),
        ("FUSEDPOOL_DISABLE_FEATURES", "unified", set()),
        ("FUSEDPOOL_DISABLE_RESERVE", "1", {"admission", "conversations"}),
        ("FUSEDPOOL_DISABLE_FEATURES", "conversations", {"conversations"}),
    ],
)
def test_the_user_can_turn_features_off_even_under_strict(start, monkeypatch, variable, value, off):
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    monkeypatch.setenv(variable, value)
    assert start.off().keys() == off


def test_a_misspelt_feature_stops_the_server(monkeypatch):
    monkeypatch.setenv("FUSEDPOOL_DISABLE_FEATURES", "pool")
    with pytest.raises(SystemExit, match="names 'pool', and the features are admission, pools"):
        plugin.register()


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("FUSEDPOOL_BACKEND", "cuda", "back end 'cuda' cannot run on cpu"),
        ("SGLANG_DEBUG_MEMORY_POOL", "1", "SGLANG_DEBUG_MEMORY_POOL"),
    ],
)
def test_admission_serves_where_the_environment_keeps_the_pools_out(start, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    start.only_admits(words)


def test_a_feature_with_nothing_to_do_is_not_reported(start, monkeypatch):
    start.configurator.mambaish_config = object()
    monkeypatch.setattr(StateSlotsFeature, "applies", lambda: False)
    monkeypatch.setattr(status, "objection", lambda name, traits: "changed" if name == "state_slots" else None)
    assert start.off() == {}


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("dcp_size", 2, "context-parallel"),
        *((option, "on", reason) for option, reason in coverage.UNCOVERED_OPTIONS.items()),
    ],
)
def test_an_option_that_resolves_to_something_uncovered_keeps_the_plugin_out(start, option, value, words):
    with get_context().override_server_args(page_size=4, **{option: value}, tp_size=2) as typed:
        assert getattr(typed, option) != value
        start.steps_aside(words)


def test_an_option_that_sglang_has_dropped_lets_the_plugin_in(start):
    """SGLang drops a draft window that the draft's own layers apply."""
    msgspec.Struct.__setattr__(get_context().server_args, "speculative_draft_window_size", 64)
    assert start.off() == {}


def test_admission_serves_beside_a_draft_with_a_table_of_its_own(start):
    with get_context().override_server_args(page_size=4, speculative_draft_window_size=64):
        start.only_admits("a request table of its own")


def test_the_plugin_reads_no_argument_as_it_was_typed():
    sources = Path(plugin.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if "server_args" in path.read_text()]


def test_padded_context_parallelism_keeps_the_plugin_out(start, monkeypatch):
    monkeypatch.setattr(coverage, "is_cp_sharded_padded", lambda: True)
    start.steps_aside("context-parallel")


def test_an_encoder_decoder_model_is_covered_at_page_size_1(start):
    start.configurator.model_config.is_encoder_decoder = True
    with get_context().override_server_args(page_size=1):
        assert start.off() == {}


def subclass(part, **methods):
    part.__class__ = type("Custom", (type(part),), methods)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: setattr(s.parts.allocator, "device", "xpu"), "no kernels for xpu"),
        (lambda s: subclass(s.parts.allocator), "no adapter for Custom"),
        (lambda s: subclass(s.parts.sides[0]), "no adapter for Custom"),
        (lambda s: subclass(s.parts.requests), "no adapter for Custom"),
        (lambda s: subclass(s.parts.allocator.state_slots), "no adapter for Custom"),
        (lambda s: s.parts.allocator.state_slots.alloc(1), "something was allocated"),
        (lambda s: s.parts.sides[1].alloc(4), "something was allocated"),
        (lambda s: subclass(s.parts.allocator.get_kvcache(), translate_loc_from_full_to_swa=abs), "no adapter for abs"),
    ],
)
def test_admission_serves_on_pools_that_have_no_adapter(start, change, words):
    change(start)
    start.only_admits(words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: subclass(s.parts.allocator, swa_available_size=lambda _: 99), "Custom counts its memory"),
        (lambda s: setattr(s.configurator.model_config, "is_encoder_decoder", True), "encoder-decoder"),
        (lambda s: s.configurator.model_config.hf_config.architectures.append("UnlimitedOCRV2"), "Unlimited-OCR"),
    ],
)
def test_a_model_or_an_allocator_that_counts_otherwise_keeps_the_plugin_out(start, change, words):
    change(start)
    start.steps_aside(words)


def test_an_untested_version_keeps_the_plugin_out(start, monkeypatch):
    monkeypatch.setattr(status, "sglang_version", lambda: "2.0.0")
    start.steps_aside("SGLang 2.0.0 is untested")


def test_a_kernel_that_disagrees_with_the_reference_keeps_the_pools_out(start, monkeypatch):
    monkeypatch.setattr(_native, "launch_evict", _native.launch_release)
    start.only_admits("a kernel failed its check: evict differs from the reference")


def test_a_failure_after_the_kv_pool_is_built_leaves_stock_whole(start, monkeypatch):
    def no_memory(*args, **kwargs):
        raise MemoryError("no room for\nthe state pool")

    monkeypatch.setattr(takeover, "MambaPool", no_memory)
    start.only_admits("start-up failed: MemoryError: no room for the state pool")


@pytest.mark.parametrize("name", ["renamed", "on_idle"], ids=["missing", "hooked already"])
def test_a_hook_that_does_not_take_turns_only_its_feature_off(start, monkeypatch, name):
    target = f"sglang.srt.managers.scheduler.Scheduler.{name}"
    monkeypatch.setattr(FusedStepFeature, "hooks", lambda _: {target: print})
    monkeypatch.setitem(HookRegistry._hooks, target, [])
    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched | {target})
    assert start.off() == {"fused_step": f"the hook on {target} did not take"}


def test_a_long_list_of_changes_is_cut_short_for_the_log(start, monkeypatch):
    changes = ", ".join(["srt/file.py:function"] * 50)
    monkeypatch.setattr(status, "objection", lambda name, traits: changes if name == "admission" else None)
    reason = start.off()["admission"]
    assert reason.endswith("function, and more, which `fusedpool doctor` lists") and len(reason) <= 300


def test_each_feature_starts_before_those_that_it_needs_even_where_no_status_can_be_published(start, monkeypatch):
    started = []
    for name in USED:
        monkeypatch.setattr(feature_class(name), "start", lambda *_, name=name: started.append(name))
    monkeypatch.setattr(reclaim, "start", lambda _: started.append("reclaim"))
    monkeypatch.setattr(rank, "Rank", None)
    assert start()[-1].startswith("fusedpool cannot publish its status")
    with suppress(AttributeError):  # SGLang's own loop needs a real scheduler.
        Scheduler.run_event_loop(SimpleNamespace(token_to_kv_pool_allocator=start.parts.allocator))
    assert started == ["reclaim", "conversations", "fused_step", "pools", "admission"]


@pytest.mark.parametrize(("name", "state"), [("admission", "fusedpool_admission"), ("pools", "fusedpool_recovery")])
def test_a_feature_keeps_the_state_that_another_has_brought(name, state):
    allocator = SimpleNamespace(**{state: "brought"})
    feature_class(name)(configurator(), frozenset()).start(SimpleNamespace(token_to_kv_pool_allocator=allocator))
    assert vars(allocator) == {state: "brought"}


@pytest.fixture
def later_release(monkeypatch):
    """Its code passes for unchanged, even where `make sglang-upgrade` runs these tests on another SGLang."""
    monkeypatch.setattr(status.fingerprint, "changes", lambda *_: [])
    monkeypatch.setattr(status, "sglang_version", lambda: "1.0.2")


@pytest.mark.usefixtures("later_release")
def test_a_later_release_that_behaves_as_stock_keeps_every_feature(start):
    assert start.off() == {}


@pytest.mark.usefixtures("later_release")
def test_admission_is_off_on_a_release_whose_adder_goes_another_way_for_ours(start, monkeypatch):
    usual = BudgetAdder.__base__.add_one_req

    def needs_its_own_offset(adder, req, **kwargs):
        adder.memory_budget.total_offset += 100 * isinstance(adder, BudgetAdder)
        return usual(adder, req, **kwargs)

    monkeypatch.setattr(BudgetAdder.__base__, "add_one_req", needs_its_own_offset)
    off = start.off()
    assert off.keys() == {"admission", "conversations"} and off["admission"].startswith(
        "at start-up, an admission pass came to"
    )


@pytest.mark.usefixtures("later_release")
def test_the_pools_are_off_on_a_release_that_clears_a_freed_row_behind_the_tables_back(start, monkeypatch):
    def clearing(cache, req, **_):
        cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx] = 0

    monkeypatch.setattr(UnifiedRadixCache, "on_release", clearing)
    start.only_admits("at start-up")


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)


@pytest.mark.usefixtures("second_of_two_ranks")
def test_a_rank_steps_aside_with_one_that_has_no_feature_left(start, monkeypatch):
    monkeypatch.setattr(vote, "_rounds", iter([0, 0]))
    vote.ask_other_ranks({"admission": "no compiler"}, all_off=True)
    start.steps_aside("no compiler (rank 1)")


@pytest.mark.usefixtures("second_of_two_ranks")
def test_pools_built_a_second_time_get_a_verdict_of_their_own():
    verdicts = [vote.ask_other_ranks({"pools": reason}, all_off=True) for reason in ("first", "second")]
    assert [verdict["pools"] for verdict in verdicts] == ["first (rank 1)", "second (rank 1)"]


def lose_the_store(monkeypatch, method):
    def lost(*args):
        raise ConnectionError("reset")

    store = {"set": print, "add": lambda *args: 2, "get": lambda key: b"{}", "compare_set": lambda *args: args[-1]}
    monkeypatch.setattr(dist, "PrefixStore", lambda *args: SimpleNamespace(**store | {method: lost}))


@pytest.mark.usefixtures("second_of_two_ranks")
def test_a_rank_that_loses_the_store_before_its_vote_is_counted_steps_aside(start, monkeypatch):
    lose_the_store(monkeypatch, "add")
    start.steps_aside("the ranks could not compare notes: ConnectionError: reset")


@pytest.mark.usefixtures("second_of_two_ranks")
def test_only_a_rank_whose_vote_has_counted_stops_rather_than_guess_the_verdict(start, monkeypatch):
    lose_the_store(monkeypatch, "compare_set")
    with pytest.raises(vote.Undecided, match="reset"):
        start()
    monkeypatch.setenv("FUSEDPOOL_DISABLE", "1")
    start.steps_aside("FUSEDPOOL_DISABLE is set")


def test_strict_asks_for_every_feature_that_applies_unless_the_plugin_is_turned_off(start, monkeypatch):
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    subclass(start.parts.requests)
    with pytest.raises(RuntimeError, match=r"FUSEDPOOL_STRICT is set.*pools: there is no adapter for Custom"):
        start()
    monkeypatch.setenv("FUSEDPOOL_DISABLE", "1")
    assert start()[-1] == "fusedpool inactive: FUSEDPOOL_DISABLE is set"


def test_a_missing_start_up_hook_is_reported_and_under_strict_ends_the_process(monkeypatch, caplog):
    monkeypatch.setattr(plugin, "POOLS_BUILT", f"{plugin.POOLS_BUILT}_renamed")
    plugin.register()
    assert caplog.messages[-1].startswith("fusedpool inactive: the start-up hook did not take")
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    with pytest.raises(SystemExit, match="FUSEDPOOL_STRICT is set"):
        plugin.register()
