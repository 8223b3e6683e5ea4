"""Prefill and decode workers on each transfer back end, and with the options that change what they allocate or send."""

import ctypes
import pkgutil
import zlib
from functools import partial

import pytest

from fusedpool.sglang.features.disaggregation.recovery import LOST
from tests.sglang import block_drafts, plants, set_ups, transfers
from tests.sglang.engines import around
from tests.sglang.runs import DRAFTS, HOST_CACHE, LAZY, TWO_RANKS
from tests.sglang.worker_probes import keep_waves_whole, land_late, pad_a_prefill
from tests.sglang.workers import ROLES, seen, serve

pytestmark = pytest.mark.sglang

TIGHT_WINDOW = {"max_total_tokens": 512, "swa_full_tokens_ratio": 0.6}


def note_calls(target):
    """Count the calls of a method of SGLang's, under its own name."""
    owner, _, name = f"sglang.srt.{target}".rpartition(".")
    around(pkgutil.resolve_name(owner), name, lambda call, *a, **k: (seen[name].append(1), call(*a, **k))[1])


def note_shared_reads():
    from fusedpool.sglang.features.disaggregation.sends import Sends

    around(Sends, "_read", lambda read, sends, reqs: (seen["shared_reads"].append(len(reqs)), read(sends, reqs))[1])


@pytest.mark.parametrize("backend", ["nixl", "mori"])
@pytest.mark.parametrize("model", ["swa", "gdn"])
def test_each_transfer_back_end_takes_the_page_ids_and_state_slots_of_a_whole_batch(backend, model):
    prepare = {"prefill": [keep_waves_whole, land_late, note_shared_reads]}
    scripts = [("turns", 4, 8), ("aborts", 3, 100)] if model == "swa" else [("alike", 3, 20, 4)]
    options = {"prefill": LAZY, "max_mamba_cache_size": 32} if model == "gdn" else {"chunked_prefill_size": 160}
    run = serve(model, *scripts, disaggregation_transfer_backend=backend, prepare=prepare, **options)
    assert run.prefill[0]["shared_reads"] and len(run.errors) == (3 if model == "swa" else 0)


def fake_the_peer():
    """As SGLang's warm-up and its benchmarks of a decode worker alone do."""
    from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
    from sglang.srt.entrypoints.engine import Engine

    around(Engine, "async_generate", lambda ask, *a, **k: ask(*a, **k | {"bootstrap_host": FAKE_BOOTSTRAP_HOST}))


def test_workers_with_a_fake_peer_answer_and_leak_nothing():
    prepare = {"prefill": [fake_the_peer, note_shared_reads], "decode": [fake_the_peer]}
    run = serve("swa", ("wave",), decode={"disaggregation_transfer_backend": "fake"}, prepare=prepare, stubbed=True)
    assert run.prefill[0]["shared_reads"] and not run.errors


def test_staging_buffers_carry_kv_between_workers_of_different_widths():
    scatters = partial(note_calls, "disaggregation.common.staging_handler.DecodeStagingHandler._scatter_region")
    prepare = {"prefill": [transfers.stage_on_a_cpu], "decode": [transfers.stage_on_a_cpu, scatters]}
    env = {"SGLANG_DISAGG_STAGING_BUFFER": "1", "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": "1", **TWO_RANKS}
    run = serve("dense", ("turns", 4, 8), prefill={"tp_size": 2}, chunked_prefill_size=64, prepare=prepare, env=env)
    assert len(run.decode[0]["_scatter_region"]) > 8 and run.cached and not run.errors


def checksum_on_a_cpu():
    from sglang.srt.disaggregation.checksum import KvChecksumComputer

    def build(computer, device, kv_data_ptrs, kv_item_lens, **_):
        computer.buffers = list(zip(kv_data_ptrs, kv_item_lens, strict=True))

    def compute(computer, page_ids, state_indices=None):
        pages = (ctypes.string_at(at + n * size, size) for at, size in computer.buffers for n in page_ids.tolist())
        seen["digests"].append(zlib.adler32(b"".join(pages)))
        return seen["digests"][-1]

    KvChecksumComputer.__init__, KvChecksumComputer.compute = build, compute


def test_both_workers_take_their_checksums_of_the_same_kv():
    prepare = {role: [checksum_on_a_cpu] for role in ROLES}
    run = serve("dense", ("wave", 4, 40, 4), disaggregation_enable_kv_checksum=True, prepare=prepare)
    assert len({*run.prefill[0]["digests"]} & {*run.decode[0]["digests"]}) == 4 and not run.errors


