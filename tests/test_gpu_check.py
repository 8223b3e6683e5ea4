import os
import re
import signal
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from importlib.util import find_spec
from textwrap import dedent

import pytest
import torch

from fusedpool.kernels.ops import OPERATIONS
from fusedpool.runtime import markers
from fusedpool.tuning.settings import Setting
from tests.gpu_check import environment, pack, precompile, runner, streams
from tests.gpu_check.__main__ import chosen, main
from tests.gpu_check.environment import ROOT
from tests.gpu_check.report import status_line
from tests.gpu_check.runner import run_steps
from tests.gpu_check.schedule import Machine, Needs, Progress, Step, next_to_go, too_large
from tests.gpu_check.steps import steps_for
from tests.rig.fake_gpu import FakeGpu
from tests.rig.project import PROJECT

HANG = "import time; time.sleep(600)"
ONE_AT_A_TIME, H100 = Machine(1, 0), Machine(24, 74)


def step(name, code, seconds=60, **options):
    return Step(name, seconds, [sys.executable, "-c", code], **options)


@pytest.fixture
def run(tmp_path):
    """Gives the statuses that the report lists, and all of it."""

    def run(*steps, seconds=120, machine=ONE_AT_A_TIME):
        results = run_steps(steps, machine, tmp_path / "report", seconds)
        report = (tmp_path / "report").read_text()
        assert report.splitlines()[2 : 2 + len(steps)] == list(map(status_line, results))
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


def test_a_step_does_not_run_after_one_that_it_needs_has_failed(run):
    steps = step("build", "exit(1)"), step("later", "", after=("build",)), step("other", "")
    assert run(*steps, machine=H100)[0] == ["FAILED", "NOT RUN", "ok"]


def test_steps_run_side_by_side(run, tmp_path):
    meet = f"import os; os.chdir({str(tmp_path)!r}); open('%s', 'w')\nwhile not os.path.exists('%s'): pass"
    assert run(step("a", meet % ("a", "b"), 20), step("b", meet % ("b", "a"), 20), machine=H100)[0] == ["ok", "ok"]


def test_a_timed_stage_waits_for_the_other_steps_with_its_clock_stopped(tmp_path):
    asking, done = str(tmp_path / "asking"), str(tmp_path / "done")
    timed = f"from tests.gpu_check.stages import *; open({asking!r}, 'w'); wait_for(1); open({done!r})"
    slow = f"import os, time\nwhile not os.path.exists({asking!r}): pass\ntime.sleep(1); open({done!r}, 'w')"
    steps = step("timed", timed, stages=(Needs(), Needs(alone=True))), step("slow", slow)
    run = run_steps(steps, H100, tmp_path / "report", 60)
    assert [progress.status for progress in run] == ["ok", "ok"]
    job = runner.Job(waiting := Progress(step("waits", HANG, seconds=0)), tmp_path, {})
    job.advance()
    waiting.waiting = True
    job.look()
    assert (waiting.seconds, waiting.ended) == (0, False)
    job.end("CUT SHORT")


def test_a_step_too_large_for_the_gpu_is_skipped_with_the_sizes(run):
    statuses, report = run(step("large", "", stages=(Needs(), Needs(1, 62))), machine=Machine(4, 36))
    assert statuses == ["skipped"] and "it needs 62 GiB of GPU memory, and there are 36" in report


@pytest.mark.parametrize("machine", [H100, Machine(24, 135), Machine(3, 18), Machine(1, 63)], ids=str)
@pytest.mark.parametrize("first_to_end", [0, -1])
def test_every_step_gets_its_turn_within_the_machine_and_timed_ones_alone(machine, first_to_end):
    run = [Progress(step) for step in steps_for("cuda", machine) if not too_large(step, machine)]
    running, timed = [], []
    while running or next_to_go(run, machine):
        while progress := next_to_go(run, machine):
            progress.stage, progress.waiting = progress.stage + 1, False
            running.append(progress)
        assert sum(progress.holds.gpu_gib for progress in run) <= machine.gpu_gib
        assert len(running) == 1 or sum(progress.holds.processes for progress in run) <= machine.processes
        assert len(running) == 1 or not any(progress.holds.alone for progress in run)
        progress = running.pop(first_to_end)
        timed += [progress.step.name] if progress.holds.alone else []
        if progress.stage + 1 < len(progress.step.stages):
            progress.waiting = True
        else:
            progress.status, progress.ended = "ok", True
    assert {progress.status for progress in run} == {"ok"}
    large = ["race-dense", "race-mamba"] if machine.gpu_gib > 62 else []
    assert sorted(timed[:-3]) == [*large, "race-small"] and timed[-3:] == ["bench", "scheduler", "tune"]


