"""Who wins, on a rigged clock and with planted kernels."""

from itertools import pairwise

import pytest
import torch

from fusedpool.autotune import search
from fusedpool.autotune.buckets import make_buckets
from fusedpool.autotune.contest import Contest
from fusedpool.autotune.space import candidates
from fusedpool.autotune.traffic import Traffic
from fusedpool.autotune.workloads import Workload, forms_of, sizes_for
from fusedpool.kernels.ops import NEVER_SPREAD, OPERATIONS
from fusedpool.runtime.backends import with_settings
from fusedpool.runtime.device import open_device
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.files import TunedTable, format_table, parse_table
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting, default_buckets, setting_for
from tests.rig import tools
from tests.rig.tables import DEFAULT, H100, LONG, MI300X, SHORT, described_gpu, plant, rig_clock

pytestmark = pytest.mark.usefixtures("host_widths")


def host():
    return open_device("cpu")


def tune(operation="free", sizes=(64,)):
    return search.tune_operation(operation, sizes, host, ["cpu"], search.QUICK)


def winners(tuned):
    return [outcome.winner for outcome in tuned.outcomes]


def does_nothing(kernel):
    return lambda blocks, args: None


def drops_the_last_slot(kernel):
    return lambda blocks, args: kernel(blocks, (*args[:-1], args[-1] - 1))


def misnames_faults(kernel):
    return lambda blocks, args: kernel(blocks, ((*args[0][:2], args[0][2] ^ 1), *args[1:]))


def does_not_compile(kernel):
    raise RuntimeError("while compiling\nerror: too many registers")


@pytest.mark.parametrize(
    ("operation", "flaw", "reason"),
    [
        ("free", does_nothing, "differs from the reference at size 64"),
        ("free", drops_the_last_slot, "differs from the reference at size 64"),
        ("free", misnames_faults, "fails the self-check: free differs from the reference"),
        ("free", does_not_compile, "does not compile: error: too many registers"),
        ("free", lambda kernel: lambda blocks, args: 1 / 0, "fails at size 64: division by zero"),
    ],
)
def test_a_fast_but_wrong_candidate_is_dropped_and_the_next_best_wins(monkeypatch, operation, flaw, reason):
    rig_clock(monkeypatch, lambda setting, size: {SHORT: 1, LONG: 5}.get(setting, 10))
    assert winners(tune(operation)) == [SHORT]
    plant(monkeypatch, operation, SHORT, flaw)
    tuned = tune(operation)
    assert (winners(tuned), tuned.dropped) == ([LONG], {SHORT: reason})


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_workload_passes_the_host_kernel_and_catches_one_that_does_nothing(monkeypatch, operation):
    plant(monkeypatch, operation, SHORT, does_nothing)
    contest = Contest(operation, host, "cpu")
    contest.set_size(sizes_for(operation, quick=False)[:2][-1])
    assert not contest.admit(SHORT)
    assert [contest.dropped[s] for s in candidates("cpu", operation) if not contest.admit(s)] == []


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_workload_has_the_size_that_the_launcher_will_see(operation):
    for size in sizes_for(operation, quick=True):
        for form in forms_of(operation, size):
            traffic = Traffic()
            call = form(host(), traffic.backend).prepare()
            traffic.calls.clear()
            call()
            ((work, calls),) = traffic.calls.pop(operation).items()
            assert 0.9 * size <= work <= 1.25 * size and calls == 1
            assert set(traffic.calls) == ({"release", "evict", "decode"} if operation == "step" else set())


def test_a_winner_that_proves_wrong_at_a_later_size_leaves_the_table(monkeypatch):
    rig_clock(monkeypatch, lambda setting, size: 1 if setting == SHORT else 10)
    plant(monkeypatch, "free", SHORT, lambda kernel: lambda n, args: args[-1] > 1000 or kernel(n, args))
    tuned = tune(sizes=(64, 1024))
    assert winners(tuned) == [SHORT, DEFAULT]
    assert tuned.choices == {"cpu": (Bucket(ANY_WORK, DEFAULT),)}


def test_a_candidate_that_wrecks_the_device_is_named_and_ends_the_search(monkeypatch):
    def illegal_address(*args, **kwargs):
        raise RuntimeError("illegal address")

    def wreck(blocks, args):
        monkeypatch.setattr(torch, "zeros", illegal_address)
        illegal_address()

    plant(monkeypatch, "free", SHORT, lambda kernel: wreck)
    with pytest.raises(RuntimeError, match="cpu fails at size 64: illegal address, and left the device unusable"):
        tune()


@pytest.mark.parametrize(("time", "noise", "winner"), [(90, 4, SHORT), (90, 6, DEFAULT), (98, 0, DEFAULT)])
def test_the_default_stays_unless_beaten_by_more_than_the_noise(monkeypatch, time, noise, winner):
    rig_clock(monkeypatch, lambda setting, size: time if setting == SHORT else 100, noise)
    assert winners(tune()) == [winner]


