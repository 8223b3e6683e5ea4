"""A real server on a CPU, started on a plan's flags to deploy, and a plan from what that server says of itself."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from fusedpool.cli import main
from tests.sglang.engines import model_path
from tests.sglang.forked import run_forked
from tests.sglang.test_server import ask, flags, free_port, wait_until

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")

LOG = [(30 + 37 * n % 200, 3 + n % 5) for n in range(8)]  # prompt and output tokens
CONTEXT = 2048  # of the test models
# A few MB are left for the pools.
GPU = "--gpu 3.5 --mem-fraction-static 0.5 --weights-gb 0.997 --chunk-tokens 512"


def serve(model, planned_flags, requests):
    """Call in a forked process. Returns how many tokens each request got, and the text of /server_info."""
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    port = free_port()
    load_plugins()
    arguments = prepare_server_args(flags(model, port, skip_server_warmup=True) + planned_flags.split())
    multiprocessing.Process(target=run_server, args=(arguments,)).start()

    def info():
        with suppress(OSError):
            return ask(port, "server_info")

    def generate(prompt, output):
        sampling = {"temperature": 0, "max_new_tokens": output, "ignore_eos": True}
        body = {"input_ids": [3 + (prompt + n) % 500 for n in range(prompt)], "sampling_params": sampling}
        return len(json.loads(ask(port, "generate", body))["output_ids"])

    text = wait_until(info)
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(generate, *zip(*requests, strict=True))), text


def plan_of(capsys, log, options):
    assert main(["replay", str(log), "--time-unit", "s", "--json", *options.split()]) == 0
    return json.loads(capsys.readouterr().out)["plan"]


@pytest.mark.parametrize("model", ["swa", "gdn"])
def test_a_server_on_the_flags_serves_the_log_and_a_whole_context_and_gives_its_pools_back(tmp_path, capsys, model):
    rows = "".join(f"{n / 100},{prompt},{output}\n" for n, (prompt, output) in enumerate(LOG))
    (tmp_path / "log.csv").write_text(f"timestamp,input_length,output_length\n{rows}")
    plan = partial(plan_of, capsys, tmp_path / "log.csv")
    best = plan(f"--model-config {model_path(model)} {GPU} --fit")["best_split"]
    requests = [*LOG, (CONTEXT - 8, 8)]
    (outputs, info), start_up = run_forked(serve, model, best["sglang_flags"], requests)
    assert outputs == [output for _, output in requests]

    (tmp_path / "info.json").write_text(info)
    (tmp_path / "server.log").write_text(start_up)
    window = "--window 32" if model == "swa" else ""  # The log does not give it.
    for options in f"--server-info {tmp_path / 'info.json'}", f"--server-info {tmp_path / 'server.log'} {window}":
        again = plan(f"{options} --fit")
        assert (again["running"]["sizes"], again["context_tokens"]) == (best["sizes"], CONTEXT)
        assert best["sglang_flags"].endswith(again["best_split"]["sglang_flags"])
