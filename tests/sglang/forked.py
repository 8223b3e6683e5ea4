"""Runs a function in a process of its own that has SGLang imported already, so that an engine starts in a second."""

import importlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

PATIENCE = 400  # seconds
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
}
STRICT_CHECKS = {"SGLANG_CHECK_KV_PAGE_INVARIANTS": "1", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1"}
_READ_AT_IMPORT = {"PROMETHEUS_MULTIPROC_DIR", "PYTHONPATH", "SHIM_TRITON", "SGLANG_TEST_RETRACT"}
_PRELOAD = "tests.sglang.preload"


class Died(Exception):
    """The process ended with no result. The message is the end of its log."""


def run_forked(function, *args, env=None):
    """`function(*args)` under `env`, and all that the process and its children printed."""
    env = env or {}
    context = multiprocessing.get_context("spawn" if _READ_AT_IMPORT & env.keys() else "forkserver")
    context.set_forkserver_preload([_PRELOAD])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = context.Process(target=_run, args=(pickle.dumps((function, args)), env, folder))
        process.start()
        try:
            deadline = time.monotonic() + PATIENCE
            while process.is_alive() and time.monotonic() < deadline:
                process.join(0.1)  # Alone, it would wait for that process's own children too.
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        log = (folder / "log").read_text()
        if not (folder / "result").exists():
            raise Died(log[-6000:])
        return pickle.loads((folder / "result").read_bytes()), log


def _run(call, env, folder):
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for name in [name for name in os.environ if name.startswith("FUSEDPOOL_") and name != "FUSEDPOOL_TUNED_DIR"]:
        del os.environ[name]
    os.environ.update(env)
    importlib.import_module(_PRELOAD)
    os.environ.update(env)
    # The engine's own processes are forked too, and so inherit whatever `function` has patched.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    try:
        function, args = pickle.loads(call)
        (folder / "result").write_bytes(pickle.dumps(function(*args)))
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # The caller ends whatever is left of this process group.
