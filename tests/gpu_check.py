"""`make gpu-check`: all that needs a GPU, in under ten minutes, into one report. It installs and downloads nothing."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAX_LOG_CHARS = 200_000


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # its share of the time; it also gets whatever earlier steps left
    command: list[str]
    skip: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    vital: bool = False  # nothing after it can run if it fails


@dataclass(frozen=True)
class Result:
    step: Step
    status: str  # "ok", "FAILED", "TIMED OUT" or "skipped"
    seconds: float
    log: str

    def __str__(self):
        return f"{self.step.name:10} {self.status:9} " + (
            self.log if self.status == "skipped" else f"{self.seconds:4.0f} s"
        )


def steps_for(device):
    python, on = sys.executable, ["--device", device]
    fusedpool = [python, "-m", "fusedpool"]
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow"]
    graphs, folders = "tests/runtime/test_graphs.py", ["tests/kernels", "tests/runtime", "tests/pools"]
    no_gpu = "it needs a GPU" if device == "cpu" else None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)

    def sanitized(tool):
        command = [sanitizer or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *fusedpool, "doctor", *on]
        skip = no_gpu or (None if sanitizer else "compute-sanitizer is not installed")
        # torch's caching allocator would hide an access that strays into a neighbouring tensor.
        return Step(tool, 45, command, skip, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    return [
        Step("build", 90, [python, "setup.py", "-q", "build_ext", "--inplace"], vital=True),
        Step("doctor", 70, [*fusedpool, "doctor", *on]),
        Step("graphs", 25, [*pytest, graphs], no_gpu),
        Step("tune", 150, [*fusedpool, "tune", "--quick", *on]),
        Step("bench", 45, [*fusedpool, "bench", "--quick", *on]),
        sanitized("memcheck"),
        sanitized("racecheck"),
        Step("tests", 110, [*pytest, "-k", "gpu", "--ignore", graphs, *folders], no_gpu),
    ]


def run_step(step, deadline, env):
    if step.skip:
        return Result(step, "skipped", 0, step.skip)
    began = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=env | step.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = "FAILED" if process.wait(max(deadline - began, 0)) else "ok"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it has started
                process.wait()
        log.seek(0)
        return Result(step, status, time.monotonic() - began, log.read().decode(errors="replace")[-MAX_LOG_CHARS:])


def run_steps(steps, report):
    """Write the report anew after each step, so that one is there however this ends. True if all went well."""
    results, deadline = [], time.monotonic()
    with tempfile.TemporaryDirectory() as tables:  # The user's own tables are neither used nor changed.
        env = os.environ | {"FUSEDPOOL_TUNED_DIR": tables, "PYTHONUNBUFFERED": "1"}
        for step in steps:
            deadline += step.seconds
            results.append(run_step(step, deadline, env))
            print(results[-1], flush=True)
            parts = ["fusedpool gpu-check", "\n".join(map(str, results))]
            parts += [f"== {r.step.name}: {shlex.join(r.step.command)}\n{r.log}" for r in results if not r.step.skip]
            parts += [f"== tuned table: {path.name}\n{path.read_text()}" for path in Path(tables).glob("*.json")]
            report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
            if step.vital and results[-1].status != "ok":
                break
    return all(result.status in ("ok", "skipped") for result in results)


def main(args=None):
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses what it can")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-check.txt")
    options = parser.parse_args(args)
    try:
        import torch

        if options.device == "cuda" and not torch.cuda.is_available():
            parser.exit(2, f"error: torch {torch.__version__} finds no GPU; to rehearse, pass ARGS='--device cpu'\n")
        options.report.touch()
    except ImportError:
        parser.exit(2, f"error: {sys.executable} has no torch; pass PYTHON= one that has\n")
    except OSError as error:
        parser.exit(2, f"error: cannot write {options.report}: {error.strerror}\n")
    passed = run_steps(steps_for(options.device), options.report)
    print(f"{'all passed' if passed else 'NOT all passed'}; the report is {options.report}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
