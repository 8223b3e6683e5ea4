"""Real engines under SGLang's strict memory checks. Stock's greedy tokens are transformers', the oracle here."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from tests.rig.tools import ROOT
from tests.sglang.run_engine import ENVIRONMENT, SERVER, count_matches, model_path

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")

PATIENCE = 900  # seconds
INTERPRET = {"TRITON_INTERPRET": "1"}
TIGHT = {"swa_full_tokens_ratio": 0.15, "chunked_prefill_size": 64, "schedule_conservativeness": 0.1}
BURST = {
    "max_total_tokens": 16384,
    "swa_full_tokens_ratio": 0.1,
    "max_running_requests": 48,
    "chunked_prefill_size": 256,
}
LAZY = {"mamba_radix_cache_strategy": "extra_buffer_lazy", "mamba_track_interval": 64}


@contextmanager
def launched(arguments, log, environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FUSEDPOOL_", "TRITON_"))}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env={**inherited, **ENVIRONMENT, **environment},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def lines_of(log):
    return re.findall(r"fusedpool (?:active|inactive|contained).*", log.read_text())


@pytest.fixture
def serve(tmp_path):
    def serve(model, *scripts, count=8, new=40, env=None, active=True, faults=0, **server):
        report, log = tmp_path / "report", tmp_path / "log"
        spec = {"model": model, "scripts": scripts, "count": count, "new": new, "report": str(report)}
        spec["server"] = {"page_size": 16, **server}
        with launched(["tests.sglang.run_engine", json.dumps(spec)], log, env or {}) as process:
            assert process.wait(PATIENCE) == 0, log.read_text()[-6000:]
        run = SimpleNamespace(**json.loads(report.read_text()), lines=lines_of(log))
        run.ranks = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("report.rank*"))]
        assert run.matched == len(run.outputs) >= count
        decisions = [line.partition(":")[0] for line in run.lines if "contained" not in line]
        assert decisions == ["fusedpool active" if active else "fusedpool inactive"] * server.get("tp_size", 1)
        for rank in run.ranks:
            assert {name.endswith("Adapter") for name in rank["allocators"]} == {active}
            assert all(pool["launches"] and pool["steps"] == rank["steps"] for pool in rank["pools"])
            assert sum(pool["faults"] for pool in rank["pools"]) == faults
        return run

    return serve


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_dense_model_serves_through_aborts_and_a_cache_flush(serve, page_size):
    run = serve("dense", "turns", "aborts", "flush", "turns", page_size=page_size)
    assert run.cached and run.aborted == 12


def test_two_ranks_keep_the_same_books(serve):
    first, second = serve("dense", "turns", tp_size=2, env={"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}).ranks
    assert first == second


@pytest.mark.parametrize(
    ("page_size", "env"), [(16, {}), (1, {}), (16, {"SHIM_TRITON": "1", **INTERPRET})], ids=["16", "1", "gpu-paths"]
)
def test_a_tight_window_pool_serves_with_few_retractions(serve, page_size, env):
    assert serve("swa", "turns", new=120, page_size=page_size, env=env, **TIGHT).retractions <= 4  # stock: 18 or 28


def test_a_window_model_serves_through_retractions_aborts_and_a_cache_flush(serve):
    env = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25", "SGLANG_SWA_EVICTION_INTERVAL": "8"}
    run = serve("swa", "aborts", "flush", "turns", new=60, enable_mixed_chunk=True, chunked_prefill_size=64, env=env)
    assert run.retractions and run.aborted == 12 and run.ranks[0]["overlap"]


def test_the_triton_kernels_serve_in_the_interpreter(serve):
    env = {"FUSEDPOOL_BACKEND": "triton", "SGLANG_SWA_EVICTION_INTERVAL": "8", **INTERPRET}
    assert "triton back end" in serve("swa", "turns", count=4, new=50, env=env, **TIGHT).lines[0]


@pytest.mark.parametrize("new", [12, 24])
def test_a_burst_that_stock_retracts_is_served_with_no_retraction(serve, new):
    stock = serve("swa", "burst", count=40, new=new, env={"FUSEDPOOL_DISABLE": "1"}, active=False, **BURST)
    ours = serve("swa", "burst", count=40, new=new, **BURST)
    assert ours.outputs == stock.outputs
    assert ours.retractions == 0 < stock.retractions


def test_a_lazy_mamba_model_serves(serve):
    run = serve("gdn", "turns", new=70, env=INTERPRET, max_mamba_cache_size=40, **LAZY)
    assert run.cached and run.ranks[0]["allocators"] == ["PagedAdapter", "SlotAdapter"]


def test_streaming_sessions_on_a_lazy_mamba_model_leak_nothing(serve):
    options = {"enable_streaming_session": True, "max_mamba_cache_size": 40, **LAZY}
    run = serve("gdn", "sessions", "aborts", new=30, env=INTERPRET, **options)
    assert (len(run.outputs), run.aborted) == (9, 13) and run.cached


def test_unified_memory_is_left_to_stock(serve):
    options = {"enable_unified_memory": True, "attention_backend": "triton", **LAZY}
    run = serve("gdn", "turns", count=4, new=8, env=INTERPRET, active=False, **options)
    assert run.lines == ["fusedpool inactive: SGLang's unified memory has an allocator of its own"]


def test_a_window_model_serves_with_the_radix_cache_off(serve):
    assert serve("swa", "turns", new=60, disable_radix_cache=True, **TIGHT).cached == 0


def test_speculative_decoding_serves(serve):
    options = {"speculative_num_draft_tokens": 4, "speculative_ngram_max_bfs_breadth": 1, "attention_backend": "triton"}
    assert serve(
        "dense", "repeats", count=2, new=10, env=INTERPRET, speculative_algorithm="NGRAM", **options
    ).drafts_accepted


def test_the_hierarchical_cache_loads_pages_and_peers_back(serve):
    options = {"hicache_ratio": 4, "hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
    assert serve(
        "swa", "revisits", new=20, enable_hierarchical_cache=True, max_total_tokens=1024, **options
    ).loaded_back


def test_a_server_whose_prefix_cache_keeps_the_pool_full_never_syncs(serve):
    env = {"SGLANG_CHECK_KV_PAGE_INVARIANTS": "0"}  # That check reads the free list.
    run = serve("swa", "revisits", new=20, max_total_tokens=1024, env=env)
    assert run.cached < 8 * 112  # Some prompts were evicted before they came back.
    assert run.ranks[0]["pools"][0]["host_syncs"] == 0


def test_a_double_free_is_logged_once_and_the_server_serves_on(serve):
    # That check is there to stop a server with a wrong count.
    env = {"PLANT_DOUBLE_FREE": "1", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "0"}
    _, fault = serve("dense", "turns", env=env, faults=2).lines
    assert re.match(r"fusedpool contained a fault: page \d+ was freed twice \(free_segments, step \d+\)", fault)


def launch_server(port):
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in SERVER.items()]
    return ["sglang.launch_server", f"--model-path={model_path('dense')}", f"--port={port}", *flags]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_an_unchanged_launch_server_serves_from_fusedpool(port, tmp_path):
    log, prompt = tmp_path / "log", list(range(3, 40))
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with launched(launch_server(port), log, {}) as process:
        deadline = time.monotonic() + PATIENCE
        while "ready to roll" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    (line,) = lines_of(log)
    assert line.startswith("fusedpool active: 2048 full pages of 1; cpu back end")
    assert count_matches("dense", [(prompt, answer["output_ids"])]) == 1


def test_under_strict_a_server_that_would_step_aside_does_not_start(port, tmp_path):
    log, env = tmp_path / "log", {"FUSEDPOOL_STRICT": "1", "SGLANG_DEBUG_MEMORY_POOL": "1"}
    with launched(launch_server(port), log, env) as process:
        assert process.wait(PATIENCE) != 0
    assert "FUSEDPOOL_STRICT is set, and fusedpool cannot serve: SGLANG_DEBUG_MEMORY_POOL" in log.read_text()
