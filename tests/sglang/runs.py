"""One engine run for a test, with the checks that every run must pass."""

import re
from types import SimpleNamespace

import pytest

from tests.sglang import client
from tests.sglang.forked import STRICT_CHECKS, run_forked

pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")

TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
LAZY = {"mamba_radix_cache_strategy": "extra_buffer_lazy", "mamba_track_interval": 64}
DRAFTS = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 4,
    "speculative_ngram_max_bfs_breadth": 1,
    "attention_backend": "triton",
}
HOST_CACHE = {
    "enable_hierarchical_cache": True,
    "hicache_ratio": 4,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
}


def lines_of(log):
    return re.findall(r"fusedpool (?:active|inactive|met|retracted|emptied).*", log)


def features_off(rank):
    return {name for name, feature in rank.get("features", {}).items() if not feature["on"]}


def serve(
    model, *scripts, count=8, new=40, env=None, active=True, off=(), seed=0, prepare=None, faulty=False, **server
):
    """Every feature must serve, but those in `off`. None may if it is not to be `active`."""
    # SGLang's checks of every step are there to stop a server whose count is wrong.
    env = {"SGLANG_ENABLE_RUNNING_REQS_CHECK": "1", **({} if faulty else STRICT_CHECKS), **(env or {})}
    server = {"page_size": 16, **server}
    result, log = run_forked(client.serve, model, scripts, count, new, server, seed, prepare, env=env)
    run = SimpleNamespace(**result, lines=lines_of(log), log=log)
    assert run.matched == len(run.outputs) >= count
    decisions = [line.partition(":")[0] for line in run.lines if "active" in line]
    assert decisions == ["fusedpool active" if active else "fusedpool inactive"] * len(run.ranks)
    for rank in run.ranks:
        assert features_off(rank) == set(off), rank["features"]
        assert {name.endswith("Adapter") for name in rank["allocators"]} == {active and "pools" not in off}
        assert all(pool["launches"] and pool["steps"] == rank["steps"] for pool in rank["pools"])
        assert not rank["padding_cached"]
    assert any(rank.get("faults") for rank in run.ranks) == faulty
    return run
