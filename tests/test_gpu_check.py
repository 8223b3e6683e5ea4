import os
import signal
import sys
from contextlib import contextmanager

import pytest
import torch

from fusedpool.runtime import markers
from tests.gpu_check import engine, runner, streams
from tests.gpu_check.__main__ import main
from tests.gpu_check.runner import ROOT, Step, run_steps
from tests.gpu_check.steps import steps_for
from tests.rig.fake_gpu import FakeGpu
from tests.rig.project import PROJECT

HANG = "import time; time.sleep(600)"


def step(name, code, seconds=60, **options):
    return Step(name, seconds, [sys.executable, "-c", code], **options)


@pytest.fixture
def run(tmp_path):
    """Gives the statuses that the report lists, and all of it."""

    def run(*steps, seconds=120):
        results = run_steps(steps, tmp_path / "report", seconds)
        report = (tmp_path / "report").read_text()
        assert report.splitlines()[2 : 2 + len(steps)] == list(map(str, results))
        return [result.status for result in results], report

    return run


def test_one_report_holds_every_step_and_the_table_though_a_step_fails(run):
    write_table = "import os; open(os.environ['FUSEDPOOL_TUNED_DIR'] + '/h100.json', 'w').write('tuned' * 2)"
    statuses, report = run(
        step("first", "exit('bro' + 'ken')"), step("no", "", skip="no tool"), step("end", write_table)
    )
    assert statuses == ["FAILED", "skipped", "ok"]
    assert "broken" in report and "no tool" in report and "h100.json\ntunedtuned" in report


def test_a_step_that_hangs_is_ended_and_the_next_still_runs(run):
    assert run(step("hangs", HANG, 0.1), step("next", ""))[0] == ["TIMED OUT", "ok"]


def test_nothing_runs_after_a_failed_build(run):
    assert run(step("build", "exit(1)", vital=True), step("later", ""))[0] == ["FAILED", "NOT RUN"]


def test_the_deadline_ends_the_run_within_ten_minutes_and_names_what_is_left(run):
    assert run(step("slow", HANG), step("later", ""), seconds=0.3)[0] == ["CUT SHORT", "NOT RUN"]
    assert runner.TOTAL_SECONDS < 590


def test_a_ctrl_c_keeps_the_finished_steps_and_what_the_running_one_has_printed(run):
    interrupt = f"import os, time; print('half' + 'way'); time.sleep(0.3); os.kill({os.getpid()}, {signal.SIGINT:d})"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        statuses, report = run(step("done", ""), step("running", f"{interrupt}; {HANG}"), step("later", ""))
    finally:
        signal.signal(signal.SIGINT, before)
    assert statuses == ["ok", "CUT SHORT", "NOT RUN"] and "halfway" in report


def test_the_report_follows_a_running_step_in_case_the_check_is_killed(run, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_SAVES", 0.01)
    watch = f"print('half' + 'way')\nwhile 'half' + 'way' not in open({str(tmp_path / 'report')!r}).read(): pass"
    assert run(step("running", watch, 20))[0] == ["ok"]


def test_steps_find_the_plugin_of_a_checkout_that_is_not_installed(run):
    code = "from importlib.metadata import entry_points as e; print(*[p.value for p in e(group='sglang.srt.plugins')])"
    statuses, report = run(Step("plugin", 60, [sys.executable, "-S", "-c", code]))
    assert statuses == ["ok"] and f"\n{PROJECT['entry-points']['sglang.srt.plugins']['fusedpool']}\n" in report


def test_the_tests_that_the_steps_name_exist():
    paths = {word for step in steps_for("cuda") for word in step.command if word.startswith("tests/")}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_chosen_steps_run_after_the_build_and_those_that_fail_are_named(monkeypatch, capsys, tmp_path):
    steps = [step("build", "", vital=True), step("left", "exit(1)"), step("chosen", "exit(1)")]
    monkeypatch.setattr("tests.gpu_check.__main__.steps_for", lambda device: steps)
    assert main(["--device", "cpu", "--report", str(tmp_path / "report"), "--steps", "chosen"]) == 1
    assert "pass ARGS='--steps chosen'" in capsys.readouterr().out and "build" in (tmp_path / "report").read_text()


def test_no_gpu_is_one_line_and_status_2(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main([])
    (line,) = capsys.readouterr().err.splitlines()
    assert "finds no GPU" in line


def test_the_streams_step_changes_pools_from_both_streams_and_leaves_their_order_to_the_pools(monkeypatch):
    gpu = FakeGpu(monkeypatch, "cuda", "cpu")

    @contextmanager
    def on(handle):
        gpu.switch_stream(handle)
        yield

    class StandIn(streams.Host):
        device = property(lambda self: gpu.open())
        scheduling, forwarding = staticmethod(lambda: on(1)), staticmethod(lambda: on(2))

    open_gpu = markers.open_device
    monkeypatch.setattr(markers, "open_device", streams.open_device)
    expected = streams.serve(streams.Host(), "cpu")
    monkeypatch.setattr(markers, "open_device", open_gpu)
    assert streams.serve(StandIn(), "cuda") == expected
    assert {(1, 2), (2, 1)} <= set(gpu.logged("wait"))


@pytest.mark.parametrize(("idle", "found"), [(None, []), ("fill_slots", ["overwritten markers"])])
def test_the_streams_step_passes_sound_kernels_and_sees_a_lost_write(monkeypatch, idle, found):
    monkeypatch.setattr(streams, "WAVES", 1)
    monkeypatch.setattr(markers, "_launcher", markers.cache(markers._launcher.__wrapped__))
    if idle:
        monkeypatch.setattr(f"fusedpool.runtime._native.launch_{idle}", lambda *args: None)
    assert streams.differences(streams.Host(), "cpu") == found


SOUND = {"outputs": [list(range(60)), [1]], "batches": [[2, 9]], "replays": 5, "overlap": True, "fusedpool": None}


@pytest.mark.parametrize(
    ("stock", "ours", "problem"),
    [
        ({}, {"outputs": [list(range(60)), [2]]}, "1 of 2 answers differ from stock's"),
        ({}, {"outputs": [[], []], "batches": []}, "rounding may be the cause"),
        ({"outputs": [[1]]}, {"outputs": [[1]]}, "too few to show a wrong page"),
        ({}, {"fusedpool": None}, "did not load the plugin"),
        ({"fusedpool": {"faults": {}}}, {}, "on stock's side too"),
        ({}, {"fusedpool": {"faults": {"not_held": 1}}}, "{'not_held': 1}"),
        ({}, {"overlap": False}, "did not overlap"),
        ({}, {"replays": 0}, "no CUDA graph was replayed"),
    ],
)
def test_an_engine_step_fails_on_a_wrong_token_and_on_a_run_that_shows_nothing(stock, ours, problem):
    (found,) = engine.problems("cuda", SOUND | stock, SOUND | {"fusedpool": {"faults": {}}} | ours)
    assert found.endswith(problem)
