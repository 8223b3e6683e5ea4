"""Starts the worker and hands it jobs."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusedpool.bench.harness import SIDES
from fusedpool.bench.scheduler.failures import cause_in, failure
from fusedpool.bench.scheduler.job import Job, Run
from fusedpool.sglang.startup.status import BACKEND

Runner = Callable[[Job], dict[str, Run]]  # by side

_EVERYWHERE = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
}
_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}


@contextmanager
def open_runner(device_type: str, backend: str) -> Iterator[Runner]:
    environment = {**os.environ, **_EVERYWHERE, **(_ON_CPU if device_type == "cpu" else {}), BACKEND: backend}
    with tempfile.TemporaryDirectory() as name, Path(name, "worker.log").open("w") as log:
        worker = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", device_type],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

        def run(job: Job) -> dict[str, Run]:
            assert worker.stdin and worker.stdout
            folder = Path(tempfile.mkdtemp(dir=name))
            (folder / "job").write_bytes(pickle.dumps(job))
            with suppress(BrokenPipeError):
                os.write(worker.stdin.fileno(), os.fsencode(f"{folder}\n"))
            if not worker.stdout.readline():
                logs = [Path(log.name)]
                raise failure(f"SGLang does not import: {cause_in(logs)}", logs)
            return read_runs(folder)

        with worker:  # The worker ends when its input is closed.
            yield run


def read_runs(folder: Path) -> dict[str, Run]:
    """What the two sides of a job left in its folder."""
    logs = sorted(folder.glob("*.log"))
    if unfinished := [side for side in SIDES if not (folder / f"{side}.run").exists()]:
        raise failure(f"the engine failed: {cause_in([log for log in logs if log.stem in unfinished])}", logs)
    runs = {side: pickle.loads((folder / f"{side}.run").read_bytes()) for side in SIDES}
    if runs["stock"].outputs != runs["ours"].outputs:
        raise failure("stock and fusedpool gave outputs of different lengths, so they did not do the same work", logs)
    return runs
