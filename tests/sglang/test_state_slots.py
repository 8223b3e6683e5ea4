"""State slots on demand: counts on the real scheduler, and real tiny models with every slot in use."""

import json
import re
import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

from fusedpool.admission.checkpoints import CheckpointPolicy
from tests.sglang import plants
from tests.sglang.engines import around, model_path
from tests.sglang.forked import run_forked
from tests.sglang.grid import compare, counts_of, shortfalls
from tests.sglang.runs import DRAFTS, HOST_CACHE, TWO_RANKS, serve
from tests.sglang.state_grid import EAGER, LAZY, NO_BUFFER, compare_with_best, draw
from tests.sglang.test_admission import figures_while_serving
from tests.sglang.traffic import Traffic
from tests.sglang.traffic import serve as serve_stubbed

pytestmark = pytest.mark.sglang

CHAT = Traffic(
    180, 1024, 150, 60, "early", states=True, slots=60, page_size=16, ask=512, sigma=0.7, clients=60, server=EAGER
)
TALKS = replace(CHAT, count=160, prompt=2000, new=40, clients=40, turns=4, slots=64, full_tokens=1 << 18)
UNIFIED = {"enable_unified_memory": True}


# These seeds were fixed before any of their results were seen. Do not trade one for another.
@pytest.mark.parametrize("seed", range(9000, 9004))
def test_the_server_is_no_worse_than_stock_or_its_best_flags(seed):
    stock, best, ours = compare_with_best(draw(seed))
    assert not shortfalls(stock, ours) and not shortfalls(best, ours)


@pytest.mark.parametrize(
    "traffic",
    [CHAT, replace(CHAT, page_size=1, server=NO_BUFFER), replace(CHAT, full_tokens=16384, server=EAGER | UNIFIED)],
    ids=["extra_buffer", "no_buffer", "unified"],
)
def test_over_twice_the_requests_run_in_the_same_slots(traffic):
    stock, ours = compare(traffic)
    assert ours["running"] > 2 * stock["running"] and ours["work"] < 0.75 * stock["work"]
    assert not shortfalls(stock, ours) and not ours["retractions"]


def test_the_plugin_learns_of_a_conversations_next_turn_only_when_it_arrives():
    steps, _ = run_forked(steps_at_arrival, replace(TALKS, count=8, clients=4, turns=2, prompt=100, new=8))
    assert len(steps) == 8 and max(steps[:4]) == 0 < min(steps[4:])


def steps_at_arrival(traffic):
    with tempfile.TemporaryFile("w+", buffering=1) as noted:

        def noting(note_arrival, policy, keys, step):
            print(step, file=noted)
            return note_arrival(policy, keys, step)

        around(CheckpointPolicy, "note_arrival", noting)
        serve_stubbed(traffic)
        noted.seek(0)
        return list(map(int, noted))


def test_long_conversations_keep_their_hits():
    stock, ours = compare(TALKS)
    assert ours["prefilled"] <= stock["prefilled"] and ours["work"] < 0.9 * stock["work"]


def test_where_nobody_waits_it_caches_what_stock_does():
    stock, ours = compare(replace(TALKS, prompt=300, shared=256, slots=200))
    repeated = 256 * (TALKS.clients - 1)  # Stock prefills the shared prefix for each client's first turn.
    assert ours["prefilled"] <= stock["prefilled"] - repeated
    assert (ours["passes"], ours["skipped"]) == (stock["passes"], 0)


def test_the_many_requests_that_start_at_once_do_not_each_prefill_their_common_prefix():
    stock, ours = compare(replace(CHAT, shared=1024, clients=0))
    assert ours["prefilled"] < 180 * 150 + 8 * 1024 < stock["prefilled"]


def test_an_explicit_limit_on_the_requests_holds_and_no_checkpoint_is_weighed_while_it_is_reached():
    ours = counts_of(replace(CHAT, running=20), FUSEDPOOL_STRICT="1")
    assert 18 < ours["running"] <= 20 and 0 < ours["weighings"] < ours["passes"] / 2


