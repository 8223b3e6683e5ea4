import sys

import pytest
import torch

from tests.gpu_check import ROOT, Step, main, run_steps, steps_for


def step(name, code, seconds=60, **options):
    return Step(name, seconds, [sys.executable, "-c", code], **options)


def test_one_report_holds_every_step_and_the_table_though_a_step_fails(tmp_path):
    write_table = "import os; open(os.environ['FUSEDPOOL_TUNED_DIR'] + '/h100.json', 'w').write('tuned' * 2)"
    steps = [step("first", "exit('bro' + 'ken')"), step("absent", "", skip="no tool"), step("last", write_table)]
    assert not run_steps(steps, tmp_path / "report")
    report = (tmp_path / "report").read_text()
    statuses = [line.split()[:2] for line in report.splitlines()[2:5]]
    assert statuses == [["first", "FAILED"], ["absent", "skipped"], ["last", "ok"]]
    assert "broken" in report and "h100.json\ntunedtuned" in report
    assert run_steps(steps[1:], tmp_path / "report")


def test_a_step_that_hangs_is_ended_and_the_next_still_runs(tmp_path):
    assert not run_steps([step("hangs", "import time; time.sleep(600)", 0.1), step("next", "")], tmp_path / "report")
    assert "hangs      TIMED OUT" in (report := (tmp_path / "report").read_text()) and "next       ok" in report


def test_nothing_runs_after_a_failed_build(tmp_path):
    assert not run_steps([step("build", "exit(1)", vital=True), step("later", "")], tmp_path / "report")
    assert "later" not in (tmp_path / "report").read_text()


def test_the_steps_share_less_than_ten_minutes():
    assert sum(step.seconds for step in steps_for("cuda")) < 590


def test_the_tests_that_the_steps_name_exist():
    paths = {word for step in steps_for("cuda") for word in step.command if word.startswith("tests/")}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_no_gpu_is_one_line_and_status_2(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main([])
    (line,) = capsys.readouterr().err.splitlines()
    assert "finds no GPU" in line