@pytest.mark.parametrize("name", ["EAGLE", "NGRAM", "DFLASH", "DSPARK"])
def test_workers_with_drafts_give_the_right_tokens_through_a_padded_step(name, tmp_path):
    on_a_cpu, options = set_ups.draft_in_triton, DRAFTS
    if name == "EAGLE":
        options = {**set_ups.DRAFT_MODEL, **set_ups.eagle_head(tmp_path), "speculative_algorithm": name}
    elif name != "NGRAM":
        on_a_cpu, options = partial(block_drafts.run_on_a_cpu, name, "dense"), block_drafts.server_for(name, tmp_path)
    prepare = {"prefill": [on_a_cpu], "decode": [on_a_cpu, plants.pad_a_decode_that_takes_a_page]}
    run = serve("dense", ("repeats", 2, 10, 8), page_size=4, prepare=prepare, faulty=["decode"], **options)
    assert run.decode[0]["recomputed_requests"] and not run.errors
    assert bool(run.drafts_accepted) == (name != "EAGLE")  # Its head is random.


def test_both_workers_load_prefixes_back_from_host_memory():
    loads = [partial(note_calls, "mem_cache.unified_radix_cache.UnifiedRadixCache.load_back")]
    options = {"decode": {"disaggregation_decode_enable_radix_cache": True}, "max_total_tokens": 512, **HOST_CACHE}
    run = serve("dense", ("revisits", 3, 100), prepare=dict.fromkeys(ROLES, loads), **options)
    assert run.prefill[0]["load_back"] and run.decode[0]["load_back"] and not run.errors


def backing_up(backup):
    host = {"hicache_ratio": 4, "hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
    return {"disaggregation_decode_retraction_backup": backup, **host}


def test_retracted_requests_resume_from_the_host_pool():
    """It is SGLang's default on NVIDIA."""
    run = serve("swa", ("alike", 5, 50, 80), decode=backing_up("host_pool") | TIGHT_WINDOW)
    assert run.retractions and not run.errors


def pad_a_resume():
    from sglang.srt.disaggregation.decode import DecodePreallocQueue

    due = plants._at(1)

    def faulty(pre_alloc, queue, req, *args, **kwargs):
        if req.kv.retraction_backup is not None and due():
            plants._run_dry(queue.token_to_kv_pool_allocator.watch)
        return pre_alloc(queue, req, *args, **kwargs)

    around(DecodePreallocQueue, "_pre_alloc", faulty)


@pytest.mark.parametrize("backup", ["host_pool", "cpu_tensor"])
def test_a_request_that_resumes_on_padding_is_aborted_and_the_worker_serves_on(backup):
    bugs = {"decode": [partial(plants.pad_a_decode, 5), pad_a_resume]}
    run = serve(
        "swa", ("wave", 4), ("wave", 2), page_size=1, decode=backing_up(backup), prepare=bugs, faulty=["decode"]
    )
    assert run.decode[0]["recomputed_requests"] == 4 and len(run.errors) == 1


def hear_from_no_peer_before_a_fault():
    """So that the first prefills are all optimistic, however the workers are timed."""
    from sglang.srt.disaggregation.base.conn import KVPoll
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    from fusedpool.sglang.features.disaggregation.recovery import PrefillRecovery

    recovered = []
    around(PrefillRecovery, "_retract", lambda retract, *args: recovered.append(retract(*args)))
    around(MooncakeKVSender, "poll", lambda poll, sender: poll(sender) if recovered else KVPoll.Bootstrapping)


@pytest.mark.parametrize("policy", ["early", "prefill_complete"])
def test_optimistic_prefills_give_the_right_tokens_through_retries_and_a_padded_step(policy):
    retries = partial(note_calls, "managers.scheduler.Scheduler.optimistic_release_and_requeue")
    run = serve(
        "swa" if policy == "early" else "dense",  # SGLang has the other policy only for full attention.
        ("turns", 4, 8),
        prefill={"optimistic_prefill_attempts": 2, "chunked_prefill_size": 32},
        disaggregation_decode_allocation_policy=policy,
        env={"SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB": "0.3"},
        prepare={"prefill": [retries, hear_from_no_peer_before_a_fault, partial(pad_a_prefill, 6)]},
        faulty=["prefill"],
    )
    assert run.prefill[0]["optimistic_release_and_requeue"] and run.prefill[0]["recomputed_requests"]
    assert run.prefill[0]["resets"] == 1 and all(LOST in error for error in run.errors) and all(run.outputs[4:])
