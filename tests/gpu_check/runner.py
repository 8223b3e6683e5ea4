"""Runs steps against one deadline, and keeps their report up to date, so that one is there however the run ends."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 570
FINE = ("ok", "skipped")
ENTRY_POINTS = "[sglang.srt.plugins]\nfusedpool = fusedpool.sglang.plugin:register\n"
_MAX_LOG_CHARS = 200_000
_SECONDS_BETWEEN_SAVES = 2


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # after which it is taken to hang
    command: list[str]
    skip: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    vital: bool = False  # nothing after it can run if it fails


@dataclass
class Result:
    step: Step
    status: str = "NOT RUN"  # or "ok", "skipped", "FAILED", "TIMED OUT" or "CUT SHORT"
    seconds: float = 0
    log: str | None = None

    def __str__(self):
        detail = (self.step.skip or "") if self.log is None else f"{self.seconds:4.0f} s"
        return f"{self.step.name:14} {self.status:9} {detail}".rstrip()


def run_steps(steps, report, seconds):
    results = [Result(step, "skipped") if step.skip else Result(step) for step in steps]
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as name, suppress(KeyboardInterrupt):
        scratch = Path(name)
        env = _environment(scratch)

        def save():
            parts = ["fusedpool gpu-check", "\n".join(map(str, results))]
            parts += [f"== {r.step.name}: {shlex.join(r.step.command)}\n{r.log}" for r in results if r.log is not None]
            parts += [f"== tuned table: {path.name}\n{path.read_text()}" for path in scratch.glob("*.json")]
            report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")

        save()
        for result in results:
            if not result.step.skip and time.monotonic() < deadline:
                _run(result, deadline, env, save)
            print(result, flush=True)
            if result.step.vital and result.status != "ok":
                break
    return results


def _environment(scratch):
    """SGLang finds the checkout's plugin though it is not installed, and the user's own tuned tables are left alone."""
    (package := scratch / "fusedpool-0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: fusedpool\nVersion: 0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    path = os.pathsep.join(filter(None, [str(ROOT), str(scratch), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "FUSEDPOOL_TUNED_DIR": str(scratch), "PYTHONUNBUFFERED": "1"}


def _run(result, deadline, env, save):
    step, began = result.step, time.monotonic()
    end = min(began + step.seconds, deadline)
    result.status = "CUT SHORT"  # until it ends in another way
    with tempfile.NamedTemporaryFile() as log:

        def note():
            result.seconds = time.monotonic() - began
            result.log = Path(log.name).read_text(errors="replace")[-_MAX_LOG_CHARS:]
            save()

        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(step.command, cwd=ROOT, env=env | step.env, start_new_session=True, **streams)
        try:
            while process.returncode is None and (left := end - time.monotonic()) > 0:
                note()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _SECONDS_BETWEEN_SAVES))
            if process.returncode is not None:
                result.status = "FAILED" if process.returncode else "ok"
            elif end < deadline:
                result.status = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers and engines that it has started
            process.wait()
            note()
