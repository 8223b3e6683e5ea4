"""Starts the worker and hands it jobs."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusedpool.bench.scheduler.job import SIDES, Job, Run, RunFailed
from fusedpool.sglang.status import BACKEND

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
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}
_CAUSE = re.compile(r"^(?!EOFError)[\w.]*(?:Error|Exception|SteppedAside|RunFailed)\b.*", re.MULTILINE)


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
                raise RunFailed(f"SGLang does not import: {_cause([Path(log.name)])}")
            if not all((folder / f"{side}.run").exists() for side in SIDES):
                raise RunFailed(f"the engine failed: {_cause(sorted(folder.glob('*.log')))}")
            return {side: pickle.loads((folder / f"{side}.run").read_bytes()) for side in SIDES}

        with worker:  # Closing its input ends it.
            yield run


def _cause(logs: list[Path]) -> str:
    text = "\n".join(log.read_text(errors="replace") for log in logs)
    found = _CAUSE.search(text)
    return found[0] if found else "it was killed, perhaps for want of memory"