def test_what_a_step_finds_leads_the_report_though_its_log_is_cut(run):
    code = "from tests.gpu_check.report import tell; tell('1.5' + 'x\\n  ours'); print('noise\\n' * 50000)"
    _, report = run(step("race", code))
    assert "\n-- race\n1.5x\n  ours\n\n== race" in report and len(report) < 110_000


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
    paths = {word for step in steps_for("cuda", H100) for word in step.command if word.startswith("tests/")}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_chosen_steps_run_after_the_build_and_those_that_fail_are_named(monkeypatch, capsys, tmp_path):
    steps = [step("build", ""), step("left", "exit(1)"), step("chosen", "exit(1)", after=("build",))]
    monkeypatch.setattr("tests.gpu_check.__main__.steps_for", lambda *_: steps)
    assert main(["--device", "cpu", "--report", str(tmp_path / "report"), "--steps", "chosen"]) == 1
    assert "pass ARGS='--steps chosen'" in capsys.readouterr().out and "build" in (tmp_path / "report").read_text()


def test_the_steps_are_those_that_the_manual_names_and_each_can_be_chosen():
    steps = steps_for("cuda", H100)
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/gpu-check.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(.*?)`", "".join(cells))) == sorted(step.name for step in steps)
    assert [step.name for step in chosen(steps, ["tune", "window"])] == ["build", "unpack", "compile", "window", "tune"]


@pytest.mark.parametrize(("names", "status"), [([], 0), (["--steps", "tune"], 1)])
def test_a_timing_that_the_deadline_takes_fails_the_check_only_if_asked_for(
    monkeypatch, capsys, tmp_path, names, status
):
    monkeypatch.setattr("tests.gpu_check.__main__.steps_for", lambda *_: [step("tune", HANG, spare=True)])
    monkeypatch.setattr("tests.gpu_check.__main__.TOTAL_SECONDS", 0.1)
    assert main(["--device", "cpu", "--report", str(tmp_path / "report"), *names]) == status
    assert "pass ARGS='--steps tune'" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["page_size=64", "[1]"])
def test_server_arguments_that_are_no_json_object_are_refused_before_any_step(monkeypatch, capsys, text):
    monkeypatch.setenv("GPU_CHECK_SERVER", text)
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "cpu"])
    assert "GPU_CHECK_SERVER must be a JSON object" in capsys.readouterr().err


def test_an_engine_step_finds_the_packed_sglang_and_the_stand_ins(run, tmp_path, monkeypatch):
    (module := tmp_path / "packed.py").write_text("NAME = 'the packed' + ' one'")
    with tarfile.open(tmp_path / "site.txz", "w:xz") as archive:
        archive.add(module, "sglang/srt/__init__.py")
        archive.add(module, "sglang/__init__.py")
    for owner in (pack, environment):
        monkeypatch.setattr(owner, "ARCHIVE", tmp_path / "site.txz")
        monkeypatch.setattr(owner, "UNPACKED", tmp_path / "site")
    monkeypatch.setattr(environment, "find_spec", lambda name: None)
    monkeypatch.setattr(pack, "PYTHON", "2.7")
    with pytest.raises(SystemExit, match=r"is for Python 2\.7"):
        pack.unpack()
    monkeypatch.setattr(pack, "PYTHON", "{}.{}".format(*sys.version_info))
    pack.unpack()
    code = "import sglang.srt, flashinfer.norm, sitecustomize; print(sglang.srt.NAME, sitecustomize.__file__)"
    statuses, report = run(step("engine", code, sglang=True))
    assert statuses == ["ok"] and f"the packed one {environment.STAND_INS}" in report


@pytest.mark.skipif(
    not find_spec("triton") or bool(find_spec("sgl_kernel")), reason="it needs Triton, and no sgl_kernel"
)
def test_the_stand_ins_equal_torchs_norm_and_a_missing_one_is_named():
    code = """
        import sgl_kernel, torch
        x, residual, weight = torch.randn(3, 96)[:, :48], torch.randn(3, 48), torch.randn(48)
        for prefix, scale in (("", weight), ("gemma_", 1 + weight)):
            norm = lambda rows: torch.nn.functional.rms_norm(rows, [48], scale, 1e-6)
            torch.testing.assert_close(getattr(sgl_kernel, prefix + "rmsnorm")(x, weight), norm(x))
            total = x + residual
            getattr(sgl_kernel, prefix + "fused_add_rmsnorm")(x, residual, weight)
            torch.testing.assert_close((x, residual), (norm(total), total))
        sgl_kernel.topk_softmax()
    """
    env = os.environ | {"PYTHONPATH": str(environment.STAND_INS), "TRITON_INTERPRET": "1"}
    error = subprocess.run([sys.executable, "-c", dedent(code)], env=env, capture_output=True, text=True).stderr
    assert error.endswith("sgl_kernel.topk_softmax is not installed, and has no stand-in\n")


def test_the_compile_step_builds_each_default_kernel_and_the_tuners_for_tune(monkeypatch):
    monkeypatch.setattr(precompile, "why_unusable", lambda variant, device: variant != "triton")
    defaults = precompile.kernels("cuda", "default")
    assert [operation for operation, _ in defaults] == list(OPERATIONS)
    assert set(defaults) < set(precompile.kernels("cuda", "all"))
    assert "failed" not in precompile._build("cpu", ("alloc", Setting("cpu")))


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


def test_the_check_lists_its_steps_in_a_checkout_that_is_not_yet_built():
    program = "import sys; sys.modules['fusedpool'] = None; from tests.gpu_check.__main__ import main; main(['--help'])"
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0 and "race-small" in ran.stdout, ran.stderr
