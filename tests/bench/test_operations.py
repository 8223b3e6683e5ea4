import pytest

from fusedpool.bench.harness import Harness, RunFailed, Spread
from fusedpool.bench.operations import cases
from fusedpool.bench.operations import compare as comparing
from fusedpool.bench.operations.cases import CASES
from fusedpool.bench.operations.ours import OurAllocator
from fusedpool.bench.operations.plain import PlainAllocator
from fusedpool.profiles.timing import Timing

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.operation}-{case.setting}")


def find(operation, setting):
    (case,) = (case for case in CASES if (case.operation, case.setting) == (operation, setting))
    return case


def measure(case, rig, repeats=1):
    return comparing.compare(case, rig, Harness(repeats))


@every_case
def test_every_row_matches_the_plain_baseline_in_one_launch_and_no_sync(case, plain_rig):
    row = measure(case, plain_rig)
    assert (row.ours.launches, row.ours.host_syncs, row.against, row.target) == (1, 0, "plain", None)


@pytest.mark.sglang
@every_case
def test_every_row_matches_stock_and_carries_its_target(case, stock_rig):
    row = measure(case, stock_rig)
    assert (row.against, row.target) == ("sglang", case.target)


@pytest.mark.parametrize(
    ("operation", "full_tokens", "window_tokens"),
    [
        ("alloc", -4096, -4096),
        ("extend", -32 * 256, -32 * 256),
        ("decode", -256 * 64, -256 * 64),
        ("release", 32 * 1024, 32 * 1024),
        ("free_segments", 32 * 1024, 32 * 1024),
        ("free", 4096, 4096),
        ("evict", 0, 256 * 128),
        ("free_window", 0, 4096),
        ("translate", 0, 0),
    ],
)
def test_each_call_does_the_work_that_its_row_states_from_the_same_state(
    operation, full_tokens, window_tokens, plain_rig
):
    idle = 1_048_576 - 256 * 1024
    for trial in find(operation, "page 64 window").build(plain_rig):
        for _ in range(3):
            call = trial.prepare()
            assert trial.snapshot()["free tokens"].tolist() == [idle, idle]
            trial.result = call()
            assert trial.snapshot()["free tokens"].tolist() == [idle + full_tokens, idle + window_tokens]


class FreesLess(PlainAllocator):
    def free(self, slots):
        return super().free(slots[1:])


class ForgetsTheTable(PlainAllocator):
    def decode(self, ranges):
        return self.alloc(len(ranges.rows))


class ReturnsOtherSlots(PlainAllocator):
    def alloc(self, num_tokens):
        call = super().alloc(num_tokens)
        return lambda: call().flip(0)


class NeverRestores(PlainAllocator):
    def free_segments(self, segments):
        return lambda: None


@pytest.mark.parametrize(
    ("side", "operation", "setting", "cause"),
    [
        (FreesLess, "free", "page 1", "disagree on the free tokens"),
        (ForgetsTheTable, "decode", "page 1", "disagree on the table"),
        (ReturnsOtherSlots, "alloc", "page 64", "disagree on the result"),
        (NeverRestores, "alloc", "page 64", "the last timed call"),
    ],
)
def test_a_baseline_that_does_other_work_gets_no_row(side, operation, setting, cause, plain_rig):
    with pytest.raises(RunFailed, match=cause):
        measure(find(operation, setting), plain_rig._replace(open_baseline=side))


def test_a_failed_audit_gets_no_row(plain_rig, monkeypatch):
    class FreesTwice(OurAllocator):
        def release(self, ranges):
            call = super().release(ranges)
            return lambda: call() or call()

    monkeypatch.setattr(cases, "OurAllocator", FreesTwice)
    with pytest.raises(RunFailed, match="freed where it holds padding"):
        measure(find("release", "page 64"), plain_rig)


def test_a_gain_compares_the_two_sides_of_each_run_whichever_went_first(plain_rig, monkeypatch):
    runs = iter([(200, 10), (300, 20), (100, 10)])

    def time_trials(trials, *_):
        baseline_us, our_us = next(runs)
        return [Timing(our_us if trial.pools else baseline_us, 0, 0) for trial in trials]

    monkeypatch.setattr(comparing, "time_trials", time_trials)
    row = measure(find("release", "page 64"), plain_rig._replace(baseline="sglang"), repeats=3)
    assert (row.gain, row.ours.host_us) == (Spread(15, 10, 20), Spread(10, 10, 20))
    assert (row.target, row.verdict) == (15, "unclear")
