"""The processes that compile. What they make is checked in `tests/runtime/test_compile.py`."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.rig.tools import ROOT

# The job fails at once, and its worker then waits for another.
PARENT = """
import os, signal
from fusedpool.autotune.resources import Target, compile_all
from fusedpool.tuning.settings import Setting
for _ in compile_all(Target("sm_90"), [("free", Setting("cpu"))]):
    print("ready", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_the_compilers_end_with_a_tuner_that_is_killed():
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], **options) as parent:
        try:
            assert parent.stdout.readline() == b"ready\n"
            # multiprocessing's resource tracker holds standard error open for as long as any worker lives.
            parent.communicate(timeout=30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
