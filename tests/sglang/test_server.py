"""An unchanged `python -m sglang.launch_server`, as its operator sees it over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.rig.tools import ROOT
from tests.sglang import plants
from tests.sglang.client import count_matches
from tests.sglang.engines import SERVER, model_path
from tests.sglang.forked import ENVIRONMENT, PATIENCE, Died, run_forked
from tests.sglang.runs import TWO_RANKS, lines_of, serve

pytestmark = pytest.mark.sglang

PROMPT = list(range(3, 40))


def flags(model, port, **server):
    options = {**SERVER, "model_path": model_path(model), "port": port, **server}
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ask(port, path, body=None):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()


def generate(port, prompts):
    body = {"input_ids": prompts, "sampling_params": {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}}
    return [answer["output_ids"] for answer in json.loads(ask(port, "generate", body))]


def wait_until(ready):
    deadline = time.monotonic() + PATIENCE
    while not (found := ready()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@contextmanager
def launched(arguments, log):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FUSEDPOOL_")}
    with log.open("w") as output:
        command = [sys.executable, "-m", "sglang.launch_server", *arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, env=inherited | ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_an_unchanged_launch_server_serves_from_fusedpool(tmp_path):
    log, port = tmp_path / "log", free_port()
    with launched(flags("dense", port), log) as process:
        wait_until(lambda: "ready to roll" in log.read_text() or process.poll() is not None)
        (answer,) = generate(port, [PROMPT])
    (line,) = lines_of(log.read_text())
    assert line.startswith("fusedpool active: 2048 full pages of 1; cpu back end")
    assert count_matches("dense", [(PROMPT, answer)]) == 1


def test_under_strict_a_server_that_would_step_aside_does_not_start():
    with pytest.raises(
        Died, match="FUSEDPOOL_STRICT is set, and fusedpool cannot serve in full: pools: SGLANG_DEBUG_MEMORY_POOL"
    ):
        serve("dense", env={"FUSEDPOOL_STRICT": "1", "SGLANG_DEBUG_MEMORY_POOL": "1"})


def observe(server, prepare=None):
    """Call in a forked process. Serves a few requests, and returns the plugin's series and its `/server_info`."""
    import multiprocessing

    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    port = free_port()
    if prepare:
        prepare()
    load_plugins()
    arguments = prepare_server_args(flags("swa", port, enable_metrics=True, skip_server_warmup=True, **server))
    multiprocessing.Process(target=run_server, args=(arguments,)).start()

    def status():
        with suppress(OSError):
            return json.loads(ask(port, "server_info"))["internal_states"][0]["fusedpool"]

    wait_until(status)
    generate(port, [PROMPT, PROMPT[::-1]])
    time.sleep(1)  # for the schedulers to fall idle
    families = text_string_to_metric_families(ask(port, "metrics"))
    series = [
        tuple(sample[:3]) for family in families if family.name.startswith("fusedpool") for sample in family.samples
    ]
    return series, status()


def test_each_rank_reports_its_faults_and_costs(tmp_path):
    run = partial(observe, {"tp_size": 2}, partial(plants.pad_a_decode, 5))
    (series, status), _ = run_forked(run, env={**TWO_RANKS, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert (status["active"], status["reason"], status["decode_reserve"]) == (True, None, True)
    for rank in "01":
        own = {(name, labels.get("kind")): value for name, labels, value in series if labels["tp_rank"] == rank}
        assert own["fusedpool_active", None] == own["fusedpool_faults_total", "exhausted"] == 1
        assert own["fusedpool_faults_total", "double_free"] == own["fusedpool_reserve_tokens", None] == 0
        pools = {labels["pool"] for name, labels, _ in series if name == "fusedpool_occupancy"}
        assert pools == status["occupancy"].keys() == {"full", "window"} and not status["waiting"]
        for name in ("recomputed_requests", "launches", "host_syncs"):
            assert own[f"fusedpool_{name}_total", None] == status[name] > 0


def test_a_rank_says_which_features_are_off_and_why(tmp_path):
    (series, status), _ = run_forked(
        observe, {}, env={"FUSEDPOOL_BACKEND": 'cu"da\n', "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    )
    features = {labels["feature"]: (value, labels["reason"]) for name, labels, value in series if "feature" in labels}
    assert features == {name: (each["on"], each["reason"] or "") for name, each in status["features"].items()}
    assert "there is no back end 'cu\"da\\n'" in features.pop("pools")[1] and status["active"]
    assert features.pop("fused_step") == (0, "it needs pools, which is off")
    assert features == {"admission": (1, ""), "conversations": (1, "")}
    assert {labels["pool"] for name, labels, _ in series if name == "fusedpool_occupancy"} == {"full", "window"}
