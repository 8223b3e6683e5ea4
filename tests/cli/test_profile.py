import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from fusedpool.cli import main
from fusedpool.profiles.capture import default_tool
from tests.profiles.calls import RANGES
from tests.profiles.samples import write_nsys, write_rocpd, write_rocprofv3
from tests.profiles.workers import RECORDED, SIZES
from tests.rig.tools import ROOT, package

AWKWARD = ["two words", "$(touch hit); `touch hit` > hit", "--json", "*"]
REPLAYED = {
    *("extend", "step", "release", "translate", "fill_slots", "count_mismatches", "tick"),
    *("acquire", "track", "commit", "release_states", "settle", "audit"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """No profiler is on PATH but those given to this: programs that note their arguments, and copy `result` out."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for variable in ("PATH", "CUDA_HOME", "ROCM_PATH"):
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "result").mkdir()

    def install(name):
        (folder / name).write_text(
            f"#!{sys.executable}\nimport json, os, shutil, sys\n"
            "json.dump([os.environ['FUSEDPOOL_PROFILE'], *sys.argv[1:]], open('arguments', 'w'))\n"
            "shutil.copytree('result', 'out put', dirs_exist_ok=True)\n"
        )
        (folder / name).chmod(0o755)

    return install


@pytest.mark.parametrize("command", ["run", "summarize"])
def test_help_gives_an_example(run, command):
    assert f"fusedpool profile {command}" in run(f"profile {command} --help").out.partition("Example")[2]


def test_the_summary_shows_operations_kernels_and_syncs(run, tmp_path):
    status, out, err = run("profile summarize", write_nsys(tmp_path))
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["kernels", "5", "in", "2,581", "ns"] in rows
    assert ["evict", "2", "192", "1.5", "0.4", "1", "0"] in rows
    assert ["fusedpool_evict", "2", "0.1", "0.4"] in rows
    assert ["free", "cudaStreamSynchronize", "1", "0.5", "NO"] in rows
    assert ["settle", "cudaEventSynchronize", "1", "0.8", "yes"] in rows
    assert err == "warning: host sync inside fusedpool.free: 1 x cudaStreamSynchronize, 0.5 us\n"


def test_what_a_profile_lacks_or_repeats_is_a_warning_and_in_the_json(run, tmp_path):
    write_rocpd(write_rocprofv3(tmp_path))
    status, out, err = run("profile summarize --json", tmp_path)
    (warning,) = json.loads(out)["warnings"]
    assert status == 0 and "counted once" in warning and f"warning: {warning}\n" in err


def test_json_is_one_object_with_the_totals(run, tmp_path):
    result = json.loads(run("profile summarize --json", write_rocprofv3(tmp_path)).out)
    assert (result["tool"], result["kernels"], result["kernel_time_ns"]) == ("rocprofv3", 5, 2581)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("summarize gone.sqlite", "gone.sqlite: No such file"),
        ("summarize", "Missing argument"),
        ("run --tool perf", "'perf' is not one of"),
        ("run --tool nsys", "nsys is not on PATH; install Nsight Systems"),
        ("run --tool rocprofv3", "rocprofv3 is not on PATH; install ROCm"),
        ("run --tool ncu --output 50%p", "would take the %"),
        ("run -- no-such-server", "cannot run 'no-such-server'"),
        ("run --output bin", "bin is not empty"),
        ("run --output bin/ncu", "cannot use bin/ncu as a folder"),
    ],
)
def test_bad_input_is_one_line_and_status_2_and_leaves_nothing(run, install, tmp_path, words, cause):
    install("ncu")
    status, out, err = run(f"profile {words}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert {path.name for path in tmp_path.iterdir()} == {"bin", "result"}


@pytest.mark.parametrize(
    ("tool", "write", "flags"),
    [
        ("nsys", write_nsys, {"profile", "--trace=cuda,nvtx", "--export=sqlite", "--output={}/nsys"}),
        ("rocprofv3", write_rocprofv3, {"--kernel-trace", "--hip-trace", "--marker-trace", "csv", "{}", "--"}),
        (
            "ncu",
            lambda folder: (folder / "ncu.ncu-rep").touch(),
            {"--kernel-name=regex:^fusedpool_", "--export={}/ncu"},
        ),
    ],
)
def test_a_tool_gets_the_command_word_for_word_and_its_output_is_read(run, install, tmp_path, tool, write, flags):
    install(tool)
    write(tmp_path / "result")
    status, out, _ = run(f"profile run --json --tool {tool} --output", "out put", "--", sys.executable, *AWKWARD)
    switch, *arguments = json.loads((tmp_path / "arguments").read_text())
    assert (status, switch, arguments[-5:]) == (0, "1", [sys.executable, *AWKWARD])
    assert {flag.format(tmp_path / "out put") for flag in flags} <= set(arguments[:-5])
    assert json.loads(out)["kernels"] == (None if tool == "ncu" else 5)
    assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize(
    ("gpu", "hip", "installed", "chosen"),
    [
        (False, None, "nsys", "torch"),
        (True, None, "nsys", "nsys"),
        (True, "7", "nsys", "torch"),
        (True, "7", "rocprofv3", "rocprofv3"),
    ],
)
def test_the_default_tool_suits_the_gpu(install, monkeypatch, gpu, hip, installed, chosen):
    install(installed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert default_tool() == chosen


def test_a_default_run_is_a_real_trace_of_a_replay_with_every_operation(tmp_path):
    command = [sys.executable, "-m", "fusedpool", "profile", "run", "--tool", "torch", "--json"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    result = json.loads(finished.stdout)  # The replay's own report went to standard error.
    rows = {row["name"]: row for row in result["by_operation"]}
    assert REPLAYED <= rows.keys() and rows["step"]["mean_size"] == 24
    assert all(row["expected"] for row in result["by_sync"])
    events = [event for file in result["files"] for event in json.loads((tmp_path / file).read_text())["traceEvents"]]
    assert sum(event["name"] == "fusedpool.step" for event in events) == rows["step"]["calls"] > 0


def test_real_nsight_systems_shows_every_operation_and_its_size(run, tmp_path, monkeypatch):
    if not shutil.which("nsys"):
        pytest.skip("Nsight Systems is not on PATH")
    package("nvtx")
    monkeypatch.chdir(ROOT)
    out = run("profile run --tool nsys --json --output", tmp_path, sys.executable, "-m", "tests.profiles.calls").out
    sizes = {row["name"]: row["mean_size"] for row in json.loads(out)["by_operation"]}
    assert sizes == dict(RANGES) | {"release": 1.5}


@pytest.mark.slow
def test_each_process_of_a_command_leaves_its_ranges_once_however_it_ends(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    command = [sys.executable, "-m", "tests.profiles.workers"]
    status = main(["profile", "run", "--tool", "torch", "--output", str(tmp_path), *command])
    events = [event for file in tmp_path.iterdir() for event in json.loads(file.read_text())["traceEvents"]]
    sizes = [int(event["args"]["Concrete Inputs"][0]) for event in events if event["name"] == "fusedpool.fits"]
    assert (status, sorted(sizes)) == (0, [SIZES[name] for name in RECORDED])
    err = capfd.readouterr().err
    assert err.count("UserWarning: the torch tool records one thread") == 1
    # `crashes` and `deaf` lose their call. `crashes_after_a_part` had begun a new part, and `killed_in_a_range` may.
    assert re.search("[34] of the command's processes ended before writing the last part", err)


@pytest.mark.slow
def test_a_worker_that_outlives_the_command_is_asked_for_its_part(run, tmp_path):
    script = """if True:
        import fusedpool, os, sys, time
        fusedpool.profiles.recorder.IDLE_SECONDS = 600
        heard, tell = os.pipe()
        if os.fork():
            sys.exit(os.read(heard, 1) != b"!")
        fusedpool.PagePool(8).alloc(3)
        os.write(tell, b"!")
        for _ in range(600):
            time.sleep(0.05)
            if any(name.endswith(".json") for name in os.listdir(sys.argv[1])):
                break
        os._exit(0)
    """
    status, out, err = run("profile run --tool torch --json --output", tmp_path, sys.executable, "-c", script, tmp_path)
    assert (status, json.loads(out)["ranges"], err) == (0, 1, "")


def test_the_commands_status_is_passed_on_and_an_empty_profile_is_explained(run, tmp_path):
    status, _, err = run("profile run --tool torch --output", tmp_path, sys.executable, "-c", "exit(7)")
    assert status == 7 and "ended with status 7" in err
    status, _, err = run("profile run --tool torch --output", tmp_path, sys.executable, "-c", "")
    assert status == 0 and "no process called a pool" in err


def test_ctrl_c_ends_a_server_and_still_gives_its_summary(tmp_path):
    ready = tmp_path / "ready"
    server = "import fusedpool, sys, time; fusedpool.PagePool(8).alloc(3); open(sys.argv[1], 'w'); time.sleep(120)"
    command = [sys.executable, "-m", "fusedpool", "profile", "run", "--tool", "torch", "--json"]
    with subprocess.Popen(
        [*command, sys.executable, "-c", server, ready],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        while not ready.exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        result = json.loads(process.communicate()[0])
    assert (process.returncode, result["ranges"]) == (130, 1)
