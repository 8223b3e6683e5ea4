"""The clock here is a counter that the trials advance, so nothing depends on the machine's speed."""

import gc
from itertools import count, groupby
from types import SimpleNamespace

import pytest
import torch

from fusedpool.profiles import timing
from fusedpool.profiles.timing import CALLS_PER_TURN, Effort, Repeated, Timing, summarise, time_trials

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ns=0, log=[])
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: clock.ns)
    return clock


def trial(clock, name, call_us):
    def call():
        clock.log.append(name)
        clock.ns += call_us * 1000

    def calls():
        while True:
            yield call
            clock.ns += 1_000_000

    return Repeated(calls())


def test_restoring_the_state_is_not_timed(clock):
    times = time_trials([trial(clock, "a", 3), trial(clock, "b", 40)], CPU, Effort(seconds=0, turns=2))
    assert times == [Timing(host=us, device=0, noise=0) for us in (3, 40)]
    assert gc.isenabled()


def test_sides_take_equal_turns_and_alternate_who_goes_first(clock):
    time_trials([trial(clock, "a", 1), trial(clock, "b", 500)], CPU, Effort(seconds=0, turns=3))
    turns = [(name, len(list(calls)) / (1 + CALLS_PER_TURN)) for name, calls in groupby(clock.log)]
    assert turns == [("a", 1), ("b", 2), ("a", 2), ("b", 1)]


def test_turns_go_on_until_the_time_is_spent(clock):
    time_trials([trial(clock, "a", 1)], CPU, Effort(seconds=0.1, turns=1))
    assert 0.1e9 <= clock.ns < 0.11e9


def test_one_slow_call_moves_neither_the_time_nor_its_noise():
    assert summarise([1, 2, 3, 4, 1000], []) == summarise([1, 2, 3, 4, 5], []) == (3, 0, 1.57 * 2 / 5**0.5)


def test_timing_uses_one_thread_and_gives_the_others_back():
    threads, seen = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        calls = (lambda: seen.add(torch.get_num_threads()) for _ in count())
        time_trials([Repeated(calls)], CPU, Effort(seconds=0, turns=1))
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(threads)


def test_on_a_gpu_the_host_clock_skips_the_wait_and_events_follow_a_stall(clock, monkeypatch):
    def synchronize():
        clock.log.append("idle")
        clock.ns += 5_000_000

    event = SimpleNamespace(
        record=lambda: clock.log.append("record"),
        synchronize=lambda: clock.log.append("wait"),
        elapsed_time=lambda other: 0.25,
    )
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: clock.log.append("stall"))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    ((host, device, _),) = time_trials([trial(clock, "call", 3)], torch.device("cuda", 0), Effort(seconds=0, turns=1))
    assert (host, device) == (3, 250)
    by_events = ["stall", "record", "call", "record", "wait"]
    assert clock.log == ["idle", "call"] * (1 + CALLS_PER_TURN) + by_events * CALLS_PER_TURN
