"""`python -m fusedpool.bench.scheduler.worker DEVICE`: imports SGLang once, and forks an engine for each run.

Each line of standard input names a folder with a pickled `Job`. The line is echoed once each side's `Run` is there, or
one side has failed.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import select
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from fusedpool.bench.empty_packages import EmptyPackages
from fusedpool.bench.harness import SIDES
from fusedpool.bench.scheduler.job import Job
from fusedpool.sglang.startup.status import DISABLE, STRICT

_NO_KERNELS = EmptyPackages(["sgl_kernel"])


class _NoCpuOperators(torch._ops._OpNamespace):
    """Stands in for `torch.ops.sgl_kernel`, where models look up their CPU operators as they are imported."""

    def __getattr__(self, name: str) -> Any:
        return _NO_KERNELS.function("sgl_kernel", name) if name.endswith("_cpu") else super().__getattr__(name)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.setsid()
    _fork(answers, _end_with_caller)
    on_cpu = sys.argv[1] == "cpu"
    if on_cpu:  # A process that has touched a GPU cannot be forked, so there each run imports for itself.
        _preload()
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        job = pickle.loads((folder / "job").read_bytes())
        for side in SIDES:
            os.mkfifo(folder / side)
        # A GPU may have room for only one model. After a failure the other side may wait, until the caller ends it.
        for together in [SIDES] if on_cpu else [[side] for side in SIDES]:
            running = {_fork(answers, partial(_run, job, side, folder)) for side in together}
            while running:
                ended, status = os.wait()
                running = set() if status and ended in running else running - {ended}
        answers.write(line)
    os._exit(0)  # Triton would list each frozen object as a leak.


def _fork(answers: IO[str], function: Callable[[], None]) -> int:
    if child := os.fork():
        return child
    try:
        answers.close()
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _end_with_caller() -> None:
    """Kill this worker and its engines once the caller has ended, which always closes our standard input."""
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    watch.poll()
    os.killpg(0, signal.SIGKILL)


def hide_kernel_library() -> None:
    """Have SGLang import for a CPU, whichever build of its kernel library is installed."""
    sys.meta_path.insert(0, _NO_KERNELS)
    vars(torch.ops)["sgl_kernel"] = _NoCpuOperators("sgl_kernel")


def _preload() -> None:
    hide_kernel_library()
    logging.disable(logging.WARNING)  # SGLang warns of each model that cannot run on a CPU.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("fusedpool.bench.scheduler.serving")
        importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()
    logging.disable(logging.NOTSET)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None  # SGLang asks for "spawn".
    gc.freeze()  # SGLang runs the garbage collector several times as it starts.


def _run(job: Job, side: str, folder: Path) -> None:
    log = os.open(folder / f"{side}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update({DISABLE: "0", STRICT: "1"} if side == "ours" else {DISABLE: "1"})
    from fusedpool.bench.scheduler.serving import serve

    (folder / f"{side}.run").write_bytes(pickle.dumps(serve(job, side, folder)))


if __name__ == "__main__":
    main()