def test_no_checkpoint_is_weighed_under_a_limit_that_sglang_reaches_too():
    assert counts_of(replace(CHAT, count=40, running=12), FUSEDPOOL_STRICT="1")["weighings"] == 0


def test_a_common_prefix_is_cached_though_decodes_take_a_part_of_each_chunk():
    mixed = EAGER | {"enable_mixed_chunk": True, "chunked_prefill_size": 1024}
    assert not shortfalls(*compare(replace(TALKS, prompt=200, shared=3000, count=120, turns=3, server=mixed)))


def test_nobody_is_preempted_to_keep_a_cached_state():
    stock, ours = compare(
        replace(TALKS, prompt=4000, clients=30, count=120, slots=40, priorities=True, full_tokens=1 << 19)
    )
    assert ours["preempted"] <= stock["preempted"] and ours["work"] <= 1.03 * stock["work"]


@pytest.mark.parametrize("server", [EAGER, EAGER | {"hybrid_cache_checkpoints_level": 3}], ids=["level 2", "level 3"])
def test_a_step_launches_each_operation_at_most_once_for_a_whole_batch(server, tmp_path):
    """Equal requests meet each event together, and those of a later turn evict and skip checkpoints."""
    wide = {"chunked_prefill_size": 1 << 16, "max_prefill_tokens": 1 << 16, "mamba_track_interval": 64}
    traffic = replace(CHAT, count=768, clients=256, turns=3, slots=384, prompt=100, new=70, spread=False)
    steps, _ = run_forked(figures_while_serving, replace(traffic, server=server | wide), tmp_path / "figures")
    assert steps[-1]["skipped_checkpoints"] > 64 and not steps[-1]["host_syncs"]
    assert max(after["launches"] - before["launches"] for before, after in pairwise(steps)) <= 9


FEW = {"max_mamba_cache_size": 6, "max_running_requests": 32, "max_total_tokens": 4096, "mamba_track_interval": 64}
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25"}
EVERY_CHUNK = {"hybrid_cache_checkpoints_level": 3, "chunked_prefill_size": 64}
FULL = {
    "overlap": EAGER,
    "no overlap": EAGER | {"disable_overlap_schedule": True},
    "chunks and retraction": LAZY | EVERY_CHUNK | {"env": RETRACTING},
    "mixed chunks": EAGER | {"chunked_prefill_size": 96, "enable_mixed_chunk": True},
    "no buffer": NO_BUFFER | EVERY_CHUNK | {"page_size": 1},
    "host tier": EAGER | HOST_CACHE | {"hicache_mem_layout": "page_first_direct"},
    "tensor parallel": EAGER | {"tp_size": 2, "env": TWO_RANKS},
}


@pytest.mark.parametrize("name", FULL)
def test_a_model_gives_the_right_tokens_with_every_slot_in_use(name):
    run = serve("gdn", "crowd", "turns", count=10, new=40, **FEW | FULL[name])
    assert f"up to 6 requests at once, where SGLang would run {2 if name == 'no buffer' else 1};" in run.lines[0]
    assert run.cached and {rank["peak_slots"] for rank in run.ranks} == {6}
    assert all(rank["peak_batch"] >= 3 and rank["max_running_requests"] == 6 for rank in run.ranks)
    assert len({rank["skipped_checkpoints"] for rank in run.ranks}) == 1


def save_model_for_two_stages(folder):
    """SGLang runs Qwen3.5 in a pipeline, but not Qwen3-Next."""
    import transformers

    from tests.sglang.rig.make_models import random_model

    config = json.loads(Path(model_path("gdn"), "config.json").read_text())
    sizes = {
        name: size for name, size in config.items() if name.startswith("linear_") or name.endswith(("heads", "_dim"))
    }
    sizes |= {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.15}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes, **layers, full_attention_interval=2)
    random_model(config).save_pretrained(folder)


