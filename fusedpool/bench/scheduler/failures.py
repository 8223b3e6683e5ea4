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
        if exceptions := exceptions_in(text.partition(_SCHEDULER_FAILED)[2]):
            return exceptions[0]
    for text in texts:
        if crash := _CRASHED.search(text):
            return crash[0]
        # The run may have survived earlier exceptions. An EOFError is the client's view of a killed scheduler.
        if (exceptions := exceptions_in(text)) and not exceptions[-1].startswith("EOFError"):
            return exceptions[-1]
    return "it was killed, perhaps for want of memory"


def exceptions_in(text: str) -> list[str]:
    """One line for each traceback in `text`."""
    lines = []
    for file, line, code, error in _RAISED.findall(text):
        source = f" from `{code}`" if code and ": " not in error.strip() else ""  # for an exception with no message
        lines.append(f"{error.strip()}{source} ({Path(file).name}:{line})")
    return lines


def _read(log: Path) -> str:
    return log.read_text(errors="replace")
