"""Admission in real engines: the tokens at full occupancy, what is reported, and whom SGLang still judges."""

import asyncio
import json
from functools import partial

import pytest

from tests.sglang import set_ups
from tests.sglang.engines import around, figures_of, running_engine
from tests.sglang.forked import STRICT_CHECKS, run_forked
from tests.sglang.runs import LAZY, TWO_RANKS, serve
from tests.sglang.traffic import Traffic
from tests.sglang.traffic import serve as serve_stubbed

pytestmark = pytest.mark.sglang

SHORT = {"count": 64, "new": 16, "max_total_tokens": 1536, "max_running_requests": 32, "page_size": 4}


@pytest.mark.parametrize(
    ("model", "server"),
    [
        ("dense", {}),
        ("swa", {"swa_full_tokens_ratio": 1.0}),
        ("gdn", {"max_mamba_cache_size": 128, **LAZY}),
        ("dense", {"tp_size": 2, "env": TWO_RANKS}),
        ("dense", {"pp_size": 2, "env": TWO_RANKS}),
    ],
    ids=["dense", "window", "mamba", "tensor", "pipeline"],
)
def test_a_real_model_gives_the_right_tokens_in_a_full_pool(model, server):
    run = serve(model, "chat", **SHORT, **server)
    batches = 2 if "pp_size" in server else 1
    assert run.ranks[0]["peak_occupancy"] > 0.85 / batches and run.ranks[0] == run.ranks[-1]


def test_ranks_with_their_own_attention_fill_their_own_pools(tmp_path):
    env = {**TWO_RANKS, "SGLANG_ENABLE_RUNNING_REQS_CHECK": "0"}
    options = {**SHORT, "count": 128, "max_running_requests": 64, "tp_size": 2, "attn_dp_size": 2}
    run = serve(str(tmp_path), "chat", prepare=partial(set_ups.attend_in_parallel, tmp_path), env=env, **options)
    assert min(rank["peak_occupancy"] for rank in run.ranks) > 0.85


def figures_while_serving(traffic, path):
    from sglang.srt.managers.scheduler import Scheduler

    def noting(run_batch, scheduler, *args, **kwargs):
        with path.open("a") as file:
            print(json.dumps(figures_of(scheduler)), file=file)
        return run_batch(scheduler, *args, **kwargs)

    around(Scheduler, "run_batch", noting)
    serve_stubbed(traffic)
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("traffic", "pool", "reason"),
    [
        (Traffic(64, 64, 50, 100, "exact", full_tokens=2048), "full", "full_growth"),
        (Traffic(64, 64, 500, 4, "exact", 128, 16, window_tokens=2048), "window", "window_prompt"),
        (Traffic(16, 4, 70, 20, "exact", page_size=16, states=True, slots=12), "state", "running_limit"),
        (
            Traffic(32, 64, 70, 20, "exact", page_size=16, states=True, slots=12, clients=16, turns=2, shared=2048),
            "state",
            "state_prompt",
        ),
    ],
)
def test_the_figures_say_how_full_each_pool_is_and_why_requests_wait(traffic, pool, reason, tmp_path):
    steps, _ = run_forked(figures_while_serving, traffic, tmp_path / "figures")
    assert 0.45 < max(step["occupancy"][pool] for step in steps) <= 1
    reasons = [name for step in steps for name in step["waiting"]]
    assert reasons.count(reason) > len(reasons) / 2


def adders_beside(unresumable):
    """Call in a forked process. The adder of each pass that admitted, and whether the odd request had started."""
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.managers.scheduler import PrefillAdder

    seen = []

    def committing(commit, adder, req, *args):
        others = [*adder.running_batch.reqs, *adder.can_run_list, req]
        seen.append([type(adder) is PrefillAdder, any(other.rid == "odd" and not other.finished() for other in others)])
        return commit(adder, req, *args)

    around(PrefillAdder, "_commit_prefill_admission", committing)
    server = {"page_size": 1, "disable_radix_cache": True, "disable_overlap_schedule": True}
    server["prefill_max_requests"] = 1  # SGLang cannot prefill embeddings and ids together.
    with running_engine("dense", server, lambda _: seen) as (engine, reports):

        async def ask(new, **given):
            sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True, **given.pop("sampling", {})}
            request = GenerateReqInput(sampling_params=sampling, **given)
            return await anext(engine.tokenizer_manager.generate_request(request, None))

        async def all_of_them():
            plain = [ask(8 + place, input_ids=[5 + place] * 20) for place in range(24)]
            await asyncio.gather(*plain[:4], ask(60, rid="odd", **unresumable), *plain[4:])
            await ask(4, input_ids=[9] * 20)

        engine.loop.run_until_complete(all_of_them())
        return reports()[0]


@pytest.mark.parametrize(
    "unresumable",
    [{"input_embeds": [[0.1] * 64] * 10}, {"input_ids": [7] * 10, "sampling": {"beam_width": 2}}],
    ids=["input_embeds", "beam search"],
)
def test_sglang_admits_everyone_while_a_request_that_it_cannot_resume_is_there(unresumable):
    seen, _ = run_forked(adders_beside, unresumable, env={"FUSEDPOOL_STRICT": "1"})
    beside = [by_sglang for by_sglang, odd_one_runs in seen if odd_one_runs]
    assert len(beside) > 1 and all(beside) and not seen[-1][0]


def served_whole(traffic):
    counts, log = run_forked(serve_stubbed, traffic, env={"FUSEDPOOL_STRICT": "1", **TWO_RANKS, **STRICT_CHECKS})
    requests, _ = traffic.requests()
    assert counts["outputs"] == [int(rid.split("-")[2]) + (traffic.ending == "early") for rid in requests["rid"]]
    return counts, log


def test_mixed_chunks_that_overdraw_a_pass_end_it():
    server = {"enable_mixed_chunk": True, "chunked_prefill_size": 64}
    served_whole(Traffic(150, 64, 300, 60, "early", 128, 16, window_tokens=2048, ask=256, server=server))


def test_an_empty_micro_batch_does_not_take_the_memory_that_another_will_need():
    counts, _ = served_whole(Traffic(2, 8, 200, 130, "exact", full_tokens=512, spread=False, server={"pp_size": 2}))
    assert not counts["retractions"]


def test_a_micro_batchs_last_request_is_retracted_and_not_aborted_when_outputs_grow_longer():
    groups = (24, 40, 10, 0, 0), (2, 100, 390, 200, 3)  # The last two need more than the pool, a micro-batch each.
    traffic = Traffic(
        26, 8, 0, 0, "early", full_tokens=700, ask=400, spread=False, groups=groups, server={"pp_size": 2}
    )
    _, log = served_whole(traffic)
    assert "again instead of aborting it" in log


def test_a_preemption_in_a_full_pool_makes_just_enough_room():
    traffic = Traffic(192, 16, 150, 60, "early", full_tokens=3000, ask=1024, priorities=True, steps_between=2)
    counts, _ = run_forked(serve_stubbed, traffic, env={"FUSEDPOOL_STRICT": "1", **STRICT_CHECKS})
    assert 0 < counts["preempted"] == counts["preemptions"]
