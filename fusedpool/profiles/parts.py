"""Lets one process of `profile run --tool torch` ask the others to write their traces.

Each process records its trace in parts, and holds the current part in memory. It keeps a marker file for that part, and
locks the marker if it can write on request. Another process asks by putting a byte in the marker, and waits until the
marker is gone or unlocked. A lock ends with its process, however the process ends.
"""

import fcntl
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 120.0  # A rank may never answer: its device can be waiting for another rank that has stopped.
_SUFFIX = ".recording"


class Marker:
    """Says that this process holds events which are not yet in the file `trace`."""

    def __init__(self, trace: Path, *, answers: bool) -> None:
        self._path = trace.with_suffix(_SUFFIX)
        self._file = self._path.open("wb")
        if answers:
            with suppress(OSError):  # Some network file systems have no locks. The marker then counts as locked.
                fcntl.flock(self._file, fcntl.LOCK_EX)

    def is_asked(self) -> bool:
        with suppress(OSError):
            return self._path.stat().st_size > 0
        return False

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self.close()

    def close(self) -> None:
        self._file.close()


def collect(folder: Path) -> None:
    """Have every live process write the part that it is recording, and wait for that."""
    deadlines = {marker: _ask(marker) + PATIENCE_SECONDS for marker in folder.glob(f"*{_SUFFIX}") if _is_held(marker)}
    tell_at = time.monotonic() + 1
    while any(time.time() < deadline and _is_held(marker) for marker, deadline in deadlines.items()):
        if time.monotonic() > tell_at:
            tell_at = float("inf")
            print("fusedpool: waiting for the last of the trace to be written", file=sys.stderr)
        time.sleep(0.05)


def collect_before_each_kill(folder: Path) -> None:
    """SGLang ends its schedulers with SIGKILL, just after Ctrl-C and in `Engine.shutdown`, whatever they are writing.

    All parts are collected, since a process that dies may take its children with it.
    """

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        if event in ("os.kill", "os.killpg") and arguments[1] == signal.SIGKILL:
            collect(folder)

    sys.addaudithook(audit)


def clear_markers(folder: Path) -> int:
    """Remove the markers that the command left. Returns their number: the parts that were never written."""
    markers = list(folder.glob(f"*{_SUFFIX}"))
    for marker in markers:
        marker.unlink(missing_ok=True)
    return len(markers)


def _ask(marker: Path) -> float:
    """Ask for the part. Returns the time of the first request, so that one shutdown's kills share one deadline."""
    with suppress(OSError), marker.open("r+b", buffering=0) as file:
        if not file.read(1):
            file.write(b"?")
        return marker.stat().st_mtime
    return 0.0


def _is_held(marker: Path) -> bool:
    try:
        with marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
