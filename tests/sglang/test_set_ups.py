"""All-window models, DeepSeek-V4, draft models, pipelines and data-parallel attention, each on a real engine."""

from functools import partial

import pytest

from tests.sglang import client, plants, set_ups
from tests.sglang.engines import around, model_path
from tests.sglang.runs import TWO_RANKS, serve

pytestmark = pytest.mark.sglang

SLIDING = {"SGLANG_SWA_EVICTION_INTERVAL": "4"}
# That check takes a whole row for live, so stock fails it too once a slot has left an all-window model's window.
ALL_WINDOW = {**SLIDING, "SGLANG_CHECK_KV_PAGE_INVARIANTS": "0"}


def each(*steps):
    for step in steps:
        step()


@pytest.fixture
def run(name, tmp_path):
    """Serves the set-up called `name` under FUSEDPOOL_STRICT, after the `prepare` steps."""
    model, steps, server, variables = "dense", [], {}, {}
    if name.startswith("all-window"):
        model, server, variables = set_ups.all_window_model(tmp_path), {"page_size": 1}, ALL_WINDOW
        steps = [partial(set_ups.serve_all_window, keep_prompts="prompts" in name)]
    elif name == "Unlimited-OCR":
        model, variables = set_ups.unlimited_ocr_model(tmp_path), ALL_WINDOW
        server = {"page_size": 1, "load_format": "dummy", "enable_multimodal": False}
        steps = [set_ups.stand_in_for_unlimited_ocr]
    elif name.startswith("v4"):
        model, server, variables = set_ups.deepseek_v4_model(tmp_path), set_ups.V4_SERVER, SLIDING
        steps = [partial(set_ups.stand_in_for_deepseek_v4, ring="ring" in name)]
    elif name in ("STANDALONE", "EAGLE"):
        draft = set_ups.eagle_head(tmp_path) if name == "EAGLE" else {"speculative_draft_model_path": model_path(model)}
        steps, server = [set_ups.draft_in_triton], {**set_ups.DRAFT_MODEL, **draft, "speculative_algorithm": name}
    elif name == "pipeline":
        server, variables = {"pp_size": 2}, TWO_RANKS
    else:
        model, server = str(tmp_path), {"tp_size": 2, "attn_dp_size": 2}
        variables = {**TWO_RANKS, "SGLANG_ENABLE_RUNNING_REQS_CHECK": "0"}  # The client holds requests in no list.
        steps = [partial(set_ups.attend_in_parallel, tmp_path)]

    def run(*scripts, prepare=(), **options):
        env = {"FUSEDPOOL_STRICT": "1", **variables}
        return serve(model, *scripts, prepare=partial(each, *steps, *prepare), env=env, **{**server, **options})

    return run


def retract_every(steps):
    """Where there is one pool, SGLang admits with too much care for it to run short."""
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, steps


def add_scripts():
    def crowded_out(self):
        """Prompts of nearly two pages fill the prefix cache, others push them out, and those go on."""
        page_size = self.engine.server_args.page_size
        for _ in range(2):
            prompts = [self.tokens(2 * page_size - self.random.randrange(1, 4)) for _ in range(self.count)]
            histories = self.generate(prompts)
        self.generate([[*history, 7] for history in histories])

    def aborted(self):
        self.abort([self.tokens(6) for _ in range(2)], 40)

    def crowds(self):
        for count in (8, 256):
            self.generate([self.tokens(3) for _ in range(count)], {**self.sampling, "max_new_tokens": 3})
            self.flush()

    client.Client.crowded_out, client.Client.aborted, client.Client.crowds = crowded_out, aborted, crowds


