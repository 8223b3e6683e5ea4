"""SGLang's own speculative workers on a real engine, under overlap where SGLang allows it on a CPU."""

from functools import partial

import pytest

from tests.sglang import block_drafts, client, dspark_on_v4, plants
from tests.sglang.engines import around
from tests.sglang.runs import serve
from tests.sglang.state_grid import EAGER
from tests.sglang.test_set_ups import SLIDING, V4_TIGHT, add_scripts, count_launches, each, retract_every
from tests.sglang.test_state_slots import FEW

pytestmark = pytest.mark.sglang

BYPASS_EAGLE = ["DFLASH", "DSPARK", "DFLY", "UNO"]
V4_ADAPTERS = {"paged": "WindowAdapter", "ring": "RingAdapter", "replay": "PagedAdapter"}


def watch_the_worker():
    """It must find the staged frees launched, and leave the pools and the request table as they are."""
    from sglang.srt.managers.scheduler import Scheduler

    from fusedpool.sglang.allocators import watches_of

    def watching(run_event_loop, scheduler):
        watches = watches_of(scheduler.token_to_kv_pool_allocator)

        def books():
            return [(watch.pool.available(), watch.pool.stats().launches) for watch in watches], watches[
                0
            ].table.tolist()

        def forward(forward_batch_generation, *args, **kwargs):
            assert not watches[0].pool.has_staged
            before, result = books(), forward_batch_generation(*args, **kwargs)
            assert books() == before
            return result

        around(scheduler.model_worker, "forward_batch_generation", forward)
        run_event_loop(scheduler)

    around(Scheduler, "run_event_loop", watching)


def run_model(model, name, folder, *scripts, prepare=(), **options):
    steps = partial(each, partial(block_drafts.run_on_a_cpu, name, model), watch_the_worker, add_a_throng, *prepare)
    server = block_drafts.server_for(name, folder) | options
    return serve(model, *scripts, prepare=steps, env={"FUSEDPOOL_STRICT": "1"}, **server)


def run_v4(layout, folder, *scripts, prepare=(), **options):
    model, server = dspark_on_v4.model_and_server(layout, folder)
    steps = partial(each, partial(dspark_on_v4.install, layout), add_scripts, *prepare)
    served = serve(model, *scripts, prepare=steps, env={"FUSEDPOOL_STRICT": "1", **SLIDING}, **server | options)
    assert served.ranks[0]["allocators"] == [V4_ADAPTERS[layout]]
    return served


def plant_faults():
    plants.evict_twice(1, every=True)
    plants.pad_a_decode_that_takes_a_page()


def assert_recovered(served):
    (rank,) = served.ranks
    assert rank["faults"]["double_free"] and rank["faults"]["exhausted"] and rank["recomputed_requests"]
    assert not served.aborted


def add_a_throng():
    def throng(self):
        self.generate([self.tokens(8) for _ in range(self.count)])

    client.Client.throng = throng


@pytest.mark.parametrize("name", BYPASS_EAGLE)
def test_admission_leaves_room_for_the_drafts(name, tmp_path):
    """The prompts and outputs of all four would fit at once."""
    tight = {"count": 4, "new": 8, "page_size": 4, "max_total_tokens": 76, "context_length": 60}
    served = run_model("dense", name, tmp_path, "throng", **tight)
    assert served.drafts_accepted and served.ranks[0]["overlap"]
    assert not served.retractions and 2 <= served.ranks[0]["peak_batch"] < 4


@pytest.mark.parametrize("name", BYPASS_EAGLE)
def test_double_frees_and_a_padded_step_give_no_wrong_token(name, tmp_path):
    # At page size 1 all padding is one slot, so a step that runs on it is sure to go wrong.
    tight = {"count": 2, "new": 8, "page_size": 1, "max_total_tokens": 56, "context_length": 40}
    assert_recovered(
        run_model("dense", name, tmp_path, "throng", "throng", prepare=[plant_faults], faulty=True, **tight)
    )


ON_MAMBA = FEW | EAGER | {"count": 3, "new": 10, "page_size": 1}


@pytest.mark.parametrize("name", ["DFLASH", "DSPARK", "NEXTN", "STANDALONE"])
def test_a_mamba_model_resumes_from_what_a_verify_saved_with_every_slot_in_use(name, tmp_path):
    served = run_model("gdn", name, tmp_path, "near_a_boundary", **ON_MAMBA)
    assert served.drafts_accepted and served.cached == 3 * 64
    assert (served.ranks[0]["peak_slots"], served.ranks[0]["peak_batch"]) == (6, 3)


def test_a_state_slot_that_is_freed_twice_under_dspark_gives_no_wrong_token(tmp_path):
    plant = [partial(plants.release_state_twice, 1)]
    served = run_model("gdn", "DSPARK", tmp_path, "near_a_boundary", prepare=plant, faulty=True, **ON_MAMBA)
    assert "double_free" in served.ranks[0]["faults"]


@pytest.mark.parametrize("layout", V4_ADAPTERS)
def test_deepseek_v4_with_dspark_serves_through_retractions_and_aborts(layout, tmp_path):
    steps = [watch_the_worker, partial(retract_every, 5)]
    served = run_v4(layout, tmp_path, "crowded_out", "aborted", prepare=steps, **V4_TIGHT | {"new": 30})
    assert served.retractions and served.aborted == 2 and served.cached and served.drafts_accepted
    assert dspark_on_v4.WRONG_WINDOW not in served.log


@pytest.mark.parametrize("layout", V4_ADAPTERS)
def test_deepseek_v4_with_dspark_gives_no_wrong_token_after_faults(layout, tmp_path):
    assert_recovered(run_v4(layout, tmp_path, "crowded_out", prepare=[plant_faults], faulty=True, **V4_TIGHT))


def test_with_dsparks_ring_the_pool_launches_as_often_for_256_requests_as_for_8(tmp_path):
    wide = {"max_running_requests": 256, "max_total_tokens": 1 << 18}
    wide |= {"chunked_prefill_size": 1 << 16, "max_prefill_tokens": 1 << 16}
    (rank,) = run_v4("replay", tmp_path, "crowds", prepare=[count_launches], **wide).ranks
    few, both = rank["counted"]
    assert few == both - few <= 3 and rank["peak_batch"] == 256  # a prefill, the room for drafts, and the release
