import errno
import io
import os
import subprocess
import sys

import pytest
import torch
import typer

import fusedpool
from fusedpool.cli import app, main
from fusedpool.cli._terminal import progress


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_gives_an_example(run, command):
    status, out, _ = run(f"{command} --help")
    assert status == 0
    assert f"fusedpool {command}" in out.partition("Example")[2]


@pytest.mark.parametrize("group", ["", "profile"])
def test_no_command_prints_the_help(run, group):
    assert run(group) == run(f"{group} --help")


@pytest.mark.parametrize("group", ["", "profile"])
def test_the_list_of_commands_cuts_no_summary_short(run, group):
    assert "..." not in run(f"{group} --help").out.partition("Commands:")[2]


@pytest.mark.parametrize("words", ["replai", "--nope", "replay --model moe", "replay --limit"])
def test_a_usage_error_is_one_line_and_status_2(run, words):
    status, out, err = run(words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and words.split()[-1] in err


def test_an_error_stays_one_unwrapped_line_whatever_the_file_name(run):
    status, _, err = run("replay", "[/red]" + "long " * 40 + "\n\x1b[2J.csv")
    assert (status, err.count("\n")) == (2, 1)
    assert "[/red]" + "long " * 39 in err and "\x1b" not in err


def test_the_module_runs_as_a_program_and_imports_nothing_that_it_does_not_use():
    command = [sys.executable, "-X", "importtime", "-m", "fusedpool", "replay", "--burst", "1x1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "typer" in imported and not imported & {"matplotlib", "triton", "cupy", "sglang"}


@pytest.mark.parametrize("at_terminal", [True, False])
def test_progress_is_drawn_only_at_a_terminal(monkeypatch, at_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: at_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress("working", 7) as on_progress:
        on_progress(3)
    assert "3/7" in stream.getvalue() if at_terminal else stream.getvalue() == ""


def unwritable(kind):
    if kind == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    reading, writing = os.pipe()
    os.close(reading)
    return writing


FAILURES = {"full disk": "No space left on device", "closed pipe": "the pipe was closed"}
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@needs_dev_full
@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.parametrize("words", ["--help", "replay --burst 1x4x2", "replay --burst 1x4x2 --json"])
def test_output_that_cannot_be_written_is_one_line_and_status_2(capsys, kind, words):
    # Closing the stream flushes it, as Python does when it exits.
    with open(unwritable(kind), "w") as out, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", sys.stderr)  # typer replaces it
        status = main(words.split())
    err = capsys.readouterr().err
    assert (status, err.count("\n")) == (2, 1) and FAILURES[kind] in err


@needs_dev_full
def test_a_warning_that_cannot_be_written_does_not_lose_the_result(capsys):
    with open(unwritable("full disk"), "w", buffering=1) as err, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", err)
        status = main(["replay", "--burst", "1x4x2", "--window", "8", "--json"])
    assert status == 0 and capsys.readouterr().out.startswith("{")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: bytearray(1 << 60), "out of memory"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "out of memory"),
        (lambda: fail(torch.OutOfMemoryError("Tried to allocate 2 GiB.\nSee the documentation")), "allocate 2 GiB"),
        (lambda: fail(OSError(errno.ENOSPC, "No space left on device", "job")), "job: No space left on device"),
    ],
)
def test_a_lack_of_memory_or_disk_in_any_command_is_one_line_and_status_2(run, monkeypatch, work, message):
    monkeypatch.setattr(app, "registered_commands", [])
    app.command("work")(work)
    status, _, err = run("work")
    assert (status, err.count("\n")) == (2, 1) and message in err


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(app, "registered_commands", [])
    app.command("work")(lambda: fail(RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        run("work")


def test_the_version_is_printed_with_no_command(run):
    assert run("--version") == (0, f"fusedpool {fusedpool.__version__}\n", "")
