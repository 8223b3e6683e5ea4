import io
import subprocess
import sys

import pytest
import typer

from fusedpool.cli import app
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
