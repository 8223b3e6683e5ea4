"""Start-up: the plugin takes over everything or nothing, and says which in one line."""

import logging
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context

from fusedpool.runtime import _native, backends
from fusedpool.sglang import plugin
from fusedpool.sglang.features.pools import takeover
from fusedpool.sglang.startup import coverage, hooks, vote
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]

STOCK = ["SWATokenToKVPoolAllocator", *["PagedTokenToKVPoolAllocator"] * 2, "MambaSlotAllocator"]


class StartUp:
    def __init__(self, caplog):
        self.parts, self.caplog = Parts(4, 8, 6, states=5, ours=False), caplog
        model = SimpleNamespace(is_encoder_decoder=False, hf_config=SimpleNamespace(architectures=["Tiny"]))
        self.configurator = SimpleNamespace(is_draft_worker=False, model_config=model, mambaish_config=None)

    def __call__(self):
        built = SimpleNamespace(token_to_kv_pool_allocator=self.parts.allocator, req_to_token_pool=self.parts.requests)
        with self.caplog.at_level(logging.INFO, "fusedpool"):
            plugin.configure(lambda _: built, self.configurator)
        return [record.message for record in self.caplog.records if record.name == "fusedpool"]

    def classes(self):
        allocator = self.parts.allocator
        return [type(part).__name__ for part in (allocator, *self.parts.sides, allocator.state_slots)]

    def steps_aside(self, words):
        before = self.classes()
        (line,) = self()
        assert line.startswith("fusedpool inactive: ") and words in line
        assert self.classes() == before and not hasattr(self.parts.requests, "fusedpool_watch")
        assert self.parts.grow([(1, 0, 5)])


@pytest.fixture
def start(caplog):
    return StartUp(caplog)


def test_an_active_rank_logs_its_pools_back_end_and_tuning(start):
    assert start.classes() == STOCK
    (line,) = start()
    assert line.startswith("fusedpool active: 8 full and 6 window pages of 4, 5 state slots; cpu back end on cpu; tun")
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


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("FUSEDPOOL_DISABLE", "1", "FUSEDPOOL_DISABLE is set"),
        ("FUSEDPOOL_BACKEND", "cuda", "back end 'cuda' cannot run on cpu"),
        ("SGLANG_DEBUG_MEMORY_POOL", "1", "SGLANG_DEBUG_MEMORY_POOL"),
    ],
)
def test_the_environment_can_keep_the_plugin_out(start, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    start.steps_aside(words)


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
    assert start()[0].startswith("fusedpool active")


def test_the_plugin_reads_no_argument_as_it_was_typed():
    sources = Path(plugin.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if "server_args" in path.read_text()]


def test_padded_context_parallelism_keeps_the_plugin_out(start, monkeypatch):
    monkeypatch.setattr(coverage, "is_cp_sharded_padded", lambda: True)
    start.steps_aside("context-parallel")


def test_an_encoder_decoder_model_is_covered_at_page_size_1(start):
    start.configurator.model_config.is_encoder_decoder = True
    assert coverage.uncovered_model(start.configurator.model_config, 1) is None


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
        (lambda s: setattr(s.configurator.model_config, "is_encoder_decoder", True), "encoder-decoder"),
        (lambda s: s.configurator.model_config.hf_config.architectures.append("UnlimitedOCRV2"), "Unlimited-OCR"),
    ],
)
def test_uncovered_pools_keep_the_plugin_out(start, change, words):
    change(start)
    start.steps_aside(words)


def test_an_untested_version_keeps_the_plugin_out(start, monkeypatch):
    monkeypatch.setattr(plugin, "sglang_version", lambda: "2.0.0")
    start.steps_aside("SGLang 2.0.0 is untested")


def test_a_kernel_that_disagrees_with_the_reference_keeps_the_plugin_out(start, monkeypatch):
    monkeypatch.setattr(_native, "launch_evict", _native.launch_release)
    start.steps_aside("a kernel failed its check: evict differs from the reference")


def test_a_failure_after_the_kv_pool_is_built_leaves_stock_whole(start, monkeypatch):
    def no_memory(*args, **kwargs):
        raise MemoryError("no room for\nthe state pool")

    monkeypatch.setattr(takeover, "StatePool", no_memory)
    start.steps_aside("start-up failed: MemoryError: no room for the state pool")


@pytest.mark.parametrize("target", ["Scheduler.renamed", "Scheduler.on_idle"], ids=["missing", "hooked already"])
def test_a_hook_that_does_not_take_keeps_the_plugin_out(start, monkeypatch, target):
    target = f"sglang.srt.managers.scheduler.{target}"
    monkeypatch.setitem(hooks.HOOKS, target, hooks.run_batch)
    monkeypatch.setitem(HookRegistry._hooks, target, [])
    monkeypatch.setattr(
        HookRegistry, "_patched", HookRegistry._patched | {"sglang.srt.managers.scheduler.Scheduler.on_idle"}
    )
    start.steps_aside(f"the hook on {target} did not take")


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)


@pytest.mark.usefixtures("second_of_two_ranks")
def test_a_ready_rank_steps_aside_with_one_that_is_not(start, monkeypatch):
    monkeypatch.setattr(plugin, "_rounds", iter([0, 0]))
    plugin._ask_other_ranks("no compiler")
    start.steps_aside("no compiler (rank 1)")


@pytest.mark.usefixtures("second_of_two_ranks")
def test_pools_built_a_second_time_get_a_verdict_of_their_own():
    assert [plugin._ask_other_ranks(reason) for reason in ("first", "second")] == ["first (rank 1)", "second (rank 1)"]


@pytest.mark.usefixtures("second_of_two_ranks")
def test_ranks_that_differ_on_the_reserve_step_aside(start, monkeypatch):
    monkeypatch.setattr(plugin, "_rounds", iter([0, 0]))
    monkeypatch.setattr(plugin, "agree", lambda store, rank, world_size, reason: reason)
    assert plugin._ask_other_ranks(None) is None
    monkeypatch.setenv("FUSEDPOOL_DISABLE_RESERVE", "1")
    start.steps_aside("FUSEDPOOL_DISABLE_RESERVE differs between the ranks")


def lose_the_store(monkeypatch, method):
    def lost(*args):
        raise ConnectionError("reset")

    def compare_set(key, expected, value):
        return lost() if method == "compare_set" and key.endswith("verdict") else value.encode()

    store = SimpleNamespace(add=lost if method == "add" else lambda *args: 2, compare_set=compare_set)
    monkeypatch.setattr(dist, "PrefixStore", lambda *args: store)


@pytest.mark.usefixtures("second_of_two_ranks")
def test_a_rank_that_loses_the_store_before_it_is_counted_ready_steps_aside(start, monkeypatch):
    lose_the_store(monkeypatch, "add")
    start.steps_aside("the ranks could not compare notes: ConnectionError: reset")


@pytest.mark.usefixtures("second_of_two_ranks")
def test_only_a_ready_rank_that_loses_the_store_stops_rather_than_guess(start, monkeypatch):
    lose_the_store(monkeypatch, "compare_set")
    assert plugin._ask_other_ranks("no compiler") == "no compiler"
    with pytest.raises(vote.Undecided, match="reset"):
        start()


def test_strict_makes_stepping_aside_an_error_unless_the_plugin_is_turned_off(start, monkeypatch):
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    subclass(start.parts.requests)
    with pytest.raises(RuntimeError, match=r"FUSEDPOOL_STRICT is set.*no adapter for Custom"):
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
