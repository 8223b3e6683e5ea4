"""`fusedpool profile` on a live server."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.rig.tools import ROOT
from tests.sglang.forked import ENVIRONMENT, PATIENCE
from tests.sglang.test_server import PROMPT, flags, free_port, generate, wait_until

pytestmark = pytest.mark.sglang

DECODE_STEPS = 19  # of each request


def count_steps(trace):
    return Path(trace).read_text().count('"fusedpool.step"')


def test_the_torch_tool_keeps_a_servers_requests_through_idleness_and_ctrl_c(tmp_path):
    folder, log, port = tmp_path / "profile", tmp_path / "log", free_port()
    profile = [sys.executable, "-m", "fusedpool", "profile", "run", "--tool", "torch", "--json", "--output", folder]
    server = [sys.executable, "-m", "sglang.launch_server", *flags("dense", port, skip_server_warmup=True)]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FUSEDPOOL_")}
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*profile, "--", *server],
            cwd=ROOT,
            env=inherited | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        ) as process,
    ):
        try:
            wait_until(lambda: "ready to roll" in log.read_text() or process.poll() is not None)
            generate(port, [PROMPT])
            wait_until(lambda: any(folder.glob("*.json")) and not any(folder.glob("*.recording")))
            written_when_idle = list(folder.iterdir())
            generate(port, [PROMPT[::-1]])
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            result = json.loads(process.communicate(timeout=PATIENCE)[0])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    assert result["status"] == 130 and "ended before writing" not in log.read_text()
    steps = [count_steps(file) for file in result["files"]]
    assert sum(count_steps(file) for file in written_when_idle) == sum(steps) - DECODE_STEPS >= DECODE_STEPS
    assert [row["calls"] for row in result["by_operation"] if row["name"] == "step"] == [sum(steps)]
