"""The scheduler benchmark's arithmetic and traffic, which need no SGLang."""

import itertools
import os
import pickle
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fusedpool.bench.harness import Harness, RunFailed, Spread
from fusedpool.bench.scheduler import clock
from fusedpool.bench.scheduler.clock import MEMORY, REST, UNBILLED, Clock, Turns
from fusedpool.bench.scheduler.compare import compare
from fusedpool.bench.scheduler.job import Job, Load, Run
from fusedpool.bench.scheduler.runs import read_runs
from fusedpool.bench.scheduler.set_ups import trace_traffic
from fusedpool.replay.trace import Trace


def run(rest_us, memory_us):
    step_ns, memory_ns = (rest_us + memory_us) * 10_000, memory_us * 10_000
    return Run(
        load=Load(passes=10, prefills=1, decoded=9, waited=1),
        step_ns=step_ns,
        memory_ns=memory_ns,
        counts={},
        outputs=[10],
    )


def compared(*ours):
    runs, jobs = iter(ours), []

    def runner(job):
        jobs.append(job)
        return {"stock": run(100, 40), "ours": next(runs)}

    job = Job(server={}, configs={}, requests=[])
    return compare("", job, runner, Harness(len(ours)), counts=False, target=2), jobs


def test_the_gain_in_memory_work_does_not_depend_on_the_pace_of_a_run():
    row, jobs = compared(run(100, 10), run(300, 30), run(50, 5))
    assert (row.memory_gain, row.verdict) == (Spread(4, 4, 4), "met")
    assert row.step_gain == Spread(140 / 110, 140 / 330, 140 / 55)
    assert [job.first for job in jobs] == ["stock", "ours", "stock"]


def test_where_the_sides_take_different_passes_the_gain_in_memory_work_is_that_of_a_step():
    row, _ = compared(replace(run(25, 10), load=Load(passes=5)))  # The rest has fallen too, at the same pace.
    assert row.memory_gain.median == 2


def test_fewer_steps_of_the_same_length_are_a_gain_in_scheduler_time():
    row, _ = compared(replace(run(50, 20), load=Load(passes=5)))
    assert (row.step_gain.median, row.run_gain.median) == (1, 2)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (job := tmp_path / "job").mkdir()
    return job


def test_sides_that_wrote_different_outputs_are_not_compared(folder):
    for side, outputs in ("stock", [10]), ("ours", [9]):
        (folder / f"{side}.run").write_bytes(pickle.dumps(replace(run(100, 10), outputs=outputs)))
    with pytest.raises(RunFailed, match=r"different lengths.*the log is in"):
        read_runs(folder)


def raised(code):
    try:
        exec(compile(code, "pools.py", "exec"))
    except BaseException:
        return traceback.format_exc().replace("<module>\n", f"<module>\n    {code}\n")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (raised("assert 1 > 2"), "AssertionError from `assert 1 > 2` (pools.py:1)"),
        (raised("import absent") + raised("{}['page']"), "KeyError: 'page' (pools.py:1)"),
        (
            f"Scheduler hit an exception: {raised('1 // 0')}" + raised("raise RuntimeError('rank 0 died')"),
            "ZeroDivisionError: integer division or modulo by zero (pools.py:1)",
        ),
        (
            "Fatal Python error: Segmentation fault\n" + raised("raise EOFError"),
            "Fatal Python error: Segmentation fault",
        ),
        (raised("raise EOFError"), "it was killed, perhaps for want of memory"),
    ],
    ids=["no message", "one got over", "the scheduler's", "a crash", "killed"],
)
def test_a_failure_names_its_cause_and_keeps_its_log(log, cause, folder):
    (folder / "ours.log").write_text(log)
    with pytest.raises(RunFailed) as failed:
        read_runs(folder)
    shutil.rmtree(folder)
    said, _, kept = str(failed.value).partition("; the log is in ")
    assert said == f"the engine failed: {cause}" and log in Path(kept).read_text()


def test_a_call_is_billed_to_the_innermost_account_alone(monkeypatch):
    now = [0]
    monkeypatch.setattr(clock, "thread_time_ns", lambda: now[0])

    def spend(nanoseconds, then=lambda: None):
        now[0] += nanoseconds
        then()
        now[0] += nanoseconds

    watch = Clock()
    kernel = watch.billed(UNBILLED, lambda: spend(100))
    spend(1, watch.billed(MEMORY, lambda: spend(10, kernel)))
    watch.switch(REST)
    assert watch.nanoseconds == [2, 20, 200]


def test_two_sides_take_turns_until_one_leaves(tmp_path):
    order = []

    def side(name, other, turns):
        baton = Turns(tmp_path / name, tmp_path / other, first=name == "a")
        for _ in range(turns):
            order.append(name)
            baton.give_way()
        baton.leave()

    for name in "ab":
        os.mkfifo(tmp_path / name)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(side, "ab", "ba", [2, 4]))
    assert "".join(order) == "ababbb"


def test_a_traces_requests_keep_their_lengths_times_caps_and_shared_blocks():
    blocks = [np.array([7, 8]), np.array([7, 9]), np.array([], int)]
    trace = Trace("", np.array([0, 0.1, 1]), np.array([1100, 1024, 5]), np.array([3, 0, 9]), blocks)
    trace = replace(trace, caps=np.array([4096, 0, 9]))
    first, second, third = requests = trace_traffic(trace, 25, seed=0)
    assert [(len(each.prompt), each.new_tokens, each.arrival) for each in requests] == [
        (1100, 3, 0),
        (1024, 1, 4),
        (5, 9, 40),
    ]
    assert [each.asked_tokens for each in requests] == [4096, 1, 9]
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first.prompt, second.prompt, strict=False))
    assert len(list(shared)) == 512 and third.prompt != first.prompt[:5]