def test_a_lucky_win_must_be_repeated(monkeypatch):
    times = iter([50, 100])
    rig_clock(monkeypatch, lambda setting, size: next(times) if setting == SHORT else 100)
    assert winners(tune()) == [DEFAULT]


def test_the_reset_and_the_set_up_are_outside_the_timed_region(monkeypatch):
    now = [0]

    def costs(nanoseconds):
        def replace(kernel):
            return lambda *args: (now.__setitem__(0, now[0] + nanoseconds), kernel(*args))[1]

        return replace

    monkeypatch.setattr("fusedpool.profiles.timing.perf_counter_ns", lambda: now[0])
    plant(monkeypatch, "extend", DEFAULT, costs(1_000_000))
    plant(monkeypatch, "free", DEFAULT, costs(7000))
    plant(monkeypatch, "free", SHORT, costs(3000))
    contest = Contest("free", host, "cpu")
    contest.set_size(64)
    scores = contest.time([DEFAULT, SHORT], search.QUICK)
    assert [score.total for score in scores.values()] == [7, 3]


@pytest.mark.parametrize("properties", [H100, MI300X], ids=["H100", "MI300X"])
def test_on_a_described_gpu_host_and_device_time_pick_the_variant_and_where_to_spread(monkeypatch, properties):
    tools.package("triton")
    gpu = described_gpu(monkeypatch, properties, memory="cpu")
    tried = set()

    def cost(setting, size):
        """The C++ is cheaper to launch, Triton runs faster, and one block is best up to about 400 items."""
        tried.add(setting)
        launch = 8 if setting.variant == "triton" else 4
        odd = (setting.block, setting.threads, setting.waves_per_eu) != (256, 256, 0)
        return launch * (3 if setting.spread else 1) + odd, size / launch / (1000 if setting.spread else 12)

    rig_clock(monkeypatch, cost)
    tuned = search.tune_operation("free", (64, 1024, 4096), gpu.open, ["triton", gpu.variant], search.QUICK)
    assert not tuned.dropped
    assert {setting.variant for setting in tried} == {"triton", gpu.variant}
    assert any(setting.waves_per_eu for setting in tried) == (properties is MI300X)
    small, large = tuned.choices["auto"][:2]
    assert (small.setting, large.setting) == (Setting(gpu.variant), Setting(gpu.variant, spread=True))
    assert 256 < small.max_work < 512
    assert {bucket.setting.variant for bucket in tuned.choices["triton"]} == {"triton"}


def test_a_steps_frees_go_apart_from_the_size_at_which_that_is_faster(monkeypatch):
    gpu = described_gpu(monkeypatch, H100, memory="cpu")
    monkeypatch.setattr(search, "candidates", lambda *args, **kw: [s for s in candidates(*args) if s.block == 256])
    rig_clock(monkeypatch, lambda setting, size: (30, 1) if setting.spread else (10, size / 500))
    tuned = search.tune_operation("step", sizes_for("step", quick=True), gpu.open, ["cuda"], search.QUICK)
    table = parse_table(format_table(TunedTable(key_of(gpu.open()), {"step": tuned.choices})))
    assert not tuned.dropped

    def backend(device, operations):
        launcher = with_settings("cuda", {})(device, operations)
        launcher.use("step", table.operations["step"]["cuda"])
        return launcher

    for size, frees in (8192, []), (16_384, ["release"] + ["evict"] * 3):
        call = forms_of("step", size)[0](gpu.open(), backend).prepare()
        gpu.log.clear()
        call()
        *apart, last = (launch[:2] for launch in gpu.logged("launch"))
        assert ([operation for operation, _ in apart], last) == (frees, ("step", 1))


def test_no_candidate_spreads_an_operation_that_cannot_and_the_defaults_are_candidates():
    for operation in OPERATIONS:
        for variant in ("cpu", "triton", "cuda", "hip"):
            space = candidates(variant, operation, amd=True)
            assert {bucket.setting for bucket in default_buckets(variant, operation)} <= set(space)
            if OPERATIONS[operation].phases == NEVER_SPREAD and operation != "step":
                assert not any(setting.spread for setting in space)


def test_a_winner_speaks_only_for_sizes_near_its_own():
    narrow, defaults = Setting("triton", 64, 64), default_buckets("triton", "free")
    for size in (1024, 32_768):
        buckets = make_buckets({size: (narrow, 1.5)}, defaults)
        assert all(a.max_work < b.max_work for a, b in pairwise(buckets)) and buckets[-1].max_work == ANY_WORK
        for work in (1, size // 2, size // 2 + 1, size * 2, size * 2 + 1, 1 << 27):
            assert setting_for(buckets, work) == (
                narrow if size // 2 < work <= size * 2 else setting_for(defaults, work)
            )


def test_a_candidate_that_writes_no_result_is_not_seen_to_give_the_last_ones():
    def idle():
        torch.arange(512)  # The next tensor of this size is likely to get its memory.
        return torch.empty(512, dtype=torch.int64)

    (seen,) = Workload(lambda: idle, list).observe()
    assert seen == torch.full((512,), 2**63 - 1).numpy().tobytes()
    assert not torch.are_deterministic_algorithms_enabled()