V4_TIGHT = {"count": 4, "new": 8, "max_total_tokens": 3584, "swa_full_tokens_ratio": 0.9}
DRAFTS_TIGHT = {"count": 2, "new": 5, "page_size": 4, "max_total_tokens": 64, "context_length": 60}
TWO_TIGHT = {"count": 4, "new": 6, "page_size": 8}
TIGHT = {
    "all-window": ("waves", {"count": 4, "new": 60, "max_total_tokens": 520, "chunked_prefill_size": 64}),
    "all-window keeping prompts": ("waves", {"count": 4, "new": 60, "max_total_tokens": 520}),
    "Unlimited-OCR": ("waves", {"count": 4, "new": 60, "max_total_tokens": 520}),
    "v4": ("crowded_out", V4_TIGHT),
    "v4 ring": ("crowded_out", V4_TIGHT),
    "STANDALONE": ("crowded_out", DRAFTS_TIGHT),
    "EAGLE": ("crowded_out", DRAFTS_TIGHT),
    "pipeline": ("crowded_out", {**TWO_TIGHT, "max_total_tokens": 160}),
    "dp attention": ("crowded_out", {**TWO_TIGHT, "max_total_tokens": 80}),
}
ADAPTERS = {"v4": "WindowAdapter", "v4 ring": "RingAdapter"}
ADAPTERS |= dict.fromkeys(("all-window", "Unlimited-OCR"), "AllWindowAdapter")


@pytest.mark.parametrize("name", TIGHT)
def test_a_tight_pool_serves_through_retractions_and_aborts(name, run):
    script, options = TIGHT[name]
    beat = 25 if script == "waves" else 3
    served = run(script, "aborted", prepare=[add_scripts, partial(retract_every, beat)], **options)
    assert served.retractions and served.aborted == 2 and served.cached
    adapter = ADAPTERS.get(name.removesuffix(" keeping prompts"), "PagedAdapter")
    assert [rank["allocators"] for rank in served.ranks] == [[adapter]] * (1 + (name in ("pipeline", "dp attention")))
    assert bool(served.drafts_accepted) == (name == "STANDALONE")  # It is its own draft, and EAGLE's head is random.


@pytest.mark.parametrize("name", ["dp attention"])
def test_no_twin_waits_where_that_would_put_ranks_out_of_step(run):
    assert not run(
        "samples", count=12, new=2, max_total_tokens=8192, max_running_requests=64, chunked_prefill_size=16384
    ).cached


def on_the_first_rank(*steps):
    """Data-parallel ranks have pools of their own, so one can fault while the other goes on."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import get_parallel

    def planting(run_event_loop, scheduler):
        if get_parallel().tp_rank == 0:
            each(*steps)
        run_event_loop(scheduler)

    around(Scheduler, "run_event_loop", planting)


@pytest.mark.parametrize("name", ["all-window", "v4", "v4 ring", "STANDALONE", "EAGLE", "dp attention"])
def test_double_frees_and_a_padded_step_give_no_wrong_token(name, run):
    script, options = TIGHT[name]
    if options is DRAFTS_TIGHT:  # Smaller still, or the prefix cache would never have to evict.
        options = {**options, "max_total_tokens": 44, "context_length": 40}
    free_twice = partial(plants.slide_twice if name == "all-window" else plants.evict_twice, 1, every=True)
    bugs = partial(on_the_first_rank, free_twice, plants.pad_a_decode_that_takes_a_page)
    served = run(script, prepare=[add_scripts, bugs], faulty=True, **options)
    first, *others = served.ranks
    assert first["faults"]["double_free"] and first["faults"]["exhausted"] and first["recomputed_requests"]
    assert not served.aborted and not any(rank["faults"] for rank in others)


def count_launches():
    """Each rank reports its pool's launches so far at each flush of the cache."""
    from sglang.srt.managers.scheduler import Scheduler

    counted = []

    def counting(flush_cache, scheduler, *args, **kwargs):
        if flushed := flush_cache(scheduler, *args, **kwargs):
            counted.append(scheduler.token_to_kv_pool_allocator.pool.stats().launches)
        return flushed

    around(Scheduler, "flush_cache", counting)
    around(client, "_audit", lambda audit, scheduler: {**audit(scheduler), "counted": counted})


@pytest.mark.parametrize("name", ["v4", "v4 ring", "pipeline", "dp attention"])
def test_the_pool_launches_as_often_for_256_requests_as_for_8(name, run):
    options = {"max_running_requests": 512, "chunked_prefill_size": -1, "max_prefill_tokens": 1 << 17}
    options |= (
        {"max_total_tokens": 1 << 18, "swa_full_tokens_ratio": 0.9}
        if "v4" in name
        else {"page_size": 4, "max_total_tokens": 8192}
    )
    for rank in run("crowds", prepare=[add_scripts, count_launches], **options).ranks:
        few, both = rank["counted"]
        assert few == both - few <= 4  # a prefill, two decodes, and the release
        assert rank["peak_batch"] == (128 if name == "dp attention" else 256)
