"""Finds the cause of a failed run in its logs, and keeps them."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fusedpool.bench.harness import RunFailed

_SCHEDULER_FAILED = "Scheduler hit an exception"  # The client then fails too, with nothing to add.
# A traceback's last frame, and the first line of its exception.
_RAISED = re.compile(
    r'^  File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?: {4}(?P<code>.*)\n)?(?: {4}.*\n)*(?P<error>\S.*)', re.M
)
_CRASHED = re.compile(r"^Fatal Python error: .*", re.M)


def failure(what: str, logs: Sequence[Path]) -> RunFailed:
    """An error that says `what` went wrong, with the path of a lasting copy of `logs`."""
    with tempfile.NamedTemporaryFile("w", prefix="fusedpool-bench-", suffix=".log", delete=False) as kept:
        kept.writelines(f"==== {log.stem} ====\n{_read(log)}\n" for log in logs)
    return RunFailed(f"{what}; the log is in {kept.name}")


def cause_in(logs: Sequence[Path]) -> str:
    texts = list(map(_read, logs))
    for text in texts:
        if found := _RAISED.search(text.partition(_SCHEDULER_FAILED)[2]):
            return _describe(found)
    for text in texts:
        if crash := _CRASHED.search(text):
            return crash[0]
        # The run may have survived earlier exceptions. An EOFError is the client's view of a killed scheduler.
        if (raised := list(_RAISED.finditer(text))) and not raised[-1]["error"].startswith("EOFError"):
            return _describe(raised[-1])
    return "it was killed, perhaps for want of memory"


def exception_in(text: str) -> str | None:
    """The last exception whose traceback is in `text`."""
    raised = list(_RAISED.finditer(text))
    return _describe(raised[-1]) if raised else None


def _describe(raised: re.Match[str]) -> str:
    error = raised["error"].strip()
    if ": " not in error and raised["code"]:  # The exception has no message.
        error += f" from `{raised['code']}`"
    return f"{error} ({Path(raised['file']).name}:{raised['line']})"


def _read(log: Path) -> str:
    return log.read_text(errors="replace")
