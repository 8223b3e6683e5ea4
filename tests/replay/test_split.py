from dataclasses import replace

import numpy as np
import pytest

from fusedpool.replay.config import Config, choose_sizes, least_sizes
from fusedpool.replay.models.model import read_model
from fusedpool.replay.models.parts import Weight
from fusedpool.replay.models.weights import Weights, read_weights
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.requests import rushes, within_context
from fusedpool.replay.plan.server import Server
from fusedpool.replay.plan.split import best_split
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import Trace, burst
from tests.replay.model_configs import GEMMA_3_27B, GPT_OSS_120B, NEMOTRON_3_NANO, save


@pytest.fixture
def with_free(tmp_path):
    def with_free(config, gb):
        model = read_model(save(tmp_path, config))
        server = Server(model=model, weights=read_weights(model), tp=2, gpu=find_gpu("H100"))
        return replace(server, weights=Weights("", [(Weight("all", 1, 1), server.static_bytes - gb * GB)]))

    return with_free


def lulls_and_a_rush():
    """One request, then twenty-four at once, then two."""
    arrivals = np.array([0] + [100] * 24 + [200, 300], float)
    return Trace("rush", arrivals, np.full(27, 1000), np.full(27, 12))


def config_of(server):
    return Config(**server.settings() | {"page_size": 16, "context_tokens": None})


def split(trace, server, **start):
    config = config_of(server)
    return best_split(trace, config, server, replace(choose_sizes(trace, config), capacities=start))


def test_ample_memory_leaves_every_pool_the_same_headroom(with_free):
    best = split(burst("4x1000x4"), with_free(GPT_OSS_120B, 20), full=8000, window=2000)
    assert not best.ran_short
    assert best.pool_tokens["window"] / best.pool_tokens["full"] == pytest.approx(0.25, rel=0.001)


@pytest.mark.parametrize("start", [{"full": 400_000, "state": 8}, {"full": 3000, "state": 80}])
def test_scarce_memory_moves_to_the_pool_that_holds_requests_back(tmp_path, start):
    model, trace = read_model(save(tmp_path, NEMOTRON_3_NANO)), lulls_and_a_rush()
    server = Server(model=model, weights=read_weights(model), tp=2, gpu=find_gpu("H100"), mem_fraction_static=0.39)
    best = split(trace, server, **start)
    scale = server.free_bytes / sum(server.pool_bytes(start).values())
    even = {"full": int(start["full"] * scale) // 16 * 16, "state": int(start["state"] * scale)}
    unmoved, _ = run_replay(
        trace, config_of(server), sizes=replace(choose_sizes(trace, config_of(server)), capacities=even)
    )
    assert best.requests == 27 and best.wait_seconds["max"] < unmoved.wait_seconds["max"]
    assert server.holds(best.pool_tokens | {"state": best.state_slots})


@pytest.mark.parametrize("gb", [0.4, 0.6, 2])
@pytest.mark.parametrize("window", [1, 10**6])
def test_no_split_has_a_pool_that_sglang_would_refuse_or_change(with_free, gb, window):
    server, trace = with_free(GEMMA_3_27B, gb), burst("12x1000x4")
    sizes, floors = split(trace, server, full=1000, window=window).pool_tokens, least_sizes(trace, config_of(server))
    assert floors["window"] <= sizes["window"] <= sizes["full"]
    assert sum(server.pool_bytes(sizes).values()) <= server.free_bytes


def test_memory_that_cannot_hold_one_request_has_no_split(with_free):
    assert split(burst("1x7000x4"), with_free(GEMMA_3_27B, 0.4), full=8000, window=4000) is None


def test_the_rushes_are_the_stretches_with_a_long_queue():
    trace, config = lulls_and_a_rush(), Config(max_running=2)
    assert trace.arrivals[rushes(trace, run_replay(trace, config, keep_timeline=True)[1])].tolist() == [100] * 24


def test_a_cap_beyond_the_context_is_cut_to_it_and_the_request_kept():
    trace = replace(burst("3x100x20"), caps=np.array([0, 50, 9000]))
    assert within_context(trace, Config(), 400).caps.tolist() == [0, 50, 300]
