"""The GPU launch code, against stand-ins for the runtime: its syncs, uploads, launches, streams and compiles."""

import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from fusedpool import Holding, PagePool, Sessions, StatePool, WindowPool, count_mismatches, fill_slots
from fusedpool.kernels.ops import OPERATIONS
from fusedpool.pools.scratch_bands import ScratchBands
from tests.rig import tools
from tests.rig.fake_gpu import FakeGpu, TorchCalls
from tests.rig.targets import DEVICE, small_unified
from tests.rig.twins import snapshot

PAGE = 4


@pytest.fixture(params=["triton", "cuda"])
def make_gpu(request, monkeypatch):
    if request.param == "triton":
        tools.package("triton")
    return lambda memory, **options: FakeGpu(monkeypatch, request.param, memory, **options)


def batch_calls(pool, count, device, backend, copies=False):
    """One call of each operation for `count` requests, with the uploads that it may make."""
    table = torch.zeros(count, 16, dtype=torch.int32, device=device)
    slots = torch.arange(count * PAGE, device=device) + PAGE
    buffers = [torch.zeros(9, 2, device=device) for _ in range(3)]

    def ranged(verb, **bounds):
        columns = {"rows": list(range(count))} | {name: [value] * count for name, value in bounds.items()}
        extra = {f"{name}_device": torch.tensor(values, device=device) for name, values in columns.items() if copies}
        return verb, lambda: getattr(pool, verb)(table, **columns, **extra), int(not copies)

    segments, rows = slots.split(PAGE * (1 + count // 100)), list(range(count))
    return [
        ("alloc", lambda: pool.alloc(count * PAGE), 0),
        ("translate", lambda: pool.translate(slots), 0),
        ("remap", lambda: pool.remap(slots, slots), 0),
        ("evict_segments", lambda: pool.evict_segments(segments), int(count > 1)),
        ("free_window", lambda: pool.free_window(slots), 0),
        ("free_segments", lambda: pool.free_segments(segments), int(count > 1)),
        ranged("extend", old_lens=0, new_lens=8),
        ranged("decode", new_lens=9),
        ("step", lambda: pool.step(table, rows, [9] * count, release=(rows, [8] * count, [9] * count)), 1),
        ("append", lambda: pool.append(table[:, 8], [9] * count, [10] * count), 1),
        ranged("evict", starts=0, ends=4),
        ranged("release", starts=4, ends=9),
        ("free", lambda: pool.free(table[:, 0]), 0),
        ("fill_slots", lambda: fill_slots(buffers, slots, 1, backend=backend), 1),
        ("count_mismatches", lambda: count_mismatches(buffers, slots, 1, backend=backend), 1),
    ]


def state_calls(pool, count, device, copies=False):
    rows = list(range(count))
    extra = {"rows_device": torch.tensor(rows, device=device)} if copies else {}
    verbs = {name: name for name in ("acquire", "track", "commit", "held", "donate")} | {"release_states": "release"}
    return [(name, partial(getattr(pool, verb), rows, **extra), 1) for name, verb in verbs.items()]


def band_calls(bands):
    unbind = partial(bands.unbind, bands.ids.split(8))
    return [("bind", bands.bind, 0), ("rebind", partial(bands.rebind, bands.num_pages), 0), ("unbind", unbind, 1)]


def warm_markers(gpu):
    buffers = torch.zeros(1, device=gpu.memory)
    fill_slots(buffers, torch.tensor([0], device=gpu.memory), 1, backend=gpu.variant)


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("count", [1, 2048])
def test_a_batch_is_at_most_one_upload_and_one_launch_and_never_waits(make_gpu, count, copies):
    gpu = make_gpu("meta")
    pool = gpu.build(WindowPool, 20_000, 20_000, PAGE)
    warm_markers(gpu)
    states = gpu.build(StatePool, 10_000, count, policy="lazy")
    on_states = state_calls(states, count, "meta", copies)
    calls = batch_calls(pool, count, "meta", gpu.variant, copies) + on_states
    calls += band_calls(gpu.build(ScratchBands, count, PAGE, 4))
    calls.append(("sort_free", gpu.build(PagePool, 4 * count, PAGE, ordered=True).sort_free, 0))
    assert {operation for operation, _, _ in calls} == set(OPERATIONS)
    in_one_block = {"decode", "step", *(operation for operation, _, _ in on_states)}
    first_on_device_rows = {"bind", "extend"} if copies else {"bind"}  # Each makes its pool's row claims, once.
    for operation, call, uploads in calls:
        gpu.log.clear()
        with TorchCalls() as torch_calls:
            call()
        assert torch_calls.calls == ["upload"] * uploads + ["fill_"] * (operation in first_on_device_rows), operation
        launches = gpu.logged("launch")
        assert len(launches) == len(gpu.log)
        assert {name for name, _, _ in launches} == {operation}
        spread = launches[0][1] > 1
        assert len(launches) == (OPERATIONS[operation].phases if spread else 1) <= 3 + (operation == "release")
        assert not (spread and count == 1)
        assert not (spread and operation in in_one_block)
    assert pool.stats().host_syncs == states.stats().host_syncs == 0


@pytest.mark.parametrize("page_size", [2, 1 << 15])
def test_a_unified_pool_never_waits_and_spreads_only_to_zero_large_blocks(make_gpu, page_size):
    gpu = make_gpu("meta")
    pool, table = gpu.build(small_unified, 64, page_size), torch.zeros(4, 8, dtype=torch.int32, device="meta")
    sessions = Sessions(table, pool.pages, pool.states)
    sessions.park("a", Holding(row=0, length=1))
    with TorchCalls() as torch_calls:
        pool.states.acquire([0, 1])
        pool.pages.step(table, [0, 1], [1, 1])
        pool.states.free(pool.states.alloc(2))
        sessions.close(["a"])
    assert set(torch_calls.calls) == {"upload"} and len(gpu.logged("launch")) == len(gpu.log)
    spread = [operation for operation, blocks, _ in gpu.logged("launch") if blocks > 1]
    if page_size == 2:
        assert (spread, len(gpu.log)) == ([], 6)
    else:
        assert spread[:6] == ["acquire"] * 2 + ["decode"] * 2 + ["alloc"] * 2


def test_a_launch_switches_to_the_pools_own_gpu(make_gpu, monkeypatch):
    gpu = make_gpu("meta")
    pool = gpu.build(PagePool, 4)

    @contextmanager
    def switch(index):
        gpu.log.append(("enter",))
        yield
        gpu.log.append(("leave",))

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", switch)
    pool.alloc(1)
    assert [entry[0] for entry in gpu.log] == ["enter", "launch", "leave"]


def test_each_upload_has_staging_memory_of_its_own(make_gpu):
    gpu = make_gpu("cpu")
    pool, table = gpu.build(PagePool, 4), torch.zeros(4, 8, dtype=torch.int32)
    pool.decode(table, [2], [1])
    in_flight = gpu.last_pinned
    pool.decode(table, [3], [1])
    assert in_flight.view(torch.int32).tolist() == [2, 1]


def test_large_inputs_spread_over_the_gpu(make_gpu):
    gpu = make_gpu("meta")
    pool = gpu.build(PagePool, 1 << 21, 1)
    pool.free(pool.alloc(1 << 20))
    assert [entry[:2] for entry in gpu.logged("launch")] == [("alloc", 512)] * 2 + [("free", 512)] * 3


def test_a_step_spreads_very_large_frees_from_its_one_upload(make_gpu):
    gpu, length = make_gpu("cpu"), 20_000
    results = []
    for pool in (WindowPool(3 * length, 3 * length, 1), gpu.build(WindowPool, 3 * length, 3 * length, 1)):
        table = torch.zeros(3, length + 1, dtype=torch.int32)
        pool.extend(table, [0, 1, 2], [0] * 3, [length] * 3)
        gpu.log.clear()
        uploads = pool.stats().uploads
        outs = pool.step(table, [1], [length + 1], release=([2, 0], [5, 0], [length] * 2), evict=([1], [3], [9000]))
        results.append(([out.tolist() for out in outs], snapshot(pool)))
    assert [entry[0] for entry in gpu.logged("launch")] == ["release"] * 4 + ["evict"] * 3 + ["step"]
    assert pool.stats().uploads == uploads + 1
    assert results[0] == results[1]


def test_tick_reads_only_after_a_free_and_waits_only_two_ticks_later(make_gpu):
    gpu = make_gpu("meta")
    pool = gpu.build(PagePool, 8, 1)
    slots = pool.alloc(4)
    seen = []
    for step in range(4):
        if step == 1:
            pool.free(slots)
        gpu.log.clear()
        with TorchCalls() as torch_calls:
            pool.tick()
        seen.append(torch_calls.calls + [entry[0] for entry in gpu.log])
    assert seen == [[], ["download", "read"], [], ["synchronize"]]


def test_no_size_or_alignment_compiles_after_construction(make_gpu):
    gpu = make_gpu("meta")
    pool = gpu.build(WindowPool, 1 << 22, 1 << 22, PAGE)
    warm_markers(gpu)
    compiled = len(gpu.compiled)
    sweep_sizes(pool, "meta", gpu.variant)
    assert len(gpu.compiled) == compiled >= 12


def sweep_sizes(pool, device, backend):
    for size in (1, 17, 4097, 65_537, 1_048_577):
        for offset in (0, 1):
            for dtype in (torch.int32, torch.int64):
                slots = pool.alloc(size + offset).to(dtype)[offset:]
                pool.translate(slots)
                pool.free(slots)
    for count in (1, 2, 17, 257):
        pool.clear()
        for _, call, _ in batch_calls(pool, count, device, backend):
            call()


def test_the_cpp_is_built_for_the_devices_own_warp_width(monkeypatch):
    gpu = FakeGpu(monkeypatch, "hip", "meta", warp_size=64)
    gpu.build(PagePool, 4)
    assert {options[-1] for _, options in gpu.compiled} == {"-DFP_WARP=64"}


def test_a_change_from_another_stream_waits_for_the_last_but_translate_does_not(make_gpu):
    gpu = make_gpu("cpu")
    pool = gpu.build(WindowPool, 8, 8, 1)
    slots = pool.alloc(2)
    gpu.log.clear()
    gpu.switch_stream(8)
    pool.translate(slots)
    pool.free(slots)
    pool.alloc(1)
    gpu.switch_stream(9)
    pool.tick()
    assert gpu.log == [
        ("launch", "translate", 1, 8),
        ("wait", 8, 7),
        ("launch", "free", 1, 8),
        ("launch", "alloc", 1, 8),
        ("wait", 9, 8),
        ("read", 9),
    ]


def test_a_captured_upload_keeps_its_own_staging_memory(make_gpu):
    gpu = make_gpu("cpu")
    buffer, slots = torch.zeros(4), torch.tensor([1, 2])
    gpu.capturing = True
    first = count_mismatches(buffer, slots, 1, backend=gpu.variant)
    arena = gpu.last_pinned
    second = count_mismatches(buffer, slots[:1], 1, backend=gpu.variant)
    assert (first.item(), second.item()) == (2, 1)
    assert gpu.last_pinned is arena


def test_ranks_agree_however_late_their_reads_land(make_gpu):
    gpu = make_gpu("cpu")

    def history(pool):
        rng, held, seen = random.Random(5), [], []
        for _ in range(200):
            slots = pool.alloc(rng.randrange(1, 30))
            held += [] if slots is None else [slots]
            if held and rng.random() < 0.8:
                rng.choice([pool.free, lambda run: pool.free_segments([run])])(held.pop(rng.randrange(len(held))))
            pool.tick()
            seen.append((None if slots is None else slots.tolist(), pool.available(), pool.fits(20)))
        return seen, snapshot(pool)

    prompt = history(gpu.build(WindowPool, 60, 50, PAGE))
    gpu.late = True
    assert history(gpu.build(WindowPool, 60, 50, PAGE)) == prompt == history(WindowPool(60, 50, PAGE, backend="cpu"))
    assert {fits for _, _, fits in prompt[0]} == {True, False}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("variant", sorted({target.variant for target in DEVICE}))
def test_a_real_gpu_never_syncs_or_compiles_while_serving(variant, monkeypatch):
    tools.package("triton" if variant == "triton" else "cupy")
    pool = WindowPool(1 << 22, 1 << 22, PAGE, device="cuda", backend=variant)
    calls = batch_calls(pool, 2048, "cuda", variant)
    calls[-1][1]()
    calls += state_calls(StatePool(10_000, 2048, policy="lazy", device="cuda", backend=variant), 2048, "cuda")
    monkeypatch.setattr("triton.compile" if variant == "triton" else "cupy.RawKernel", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _, call, _ in calls:
            call()
            pool.tick()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    pool.audit()
    assert pool.available() == PAGE << 22
    sweep_sizes(pool, "cuda", variant)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_real_gpu_a_fault_that_is_still_queued_raises_no_alarm_after_a_clear():
    pool = WindowPool(4, 3, 2, device="cuda")
    beyond, fresh = torch.tensor([99], device="cuda"), snapshot(pool)
    torch.cuda._sleep(200_000_000)
    pool.free(beyond)
    pool.clear()
    assert snapshot(pool) == fresh