def register_qwen3_5():
    """Its code for CPUs needs kernels that are not here, so it is made to take its general paths."""
    from sglang.srt.models.registry import ModelRegistry

    with mock.patch("sglang.srt.utils.is_cpu", return_value=False):
        from sglang.srt.models.qwen3_5_text import Qwen3_5ForCausalLM
    ModelRegistry.models["Qwen3_5ForCausalLM"] = Qwen3_5ForCausalLM


def test_two_pipeline_stages_give_the_right_tokens_with_every_slot_in_use(tmp_path):
    run_forked(save_model_for_two_stages, tmp_path)
    stages = {"pp_size": 2, "env": TWO_RANKS, "prepare": register_qwen3_5}
    run = serve(str(tmp_path), "near_a_boundary", count=5, new=8, **stages, **FEW | EAGER)
    assert run.cached and [rank["peak_slots"] for rank in run.ranks] == [6, 6]


def test_a_request_of_a_higher_priority_takes_anothers_slot_and_keeps_its_prefix():
    tight = {"max_mamba_cache_size": 12, "max_total_tokens": 800, "enable_priority_scheduling": True}
    run = serve("gdn", "overtaking", count=11, new=30, **FEW | EAGER | tight)
    assert run.retractions and run.cached == 320


def test_sessions_go_on_beside_a_crowd():
    run = serve(
        "gdn",
        "crowded_sessions",
        count=8,
        new=30,
        **FEW | EAGER | {"max_mamba_cache_size": 8},
        enable_streaming_session=True,
    )
    assert run.cached and run.ranks[0]["peak_slots"] == 8


def test_drafts_give_the_right_tokens_with_every_slot_in_use():
    # A tree, since SGLang verifies states as a chain at a breadth of 1, and n-grams do not always give one.
    drafts = DRAFTS | {"speculative_ngram_max_bfs_breadth": 2, "page_size": 1}
    run = serve("gdn", "near_a_boundary", count=3, new=10, **FEW | EAGER | drafts)
    assert run.drafts_accepted and run.cached and run.ranks[0]["peak_slots"] == 6 and run.ranks[0]["peak_batch"] == 3


@pytest.mark.parametrize("nth", [1, 4])
def test_a_double_free_with_every_slot_in_use_gives_no_wrong_token(nth):
    plant = partial(plants.release_state_twice, nth)
    run = serve("gdn", "crowd", count=10, new=30, env=RETRACTING, prepare=plant, faulty=True, **FEW | EAGER)
    assert "double_free" in run.ranks[0]["faults"]


def fail_on_the_second_rank(method):
    import torch.distributed as dist

    from fusedpool.sglang.features import Uncovered
    from fusedpool.sglang.features.pools.hooks import PoolsFeature

    def failing(usual, *args):
        if dist.get_rank():
            raise Uncovered("planted")
        return usual(*args)

    around(PoolsFeature, method, failing)


@pytest.mark.parametrize("when", ["__init__", "prepare"], ids=["before sizing", "after"])
def test_sglangs_own_cap_holds_and_admission_serves_if_the_pools_fail_on_any_rank(when):
    server = FEW | EAGER | {"max_mamba_cache_size": 10, "tp_size": 2, "prepare": partial(fail_on_the_second_rank, when)}
    off = "pools", "fused_step", "state_slots"
    run = serve("gdn", "crowd", "flush", "crowd", count=6, new=8, off=off, env=TWO_RANKS, **server)
    assert [(rank["peak_batch"], rank["free_rows"]) for rank in run.ranks] == [(2, 2)] * 2
    assert set(re.findall(r"max_running_requests=(\d+), context_len", run.log)) == {"2"}
    assert run.log.count("fusedpool pools is off: planted") == 2 and "planted (rank 1)" in run.log
