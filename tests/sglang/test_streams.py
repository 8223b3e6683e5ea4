"""Staged frees on stand-in streams: what they read on another stream than the scheduler's is kept alive for it."""

import pytest
import torch

from fusedpool import PagePool
from fusedpool.pools.staged_pages import Target
from fusedpool.sglang.allocators.watch import Watch
from tests.rig.fake_gpu import FakeGpu, TorchCalls

SCHEDULE, FORWARD = 7, 8


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu(monkeypatch, "cuda", "cpu")
    gpu.kept = []
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda tensor, stream: gpu.kept.append((id(tensor), stream.cuda_stream))
    )
    return gpu


@pytest.mark.parametrize("queued_on", [SCHEDULE, FORWARD])
@pytest.mark.parametrize("launched_on", [SCHEDULE, FORWARD])
def test_queued_slots_outlive_a_launch_on_another_stream(gpu, queued_on, launched_on):
    watch = Watch(gpu.build(PagePool, 8, 4))
    slots = watch.pool.alloc(8)
    watch.tick()
    gpu.switch_stream(queued_on)
    watch.pool.stage_run(Target.FULL, slots, owned=True)
    gpu.switch_stream(launched_on)
    watch.pool.apply_staged()
    assert ((id(slots), launched_on) in gpu.kept) == (FORWARD in (queued_on, launched_on))
    assert ((launched_on, queued_on) in gpu.logged("wait")) == (queued_on != launched_on)
    assert gpu.logged("launch")[-1] == ("free_segments", 1, launched_on)


def test_a_tick_after_a_free_copies_nothing_back_and_never_waits(gpu):
    watch = Watch(gpu.build(PagePool, 8, 4))
    slots = watch.pool.alloc(8)
    with TorchCalls() as seen:
        watch.pool.stage_run(Target.FULL, slots, owned=True)
        stamps = [watch.tick() for _ in range(40)]
    assert not watch.alarms.raised_before(stamps[-1])
    assert (seen.calls, gpu.logged("read"), gpu.logged("synchronize")) == ([], [], [])
